"""The flags that test, perf, support and report share."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from error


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
    parser.add_argument(
        "-b", "--device", metavar="DEVICE", help="a filter string, or part of a device's name"
    )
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
