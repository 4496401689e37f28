"""Launches the kernels of the scaled, MX and nvfp4 formats.

Where the elements of a scale are adjacent and fit the cache, one fused kernel does everything.
Otherwise there are three: extremes, scales, codes.
"""

from __future__ import annotations

from lowp_sycl.dtypes.formats import UINT8, UINT32
from lowp_sycl.ops import rows
from lowp_sycl.ops.geometry import CPU_SHARE, LAUNCH_ELEMENTS, extent, item_count
from lowp_sycl.ops.operand import Operand, new_operand
from lowp_sycl.quant import packing
from lowp_sycl.quant.grid import LANES, Grid, Tile, ceil_div, grid_of, team_group
from lowp_sycl.quant.layout import Layout
from lowp_sycl.quant.parts import Buffer, at, parts, read_tiles
from lowp_sycl.quant.scheme import Scheme
from lowp_sycl.runtime.context import Context

#: The longest run of the fused kernel: 256 KiB of float32, which an L2 cache holds.
FUSED_RUN_ELEMENTS = 1 << 16
#: CPU: short runs are batched up to this size, so that a batch and the next one stay in L1.
BATCH_ELEMENTS = 1 << 11
#: GPU: the spans of a run that each item of a fused team takes, until the team fills a group.
FUSED_SPANS = 2
#: The spans for an item of the extremes kernel: below each other, or along a run.
COLUMN_STEPS = 32
RUN_STEPS = {"cpu": CPU_SHARE // LANES["cpu"], "gpu": 16}


def _grid(layout: Layout) -> Grid:
    return grid_of(layout.shape, layout.axis, layout.block_size)


def _tiles(grid: Grid, x: Operand) -> list[Tile]:
    return [tile for first, part in parts(x) for tile in grid.tiles(first, part.size)]


def _is_byte_aligned(tiles: list[Tile], width: int) -> bool:
    """Whether every span starts on a byte, so that no two items share one."""
    group = packing.codes_per_group(width)
    return all(
        tile.first % group == 0
        and (tile.rows == 1 or tile.columns % group == 0)
        and (tile.by_column or tile.block == tile.columns or tile.block % group == 0)
        for tile in tiles
    )


def _items(context: Context, tile: Tile) -> int:
    """The items of a launch whose kernel uses for_each_scaled_span."""
    if tile.by_column or context.shape == "cpu":
        return item_count(context, tile.rows, tile.columns, LANES["gpu"])
    return item_count(context, tile.runs, tile.block, LANES["gpu"])


def _can_fuse(layout: Layout, grid: Grid, x: Operand) -> bool:
    if grid.by_column or grid.block > FUSED_RUN_ELEMENTS:
        return False
    if grid.columns * grid.period != layout.size:
        return False
    fixed_block = layout.format.block_size
    if fixed_block and (grid.block != fixed_block or grid.columns % fixed_block):
        return False
    tiles = _tiles(grid, x)
    whole_runs = all(grid.starts_run(tile.first) for tile in tiles)
    return whole_runs and _is_byte_aligned(tiles, layout.element.width)


def _fuse(context: Context, grid: Grid, scheme: Scheme, data: Operand, x: Operand) -> None:
    tag = context.element(x.dtype)
    name = f"quant_fused_{scheme.family}_{scheme.codec}_{tag}_{context.shape}"
    for tile, values in read_tiles(context, grid, x):
        if context.shape == "cpu":
            share = min(max(BATCH_ELEMENTS // tile.block, 1), 16)
            repeats = ceil_div(CPU_SHARE, share * tile.block)
            items = ceil_div(tile.runs, share * repeats)
        else:
            spans = FUSED_SPANS if scheme.family == "scaled" else 1
            share = tile.team(context, name, LANES["gpu"] * spans)
            repeats = ceil_div(tile.block, share * LANES["gpu"])
            items = tile.runs * share
        context.launch(
            name,
            items,
            *(*tile.arguments, share, repeats),
            *(at(data, tile.first * scheme.element.width // 8), values),
            *scheme.arguments(tile.first_scale),
            group=team_group(context, name),
        )


def _choose_scales(context: Context, grid: Grid, scheme: Scheme, x: Operand) -> None:
    count = scheme.scale.size
    extremes = new_operand(context, (1 if scheme.symmetric else 2, count), UINT32)
    rows.fill(context, extremes, 0)
    above, below = extremes, at(extremes, extremes.size - count)
    name = f"quant_extremes_{context.element(x.dtype)}_{context.shape}"
    for tile, values in read_tiles(context, grid, x):
        steps = COLUMN_STEPS if tile.by_column else RUN_STEPS[context.shape]
        team = tile.team(context, name, LANES["gpu"] * steps)
        context.launch(
            name,
            tile.walkers(LANES[context.shape], team, steps),
            *(*tile.arguments, team, steps),
            *(at(above, tile.first_scale), at(below, tile.first_scale), values, scheme.symmetric),
            group=team_group(context, name),
        )
    for first in range(0, count, LAUNCH_ELEMENTS):
        size = min(count - first, LAUNCH_ELEMENTS)
        context.launch(
            f"quant_scales_{scheme.codec}_{context.shape}",
            item_count(context, 1, size, LANES["gpu"]),
            *(extent(1, size), at(above, first), at(below, first), *scheme.arguments(first)),
        )


def encode(context: Context, layout: Layout, scheme: Scheme, data: Operand, x: Operand) -> None:
    """Write the codes of `x` under the scales that `scheme` already holds."""
    if layout.size == 0:
        return
    grid, width = _grid(layout), layout.element.width
    unpacked = not _is_byte_aligned(_tiles(grid, x), width)
    codes = new_operand(context, (x.size,), UINT8) if unpacked else data
    for tile, values in read_tiles(context, grid, x):
        context.launch(
            f"quant_encode_{scheme.codec}_{context.element(x.dtype)}_{context.shape}",
            _items(context, tile),
            *tile.arguments,
            *(at(codes, tile.first if unpacked else tile.first * width // 8), values),
            *scheme.arguments(tile.first_scale, unpacked),
        )
    if unpacked:
        packing.pack(context, data, codes, width)


def choose_tensor_scale(context: Context, scheme: Scheme, x: Operand) -> None:
    """Write nvfp4's second scale, from the largest magnitude in `x`."""
    if scheme.tensor_scale is not None:
        whole = Scheme("nvfp4_tensor", scheme.element, scheme.tensor_scale)
        _choose_scales(context, grid_of(x.shape, None), whole, x)


def quantize(context: Context, layout: Layout, scheme: Scheme, data: Operand, x: Operand) -> None:
    """Write the scales of `x`, and its codes, under the tensor scale that `scheme` may hold."""
    grid = _grid(layout) if layout.size else grid_of(x.shape, None)
    if layout.size and _can_fuse(layout, grid, x):
        _fuse(context, grid, scheme, data, x)
    else:
        _choose_scales(context, grid, scheme, x)
        encode(context, layout, scheme, data, x)


def decode(
    context: Context, layout: Layout, scheme: Scheme, data: Operand, out: Operand, first: int = 0
) -> None:
    """Fill `out` with the values from C-order index `first` on."""
    width = layout.element.width
    buffer = Buffer(context, out.dtype)
    for start, part in parts(out):
        start += first
        dense = part if part.is_dense else buffer.like(part)
        tiles = list(_grid(layout).tiles(start, part.size))
        aligned = _is_byte_aligned(tiles, width)
        codes = None if aligned else packing.unpacked(context, data, width, start, part.size)
        for tile in tiles:
            context.launch(
                f"quant_decode_{scheme.codec}_{context.element(out.dtype)}_{context.shape}",
                _items(context, tile),
                *tile.arguments,
                at(codes, tile.first - start) if codes else at(data, tile.first * width // 8),
                at(dense, tile.first - start),
                *scheme.arguments(tile.first_scale, not aligned),
            )
        if dense is not part:
            rows.copy(context, part, dense)
