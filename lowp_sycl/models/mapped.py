"""Tensors as they lie in a mapped file, whatever its kind."""

from __future__ import annotations

import math
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from lowp_sycl.dtypes.formats import DTYPES
from lowp_sycl.errors import LowpValueError
from lowp_sycl.ops.rules import MAX_AXES

Bytes = npt.NDArray[np.uint8]
Floats = npt.NDArray[np.float32]

#: Every block size divides this.
LARGEST_BLOCK = 256
INCOMPLETE = "it is truncated or damaged, so fetch or convert it again"


@dataclass(frozen=True, eq=False)
class TensorInfo:
    """What a recipe knows of a tensor, in a file or in a live model."""

    name: str
    #: The name of a dtype or of a ggml format; for a type that is neither, the file's own name.
    type: str
    #: In NumPy's order, the reverse of ggml's.
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def holds_reals(self) -> bool:
        return self.type not in DTYPES or DTYPES[self.type].is_float

    @property
    def is_matrix(self) -> bool:
        """Or a stack of them."""
        return len(self.squeezed_shape) >= 2 and self.holds_reals

    @property
    def row_size(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def experts(self) -> int:
        """How many matrices are stacked in it, along the third axis from the end."""
        return self.shape[-3] if len(self.shape) > 2 else 1

    @property
    def squeezed_shape(self) -> tuple[int, ...]:
        """The shape as ggml counts it: without leading axes of 1, but with one axis at least."""
        shape = self.shape or (1,)
        while len(shape) > 1 and shape[0] == 1:
            shape = shape[1:]
        return shape


@dataclass(frozen=True, eq=False)
class FileTensor(TensorInfo):
    """A tensor's description, and its bytes in the file."""

    data: Bytes
    path: Path

    def __post_init__(self) -> None:
        if len(self.shape) > MAX_AXES:
            raise self.error(f"has {len(self.shape)} axes; the limit is {MAX_AXES}")

    @property
    def nbytes(self) -> int:
        return self.data.size

    def error(self, cause: str) -> LowpValueError:
        return LowpValueError(f"{self.path}: tensor '{self.name}' {cause}")

    def chunks(
        self, limit: int, importance: Floats | None = None, by_matrix: bool = False
    ) -> Iterator[Chunk]:
        """Runs of at most `limit` elements: whole rows, or whole blocks of a longer row.

        `importance` has a row for each expert. With it, a chunk stays within one expert, and no
        row is cut, since some quantizers then sum over the row. `by_matrix` asks for the same.
        """
        assert limit % LARGEST_BLOCK == 0
        size, row_size, first = self.size, self.row_size, 0
        matrix_size = size
        if importance is not None or by_matrix:
            limit, matrix_size = max(limit, row_size), math.prod(self.shape[-2:])
        while first < size:
            matrix, done = divmod(first, matrix_size)
            width = min(limit, row_size - first % row_size)
            rows = max(min(limit, matrix_size - done) // row_size, 1)
            own = None if importance is None else importance[matrix % len(importance)]
            yield self.chunk(first, (rows, width), own)
            first += rows * width

    def chunk(self, first: int, shape: tuple[int, int], importance: Floats | None = None) -> Chunk:
        start, stop = (k * self.data.size // self.size for k in (first, first + math.prod(shape)))
        return Chunk(self, first, shape, self.data[start:stop], importance)


@dataclass(frozen=True, eq=False)
class MatrixView(FileTensor):
    """A matrix that lies within a file's tensor, such as one expert's, or a transposed one.
    `data` is a stretch of the file of its size, which serves to read ahead."""

    #: Of any strides.
    elements: npt.NDArray[Any]

    def chunk(self, first: int, shape: tuple[int, int], importance: Floats | None = None) -> Chunk:
        row, column = divmod(first, self.row_size)
        part = self.elements[row : row + shape[0], column : column + shape[1]]
        data = np.ascontiguousarray(part).reshape(-1).view(np.uint8)
        return Chunk(self, first, shape, data, importance)


@dataclass(frozen=True, eq=False)
class Chunk:
    """As much of a tensor as is worked on at once."""

    tensor: FileTensor
    #: The C-order index of the first element in the tensor.
    first: int
    shape: tuple[int, int]
    data: Bytes
    #: Of each column.
    importance: Floats | None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def expert(self) -> int:
        """Of its first element."""
        return self.first // math.prod(self.tensor.shape[-2:]) % self.tensor.experts


Progress = Callable[[Chunk], None]
"""Called with each chunk when it is done."""


@dataclass(frozen=True, eq=False)
class Model:
    path: Path
    #: Every file that was read.
    files: list[Path]
    tensors: dict[str, FileTensor]
    #: Called on demand: decoding a vocabulary takes a while, and converting does not need it.
    read_metadata: Callable[[], Mapping[str, Any]]

    def shape_of(self, tensor: FileTensor) -> tuple[int, ...]:
        """The shape that the tensor has in the model."""
        return tensor.shape


def by_name(tensors: Iterable[FileTensor]) -> dict[str, FileTensor]:
    named: dict[str, FileTensor] = {}
    for tensor in tensors:
        first = named.setdefault(tensor.name, tensor)
        if first is not tensor:
            raise tensor.error(f"is there twice; the first is in {first.path}")
    return named


def leading_bytes(path: Path) -> bytes:
    """Enough of a file to tell its kind."""
    # Opening a pipe would wait for its writer, and it could not be mapped anyway.
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise LowpValueError(f"{path} is not a regular file; give the file itself")
    with open(path, "rb") as file:
        start = file.read(32)
    if start.startswith(b"version https://git-lfs"):
        raise LowpValueError(f"{path} is a Git LFS pointer, not the model; run `git lfs pull`")
    return start
