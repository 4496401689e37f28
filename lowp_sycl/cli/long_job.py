"""What the commands that work through a model share: progress, signals, and their wording."""

from __future__ import annotations

import argparse
import contextlib
import shutil
import signal
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from lowp_sycl.cli.text import for_terminal
from lowp_sycl.errors import LowpValueError
from lowp_sycl.models.gguf.imatrix import Imatrix, read_imatrix
from lowp_sycl.models.mapped import Chunk, FileTensor, Model, Progress
from lowp_sycl.models.read_ahead import reading_ahead
from lowp_sycl.models.recipe import FileStep, Override, fallbacks
from lowp_sycl.models.rules.mixtures import kind_of

_REDRAW_SECONDS = 0.1
_CLEAR_LINE = "\r\x1b[K"


def imatrix_of(arguments: argparse.Namespace, model: Model) -> Imatrix:
    include, exclude = arguments.include_weights, arguments.exclude_weights
    if include and exclude:
        raise LowpValueError("--include-weights and --exclude-weights do not go together; pass one")
    if arguments.imatrix is None:
        if include or exclude:
            raise LowpValueError("--include-weights and --exclude-weights need --imatrix FILE")
        return Imatrix()
    imatrix = read_imatrix(arguments.imatrix)
    if imatrix.entries.keys().isdisjoint(model.tensors):
        raise LowpValueError(
            f"{imatrix.path} is for tensors such as '{next(iter(imatrix.entries))}', and "
            f"{model.path} has none of them; give the GGUF that the matrix was made from"
        )
    return imatrix.selected(include, exclude)


def inputs_of(model: Model, imatrix: Imatrix) -> list[Path]:
    """The files that an output must not replace."""
    return [*model.files, *([Path(imatrix.path)] if imatrix.path else [])]


def importance_notices(imatrix: Imatrix, matrices: list[FileTensor]) -> list[str]:
    """This checks every entry, so it comes before anything is written."""
    notices = []
    if zeros := imatrix.check(matrices):
        notices.append(
            f"importance that is all zero is taken as ones, as for an unused expert, in "
            f"{some_names(zeros)}"
        )
    measurable = (t for t in matrices if kind_of(t.name) not in ("token_embd", "output"))
    if imatrix.path and (without := [t for t in measurable if not imatrix.has(t)]):
        notices.append(f"no importance is used for {some_names(without)}")
    return notices


def unused_overrides(overrides: Iterable[Override], steps: Iterable[FileStep]) -> list[str]:
    used = {step.override for step in steps}
    return [f"{o.option} applies to no tensor" for o in overrides if o not in used]


def notice(text: str) -> None:
    print(f"note: {for_terminal(text)}", file=sys.stderr)


def mebibytes(nbytes: int) -> str:
    return f"{nbytes / (1 << 20):,.2f} MiB"


def count(number: int, noun: str = "tensor") -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some_names(tensors: list[FileTensor]) -> str:
    more = f" and {len(tensors) - 1:,} more" if len(tensors) > 1 else ""
    return for_terminal(tensors[0].name) + more


def fallback_lines(steps: Iterable[FileStep]) -> Iterator[str]:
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
def progress_line(verb: str) -> Iterator[Callable[..., None]]:
    """Gives a function that takes the share that is done, and perhaps a name. A terminal gets one
    line, which is gone afterwards."""
    due, is_shown = 0.0, sys.stderr.isatty()

    def show(share: float, name: str = "") -> None:
        nonlocal due
        if is_shown and time.monotonic() >= due:
            due = time.monotonic() + _REDRAW_SECONDS
            line, width = (
                f"{verb}{share:4.0%} {for_terminal(name)}",
                shutil.get_terminal_size().columns,
            )
            print(_CLEAR_LINE + line[: width - 1], end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if is_shown:
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def working_through(tensors: Collection[FileTensor], verb: str = "") -> Iterator[Progress]:
    """Reads the tensors ahead, and shows the progress."""
    total, done = sum(tensor.size for tensor in tensors), 0

    def advance(chunk: Chunk) -> None:
        nonlocal done
        read_on(chunk)
        done += chunk.size
        show(done / total, chunk.tensor.name)

    with reading_ahead(tensors) as read_on, progress_line(verb) as show:
        yield advance
