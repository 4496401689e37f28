"""lp.record: calls that are noted as they run, and can then be run again."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any

from lowp_sycl.errors import LowpValueError
from lowp_sycl.ops import unrecordable
from lowp_sycl.ops.reports import Reports
from lowp_sycl.runtime import accesses, loans, process, recycling, submission
from lowp_sycl.runtime.context import Context
from lowp_sycl.runtime.launch import Launch
from lowp_sycl.runtime.submission import refuse_if_recording


def _refuse_lent(memories: Sequence[Any]) -> None:
    if loans.any_lent(memories):
        raise LowpValueError(
            "an array of which PyTorch or NumPy holds a view cannot be recorded, since their work "
            "on it would be left out; make the view after the block"
        )


class _Block(accesses.Log):
    """What Plan.run tells of the calls in a `with` block."""

    def __init__(self) -> None:
        super().__init__()
        #: Launches that follow each other, and dpnp's work between them.
        self.steps: list[list[Launch] | Callable[[], None]] = []
        self.reports: Reports | None = None
        self.memories: dict[int, Any] = {}
        #: The plans, with their tables, and the operands of every call.
        self._kept: list[object] = []
        self.scratch = recycling.Scratch(math.inf)

    def join(self, context: Context, memories: Sequence[Any]) -> None:
        """Called before each call's launches."""
        _refuse_lent(memories)
        self.reports = self.reports or Reports(context)
        if context.queue != self.reports.context.queue:
            refuse_if_recording("a call on another queue", "record each queue on its own")
        self.memories |= {id(memory): memory for memory in memories}

    def add(self, step: list[Launch] | Callable[[], None], keep: object) -> None:
        self._kept.append(keep)
        if isinstance(step, list) and self.steps and isinstance(self.steps[-1], list):
            self.steps[-1] += step
        else:
            self.steps.append(step)


class Recording:
    """What lp.record gives. After its block, calling it runs the block's kernels again."""

    def __init__(self) -> None:
        self._state = "new"

    def __enter__(self) -> Recording:
        refuse_if_recording("another recording", "end this one first")
        if self._state != "new":
            raise LowpValueError("a recording is made once; call lp.record() for another")
        self._state, self._block = "open", _Block()
        unrecordable.open_block(self._block)
        submission.recorder.set(self._block)
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        block, self._state = self._block, "broken"
        unrecordable.close_block(block)
        submission.recorder.set(None)
        if block.reports and block.reports.tables:
            block.reports.claim()
            Reports.limit_deferred()
        if error is not None:
            # dpnp wraps our refusal of a copy in an error of its own, which blames the input.
            if "usm_ndarray" in str(error) and isinstance(error.__context__, LowpValueError):
                raise error.__context__ from None
            return
        if block.has_conflict():
            raise LowpValueError(
                "another thread worked on the block's arrays, and that cannot be recorded; make "
                "its calls in the block's own thread, or before or after the block"
            )
        block.others.clear()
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
        block = self._block
        if accesses.open_logs:
            refuse_if_recording("running another recording", "make its calls here again")
            accesses.note(itertools.chain.from_iterable(block.own.values()))
        if reports := block.reports:
            process.enter()
            with reports.lock:
                if reports.tables:
                    reports.claim()
                for step in block.steps:
                    if isinstance(step, list):
                        reports.context.replay(step, self)
                    else:
                        step()
            if loans.any_lent(block.memories.values()):
                reports.context.wait()


def record() -> Recording:
    """Notes the calls of a `with` block as they run, so that they can run again at little cost.

        with lp.record() as step:
            y = lp.linear(lp.rms_norm(x), w)
        step()  # y now holds the result for what x holds now

    A run has the same launches on the same memory, which the recording keeps alive. Numbers and
    shapes are fixed, so whatever changes must be in a device array. Anything that cannot run again
    is an error: host arrays, a seed on the host, reading a result, waiting, another queue, the
    work of dpnp and dpctl, and another thread's work on the block's arrays. A check that would
    wait, such as that of indices, raises its error at the next wait of the thread that replayed.
    """
    return Recording()
