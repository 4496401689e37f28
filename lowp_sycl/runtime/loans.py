"""Device memory of which another library holds a view.

That library knows nothing of our queues. So for as long as the view lives, a call that touches
the memory waits for its kernels.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

from lowp_sycl.runtime import accesses, interop


class _Loan:
    """Lives as long as any view of one allocation does."""


# Each weak reference here pops its own entry. weakref's finalizers and dictionaries would do that
# in Python, where a KeyboardInterrupt is lost.

#: By the allocation's address.
_loans: dict[int, weakref.ref[_Loan]] = {}
#: Each view, and the loan that it keeps alive.
_views: dict[object, tuple[weakref.ref[Any], _Loan]] = {}


def lend(memory: Any, view: Any) -> None:
    """`view` is an object that the other library keeps alive, and that keeps `memory` alive."""
    accesses.note([accesses.whole(memory)])
    address, key, new, loan = interop.address_of(memory), object(), _Loan(), None
    # Another thread may drop the last view of an earlier loan just now.
    while loan is None:
        loan = _loans.setdefault(address, weakref.ref(new, partial(_loans.pop, address)))()
    _views[key] = weakref.ref(view, partial(_views.pop, key)), loan


def any_lent(memories: Iterable[Any]) -> bool:
    return bool(_loans) and any(interop.address_of(memory) in _loans for memory in memories)
