"""Which memory is read and written while a recording's block is open, and by whom.

A replay has only the launches of the block's own thread. So it is right only if no other thread's
work depends on them, nor they on it.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

from lowp_sycl.runtime import interop, submission


class Access(NamedTuple):
    """To the bytes from `first` up to `end` of the allocation at the address `allocation`."""

    allocation: int
    first: int
    end: int
    writes: bool


class Log:
    """What one block's calls have accessed, and what all other work has meanwhile."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        #: By allocation.
        self.own: dict[int, set[Access]] = {}
        self.others: dict[int, set[Access]] = {}
        #: Whether the block has started a thread, or handed a task to one.
        self.has_workers = False

    def __bool__(self) -> bool:
        """Whether the caller is in the block. asyncio copies `submission.recorder` into other
        threads, and into tasks that outlive the block."""
        return self._thread == threading.get_ident() and self in open_logs

    def has_conflict(self) -> bool:
        """Independent threads may read what the block only reads, such as weights. A worker may
        not: its result belongs to the block, and no replay would compute it again."""
        if self.has_workers and self.others and not self.own:
            return True
        return any(
            a.first < b.end and b.first < a.end and (a.writes or b.writes or self.has_workers)
            for allocation, own in self.own.items()
            for b in self.others.get(allocation, set()).copy()
            for a in own
        )


#: Those of all threads. Callers test this first, so that they cost nothing outside a block.
open_logs: list[Log] = []


def note(accesses: Iterable[Access]) -> None:
    current = submission.recorder.get()
    for access in accesses:
        for log in open_logs.copy():
            table = log.own if log is current and current else log.others
            table.setdefault(access.allocation, set()).add(access)


def whole(memory: Any, writes: bool = True) -> Access:
    return Access(interop.address_of(memory), 0, memory.nbytes, writes)


def forget(memory: Any) -> None:
    """For a new allocation, which may have the address of one that was freed."""
    for log in open_logs.copy():
        log.others.pop(interop.address_of(memory), None)
