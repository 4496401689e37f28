"""Translate a SPIR-V module for one of the rig's backends.

    python -m rig.translate TARGET LLVM_PREFIX FOLDER < MODULE.spv

The driver runs this for a module that it does not find in FOLDER.
"""

from __future__ import annotations

import fcntl
import functools
import re
import sys
import zlib
from collections.abc import Callable
from pathlib import Path

from rig import built_ins, to_host, to_ptx
from rig.llvm import Llvm, TranslationError

TARGETS: dict[str, Callable[[Llvm, str], bytes]] = {
    "host": to_host.translate,
    "ptx": to_ptx.translate,
    "wide-ptx": functools.partial(to_ptx.translate, wide=True),
}


def translated(target: str, tools: Llvm, folder: Path, spirv: bytes) -> Path:
    """The translation's file, which is made if need be. backends/translation.hpp names it alike."""
    found = re.search(rb"__sycl_kernel_\w+", spirv)
    if not found:
        raise TranslationError("only lowp_sycl's modules run on the rig, not dpnp's or oneMKL's")
    entry = found[0].decode()
    path = folder / f"{entry}.{zlib.crc32(spirv)}"
    folder.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    # Another process may want the same module at the same time.
    with partial.open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            if not path.exists():
                partial.write_bytes(TARGETS[target](tools, built_ins.defined(tools.text_of(spirv))))
                partial.rename(path)
        except TranslationError as error:
            raise TranslationError(f"{entry}: {error}") from None
        finally:
            partial.unlink(missing_ok=True)
    return path


if __name__ == "__main__":
    target, prefix, folder = sys.argv[1:]
    try:
        translated(target, Llvm(Path(prefix)), Path(folder), sys.stdin.buffer.read())
    except TranslationError as error:
        sys.exit(f"rig: {error}")
