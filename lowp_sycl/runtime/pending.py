"""Keeps a launch's arguments alive until its kernel has finished with them."""

from __future__ import annotations

import atexit
import threading
from collections import deque

import dpctl

from lowp_sycl.runtime import process

#: Past this many launches in flight the host waits, so that dropped temporaries cannot pile up.
LIMIT = 128

_COMPLETE = dpctl.event_status_type.complete
_launches: deque[tuple[dpctl.SyclEvent, object]] = deque()
_releasing = threading.Lock()


def hold(event: dpctl.SyclEvent, arguments: object) -> None:
    _launches.append((event, arguments))
    release(wait_above=LIMIT)


def release(wait_above: int = LIMIT) -> None:
    """Drop finished launches, oldest first, waiting while more than `wait_above` are left."""
    if not _releasing.acquire(blocking=wait_above == 0):
        return
    try:
        while _launches:
            event = _launches[0][0]
            if len(_launches) > wait_above:
                event.wait()
            elif event.execution_status != _COMPLETE:
                break
            _launches.popleft()
    finally:
        _releasing.release()


@atexit.register
def _drain() -> None:
    if not process.forked:
        release(wait_above=0)
