"""Tells how far a job is: in a terminal, a notebook or a log, or to the caller's function."""

from __future__ import annotations

import contextlib
import shutil
import sys
import time
from collections.abc import Callable, Iterator

from lowp_sycl._text import for_terminal
from lowp_sycl.errors import LowpTypeError

#: Called with the stage, such as "calibrating", and the share of it that is done.
Report = Callable[[str, float], object]
REDRAW_SECONDS, LOG_SECONDS = 0.1, 15.0


class _Display:
    """A terminal or a notebook gets one line, which is gone afterwards. A log gets a new line now
    and then."""

    def __init__(self) -> None:
        self._start, self._width = time.monotonic(), 0
        is_notebook = type(sys.stderr).__module__.startswith(
            ("ipykernel", "google.colab", "marimo")
        )
        self._redraws = is_notebook or sys.stderr.isatty()
        self._due = self._start + (0 if self._redraws else LOG_SECONDS)

    def __call__(self, stage: str, share: float) -> None:
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + (REDRAW_SECONDS if self._redraws else LOG_SECONDS)
        minutes, seconds = divmod(int(now - self._start), 60)
        line = f"{minutes}:{seconds:02} {for_terminal(stage)} {share:.0%}"
        if self._redraws:
            self._draw(line[: shutil.get_terminal_size().columns - 1])
        else:
            print(line, file=sys.stderr, flush=True)

    def _draw(self, line: str) -> None:
        # Notebooks know the carriage return, but no escape that clears a line.
        print(f"\r{line:{self._width}}", end="" if line else "\r", file=sys.stderr, flush=True)
        self._width = len(line)

    def close(self) -> None:
        if self._width:
            self._draw("")


@contextlib.contextmanager
def reporting(progress: bool | Report | None) -> Iterator[Report]:
    if progress is True:
        with contextlib.closing(_Display()) as display:
            yield display
    elif callable(progress):
        yield progress
    elif progress in (None, False):
        yield lambda stage, share: None
    else:
        raise LowpTypeError("progress must be True, or a function of the stage and the share done")
