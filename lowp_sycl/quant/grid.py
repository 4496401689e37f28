"""Which scale each element has, and the tiles that tell a kernel so. tile.hpp is the other half."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from lowp_sycl.ops.geometry import extent
from lowp_sycl.ops.operand import Shape
from lowp_sycl.runtime.context import Context

#: lowp::quant::kLanes for each launch shape.
LANES = {"cpu": 16, "gpu": 8}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Tile(NamedTuple):
    """A lowp::quant::Tile, with the C-order indices of its first element and its first scale."""

    first: int
    first_scale: int
    rows: int
    columns: int
    block: int
    period: int
    by_column: bool

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def runs(self) -> int:
        return self.rows * ceil_div(self.columns, self.block)

    @property
    def arguments(self) -> tuple[int, int]:
        return extent(
            self.rows, self.columns
        ), self.by_column << 63 | self.period << 32 | self.block

    def team(self, context: Context, kernel: str, elements: int) -> int:
        """The items that share a run, so that each gets about this many of its elements."""
        if self.by_column or context.shape == "cpu":
            return 1
        wanted = ceil_div(self.block, elements)
        return min(1 << (wanted - 1).bit_length(), team_group(context, kernel))

    def walkers(self, lanes: int, team: int, steps: int) -> int:
        """The items of a launch whose kernel uses lowp::quant::Walk."""
        if self.by_column:
            blocks = ceil_div(self.rows, self.period) * ceil_div(self.period, self.block)
            return blocks * ceil_div(self.block, steps) * ceil_div(self.columns, lanes)
        return self.runs * ceil_div(self.block, team * lanes * steps) * team


def team_group(context: Context, kernel: str) -> int:
    """The work-group size for a kernel with teams, which is at most lowp::quant::kMaxGroup."""
    return min(context.group_for(kernel), 512)


class Grid(NamedTuple):
    """A whole array as a matrix, with the fields of a Tile but of any size."""

    columns: int
    block: int
    period: int
    by_column: bool

    def starts_run(self, index: int) -> bool:
        return not self.by_column and index % self.columns % self.block == 0

    def tiles(self, first: int, count: int) -> Iterator[Tile]:
        """Cut a range of elements so that each tile starts a block, or lies inside one."""
        end = first + count
        while first < end:
            row, column = divmod(first, self.columns)
            periods, phase = divmod(row, self.period)
            rows, columns = (end - first) // self.columns, self.columns
            if column or not rows:
                rows, columns = 1, min(end - first, self.columns - column)
            elif phase:
                rows = min(rows, self.period - phase)
            if self.by_column:
                if phase % self.block:
                    rows = min(rows, -phase % self.block)
                scale_row = periods * ceil_div(self.period, self.block) + phase // self.block
                scale, block = scale_row * self.columns + column, min(self.block, rows)
            else:
                if column % self.block:
                    columns = min(columns, -column % self.block)
                scale = phase * ceil_div(self.columns, self.block) + column // self.block
                block = min(self.block, columns)
            yield Tile(first, scale, rows, columns, block, min(self.period, rows), self.by_column)
            first += rows * columns


def around(shape: Shape, axis: int) -> tuple[int, int, int]:
    """The sizes before, of and after `axis`."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def grid_of(shape: Shape, axis: int | None, block_size: int | None = None) -> Grid:
    """The grid of an array that is not empty. It is a single row wherever that is possible."""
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
