"""Waiting for kernels and copies, in the way that is safe with threads.

Intel's CPU driver runs work on the thread that waits, and has two faults there:

- SyclQueue.wait can crash while another thread uses that queue, and the other thread's later calls
  can prolong it. So waits are for events. These also report a driver's error, at which
  SyclQueue.wait would abort the process.
- Two threads that wait on different queues can deadlock. So the later one polls its event instead,
  until the earlier one has returned.
"""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import dpctl

from lowp_sycl.runtime import interop

_POLL_SECONDS = 2e-5
_COMPLETE = dpctl.event_status_type.complete
#: The queue of each wait that is going on, oldest first.
_waiting: dict[object, dpctl.SyclQueue] = {}


def has_ended(event: dpctl.SyclEvent) -> bool:
    """A driver's error is a RuntimeError."""
    try:
        return bool(event.execution_status == _COMPLETE)
    except ValueError as error:
        raise RuntimeError(error) from error


def _must_poll(key: object, queue: dpctl.SyclQueue) -> bool:
    waits = _waiting.copy()
    earlier = (waits[other] for other in itertools.takewhile(lambda k: k is not key, waits))
    return queue.sycl_device.is_cpu and any(q != queue and q.sycl_device.is_cpu for q in earlier)


def wait_for(queue: dpctl.SyclQueue, event: dpctl.SyclEvent) -> None:
    """`event` is one of the queue's. A driver's error is a RuntimeError."""
    key = object()
    try:
        _waiting[key] = queue
        while len(_waiting) > 1 and _must_poll(key, queue):
            if has_ended(event):
                return
            time.sleep(_POLL_SECONDS)
        interop.wait_or_raise(event)
    finally:
        _waiting.pop(key, None)


def run_to_end(
    queue: dpctl.SyclQueue, start: Callable[..., dpctl.SyclEvent], *arguments: Any
) -> None:
    """Call the queue's method `start`, and wait for its event. A driver's error is a RuntimeError.

    The caller may free the memory even after an interrupt. Python raises those only between
    bytecodes, so one call both starts the work and keeps its event, and one call waits for it.
    """
    started: list[dpctl.SyclEvent] = []
    awaited = map(dpctl.SyclEvent.wait, started)
    try:
        started.extend(itertools.starmap(start, [arguments]))
        wait_for(queue, *started)
    finally:
        deque(awaited, 0)
