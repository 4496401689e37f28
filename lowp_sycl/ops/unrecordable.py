"""Work of dpnp's and dpctl's. It is an error in a recording's block, and noted in other threads."""

from __future__ import annotations

import functools
import queue
import threading
from typing import Any

from lowp_sycl.ops.operand import refuse_if_recording
from lowp_sycl.runtime import accesses, interop, process, submission
from lowp_sycl.runtime.context import context_of, deferred

#: For each kind of `interop.watch`: what it is, and the remedy.
_REFUSALS = {
    "kernel": (
        "a kernel of dpnp's, which an Array's comparisons and reductions use too,",
        "use lowp_sycl's functions, with out=",
    ),
    "submit": ("a launch through dpctl's queue", "launch the kernel with lp.Kernel"),
    "copy": ("a copy that dpctl makes", "use lp.cast with out=, or copy outside the block"),
    "read": ("reading an array", "read it after the block"),
    "export": ("exporting an array", "do that after the block"),
}
#: The ways in which a block gives work to another thread. They are wrapped while any block is open.
#: Python's pools, other queues, events, semaphores and barriers are all built on these.
_HAND_OVERS = (
    (threading.Thread, "start"),
    (threading.Condition, "notify"),
    (queue.SimpleQueue, "put"),
    (queue.SimpleQueue, "put_nowait"),
)
_wrappers: dict[tuple[type, str], Any] = {}


def _before_work(kind: str, *values: Any) -> None:
    if accesses.open_logs:
        refuse_if_recording(*_REFUSALS[kind])
        accesses.note(map(accesses.whole, interop.memories_in(values)))
    if kind == "read" and deferred.checks:
        context_of(values[0].sycl_queue).wait()


def _before_handing_over(*_: Any) -> None:
    if log := submission.recorder.get():
        log.has_workers = True


@functools.cache
def _watch_libraries() -> None:
    """For good, since a read through dpnp must also raise what a replay has found."""
    interop.watch(_before_work)


def open_block(log: accesses.Log) -> None:
    with process.first_use:
        _watch_libraries()
        if not accesses.open_logs:
            for owner, name in _HAND_OVERS:
                _wrappers[owner, name] = interop.add_hook(owner, name, _before_handing_over)
        accesses.open_logs.append(log)


def close_block(log: accesses.Log) -> None:
    with process.first_use:
        accesses.open_logs.remove(log)
        for (owner, name), wrapper in () if accesses.open_logs else _wrappers.items():
            # Another library may have wrapped it in turn.
            if getattr(owner, name) is wrapper:
                interop.set_attribute(owner, name, wrapper.__wrapped__)
