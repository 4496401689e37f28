"""Where the build put the SPIR-V modules and the C++ headers."""

from __future__ import annotations

import functools
import io
import re
from pathlib import Path

from lowp_sycl._extras import imported
from lowp_sycl.errors import LowpValueError


@functools.cache
def built_dir() -> Path:
    beside = Path(__file__).parent / "_built"
    if beside.is_dir():
        return beside
    # Imported from a checkout: the built files are with the installed distribution.
    for distribution in imported("importlib.metadata").distributions(name="lowp_sycl"):
        installed = Path(str(distribution.locate_file("lowp_sycl/_built")))
        if installed.is_dir():
            return installed
    raise ImportError("lowp_sycl's kernels are not built: run `pip install .` in the checkout")


def get_include() -> str:
    """The folder to pass to `-I` for `#include <lowp/types.hpp>`."""
    return str(built_dir() / "include")


def read_table(name: str) -> list[tuple[str, list[str]]]:
    """The rows of a `.def` file that C++ includes too, as (macro without LOWP_, arguments)."""
    text = Path(get_include(), "lowp", name).read_text(encoding="utf-8")
    rows = re.findall(r"^LOWP_(\w+)\((.*)\)$", text, re.MULTILINE)
    return [(macro, [word.strip() for word in words.split(",")]) for macro, words in rows]


def encoding_of(start: bytes) -> str:
    """Of a user's text. Windows PowerShell's > writes UTF-16."""
    return "utf-16" if start[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"


def read_text(path: Path, max_bytes: int) -> str:
    """A user's text file, with line feeds for its ends of lines."""
    with open(path, "rb") as file:
        content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise LowpValueError(f"{path} is past the limit of {max_bytes >> 20} MiB")
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding_of(content)).read()
    except UnicodeDecodeError as error:
        raise LowpValueError(f"{path} is not UTF-8 text ({error}); save it as UTF-8") from error
