"""LLVM's programs, and a module as the text of LLVM's IR."""

from __future__ import annotations

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

#: A value's type, in a regular expression.
TYPE = r"<\d+ x \w+>|ptr(?: addrspace\(\d\))?|\w+"


class TranslationError(Exception):
    """The message says what the module has that the rig cannot handle."""


def run(command: list[str | Path], data: bytes) -> bytes:
    done = subprocess.run(command, input=data, capture_output=True, check=False)
    if done.returncode:
        raise TranslationError(f"{Path(command[0]).name}: {done.stderr.decode()[:600]}")
    return done.stdout


@dataclass(frozen=True)
class Llvm:
    #: The environment "rig" of cmake/conda_env.py.
    prefix: Path

    def run(self, program: str, data: bytes, *flags: str) -> bytes:
        return run([self.prefix / "bin" / program, *flags, "-o", "-"], data)

    def text_of(self, spirv: bytes) -> str:
        """The module's IR, with no target and the default calling convention."""
        with tempfile.NamedTemporaryFile(suffix=".spv") as file:
            Path(file.name).write_bytes(spirv)
            bitcode = self.run("llvm-spirv-19", b"", "-r", "--spirv-target-env=SPV-IR", file.name)
        text = self.run("llvm-dis", bitcode).decode()
        return re.sub(r"^target .*\n|spir_func ", "", text, flags=re.MULTILINE)


def may_fuse(text: str) -> bool:
    """Whether the module lets a driver fuse a * b + c. The rig then does, as drivers do."""
    return "opencl.enable.FP_CONTRACT" in text


def lanes_of(kind: str) -> tuple[int, str]:
    """The number of lanes of a type, and the type of each."""
    vector = re.fullmatch(r"<(\d+) x (\w+)>", kind)
    return (int(vector[1]), vector[2]) if vector else (1, kind)


def in_names(kind: str) -> str:
    """A type as the names of intrinsics spell it, such as v4f32."""
    count, lane = lanes_of(kind)
    lane = {"float": "f32", "half": "f16"}.get(lane, lane)
    return f"v{count}{lane}" if kind.startswith("<") else lane
