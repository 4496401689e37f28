"""Parses the command line, and turns errors into one line and an exit status."""

from __future__ import annotations

import argparse
import importlib
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence

import lowp_sycl
from lowp_sycl.cli import commands
from lowp_sycl.cli.text import for_terminal
from lowp_sycl.errors import LowpError

UNUSABLE = 2


def _parser(command: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lowp-sycl", description=lowp_sycl.__doc__)
    parser.add_argument("--version", action="version", version=lowp_sycl.__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    # A command with a module of its own name does not wait for the others' imports.
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    for name in sorted(names, key=lambda name: name != command):
        importlib.import_module(f"{commands.__name__}.{name}").register(subparsers)
        if command in subparsers.choices:
            break
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status 0 is success, 1 a failed comparison, 2 a wrong call or unusable input."""
    words = sys.argv[1:] if argv is None else argv
    try:
        arguments = _parser(next(iter(words), None)).parse_args(words)
        status: int = arguments.run(arguments)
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
