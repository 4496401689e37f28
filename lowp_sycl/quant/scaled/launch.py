"""Launches the kernels of the formats whose codes and scales are separate arrays.

Where the elements of a scale are adjacent and fit the cache, one kernel quantizes each such run.
Otherwise, and for stochastic rounding, there are three: extremes, scales, codes.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from lowp_sycl._constants import CONSTANTS, ENUMS
from lowp_sycl.dtypes.formats import BFLOAT16, UINT8, UINT32, DType
from lowp_sycl.errors import LowpValueError
from lowp_sycl.ops import staging
from lowp_sycl.ops.cast import seed_of
from lowp_sycl.ops.operand import Operand, ceil_div
from lowp_sycl.ops.plan import Arguments, Plan
from lowp_sycl.ops.rows import CPU_LANES, CPU_SHARE, GPU_LANES, extent, item_count
from lowp_sycl.quant import narrow
from lowp_sycl.quant.format import SIGNED, Layout, Options, Reader
from lowp_sycl.quant.grid import Grid, Tile, grid_of, matrix_grid
from lowp_sycl.quant.scaled import packing
from lowp_sycl.runtime.modules import manifest

#: A reader counts the elements of its matrix in 32 bits.
MAX_READ_ELEMENTS = (1 << 32) - (1 << 16)
#: The longest run for the one kernel: 256 KiB of float32, which an L2 cache holds.
LONGEST_RUN = 1 << 16
#: CPU: short runs are batched up to this size, so that a batch and the next one stay in L1.
BATCH_ELEMENTS = 1 << 11
#: GPU: the spans that an item codes under the same scales. A run that fills a group gives it more.
CODING_STEPS = CONSTANTS["GpuRunSteps"]
#: The spans for an item of the extremes kernel: below each other, or along a run in each shape.
COLUMN_STEPS, CPU_RUN_STEPS, GPU_RUN_STEPS = 32, CPU_SHARE // CPU_LANES, 16
#: The codes that a GPU multiplies as packed integers, by codec and width.
_DIGIT_ORDERS = {("integer", 8): "natural", ("integer", 4): "evens_first", ("float", 4): "pairs_1"}


class Scheme(NamedTuple):
    """What a kernel builds its lowp::quant::Scheme from."""

    scaling: str
    element: DType
    scale: Operand
    zero_point: Operand | None = None
    tensor_scale: Operand | None = None
    options: Options = Options()

    @property
    def codec(self) -> str:
        """Its part of a kernel's name."""
        return "float" if self.element.is_float else "integer"

    @property
    def is_one_sided(self) -> bool:
        """Whether a scale depends only on the largest magnitude, and not on its sign."""
        return self.options.symmetric and self.options.scale_mode != SIGNED

    def arguments(self, first_scale: int, unpacked: bool = False) -> Arguments:
        """LOWP_SCHEME_ARGUMENTS. With `unpacked`, each code takes a byte."""
        word = ENUMS["Scaling"].index(self.scaling)
        mode = self.options.scale_mode
        word |= 1 << 9 if mode == SIGNED else ENUMS["ScaleMode"].index(mode) << 2
        word |= (self.zero_point is not None) << 4 | self.is_one_sided << 5 | unpacked << 6
        word |= (self.scale.dtype.itemsize == 2) << 7 | (self.scale.dtype is BFLOAT16) << 8
        extra = self.zero_point.at(first_scale) if self.zero_point else self.tensor_scale
        return {
            "scales": self.scale.at(first_scale),
            "extra": extra or self.scale,
            "element": self.element.word,
            "options": word,
        }


def _grid(layout: Layout) -> Grid:
    return grid_of(layout.shape, layout.axis, layout.block_size)


def _tiles(plan: Plan, grid: Grid, x: Operand) -> list[Tile]:
    parts = staging.part_sizes(x, narrow.part_limit(plan, grid, x.size))
    return [tile for first, size in parts for tile in grid.tiles(first, size)]


def _read_tiles(plan: Plan, grid: Grid, x: Operand) -> Iterator[tuple[Tile, Operand]]:
    """Each of `_tiles`, with its elements, dense."""
    limit = narrow.part_limit(plan, grid, x.size)
    for first, (part,) in staging.in_parts(plan, [], [x], limit=limit):
        for tile in grid.tiles(first, part.size):
            yield tile, part.at(tile.first - first)


def _spread(plan: Plan, tile: Tile, scheme: Scheme) -> tuple[Tile, Scheme]:
    tile, (scale, zero_point) = narrow.spread(plan, tile, scheme.scale, scheme.zero_point)
    return tile, scheme._replace(scale=scale or scheme.scale, zero_point=zero_point)


def _is_byte_aligned(tiles: list[Tile], width: int) -> bool:
    """Whether every span starts on a byte, so that no two items share one."""
    group = packing.codes_per_group(width)
    return all(
        tile.first % group == 0
        and (tile.rows == 1 or tile.columns % group == 0)
        and (tile.by_column or tile.block == tile.columns or tile.block % group == 0)
        for tile in tiles
    )


def _launch_coding(plan: Plan, stem: str, tile: Tile, **arguments: Any) -> None:
    """For a kernel that uses for_each_scaled_span."""
    team = tile.team(plan, stem, GPU_LANES * CODING_STEPS)
    items = tile.walkers(GPU_LANES, team, CODING_STEPS)
    if plan.is_cpu:
        items = item_count(plan, tile.rows, tile.columns)
    plan.launch(stem, items, **tile.arguments, team=team, **arguments)


def _has_whole_runs(plan: Plan, layout: Layout, grid: Grid, width: int, x: Operand) -> bool:
    if grid.by_column or grid.block > LONGEST_RUN or grid.columns * grid.period != layout.size:
        return False
    if grid.height > 1 or (plan.is_cpu and narrow.part_limit(plan, grid, x.size)):
        return False
    fixed_block = layout.format.block_size
    if fixed_block and (grid.block != fixed_block or grid.columns % fixed_block):
        return False
    tiles = _tiles(plan, grid, x)
    return all(grid.starts_run(tile.first) for tile in tiles) and _is_byte_aligned(tiles, width)


def _quantize_runs(plan: Plan, grid: Grid, scheme: Scheme, data: Operand, x: Operand) -> None:
    stem = f"quant_runs_{scheme.scaling}_{scheme.codec}_{plan.context.element(x.dtype)}"
    for tile, values in _read_tiles(plan, grid, x):
        if plan.is_cpu:
            share = min(max(BATCH_ELEMENTS // tile.block, 1), CPU_LANES)
            repeats = ceil_div(CPU_SHARE, share * tile.block)
            items = ceil_div(tile.runs, share * repeats)
        else:
            share, repeats = tile.team(plan, stem, GPU_LANES * CODING_STEPS), 1
            items = tile.runs * share
        plan.launch(
            stem,
            items,
            **tile.arguments,
            share=share,
            repeats=repeats,
            data=data.at(tile.first * scheme.element.width // 8),
            x=values,
            **scheme.arguments(tile.first_scale),
            group=plan.team_group(stem),
        )


def find_extremes(
    plan: Plan, grid: Grid, count: int, symmetric: bool, x: Operand
) -> tuple[Operand, Operand]:
    """The fields of lowp::quant::Extremes for each of `count` scales."""
    extremes = plan.temporary((1 if symmetric else 2, count), UINT32)
    staging.fill(plan, extremes, 0)
    above, below = extremes.view((count,)), extremes.view((count,), skip=extremes.size - count)
    stem = f"quant_extremes_{plan.context.element(x.dtype)}"
    lanes, run_steps = (CPU_LANES, CPU_RUN_STEPS) if plan.is_cpu else (GPU_LANES, GPU_RUN_STEPS)
    for tile, values in _read_tiles(plan, grid, x):
        tile, (values,) = narrow.turned(plan, tile, values)
        steps = COLUMN_STEPS if tile.by_column else run_steps
        team = tile.team(plan, stem, lanes * steps)
        plan.launch(
            stem,
            tile.walkers(lanes, team, steps),
            **tile.arguments,
            team=team,
            steps=steps,
            above=above.at(tile.first_scale),
            below=below.at(tile.first_scale),
            x=values,
            symmetric=symmetric,
            group=plan.team_group(stem),
        )
    return above, below


def choose_scales(plan: Plan, grid: Grid, scheme: Scheme, x: Operand) -> None:
    above, below = find_extremes(plan, grid, scheme.scale.size, scheme.is_one_sided, x)
    for first, size in staging.part_sizes(above):
        plan.launch(
            f"quant_scales_{scheme.codec}",
            item_count(plan, 1, size),
            extent=extent(1, size),
            above=above.at(first),
            below=below.at(first),
            **scheme.arguments(first),
        )


def encode(plan: Plan, layout: Layout, scheme: Scheme, data: Operand, x: Operand) -> None:
    """Write the codes of `x` under the scales that `scheme` already holds."""
    if layout.size == 0:
        return
    grid, width = _grid(layout), scheme.element.width
    tiles = [narrow.flattened(plan, tile) for tile in _tiles(plan, grid, x)]
    unpacked = not _is_byte_aligned(tiles, width)
    codes = plan.temporary((x.size,), UINT8) if unpacked else data
    seed = seed_of(plan)
    for tile, values in _read_tiles(plan, grid, x):
        tile, scales = _spread(plan, tile, scheme)
        stem = f"quant_encode_{scheme.codec}_{plan.context.element(x.dtype)}"
        noise: Arguments = {}
        if scheme.options.stochastic:
            stem = f"quant_stochastic_{scheme.codec}"
            noise = {"x_type": x.dtype.word, "first": tile.first}
            noise |= {"seed": seed, "seed_in_memory": isinstance(seed, Operand)}
        _launch_coding(
            plan,
            stem,
            tile,
            data=codes.at(tile.first if unpacked else tile.first * width // 8),
            x=values,
            **scales.arguments(tile.first_scale, unpacked),
            **noise,
        )
    if unpacked:
        packing.pack(plan, data, codes, width)


def quantize(plan: Plan, layout: Layout, scheme: Scheme, data: Operand, x: Operand) -> None:
    """Write the scales of `x`, and its codes, under the tensor scale that `scheme` may hold."""
    grid = _grid(layout) if layout.size else grid_of(x.shape, None)
    at_once = layout.size and not scheme.options.stochastic
    if scheme.options.scale_mode == SIGNED:
        at_once = at_once and (plan.is_cpu or bool(CONSTANTS["GpuRunsSigned"]))
    if at_once and _has_whole_runs(plan, layout, grid, scheme.element.width, x):
        _quantize_runs(plan, grid, scheme, data, x)
    else:
        choose_scales(plan, grid, scheme, x)
        encode(plan, layout, scheme, data, x)


def decode(
    plan: Plan, layout: Layout, scheme: Scheme, data: Operand, out: Operand, first: int
) -> None:
    """Fill `out` with the values from C-order index `first` on."""
    if out.size == 0:
        return
    grid, width = _grid(layout), scheme.element.width
    limit = narrow.part_limit(plan, grid, out.size)
    for start, (part,) in staging.in_parts(plan, [out], [], limit=limit):
        start += first
        tiles = list(grid.tiles(start, part.size))
        aligned = _is_byte_aligned([narrow.flattened(plan, tile) for tile in tiles], width)
        codes = None if aligned else packing.unpacked(plan, data, width, start, part.size)
        for tile in tiles:
            tile, scales = _spread(plan, tile, scheme)
            _launch_coding(
                plan,
                f"quant_decode_{scheme.codec}_{plan.context.element(out.dtype)}",
                tile,
                data=codes.at(tile.first - start) if codes else data.at(tile.first * width // 8),
                x=part.at(tile.first - start),
                **scales.arguments(tile.first_scale, not aligned),
            )


def widens_as_half(plan: Plan, dtype: DType) -> bool:
    """Whether a CPU's product may read `dtype` with lowp::linear::ByteByHalf."""
    suits = dtype.name in ("float8_e5m2", "float8_e4m3fn", "float8_e4m3fnuz")
    return suits and plan.is_cpu and plan.context.half_path == "native"


def reader(plan: Plan, layout: Layout, scheme: Scheme, data: Operand) -> Reader:
    if layout.size > MAX_READ_ELEMENTS:
        raise LowpValueError(
            f"w has {layout.size:,} weights, past the limit of {MAX_READ_ELEMENTS:,} for "
            f"{layout.format.name}; use slices of it, such as w[:{layout.shape[0] // 256 * 128}]"
        )
    grid = matrix_grid(layout.shape, layout.axis, layout.block_size)
    if grid is None:
        raise LowpValueError(
            f"w has blocks that run across its matrices ({layout}); quantize it along the last axis"
        )
    (tile,) = grid.tiles(0, layout.size)
    # linear_scaled.cpp says how the faster kernels are named. A GPU's read whole words.
    codes = "half" if widens_as_half(plan, scheme.element) else scheme.codec
    width = scheme.element.width
    suits = not tile.by_column and tile.columns % 32 == 0
    suits &= plan.is_cpu or plan.is_word_aligned(data)
    arguments = tile.arguments | scheme.arguments(0) | {"data": data}
    for run in 32, 16:
        tag = f"{codes}{width}_by{run}_{scheme.scaling}"
        is_built = f"linear_{tag}_{plan.context.launch_shape}" in manifest()
        if suits and tile.block % run == 0 and is_built:
            return Reader(scheme.codec, tag, arguments, _DIGIT_ORDERS.get((codes, width)), run)
    return Reader(scheme.codec, scheme.codec, arguments)
