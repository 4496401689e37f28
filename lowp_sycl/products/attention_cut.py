"""Cuts attention into launches that are bounded in time and memory, for any of its kernels.

include/lowp/attention/problem.hpp defines query blocks, tasks and the sections of split-KV.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from lowp_sycl._constants import CONSTANTS
from lowp_sycl.ops.operand import ceil_div, even_ranges
from lowp_sycl.ops.plan import Plan
from lowp_sycl.ops.rows import GPU_LANES
from lowp_sycl.products import launch

#: The most memory for the partial results of split-KV. All launches of a call share it.
PARTIAL_BYTES = 1 << 26
#: The fewest keys of a section that only serves to fill the device. Longer sums than the most
#: would lose accuracy.
MIN_SECTION, MAX_SECTION = 256, 1 << 14
#: What turning a product into a weight costs, in multiplications. It counts for small heads.
_SCORE_PRODUCTS = 32


class Geometry(NamedTuple):
    """What one task of a kernel takes."""

    #: The most rows of a query block, the columns of the values, and the keys of a tile.
    rows: int
    columns: int
    tile: int
    #: The items of its work-group.
    items: int
    #: So many tasks fill the device.
    filling_tasks: int
    #: A launch may have this many times the usual multiplications.
    speed: int = 1
    #: For a kernel with register tiles: whether they are those for 512 bits.
    is_wide: bool | None = None


def cpu_geometry(plan: Plan, stem: str, value_size: int) -> Geometry:
    tasks = 2 * plan.context.caps.compute_units
    rows, keys = CONSTANTS["CpuQueryRows"], CONSTANTS["CpuKeys"]
    return Geometry(rows, value_size, keys, 1, tasks, is_wide=plan.context.has_512_bits)


def gpu_geometry(plan: Plan, stem: str, value_size: int) -> Geometry:
    items = min(plan.team_group(stem), CONSTANTS["GpuKeys"])
    columns = GPU_LANES * min(1 << (ceil_div(value_size, GPU_LANES) - 1).bit_length(), items)
    return Geometry(CONSTANTS["GpuQueryRows"], columns, items, items, 2 * launch.FULL_CARD // items)


def matrix_columns(value_size: int) -> int:
    """Those of a task on the matrix units. There are modules for these two counts."""
    return 64 if value_size <= 64 else 128


def matrix_geometry(plan: Plan, stem: str, value_size: int) -> Geometry:
    """Each item has a row, and a work-group has a sub-group for each thread of a compute unit."""
    caps = plan.context.caps
    rows = CONSTANTS["XmxQueryTiles"] * caps.matrix_width
    columns = matrix_columns(value_size)
    return Geometry(rows, columns, CONSTANTS["XmxKeys"], rows, caps.compute_units, speed=2)


class Sizes(NamedTuple):
    sequences: int
    kv_heads: int
    #: The heads of queries for each head of keys.
    group: int
    queries: int
    key_size: int
    value_size: int
    capacity: int
    #: The capacity if there is none.
    window: int

    @property
    def head_rows(self) -> int:
        return self.group * self.queries

    @property
    def partial_size(self) -> int:
        """The float32 of a row's partial result: the means of its values, and a Totals."""
        return self.value_size + 4

    @property
    def heads(self) -> range:
        """Those of the keys, through all sequences."""
        return range(self.sequences * self.kv_heads)


class Cut(NamedTuple):
    """Some query blocks, which are finished before the next ones start."""

    block_rows: int
    blocks: range
    #: With more than one, the tasks leave partial results, which a last launch combines.
    sections: int
    #: For each launch of the kernel: its sections, and its number of tasks.
    launches: list[tuple[range, int]]


def cuts(sizes: Sizes, geometry: Geometry, heads: range) -> Iterator[Cut]:
    """For these heads. A launch has a bounded number of multiplications, whatever the lengths are.
    It takes as many whole blocks as fit, which may span heads, or else some sections of one."""
    head_rows, tile = sizes.head_rows, geometry.tile
    rows, parts = min(geometry.rows, head_rows), ceil_div(sizes.value_size, geometry.columns)
    # The most keys that a block sees: each of its later queries moves the window on by one.
    keys = min(sizes.capacity, sizes.window + ceil_div(rows - 1, sizes.group))
    tiles = ceil_div(keys, tile)
    partials = PARTIAL_BYTES // (4 * sizes.partial_size)
    fewest_sections = ceil_div(tiles, MAX_SECTION // tile)
    # Each part of the columns computes the scores again. A GPU's task pays for rows that it lacks.
    row_products = parts * (sizes.key_size + _SCORE_PRODUCTS) + sizes.value_size
    paid_rows = geometry.rows if geometry.items > 1 else min(rows, partials // fewest_sections) or 1
    products = launch.LAUNCH_PRODUCTS * geometry.speed
    launch_tiles = max(products // (paid_rows * row_products * tile), 1)
    fewest_sections = max(fewest_sections, ceil_div(tiles, launch_tiles))
    # The matrix units' kernel copies its queries, padded to 32 columns.
    most_rows = launch.LAUNCH_RESULTS // max(sizes.key_size, sizes.value_size, 32)
    if fewest_sections > 1:
        most_rows = min(most_rows, partials // fewest_sections)
    rows = max(min(rows, most_rows), 1)
    most_blocks = max(min(launch_tiles // tiles, most_rows // rows), 1)
    in_head = ceil_div(head_rows, rows)
    for blocks in even_ranges(range(heads.start * in_head, heads.stop * in_head), most_blocks):
        tasks = len(blocks) * parts
        to_fill = ceil_div(geometry.filling_tasks, tasks) * ceil_div(tiles, launch_tiles)
        to_fill = min(to_fill, keys // MIN_SECTION, partials // (len(blocks) * rows))
        sections = max(to_fill, fewest_sections)
        at_once = sections if tiles <= launch_tiles else launch_tiles // ceil_div(tiles, sections)
        launches = [(some, tasks * len(some)) for some in even_ranges(range(sections), at_once)]
        yield Cut(rows, blocks, sections, launches)
