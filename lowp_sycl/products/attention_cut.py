"""Cuts attention into launches that are bounded in time and memory, for any of its kernels.

include/lowp/attention/problem.hpp defines query blocks, tasks and the sections of split-KV.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from lowp_sycl.ops.operand import ceil_div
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


class Cut(NamedTuple):
    """Some query blocks, which are finished before the next ones start."""

    block_rows: int
    blocks: range
    #: With more than one, the tasks leave partial results, which a last launch combines.
    sections: int
    #: For each launch of the kernel: its sections, and its number of tasks.
    launches: list[tuple[range, int]]


def _ranges(total: int, most: int) -> list[range]:
    """The fewest that cover `total`, of nearly equal lengths."""
    step = ceil_div(total, ceil_div(total, most))
    return [range(first, min(first + step, total)) for first in range(0, total, step)]


def cuts(sizes: Sizes, geometry: Geometry) -> Iterator[Cut]:
    """A launch has at most LAUNCH_PRODUCTS multiplications, whatever the lengths are. It takes as
    many whole blocks as fit, which may span heads and sequences, or else some sections of one."""
    head_rows, tile = sizes.group * sizes.queries, geometry.tile
    rows, parts = min(geometry.rows, head_rows), ceil_div(sizes.value_size, geometry.columns)
    # The most keys that a block sees: each of its later queries moves the window on by one.
    keys = min(sizes.capacity, sizes.window + ceil_div(rows - 1, sizes.group))
    tiles = ceil_div(keys, tile)
    # Each part of the columns computes the scores again, and a task pays for rows that it lacks.
    row_products = parts * (sizes.key_size + _SCORE_PRODUCTS) + sizes.value_size
    launch_tiles = max(launch.LAUNCH_PRODUCTS // (geometry.rows * row_products * tile), 1)
    fewest_sections = ceil_div(tiles, min(MAX_SECTION // tile, launch_tiles))
    # A row's partial result is its values and two more float32.
    partials = PARTIAL_BYTES // (4 * (sizes.value_size + 2))
    most_rows = launch.LAUNCH_RESULTS // sizes.value_size
    if fewest_sections > 1:
        most_rows = min(most_rows, partials // fewest_sections)
    rows = max(min(rows, most_rows), 1)
    most_blocks = max(min(launch_tiles // tiles, most_rows // rows), 1)
    for blocks in _ranges(
        sizes.sequences * sizes.kv_heads * ceil_div(head_rows, rows), most_blocks
    ):
        tasks = len(blocks) * parts
        to_fill = ceil_div(geometry.filling_tasks, tasks) * ceil_div(tiles, launch_tiles)
        to_fill = min(to_fill, keys // MIN_SECTION, partials // (len(blocks) * rows))
        sections = max(to_fill, fewest_sections)
        at_once = sections if tiles <= launch_tiles else launch_tiles // ceil_div(tiles, sections)
        launches = [(some, tasks * len(some)) for some in _ranges(sections, at_once)]
        yield Cut(rows, blocks, sections, launches)
