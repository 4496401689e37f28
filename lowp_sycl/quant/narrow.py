"""Tiles whose runs or rows are so short that an item's lanes would be mostly empty.

Such a tile is a stack of matrices, with a scale for each column of each. To reduce it, it is turned
so that its long side lies along the lanes. To encode or decode it, each element gets its own copy
of its scale. Both go through temporaries, so these arrays are worked on in parts.
"""

from __future__ import annotations

from lowp_sycl.ops import staging
from lowp_sycl.ops.operand import Operand
from lowp_sycl.ops.plan import Plan
from lowp_sycl.ops.rows import CPU_LANES, CPU_SHARE, GPU_LANES
from lowp_sycl.quant.grid import Grid, Tile

#: Few enough that a part and its temporaries stay in the cache.
_PART_ELEMENTS = 1 << 20


def _width(plan: Plan, grid: Grid | Tile) -> int | None:
    """The adjacent elements that a kernel would take at once, if they are too few."""
    width = grid.columns if grid.by_column else grid.block
    # A CPU takes a ragged end one element at a time, which costs as much as many whole spans.
    is_short = width < (2 * CPU_LANES if plan.is_cpu else GPU_LANES)
    return width if is_short and width != CPU_LANES and grid.height == 1 else None


def part_limit(plan: Plan, grid: Grid, size: int) -> int | None:
    """The most elements in a part, or None if the grid is not narrow."""
    width = _width(plan, grid)
    if not (width and size >= CPU_SHARE):
        return None
    # Parts should end where a block does, and on a whole byte of codes.
    unit = 4 * width * (grid.block if grid.by_column and grid.block < grid.period else 1)
    limit = min(_PART_ELEMENTS, staging.STAGED_ELEMENTS)
    return limit // unit * unit or limit


def _as_stack(plan: Plan, tile: Tile) -> tuple[int, int, int] | None:
    """The matrices, their rows and their columns, if the tile is narrow and has that form."""
    if not (_width(plan, tile) and CPU_SHARE <= tile.size <= _PART_ELEMENTS):
        return None
    if tile.by_column:
        is_even = tile.rows % tile.block == 0 and tile.period % tile.block == 0
        return (tile.rows // tile.block, tile.block, tile.columns) if is_even else None
    is_even = tile.columns % tile.block == 0 and tile.rows == tile.period
    return (tile.runs, tile.block, 1) if is_even else None


def _dense(plan: Plan, x: Operand, name: str) -> Operand:
    return staging.densified(plan, x, f"narrow {name}")


def turned(plan: Plan, tile: Tile, *arrays: Operand) -> tuple[Tile, list[Operand]]:
    """A tile with the same scales for the same elements, which are in another order, and each of
    the dense `arrays` in that order. A tile that is not narrow comes back as it is."""
    stack = _as_stack(plan, tile)
    if stack is None:
        return tile, list(arrays)
    count, rows, columns = stack
    if rows < 4 * CPU_LANES:
        shape, strides = (rows, count, columns), (columns, rows * columns, 1)
        tile = tile._replace(
            rows=rows, columns=count * columns, block=rows, period=rows, by_column=True
        )
    else:
        shape, strides = (count, columns, rows), (rows * columns, 1, columns)
        tile = tile._replace(rows=1, columns=tile.size, block=rows, period=1, by_column=False)
    return tile, [_dense(plan, x.view(shape, strides), str(k)) for k, x in enumerate(arrays)]


def flattened(plan: Plan, tile: Tile) -> Tile:
    """The tile that `spread` gives."""
    return Tile(tile.first, 0, 1, tile.size, 1, 1, True) if _as_stack(plan, tile) else tile


def spread(plan: Plan, tile: Tile, *scales: Operand | None) -> tuple[Tile, list[Operand | None]]:
    """One row with a scale for each of the tile's elements, and each of `scales` for that row. A
    tile that is not narrow comes back as it is."""
    stack = _as_stack(plan, tile)
    if stack is None:
        return tile, list(scales)
    strides = stack[2], 0, 1
    return flattened(plan, tile), [
        x and _dense(plan, x.view(stack, strides, tile.first_scale), f"scale {k}")
        for k, x in enumerate(scales)
    ]
