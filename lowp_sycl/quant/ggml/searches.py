"""What the kernels that search for a block's scale need, and how much one launch of them takes."""

from __future__ import annotations

from collections.abc import Iterable

from lowp_sycl.dtypes.formats import FLOAT32
from lowp_sycl.ops.operand import Operand, Shape, ceil_div
from lowp_sycl.ops.plan import Arguments, Plan
from lowp_sycl.ops.rows import CPU_SHARE

#: Values for each item in the CPU shape, where a search makes each at least 20 times dearer.
SEARCH_SHARE = 1 << 11
#: Instructions, over all items, in one launch in the GPU shape. A small laptop GPU needs about a
#: tenth of a second for them, and a display driver's watchdog allows 0.6 seconds or more.
GPU_LAUNCH_INSTRUCTIONS = 1 << 34
#: Bounds on a GPU's instructions for each value. With a grid, they are about the trials, times the
#: longest list of neighbours, times 10.
_INSTRUCTIONS = {"iq2_xs": 1 << 16, "iq2_xxs": 1 << 15}
_GRID_INSTRUCTIONS, _OTHER_INSTRUCTIONS = 1 << 14, 1 << 10

_ALL_ROWS = (1 << 32) - 1


def gpu_launch_values(name: str, has_grid: bool) -> int:
    usual = _GRID_INSTRUCTIONS if has_grid else _OTHER_INSTRUCTIONS
    return GPU_LAUNCH_INSTRUCTIONS // _INSTRUCTIONS.get(name, usual)


def row_squares(plan: Plan, shape: Shape, parts: Iterable[tuple[int, list[Operand]]]) -> Operand:
    """The sum of x^2 over each row, from dense `parts` that are whole rows or pieces of one."""
    sums, columns = plan.temporary(shape[:-1], FLOAT32), shape[-1]
    for first, (part,) in parts:
        length = min(columns, part.size)
        rows = part.size // length
        plan.launch(
            "ggml_row_squares",
            min(rows, ceil_div(part.size, CPU_SHARE)) if plan.is_cpu else rows,
            rows=rows,
            length=length,
            sums=sums.at(first // columns),
            x=part,
            element=part.dtype.word,
            goes_on=first % columns > 0,
        )
    return sums


def importance_arguments(
    importance: Operand, squares: Operand | None, shape: Shape, block_size: int, first: int
) -> Arguments:
    """The fields of lowp::ggml::SearchArguments from `importance` on, for a launch that starts at
    the C-order index `first`. `importance` has one row, or a row for each matrix."""
    columns = shape[-1]
    row, column = divmod(first, columns)
    by_expert = importance.shape[0] > 1
    expert, rows_before = divmod(row, shape[-2]) if by_expert else (0, 0)
    return {
        "importance": importance.at(expert * columns),
        "squares": squares.at(row) if squares else importance,
        "row_blocks": columns // block_size,
        "blocks_before": column // block_size,
        "expert_rows": shape[-2] if by_expert else _ALL_ROWS,
        "rows_before": rows_before,
    }
