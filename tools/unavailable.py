"""For checks that need a tool which a machine may lack. A missing one must never pass quietly."""

from __future__ import annotations

import os
import sys

#: CI sets this to a file, which collects the warnings for the end of its log.
_VARIABLE = "LOWP_SYCL_UNAVAILABLE"


class Unavailable(Exception):
    """The message says why the tool could not be had."""


def announce(consequence: str, cause: Unavailable) -> None:
    rule = "#" * 100
    banner = f"{rule}\n# WARNING: {consequence}\n# {cause}\n{rule}"
    print(banner, file=sys.stderr)
    if _VARIABLE in os.environ:
        with open(os.environ[_VARIABLE], "a") as file:
            print(banner, file=file)


def exit_status() -> int:
    """For a check that was announced as left out: a failure, unless the warning is collected."""
    return 0 if _VARIABLE in os.environ else 3
