"""Text for messages, and text from users: made safe to show, or read as a pattern."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable

from lowp_sycl.errors import LowpValueError


def listed(names: Iterable[str], most: int = 4) -> str:
    """The first few, and how many more there are."""
    every = list(names)
    return ", ".join(every[:most]) + f" and {len(every) - most:,} more" * (len(every) > most)


def counted(number: int, noun: str = "tensor") -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def for_terminal(text: object) -> str:
    """`text` on one line, with control characters written as escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def for_csv(text: object) -> str:
    """`text` as a cell that a spreadsheet does not run as a formula."""
    cell = for_terminal(text)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def as_pattern(text: str, option: str, flags: int = 0) -> re.Pattern[str]:
    """`option` is what the error calls it."""
    with warnings.catch_warnings():
        # Python only warns of [[:digit:]], which ggml's tools know, and then reads it otherwise.
        warnings.simplefilter("error", FutureWarning)
        try:
            return re.compile(text, flags)
        except (re.error, FutureWarning, OverflowError, RecursionError) as error:
            raise LowpValueError(
                f"{option} has a bad regular expression: {error}; the syntax is Python's"
            ) from error
