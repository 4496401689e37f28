"""What the commands that run a long job share: its keywords, signals, and notices."""

from __future__ import annotations

import argparse
import contextlib
import signal
import sys
from collections.abc import Iterator
from typing import Any

from lowp_sycl._text import for_terminal


def keywords(arguments: argparse.Namespace, *printing: str) -> dict[str, Any]:
    """The command's flags, as its job takes them. Those of `printing` are the command's own."""
    own = "words", "command", "module", *printing
    return {name: x for name, x in vars(arguments).items() if name not in own} | {"progress": True}


def notice(text: str) -> None:
    print(f"note: {for_terminal(text)}", file=sys.stderr)


def mebibytes(nbytes: int) -> str:
    return f"{nbytes / (1 << 20):,.2f} MiB"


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
