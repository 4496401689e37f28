"""Keeps PyTorch's idle threads off the cores while a CPU's driver runs a kernel.

After each of its parallel ops, PyTorch's OpenMP threads spin for milliseconds, and the driver's
threads then get half a core each. So they are given a parallel region in which they block on a
lock. It must start before the launch, so that the driver's threads wake to free cores. No setting
of OpenMP's or PyTorch's changes.
"""

from __future__ import annotations

import ctypes
import functools
import operator
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

#: A pthread_rwlock_t. Zeros are one that is free.
_Lock = ctypes.c_int64 * 8
_call = operator.methodcaller("__call__")


@functools.cache
def _functions() -> tuple[Any, ...] | None:
    """PyTorch loads its OpenMP into the global namespace. A build of it may have none."""
    process = ctypes.PyDLL(None)
    if not hasattr(process, "GOMP_parallel_start"):
        return None
    locking = (process[f"pthread_rwlock_{name}"] for name in ("wrlock", "rdlock", "unlock"))
    return *locking, process.GOMP_parallel_start, process.GOMP_parallel_end


def with_threads_asleep(work: Callable[[], None], team: int) -> None:
    """`team` is the number of threads that PyTorch's ops take in this thread."""
    if team == 1 or (functions := _functions()) is None:
        return work()
    (close, block, reopen, start, end), lock = functions, _Lock()
    # The other threads of this one's team call `block`. Python looks for interrupts only between
    # bytecodes, and one iterator makes all these calls, so none can leave the region open.
    before = partial(close, lock), partial(start, block, lock, team)
    remaining = map(_call, (*before, work, partial(reopen, lock), end))
    try:
        deque(remaining, 0)
    finally:
        deque(remaining, 0)
