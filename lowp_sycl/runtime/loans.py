"""Device memory of which another library holds a view.

That library knows nothing of our queues. So for as long as the view lives, a call that touches
the memory waits for its kernels.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from lowp_sycl.runtime import accesses, interop


class _Loan:
    """Lives as long as any view of one allocation does."""


_loans: weakref.WeakValueDictionary[int, _Loan] = weakref.WeakValueDictionary()


def lend(memory: Any, view: Any) -> None:
    """`view` is an object that the other library keeps alive, and that keeps `memory` alive."""
    accesses.note([accesses.whole(memory)])
    loan = _loans.setdefault(interop.address_of(memory), _Loan())
    weakref.finalize(view, id, loan).atexit = False


def any_lent(memories: Iterable[Any]) -> bool:
    return bool(_loans) and any(interop.address_of(memory) in _loans for memory in memories)
