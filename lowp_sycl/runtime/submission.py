"""The one path that submits a kernel, and the calls that are still in flight.

It guarantees, whichever threads call and wherever a KeyboardInterrupt lands:

- A launch's memory is held from before the kernel can start until it has ended.
- Launches on one queue run in the order of their submission, and in order with dpnp's work.
- What is in flight is bounded, so that dropped results cannot pile up ahead of the device.

Python raises KeyboardInterrupt only between bytecodes. So each change to the state here is one call
that runs no Python. The lock is only ever taken by `with`, is never held while waiting, and no
memory is let go under it, since that can run users' finalizers.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import dpctl

from lowp_sycl.errors import DeviceError, LowpValueError
from lowp_sycl.runtime import interop, process
from lowp_sycl.runtime.launch import Launch, enqueue
from lowp_sycl.runtime.waits import has_ended, run_to_end, wait_for

#: With more than this many calls in flight, or bytes in their arrays, the caller waits.
MAX_CALLS = 32
MAX_BYTES = 1 << 29

#: A call's last event, its queue, what it keeps alive, its serial number, a running total of bytes,
#: and the order of dpnp's that was told of it.
InFlight = tuple[dpctl.SyclEvent, dpctl.SyclQueue, object, int, int, object]

#: The block that notes this thread's launches, if it is true. See ops/recording.py.
recorder: ContextVar[Any] = ContextVar("recorder", default=None)

_lock = threading.RLock()
_serial_numbers = itertools.count()
#: Oldest first.
in_flight: deque[InFlight] = deque()
#: The queue and the memory of each call that is being submitted or waited for. If
#: the driver cannot say that a call has ended, it stays here, and its memory is never reused.
_unsettled: dict[object, tuple[dpctl.SyclQueue, object]] = {}


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """For work that is done once, and whose result never changes."""
    token = recorder.set(None)
    try:
        yield
    finally:
        recorder.reset(token)


def refuse_if_recording(what: str, remedy: str) -> None:
    if recorder.get():
        raise LowpValueError(f"{what} cannot be recorded; {remedy}")


def failure(queue: dpctl.SyclQueue, cause: Exception) -> DeviceError:
    return DeviceError(
        f"the driver of {queue.sycl_device.name.strip()} failed while work was in flight "
        f"({cause}), so results since the last wait are lost; `dmesg` shows if the GPU was reset"
    )


def _latest_events(queue: dpctl.SyclQueue, order: Any) -> list[dpctl.SyclEvent]:
    """Those that end our work on the queue, and dpnp's in this `order`. It needs the lock."""
    events: list[dpctl.SyclEvent] = order.get_submitted_events()
    for call in reversed(in_flight):
        if call[1] is queue or call[1] == queue:
            # Another thread may have an order of its own.
            if call[5] is not order:
                events.append(call[0])
            break
    return events


def wait_for_queue(queue: dpctl.SyclQueue) -> None:
    """Return when all that is on the queue now has ended. A driver's error is a DeviceError."""
    try:
        with _lock:
            events = _latest_events(queue, interop.order_of(queue))
        # A CPU's driver leaves one core to a thread that waits for a kernel. At a barrier, which
        # covers the work that nobody has told us of, that core would stay idle.
        for event in events:
            wait_for(queue, event)
        wait_for(queue, queue.submit_barrier())
    except (RuntimeError, dpctl.SyclKernelSubmitError) as error:
        raise failure(queue, error) from error


def copy(queue: dpctl.SyclQueue, target: Any, source: Any, nbytes: int) -> None:
    try:
        run_to_end(queue, interop.unwatched(queue.memcpy_async), target, source, nbytes)
    except RuntimeError as error:
        # A GPU's driver may find that it has no room only when memory is first used.
        raise DeviceError(
            f"{queue.sycl_device.name.strip()} could not copy {nbytes:,} bytes, and may be out of "
            "memory; free some arrays, or set DPCTL_VERBOSITY=error to see the driver's reason"
        ) from error


def submit(
    queue: dpctl.SyclQueue,
    launches: Sequence[Launch],
    keep: object,
    nbytes: int,
    waits: bool = False,
    in_order: dpctl.SyclQueue | None = None,
) -> None:
    """Runs the launches after all earlier work on the queue. `keep` is held for them.

    If it `waits`, they have ended on return. Otherwise they are in flight, and count as `nbytes`.
    With `in_order`, all but the last go to that queue, which needs no events between them.
    """
    if in_flight:
        release()
    key = object()
    try:
        with _lock:
            process.enter()
            order = interop.order_of(queue)
            earlier = _latest_events(queue, order)
            _unsettled[key] = queue, keep
            if in_order:
                earlier = [_event(enqueue(in_order, launches[:-1], earlier))]
            last = _event(enqueue(queue, launches[-1:] if in_order else launches, earlier))
            if not waits:
                total_bytes = nbytes + (in_flight[-1][4] if in_flight else 0)
                call = last, queue, keep, next(_serial_numbers), total_bytes, order
                in_flight.append(call)
                is_crowded = len(in_flight) > MAX_CALLS or total_bytes - in_flight[0][4] > MAX_BYTES
                order.add_to_submitted_events(last)
        if waits:
            wait_for(queue, last)
        elif in_order and queue.sycl_device.is_cpu:
            # A CPU's driver leaves one core to the thread that waits, and has it work only on the
            # queue that it waits for. No later wait would be for this one.
            wait_for(in_order, *earlier)
        del _unsettled[key]
    except Exception as error:
        # Kernels may be running, of which dpnp has not been told.
        if key in _unsettled:
            with contextlib.suppress(DeviceError):
                wait_for_queue(in_order or queue)
                wait_for_queue(queue)
                del _unsettled[key]
        if type(error) is RuntimeError:
            # From the wait, or from dpctl's order manager, which asks about the earlier launches.
            raise failure(queue, error) from error
        raise
    except BaseException:
        # The same, in calls that a second interrupt can neither cut short nor skip.
        if key in _unsettled:
            try:
                (in_order or queue).wait()
            finally:
                try:
                    queue.wait()
                finally:
                    del _unsettled[key]
        raise
    if waits:
        return
    if process.exiting_thread is not None:
        _retire(call, 0, 0)
    elif is_crowded:
        _retire(call, MAX_CALLS, MAX_BYTES)


def _event(handle: int) -> dpctl.SyclEvent:
    event = interop.event_at(handle)
    interop.delete_event(handle)
    return event


def _retire(newest: InFlight, max_calls: float, max_bytes: float) -> None:
    """Let go of the finished calls up to `newest`, waiting for those past the limits.

    The limits count back from `newest`, so other threads' later calls cannot prolong the wait.
    """
    while True:
        try:
            oldest = in_flight[0]
        except IndexError:
            return
        event, queue, _, serial_number, total_bytes, _ = oldest
        if serial_number > newest[3]:
            return
        failed = None
        try:
            if newest[3] - serial_number >= max_calls or newest[4] - total_bytes > max_bytes:
                wait_for(queue, event)
            elif not has_ended(event):
                return
        except RuntimeError as error:
            # Left in flight, it would fail every later call, on other devices too.
            failed = error
            _unsettled[serial_number] = oldest[1:3]
        with _lock:
            if in_flight and in_flight[0] is oldest:
                in_flight.popleft()
        if failed:
            raise failure(queue, failed) from failed
        if oldest is newest:
            return


def release(wait: bool = False) -> None:
    """Let go of what has finished. With `wait`, that is everything submitted so far."""
    try:
        newest = in_flight[-1]
    except IndexError:
        return
    _retire(newest, 0 if wait else math.inf, math.inf)


def is_idle(queue: dpctl.SyclQueue) -> bool:
    """Whether a call on this queue has no earlier work to follow, ours or dpnp's."""
    return not (in_flight or interop.order_of(queue).get_submitted_events())


def busy_queues() -> list[dpctl.SyclQueue]:
    """The queues that have calls in flight."""
    with _lock:
        return [call[1] for call in in_flight]


def _drain() -> None:
    if not process.forked:
        with process.first_use, _lock:
            process.begin_exit()
        release(wait=True)
        # A daemon thread may be waiting for its kernels.
        for queue, _ in _unsettled.copy().values():
            with contextlib.suppress(DeviceError):
                wait_for_queue(queue)


process.at_exit.append(_drain)
