"""Matrices whose columns are stored in another order, as GPTQ stores them to group them by
importance. Stored column j is column order[j] of the values."""

from __future__ import annotations

from lowp_sycl.ops import staging
from lowp_sycl.ops.operand import Operand, Shape
from lowp_sycl.ops.plan import Plan
from lowp_sycl.ops.rows import task_items

_LAUNCH_ELEMENTS = 1 << 28


def _reorder(plan: Plan, out: Operand, x: Operand, order: Operand, is_inverse: bool) -> None:
    step = max(_LAUNCH_ELEMENTS // max(order.size, 1), 1) * max(order.size, 1)
    for first in range(0, x.size, step):
        size = min(step, x.size - first)
        plan.launch(
            "reorder_columns",
            task_items(plan, size, 1),
            size=size,
            columns=order.size,
            out=out.at(first),
            x=x.at(first),
            order=order,
            halves=x.dtype.itemsize // 2,
            is_inverse=is_inverse,
        )


def as_stored(plan: Plan, x: Operand, order: Operand) -> Operand:
    """A copy of `x` with its columns in the stored order."""
    out = plan.temporary(x.shape, x.dtype, "reordered")
    _reorder(plan, out, staging.densified(plan, x, "to reorder"), order, False)
    return out


def restore(plan: Plan, out: Operand, stored: Operand, order: Operand) -> None:
    """Fill `out` from the dense `stored`, with each column in its own place."""
    target = out if out.is_dense else plan.temporary(out.shape, out.dtype, "reordered")
    _reorder(plan, target, stored, order, True)
    if target is not out:
        staging.copy(plan, out, target)


def whole_rows(first: int, size: int, columns: int) -> tuple[int, Shape]:
    """The first index and the shape of the rows that hold these elements."""
    start = first - first % columns
    return start, (-((start - first - size) // columns), columns)
