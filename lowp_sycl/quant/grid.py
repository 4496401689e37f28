"""Which scale each element has, and the tiles that tell a kernel so. tile.hpp is the other half."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from lowp_sycl.ops.operand import Shape, ceil_div
from lowp_sycl.ops.plan import Arguments, Plan
from lowp_sycl.ops.rows import extent

#: The elements that share a scale: so many along one axis, or (rows, columns) of the last two.
BlockSize = int | tuple[int, int]


class Tile(NamedTuple):
    """A lowp::quant::Tile, with the C-order indices of its first element and its first scale."""

    first: int
    first_scale: int
    rows: int
    columns: int
    block: int
    period: int
    by_column: bool
    height: int = 1

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def runs(self) -> int:
        return self.rows * ceil_div(self.columns, self.block)

    @property
    def arguments(self) -> Arguments:
        grouping = self.by_column << 63 | self.period << 32 | self.block
        size = extent(self.rows, self.columns)
        return {"extent": size, "grouping": grouping, "height": self.height}

    def team(self, plan: Plan, stem: str, elements: int) -> int:
        """The items that share a run, so that each gets about this many of its elements."""
        if self.by_column or plan.is_cpu:
            return 1
        wanted = ceil_div(self.block, elements)
        return min(1 << (wanted - 1).bit_length(), plan.team_group(stem))

    def walkers(self, lanes: int, team: int, steps: int) -> int:
        """The items of a launch whose kernel uses lowp::quant::Walk."""
        if self.by_column:
            blocks = ceil_div(self.rows, self.period) * ceil_div(self.period, self.block)
            return blocks * ceil_div(self.block, steps) * ceil_div(self.columns, lanes)
        return self.runs * ceil_div(self.block, team * lanes * steps) * team


class Grid(NamedTuple):
    """A whole array as a matrix, with the fields of a Tile but of any size."""

    columns: int
    block: int
    period: int
    by_column: bool
    height: int = 1

    def starts_run(self, index: int) -> bool:
        return not self.by_column and index % self.columns % self.block == 0

    def tiles(self, first: int, count: int) -> Iterator[Tile]:
        """Cut a range of elements so that each tile starts a block, or lies inside one."""
        end, tall = first + count, self.block if self.by_column else self.height
        while first < end:
            row, column = divmod(first, self.columns)
            periods, phase = divmod(row, self.period)
            rows, columns = (end - first) // self.columns, self.columns
            if column or not rows:
                rows, columns = 1, min(end - first, self.columns - column)
            elif phase:
                rows = min(rows, self.period - phase)
            scale_row = phase
            if self.by_column or tall > 1:
                if phase % tall:
                    rows = min(rows, -phase % tall)
                scale_row = periods * ceil_div(self.period, tall) + phase // tall
            if self.by_column:
                scale, block = scale_row * self.columns + column, min(self.block, rows)
            else:
                if column % self.block:
                    columns = min(columns, -column % self.block)
                scale = scale_row * ceil_div(self.columns, self.block) + column // self.block
                block = min(self.block, columns)
            period, height = min(self.period, rows), min(self.height, rows)
            yield Tile(first, scale, rows, columns, block, period, self.by_column, height)
            first += rows * columns


def around(shape: Shape, axis: int) -> tuple[int, int, int]:
    """The sizes before, of and after `axis`."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def grid_of(shape: Shape, axis: int | None, block_size: BlockSize | None = None) -> Grid:
    """The grid of an array that is not empty. It is a single row wherever that is possible."""
    if isinstance(block_size, tuple):
        height, width = map(min, block_size, shape[-2:])
        if height > 1:
            return Grid(shape[-1], width, shape[-2], False, height)
        axis, block_size = len(shape) - 1, width
    size = math.prod(shape)
    if axis is None or (block_size is None and shape[axis] == 1):
        return Grid(size, size, 1, False)
    outer, length, inner = around(shape, axis)
    if block_size is None:
        if outer == 1 and inner > 1:
            return Grid(size, inner, 1, False)
        return Grid(length, outer, outer, True) if inner == 1 else Grid(inner, inner, length, False)
    block = min(block_size, length)
    if inner > 1:
        return Grid(inner, block, length, True)
    return Grid(size, block, 1, False) if length % block == 0 else Grid(length, block, outer, False)


def matrix_grid(shape: Shape, axis: int | None, block_size: BlockSize | None) -> Grid | None:
    """The grid of an array that is not empty, with the array's own rows, if there is such a one."""
    (height, columns), rows = shape[-2:], math.prod(shape[:-1])
    if isinstance(block_size, tuple):
        tall = min(block_size[0], height)
        return Grid(columns, min(block_size[1], columns), height if tall > 1 else rows, False, tall)
    if axis is None:
        return Grid(columns, columns, 1, False)
    block = block_size and min(block_size, shape[axis])
    if axis == len(shape) - 1:
        return Grid(columns, block, rows, False) if block else Grid(columns, rows, rows, True)
    if axis == len(shape) - 2:
        return (
            Grid(columns, block, height, True) if block else Grid(columns, columns, height, False)
        )
    if block or math.prod(shape[:axis]) > 1:
        return None
    return Grid(columns, columns, rows, False, rows // shape[axis])
