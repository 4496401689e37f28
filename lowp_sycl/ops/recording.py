"""lp.record: calls that are noted as they run, and can then be run again."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any

import dpctl
import numpy as np

from lowp_sycl.dtypes.formats import UINT32
from lowp_sycl.errors import LowpError, LowpValueError
from lowp_sycl.ops.operand import Operand, refuse_if_recording, upload
from lowp_sycl.ops.plan import NOTHING_FOUND
from lowp_sycl.ops.replay import Batch, Filled
from lowp_sycl.runtime import interop, loans, process, recycling, submission
from lowp_sycl.runtime.context import Context, context_of, deferred

#: The words of one block in which kernels report.
_REPORT_WORDS = 1024


def _before_dpnps_launch(queue: dpctl.SyclQueue) -> None:
    refuse_if_recording(
        "a kernel of dpnp's, which an Array's assignments, comparisons and reductions use too,",
        "use lowp_sycl's functions, with out=",
    )


def _before_dpnps_read(queue: dpctl.SyclQueue) -> None:
    refuse_if_recording("reading an array", "read it after the block")
    if deferred:
        context_of(queue).wait()


class Recording:
    """What lp.record gives. After its block, calling it runs the block's kernels again."""

    def __init__(self) -> None:
        self._state, self._lock = "new", threading.RLock()
        self._context: Context | None = None
        self._noted: list[Filled | Callable[[], None]] = []
        self._steps: list[Callable[[object], None]] = []
        #: The plans, with their tables, and the operands of every call.
        self._kept: list[object] = []
        self._memories: dict[int, Any] = {}
        #: Blocks of words for the kernels' findings, and the error that each word stands for.
        self._reports: list[tuple[Operand, list[LowpError]]] = []

    def __enter__(self) -> Recording:
        refuse_if_recording("another recording", "end this one first")
        if self._state != "new":
            raise LowpValueError("a recording is made once; call lp.record() for another")
        with process.first_use:
            interop.watch_dpnp(_before_dpnps_launch, _before_dpnps_read)
        self._state = "open"
        submission.recorder.set(self)
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        submission.recorder.set(None)
        self._state = "broken"
        if context := self._context:
            if self._reports:
                deferred[self._raise_findings] = [context.queue]
            queue = context.queue
            in_order = dpctl.SyclQueue(queue.sycl_context, queue.sycl_device, property="in_order")
            for are_launches, run in itertools.groupby(
                self._noted, lambda s: isinstance(s, Filled)
            ):
                steps: list[Any] = list(run)
                if are_launches:
                    self._steps.append(Batch(context, in_order, steps))
                else:
                    self._steps += [lambda _, step=step: step() for step in steps]
        if error is None:
            self._state = "ready"

    def __call__(self) -> None:
        """Submit the same launches on the same memory. On a GPU this does not wait for them."""
        if self._state != "ready":
            cause = (
                "its block ended in an error"
                if self._state == "broken"
                else "its block has not ended"
            )
            raise LowpValueError(f"this recording cannot run, since {cause}")
        refuse_if_recording("running another recording", "make its calls here again")
        if context := self._context:
            process.enter()
            try:
                # The calls share their temporaries, so two runs must not take turns.
                with self._lock:
                    for step in self._steps:
                        step(self)
            finally:
                if self._reports:
                    deferred[self._raise_findings] = [context.queue]
            if loans.any_lent(self._memories.values()):
                context.wait()

    def join(self, context: Context, keep: object, memories: Sequence[Any]) -> recycling.Scratch:
        """Called before each call's launches. Returns where its temporaries go."""
        if self._context is None:
            self._context, self._scratch = context, recycling.Scratch(math.inf)
        elif context.queue != self._context.queue:
            refuse_if_recording("a call on another queue", "record each queue on its own")
        self._kept.append(keep)
        self._memories |= {id(memory): memory for memory in memories}
        return self._scratch

    def note(self, step: Filled | Callable[[], None]) -> None:
        self._noted.append(step)

    def report_words(self, context: Context, errors: Sequence[LowpError]) -> Operand:
        """A word for each error. No run clears them, so a finding lasts until the next wait."""
        if not self._reports or len(self._reports[-1][1]) + len(errors) > self._reports[-1][0].size:
            blank = np.full(max(_REPORT_WORDS, len(errors)), NOTHING_FOUND, UINT32.numpy)
            self._reports.append((upload(context, blank), []))
        block, taken = self._reports[-1]
        taken += errors
        return block.view((len(errors),), skip=len(taken) - len(errors))

    def _raise_findings(self) -> None:
        assert self._context
        found: list[LowpError] = []
        for block, errors in self._reports:
            words = np.empty(len(errors), UINT32.numpy)
            self._context.copy_bytes(words.view(np.uint8), block.memory, words.nbytes)
            if (places := np.flatnonzero(words != NOTHING_FOUND)).size:
                found.append(errors[places[0]])
                words[:] = NOTHING_FOUND
                self._context.copy_bytes(block.memory, words.view(np.uint8), words.nbytes)
        if found:
            raise type(found[0])(f"in a recorded call since the last wait, {found[0]}")


def record() -> Recording:
    """Notes the calls of a `with` block as they run, so that they can run again at little cost.

        with lp.record() as step:
            y = lp.linear(lp.rms_norm(x), w)
        step()  # y now holds the result for what x holds now

    A run has the same launches on the same memory, which the recording keeps alive. Numbers and
    shapes are fixed, so whatever changes must be in a device array. Anything that cannot run again
    is an error in the block: host arrays, reading a result, another queue, and dpnp's own kernels.
    A check that would wait, such as that of indices, raises its error at the next wait.
    """
    return Recording()
