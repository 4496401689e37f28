"""The one path that submits a kernel, and the launches that are still in flight.

It guarantees, whichever threads call and wherever a KeyboardInterrupt lands:

- A launch's memory is held from before the kernel can start until it has ended.
- Launches on one queue run in the order of their submission, and in order with dpnp's work.
- What is in flight is bounded, so that dropped results cannot pile up ahead of the device.

Python raises KeyboardInterrupt only between bytecodes. So the state here is one deque, and each
change to it is one call that runs no Python. The lock is only ever taken by `with`, is never held
while waiting, and no memory is let go under it, since that can run users' finalizers.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import dpctl

from lowp_sycl.errors import DeviceError, LowpValueError
from lowp_sycl.runtime import interop, process

#: With more than this many launches in flight, or bytes in their arrays, the caller waits.
MAX_LAUNCHES = 32
MAX_BYTES = 1 << 29

#: Its event, its queue, what it keeps alive, its serial number, a running total of bytes, and the
#: order of dpnp's that was told of it.
Launch = tuple[dpctl.SyclEvent, dpctl.SyclQueue, object, int, int, object]
Events = list[dpctl.SyclEvent]

#: The block that notes this thread's launches, if it is true. See ops/recording.py.
recorder: ContextVar[Any] = ContextVar("recorder", default=None)

_COMPLETE = dpctl.event_status_type.complete
_lock = threading.RLock()
_serial_numbers = itertools.count()
#: Oldest first.
in_flight: deque[Launch] = deque()
#: Launches of which the driver could not say that they have ended. Their memory is never reused.
_lost: list[Launch] = []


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


def wait_for_queue(queue: dpctl.SyclQueue) -> None:
    """queue.wait, but a driver's error is a DeviceError."""
    try:
        interop.wait_or_raise(queue.submit_barrier())
    except (RuntimeError, dpctl.SyclKernelSubmitError) as error:
        raise failure(queue, error) from error


def run_to_end(start: Callable[..., dpctl.SyclEvent], *arguments: Any) -> None:
    """Call a queue's `start`, and wait for its event. A driver's error is a RuntimeError.

    Both happen inside one unpacking, so no interrupt can come between them and free the memory.
    """
    started, awaited = itertools.tee(itertools.starmap(start, [arguments]))
    ((event, _),) = zip(started, map(dpctl.SyclEvent.wait, awaited), strict=True)
    interop.wait_or_raise(event)


def copy(queue: dpctl.SyclQueue, target: Any, source: Any, nbytes: int) -> None:
    try:
        run_to_end(interop.unwatched(queue.memcpy_async), target, source, nbytes)
    except RuntimeError as error:
        # A GPU's driver may find that it has no room only when memory is first used.
        raise DeviceError(
            f"{queue.sycl_device.name.strip()} could not copy {nbytes:,} bytes, and may be out of "
            "memory; free some arrays, or set DPCTL_VERBOSITY=error to see the driver's reason"
        ) from error


def submit(
    queue: dpctl.SyclQueue, start: Callable[[Events], Iterator[Any]], keep: object, nbytes: int
) -> None:
    """`start(earlier)` gives an iterator that runs no Python. Asked for its one item, it submits
    work that follows those events, and gives the work's event on `queue`. `keep` is held for that
    work, and counts as `nbytes`."""
    release()
    try:
        with _lock:
            process.enter()
            order = interop.order_of(queue)
            earlier = order.get_submitted_events()
            for launch in reversed(in_flight):
                if launch[1] is queue or launch[1] == queue:
                    # Another thread may have an order of its own.
                    if launch[5] is not order:
                        earlier.append(launch[0])
                    break
            total_bytes = nbytes + (in_flight[-1][4] if in_flight else 0)
            # The kernel is submitted from inside `extend`, so no interrupt can come between its
            # start and the record that holds its memory.
            fields = (queue,), (keep,), _serial_numbers, (total_bytes,), (order,)
            in_flight.extend(zip(start(earlier), *fields))  # noqa: B905
            launch = in_flight[-1]
            is_crowded = len(in_flight) > MAX_LAUNCHES or total_bytes - in_flight[0][4] > MAX_BYTES
            order.add_to_submitted_events(launch[0])
    except Exception:
        # dpnp may not have been told of the kernel.
        if not process.forked:
            with contextlib.suppress(DeviceError):
                wait_for_queue(queue)
        raise
    except BaseException:
        # The same, in one call, which a second interrupt cannot cut short.
        if not process.forked:
            queue.wait()
        raise
    if process.exiting_thread is not None:
        _retire(launch, 0, 0)
    elif is_crowded:
        _retire(launch, MAX_LAUNCHES, MAX_BYTES)


def _retire(newest: Launch, max_launches: float, max_bytes: float) -> None:
    """Let go of the finished launches up to `newest`, waiting for those past the limits.

    The limits count back from `newest`, so other threads' later launches cannot prolong the wait.
    """
    while True:
        try:
            oldest = in_flight[0]
        except IndexError:
            return
        event, _, _, serial_number, total_bytes, _ = oldest
        if serial_number > newest[3]:
            return
        failed = None
        try:
            if newest[3] - serial_number >= max_launches or newest[4] - total_bytes > max_bytes:
                interop.wait_or_raise(event)
            elif event.execution_status != _COMPLETE:
                return
        except (RuntimeError, ValueError) as error:
            # Left in flight, it would fail every later call, on other devices too.
            failed = error
            _lost.append(oldest)
        with _lock:
            if in_flight and in_flight[0] is oldest:
                in_flight.popleft()
        if failed:
            raise failure(oldest[1], failed) from failed
        if oldest is newest:
            return


def release(wait: bool = False) -> None:
    """Let go of what has finished. With `wait`, that is everything submitted so far."""
    try:
        newest = in_flight[-1]
    except IndexError:
        return
    _retire(newest, 0 if wait else math.inf, math.inf)


def busy_queues() -> list[dpctl.SyclQueue]:
    """The queues that have launches in flight."""
    with _lock:
        return [launch[1] for launch in in_flight]


def _drain() -> None:
    if not process.forked:
        with process.first_use, _lock:
            process.begin_exit()
        release(wait=True)


process.at_exit.append(_drain)
