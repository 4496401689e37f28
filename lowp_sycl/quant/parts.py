"""Cuts an array of any strides into dense parts that follow each other in C order."""

from __future__ import annotations

from collections.abc import Iterator

from lowp_sycl.dtypes.formats import DType
from lowp_sycl.ops import rows
from lowp_sycl.ops.geometry import LAUNCH_ELEMENTS
from lowp_sycl.ops.operand import Operand, new_operand, split
from lowp_sycl.quant.grid import Grid, Tile
from lowp_sycl.runtime.context import Context

#: The most elements that go through a temporary at once. A multiple of every format's block.
STAGED_ELEMENTS = 1 << 21


def parts(x: Operand, staged: bool = False) -> list[tuple[int, Operand]]:
    """Views of `x`, each with the C-order index of its first element."""
    if x.size == 0:
        return []
    limit = LAUNCH_ELEMENTS if x.is_dense and not staged else STAGED_ELEMENTS
    return [(first, part) for first, (part,) in split([x], limit)]


class Buffer:
    """A temporary for one part after another. The queue runs their kernels in order."""

    def __init__(self, context: Context, dtype: DType) -> None:
        self._context, self._dtype = context, dtype
        self._memory: Operand | None = None

    def like(self, part: Operand) -> Operand:
        if self._memory is None or self._memory.size < part.size:
            self._memory = new_operand(self._context, (part.size,), self._dtype)
        return self._memory.view(part.shape)

    def dense(self, part: Operand) -> Operand:
        """`part` itself if it is dense, else a copy in this buffer."""
        if part.is_dense:
            return part
        copy = self.like(part)
        rows.copy(self._context, copy, part)
        return copy


def at(x: Operand, index: int) -> Operand:
    """The dense `x` from this C-order index on, as a kernel's argument."""
    return x.view((), (), index) if index else x


def read_tiles(context: Context, grid: Grid, x: Operand) -> Iterator[tuple[Tile, Operand]]:
    """Each tile of `x` with its dense elements, which last until the next is asked for."""
    buffer = Buffer(context, x.dtype)
    for first, part in parts(x):
        dense = buffer.dense(part)
        for tile in grid.tiles(first, part.size):
            yield tile, at(dense, tile.first - first)
