"""Runs a command, and turns errors into one line and an exit status."""

from __future__ import annotations

import io
import os
import signal
import sys
from collections.abc import Sequence

from lowp_sycl._extras import imported
from lowp_sycl._text import for_terminal
from lowp_sycl.errors import LowpError

UNUSABLE = 2


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status 0 is success, 1 a failed comparison, 2 a wrong call or unusable input."""
    words = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name from a file may have characters that the locale lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = imported("lowp_sycl.cli.parser").parse(list(words))
        status: int = imported(f"lowp_sycl.cli.commands.{arguments.module}").run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would flush, and fail again, at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (LowpError, OSError, MemoryError) as error:
        print(f"lowp-sycl: {for_terminal(error) or 'out of memory'}", file=sys.stderr)
        return UNUSABLE
    except KeyboardInterrupt as interrupt:
        print(f"lowp-sycl: {for_terminal(interrupt) or 'interrupted'}", file=sys.stderr)
        return 128 + signal.SIGINT
    return status
