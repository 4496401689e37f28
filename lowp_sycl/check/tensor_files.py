"""The user's own tensors, from .npy and .safetensors files, cut into parts that stay mapped."""

from __future__ import annotations

import re
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from lowp_sycl.check.rounding import Tensor, round_once, widen
from lowp_sycl.check.samples import Source
from lowp_sycl.dtypes.formats import DTYPES, FLOAT64, DType
from lowp_sycl.errors import LowpValueError
from lowp_sycl.models.mapped import leading_bytes
from lowp_sycl.models.safetensors.file import open_safetensors

#: Judging takes some 100 bytes for each element.
PART_ELEMENTS = 1 << 21


@dataclass(frozen=True)
class Part:
    """Whole rows of a tensor, or a run of a row that is longer than a part."""

    #: What names it in a case.
    variables: dict[str, Any]
    dtype: DType
    values: Tensor

    @property
    def own_type(self) -> tuple[DType, ...]:
        """Its type, if ops take that."""
        return (self.dtype,) if self.dtype.computes else ()

    def source(self, dtype: DType) -> Source:
        """Its values, rounded once to `dtype`."""
        return lambda _: round_once(widen(self.values.copy()), dtype.numpy)


def _parts(name: str, x: Tensor, dtype: DType) -> Iterator[Part]:
    # These characters would end a case's name early in a filter.
    name = re.sub(
        r"[(),%]|[^ -~\w]", lambda c: urllib.parse.quote(c[0], errors="backslashreplace"), name
    )
    rows = x.reshape(-1, x.shape[-1] if x.ndim else 1)
    height = max(PART_ELEMENTS // rows.shape[1], 1)
    pieces = [
        rows[row : row + height, column : column + PART_ELEMENTS]
        for row in range(0, rows.shape[0], height)
        for column in range(0, rows.shape[1], PART_ELEMENTS)
    ]
    for k, piece in enumerate(pieces):
        variables = {"input": name, **({"part": k} if len(pieces) > 1 else {})}
        yield Part(variables, dtype, piece)


def _tensors(path: Path) -> Iterator[tuple[str, Tensor | None]]:
    """Each tensor by name; None for one that NumPy has no view of."""
    start = b"" if path.is_dir() else leading_bytes(path)
    if start.startswith(b"\x93NUMPY"):
        try:
            yield path.stem, np.asarray(np.load(path, mmap_mode="r"))
        # NumPy reads the header with Python's own parser, and lets its errors through.
        except (ValueError, EOFError, TypeError, OverflowError, SyntaxError, TokenError) as error:
            raise LowpValueError(f"--input: {path} is no array of numbers ({error})") from error
    elif path.is_dir() or path.suffix == ".json" or start[8:9] == b"{":
        for name, stored in open_safetensors(path).tensors.items():
            dtype = DTYPES.get(stored.type)
            plain = dtype is not None and stored.data.size == stored.size * dtype.itemsize
            yield (
                name,
                stored.data.view(dtype.numpy).reshape(stored.shape) if dtype and plain else None,
            )
    else:
        raise LowpValueError(
            f"--input: {path} is neither a .npy nor a .safetensors file; write one with numpy.save"
        )


def read_parts(path: Path) -> tuple[list[Part], list[str]]:
    """The parts of the file's floating-point tensors, and the names of its other tensors."""
    parts, left_out = list[Part](), []
    for name, x in _tensors(path):
        dtype = None if x is None else DTYPES.get(x.dtype.name)
        if x is not None and x.size and dtype and (dtype.computes or dtype is FLOAT64):
            parts += _parts(name, x, dtype)
        else:
            left_out.append(name)
    if not parts:
        raise LowpValueError(
            f"--input: {path} holds no floating-point values. A .npy file does not record bfloat16 "
            "or fp8, so save those as float32, or in a .safetensors file"
        )
    return parts, left_out
