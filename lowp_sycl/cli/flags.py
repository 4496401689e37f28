"""The flags that several commands share. Like parser.py, this imports nothing slow."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable

from lowp_sycl._text import as_pattern
from lowp_sycl.errors import LowpValueError

DEFAULT_SLOWDOWN = 1.5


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


count = _integer_in(1, 1 << 30)


def _ratio(text: str) -> float:
    if not float(text) > 1:
        raise argparse.ArgumentTypeError(f"{text} is not a ratio above 1")
    return float(text)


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
        "--backend",
        action="append",
        default=[],
        metavar="NAME",
        help="whose kernels to run: lowp_sycl (the default), torch, torch:xpu, dpnp, ggml:NAME or "
        "FILE.py; repeat it to compare",
    )
    text = "libggml's folder (default: $LOWP_SYCL_GGML)"
    parser.add_argument("--ggml-library", metavar="PATH", help=text)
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


def add_timing(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--log2-elements",
        type=_integer_in(12, 28),
        default=24,
        metavar="N",
        help="time arrays of 2^N elements (default: %(default)s)",
    )
    parser.add_argument(
        "--slowdown",
        type=_ratio,
        default=DEFAULT_SLOWDOWN,
        metavar="RATIO",
        help="a case this many times slower than its baseline fails (default: %(default)s)",
    )


def add_exhaustive(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--exhaustive", action="store_true", help="add every input of 16 bits or fewer"
    )


def add_against(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--against", metavar="DEVICE|ggml", help="compare with another device, or ggml"
    )


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-b", "--device", help="a filter string, or part of a device's name")


def add_imatrix(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--imatrix", metavar="FILE", help="an importance matrix, as llama-imatrix writes it")
    for verb, which in ("include", "only for"), ("exclude", "for all but"):
        text = f"use the importance matrix {which} the tensors whose names hold TEXT; repeatable"
        add(f"--{verb}-weights", metavar="TEXT", action="append", default=[], help=text)
