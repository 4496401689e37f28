"""The grids of iq1, iq2 and iq3, from the gguf package, and the tables that are made from them.

include/lowp/ggml/neighbours.hpp explains the table of neighbours.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from lowp_sycl._constants import CONSTANTS
from lowp_sycl._extras import require
from lowp_sycl.ops.operand import Operand, upload
from lowp_sycl.runtime.context import Context

_COUNT_BITS, _LANES = CONSTANTS["NeighbourCountBits"], CONSTANTS["NeighbourLanes"]
#: ggml takes the points at this many of the smallest distances as a pattern's neighbours.
_SHELLS = {"iq1_s": 3, "iq1_m": 3, "iq2_xxs": 2, "iq2_xs": 2, "iq2_s": 1, "iq3_xxs": 2, "iq3_s": 3}


def _grid(name: str) -> npt.NDArray[np.int8]:
    """A row of signed bytes for each code."""
    codec = getattr(require("gguf.quants"), name.upper())
    codec.init_grid()
    return np.asarray(codec.grid, np.int8).reshape(codec.grid_shape)


def _cached(
    context: Context, key: tuple[str, str], make: Callable[[], npt.NDArray[Any]]
) -> Operand:
    table: Operand | None = context.shared.tables.get(key)
    if table is None:
        table = context.shared.tables[key] = upload(context, make())
    return table


def points(context: Context, name: str) -> Operand:
    """What the kernels that read the format `name` take."""
    return _cached(context, (name, "points"), lambda: _grid(name))


def neighbours(context: Context, name: str) -> Operand:
    """What the kernels that write it take."""
    return _cached(
        context, (name, "neighbours"), lambda: _neighbour_table(_grid(name), _SHELLS[name])
    )


def _squared_distances(
    patterns: npt.NDArray[np.intp], levels: npt.NDArray[np.intp], base: int
) -> npt.NDArray[np.uint8]:
    """From each pattern to each point, as the sums for the two halves of a pattern."""
    half = levels.shape[1] // 2
    halves = patterns[: base**half, None, :half]
    low, high = (
        ((halves - part) ** 2).sum(axis=2).astype(np.uint8) for part in np.hsplit(levels, 2)
    )
    distances: npt.NDArray[np.uint8] = (high[:, None] + low).reshape(len(patterns), len(levels))
    return distances


def _neighbour_table(grid: npt.NDArray[np.int8], shells: int) -> npt.NDArray[np.uint32]:
    """A pattern's neighbours are the points of `grid` at its `shells` smallest distances,
    ordered by distance and then by code."""
    values, levels = np.unique(grid, return_inverse=True)
    levels, base, size = levels.reshape(grid.shape), len(values), grid.shape[1]
    patterns = np.arange(base**size)[:, None] // base ** np.arange(size) % base
    distances = _squared_distances(patterns, levels, base)

    reach = distances.min(axis=1, keepdims=True)
    on_grid = reach[:, 0] == 0
    for _ in range(shells - 1):
        # The subtraction wraps, which makes the distances within reach the largest.
        reach = reach + 1 + (distances - (reach + 1)).min(axis=1, keepdims=True)
    owners, codes = np.nonzero((distances <= reach) & ~on_grid[:, None])
    codes = codes[np.lexsort((distances[owners, codes], owners))]

    counts = np.bincount(owners, minlength=len(patterns))
    padded = counts + -counts % _LANES
    if padded.max() > CONSTANTS["MaxNeighbours"]:
        raise ImportError("the gguf package's grids are not ggml's; reinstall it")
    starts = np.cumsum(padded) - padded
    places = np.arange(padded.sum()) - starts.repeat(padded)
    picks = (np.cumsum(counts) - counts).repeat(padded) + np.minimum(
        places, counts.repeat(padded) - 1
    )
    nibbles = ((2 * levels + 1) << 4 * np.arange(size)).sum(axis=1)

    gap = np.zeros(-len(patterns) % _LANES, np.intp)
    indices = np.where(on_grid, distances.argmin(axis=1), len(patterns) + len(gap) + starts)
    entries = indices << _COUNT_BITS | counts
    return np.concatenate([entries, gap, nibbles[codes[picks]]]).astype(np.uint32)
