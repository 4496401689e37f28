"""What the commands that work through a model share: progress, signals, and their wording."""

from __future__ import annotations

import argparse
import contextlib
import shutil
import signal
import sys
import time
from collections.abc import Iterable, Iterator

from lowp_sycl.cli.text import for_terminal
from lowp_sycl.models.convert import Progress
from lowp_sycl.models.plan import Step, fallbacks
from lowp_sycl.models.stored import Chunk, Stored

_REDRAW_SECONDS = 0.1
_CLEAR_LINE = "\r\x1b[K"


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-b", "--device", help="a filter string, or part of a device's name")


def notice(text: str) -> None:
    print(f"note: {for_terminal(text)}", file=sys.stderr)


def mebibytes(nbytes: int) -> str:
    return f"{nbytes / (1 << 20):,.2f} MiB"


def count(number: int, noun: str = "tensor") -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some_names(tensors: list[Stored]) -> str:
    more = f" and {len(tensors) - 1:,} more" if len(tensors) > 1 else ""
    return for_terminal(tensors[0].name) + more


def fallback_lines(steps: Iterable[Step]) -> Iterator[str]:
    for (wanted, got), tensors in fallbacks(steps).items():
        rows = ", ".join(map(str, sorted({tensor.row_size for tensor in tensors})))
        yield (
            f"fallback: {wanted} -> {got} for {count(len(tensors))} with rows of {rows} "
            f"({some_names(tensors)})"
        )


@contextlib.contextmanager
def stoppable() -> Iterator[None]:
    """Makes `kill` and a closed terminal unwind as Ctrl-C does, so that they clean up too."""
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) is signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    # Python ignores the signal for a file past `ulimit -f`, and reports the failed write. But the
    # driver's compiler installs a handler for it that prints a crash report.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGXFSZ])
    try:
        yield
    finally:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


@contextlib.contextmanager
def progress_line(tensors: Iterable[Stored]) -> Iterator[Progress]:
    """One line on a terminal, which is gone afterwards. A log gets nothing."""
    if not sys.stderr.isatty():
        yield lambda chunk: None
        return
    total, done, due = sum(tensor.size for tensor in tensors), 0, 0.0

    def advance(chunk: Chunk) -> None:
        nonlocal done, due
        done += chunk.size
        if time.monotonic() >= due:
            due = time.monotonic() + _REDRAW_SECONDS
            line = f"{done / total:4.0%} {for_terminal(chunk.tensor.name)}"
            width = shutil.get_terminal_size().columns - 1
            print(_CLEAR_LINE + line[:width], end="", file=sys.stderr, flush=True)

    try:
        yield advance
    finally:
        print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
