"""Chooses each scale from several trials, by the weighted sum of its values' squared errors.

A trial stretches the extremes of a scale's values, and takes the scale that those would get.
quant_search.cpp is the other half.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from lowp_sycl.dtypes.formats import FLOAT32
from lowp_sycl.ops.cast import as_dense_float32
from lowp_sycl.ops.operand import Operand, ceil_div
from lowp_sycl.ops.plan import Arguments, Plan
from lowp_sycl.ops.rows import CPU_LANES, task_items
from lowp_sycl.quant.format import SIGNED, Layout, Options
from lowp_sycl.quant.grid import around, grid_of
from lowp_sycl.quant.scaled import launch

#: The most values that one item sums, and the most sums and trial roundings of one launch.
_PART_VALUES, _LAUNCH_SUMS, _LAUNCH_ROUNDINGS = 1 << 12, 1 << 20, 1 << 28
#: Among more values than this the largest is an outlier, which it pays to clip harder.
_SHORT_BLOCK = 256


def _stretches(scheme: launch.Scheme, is_long: bool) -> npt.NDArray[np.float32]:
    """The factors for the extremes above zero, and those for the ones below. The first trial
    stands for plain rounding's scale, so that wins a tie. The count is a multiple of a CPU's
    lanes."""
    is_narrow = scheme.element.width == 4
    least = (0.4 if is_long else 0.66) if is_narrow else 0.8
    if scheme.zero_point is not None:
        steps = np.linspace(1, least, 8)
        return np.array([np.repeat(steps, 8), np.tile(steps, 8)], np.float32)
    if scheme.scaling == "mx":
        others = np.resize([2, 0.5], 15)
    elif scheme.scaling == "nvfp4":
        others = np.geomspace(0.75, 1.75, 15)
    elif scheme.element.is_float:
        others = np.geomspace(least, 1.75, 31)
    else:
        # A signed scale differs from the plain one even without a stretch.
        others = np.array([1, *np.geomspace(least, 1.25, 30)])
    return np.array([[1, *others]] * 2, np.float32)


class _Boxes(NamedTuple):
    """The values as a stack of matrices, and the boxes in those that share a scale."""

    rows: int
    columns: int
    height: int
    width: int


def _boxes(layout: Layout) -> _Boxes:
    if isinstance(layout.block_size, tuple):
        (rows, columns), (height, width) = layout.shape[-2:], layout.block_size
        return _Boxes(rows, columns, min(height, rows), min(width, columns))
    if layout.axis is None:
        return _Boxes(1, layout.size, 1, layout.size)
    outer, length, inner = around(layout.shape, layout.axis)
    if layout.block_size is None:
        return _Boxes(outer, length * inner, outer, inner)
    block = min(layout.block_size, length)
    return _Boxes(outer, length, 1, block) if inner == 1 else _Boxes(length, inner, block, 1)


def choose_scales(
    plan: Plan, layout: Layout, scheme: launch.Scheme, x: Operand, importance: Operand
) -> None:
    """`importance` has one row, or one for each matrix of `x`. Symmetric integers try signed
    scales too."""
    grid, count = grid_of(layout.shape, layout.axis, layout.block_size), scheme.scale.size
    plain = scheme
    if scheme.scaling == "scaled" and scheme.codec == "integer" and scheme.zero_point is None:
        plain = scheme._replace(options=Options())
        scheme = scheme._replace(options=Options(scale_mode=SIGNED))
    launch.choose_scales(plan, grid, plain, x)
    above, below = launch.find_extremes(plan, grid, count, scheme.is_one_sided, x)
    values, boxes = as_dense_float32(plan, x, "searched values"), _boxes(layout)
    box_size = boxes.height * boxes.width
    stretches = _stretches(scheme, box_size > _SHORT_BLOCK)
    trials, parts = stretches.shape[1], ceil_div(box_size, _PART_VALUES)
    shared: Arguments = scheme.arguments(0) | {"above": above, "below": below, "parts": parts}
    shared |= {"stretches": plan.table(stretches), "trials": trials}
    step = max(min(_LAUNCH_SUMS // parts, _LAUNCH_ROUNDINGS // box_size) // trials, 1)
    errors = plan.temporary((min(step, count), parts, trials), FLOAT32, "trials' errors")
    for first in range(0, count, step):
        scales = min(step, count - first)
        tasks = scales * parts * trials // (CPU_LANES if plan.is_cpu else 1)
        plan.launch(
            f"quant_try_{scheme.codec}",
            task_items(plan, tasks, CPU_LANES * box_size // parts),
            first=first,
            count=scales,
            errors=errors,
            **shared,
            x=values,
            **boxes._asdict(),
            importance=importance,
            row_size=layout.shape[-1],
            matrix_size=layout.size // importance.shape[0],
        )
        plan.launch(
            f"quant_pick_{scheme.codec}",
            task_items(plan, scales, parts * trials),
            first=first,
            count=scales,
            errors=errors,
            **shared,
        )
