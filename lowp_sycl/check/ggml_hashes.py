"""Hashes of libggml's results for the built-in cases, so that a machine without it can prove the
bytes too. `make ggml-hashes` writes the file."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from pathlib import Path

from lowp_sycl.check.judge import digest
from lowp_sycl.check.rounding import Tensor

PATH = Path(__file__).with_suffix(".json")
REFERENCE = "libggml's hash"


@functools.cache
def shipped() -> dict[str, list[str]]:
    """By the name of a case: the hashes of its inputs with seed 0, and of libggml's output."""
    hashes: dict[str, list[str]] = json.loads(PATH.read_bytes())
    return hashes


def problem(name: str, inputs: Sequence[Tensor], output: Tensor) -> str | None:
    """What is wrong with the output: empty if nothing is, and None if no hash is for these
    inputs."""
    of_inputs, theirs = shipped().get(name, (None, None))
    if of_inputs is None or of_inputs != digest(inputs):
        return None
    if (ours := digest([output])) == theirs:
        return ""
    return f"the output's hash is {ours}, and libggml's is {theirs}; --against ggml shows where"
