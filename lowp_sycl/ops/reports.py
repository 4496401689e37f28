"""The errors that a recording's kernels find, and the thread to which each belongs."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import numpy as np

from lowp_sycl.dtypes.formats import UINT32
from lowp_sycl.errors import LowpError
from lowp_sycl.ops.operand import Operand, upload
from lowp_sycl.ops.plan import NOTHING_FOUND
from lowp_sycl.runtime.context import Context, deferred
from lowp_sycl.runtime.submission import wait_for_queue

#: The words of one allocation in which kernels report.
_WORDS = 256
#: A thread that has not waited for more recordings than this waits when it makes another.
_MAX_DEFERRED = 64


class Reports:
    """It is apart from its recording, so that a check that is still due keeps no arrays alive."""

    def __init__(self, context: Context) -> None:
        self.context = context
        #: Held during a replay. The calls share their temporaries, so two must not interleave.
        self.lock = threading.RLock()
        #: Words for the kernels' findings, and the error that each word stands for.
        self.tables: list[tuple[Operand, list[LowpError]]] = []
        #: This recording's entry in `deferred`, for the thread whose findings the words hold.
        self._found: list[LowpError] | None = None

    def words(self, errors: Sequence[LowpError]) -> Operand:
        """A word for each error. No replay clears them, so a finding lasts until it is read."""
        if not self.tables or len(self.tables[-1][1]) + len(errors) > self.tables[-1][0].size:
            blank = np.full(max(_WORDS, len(errors)), NOTHING_FOUND, UINT32.numpy)
            self.tables.append((upload(self.context, blank), []))
        table, taken = self.tables[-1]
        taken += errors
        return table.view((len(errors),), skip=len(taken) - len(errors))

    def claim(self) -> None:
        """Under the lock. From here on, findings are for the calling thread's next wait."""
        found = deferred.checks.setdefault(self, [])
        if found is not self._found:
            if self._found is not None:
                wait_for_queue(self.context.queue)
                self._read()
            self._found = found

    def _read(self) -> None:
        """Move the findings of replays that have ended to the thread that made them."""
        for table, errors in self.tables:
            words = np.empty(len(errors), UINT32.numpy)
            self.context.copy_bytes(words.view(np.uint8), table.memory, words.nbytes)
            if (places := np.flatnonzero(words != NOTHING_FOUND)).size:
                if self._found == []:
                    self._found.append(errors[places[0]])
                words[:] = NOTHING_FOUND
                self.context.copy_bytes(table.memory, words.view(np.uint8), words.nbytes)
        self._found = None

    def _settle(self) -> list[LowpError]:
        """After a wait: the calling thread's findings. With none, its check is no longer due."""
        found: list[LowpError] = deferred.checks.get(self, [])
        with self.lock:
            if found is self._found:
                self._read()
        if not found:
            deferred.checks.pop(self, None)
        return found

    def raise_found(self) -> None:
        """Called by Context.wait."""
        if found := self._settle():
            del deferred.checks[self]
            raise type(found[0])(f"in a recorded call since the last wait, {found[0]}")

    @staticmethod
    def limit_deferred() -> None:
        if len(deferred.checks) > _MAX_DEFERRED:
            for reports in list(deferred.checks):
                wait_for_queue(reports.context.queue)
                reports._settle()
