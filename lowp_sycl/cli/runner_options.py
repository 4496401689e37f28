"""The flags that test, perf, support and report share."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable

from lowp_sycl.cli.long_job import add_device
from lowp_sycl.cli.text import as_pattern
from lowp_sycl.errors import LowpValueError


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return as_pattern(text, repr(text))
    except LowpValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _integer_in(low: int, high: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not from {low} to {high}")
        return int(text)

    return integer


def add_selection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--ops",
        action="append",
        metavar="OPS",
        help="op names or whole case names, separated by commas",
    )
    add_device(parser)
    parser.add_argument(
        "-p",
        "--params",
        type=_pattern,
        metavar="REGEX",
        help="only the cases whose variables match, such as type=f16",
    )
    parser.add_argument(
        "--seed",
        type=_integer_in(0, 2**53),
        help="of the inputs (default: 0, or that of the baseline)",
    )


def add_size(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--log2-elements",
        type=_integer_in(12, 28),
        default=24,
        metavar="N",
        help="time arrays of 2^N elements (default: %(default)s)",
    )
