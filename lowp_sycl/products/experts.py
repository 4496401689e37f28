"""The products of a mixture of experts: each pair of a token and an expert has its own matrix."""

from __future__ import annotations

from lowp_sycl._constants import CONSTANTS
from lowp_sycl.dtypes.formats import FLOAT32, UINT32
from lowp_sycl.ops.operand import Operand
from lowp_sycl.ops.plan import Plan
from lowp_sycl.products import launch, steps
from lowp_sycl.products.launch import Experts, Matrices
from lowp_sycl.products.weights import FloatWeights, Reading, Weights

_ROWS_OF_X = CONSTANTS["RowsOfX"]
#: The most pairs at once. The routing takes time in proportion to them, on few items.
_MAX_PAIRS = 1 << 13
#: With this many pairs for each expert, sorting them pays: one pass over a matrix then serves four.
_SORTED_FROM = 2


def _gathered(plan: Plan, x: Operand, rows: Operand, name: str) -> Operand:
    out = plan.temporary((rows.size, x.shape[1]), x.dtype, name)
    steps.copy_rows(plan, out, rows, x.shape[0], FloatWeights(x).for_rows(plan))
    return out


def _sorted(
    plan: Plan, reading: Reading, m: int, matrices: Matrices, experts: Experts, pairs_in_row: int
) -> None:
    """As `Routes` in indexed_rows.cpp has it."""
    out, x, bias = matrices
    pairs, k = out.shape[0], x.shape[1]
    batches = plan.temporary((pairs // _ROWS_OF_X + experts.matrices + 1,), UINT32, "batches")
    rows = plan.temporary((batches.size * _ROWS_OF_X,), UINT32, "slots' rows")
    slots = plan.temporary((pairs,), UINT32, "pairs' slots")
    plan.launch(
        "route_experts",
        experts.matrices + 1,
        experts=experts.chosen,
        pairs=pairs,
        expert_count=experts.matrices,
        pairs_in_row=pairs_in_row,
        batches=batches,
        rows=rows,
        slots=slots,
    )
    sums = plan.temporary((rows.size, m), FLOAT32, "sorted sums")
    in_slots = Matrices(sums, _gathered(plan, x, rows, "sorted x"), None)
    launch.launch(plan, reading, m, k, _ROWS_OF_X, in_slots, experts._replace(chosen=batches))
    steps.finish(plan, out, _gathered(plan, sums, slots, "sums"), None, bias)


def multiply(
    plan: Plan,
    out: Operand,
    x: Operand,
    weights: Weights,
    bias: Operand | None,
    chosen: Operand,
    stack: tuple[int, int],
) -> None:
    """`out` is (..., used, m), and `x` is (..., used, k) or (..., 1, k). `stack` is the number of
    experts, and for floats their stride. A result's bits do not depend on the route."""
    (m, k), used, count = weights.shape, out.shape[-2], stack[0]
    for_each_pair = x.broadcast_to((*out.shape[:-1], k))
    if not (out.size and k and count):
        nothing = FloatWeights(out.view((m, 0), (0, 1)))
        return launch.multiply(plan, out, for_each_pair, nothing, bias, [], True)
    launch.check_size(m, k)
    reading, pairs = weights.for_product(plan, [stack]), chosen.size
    is_sorted = pairs >= _SORTED_FROM * count
    rows = launch.readable(plan, x if is_sorted else for_each_pair)
    pairs_in_row = pairs // rows.shape[0]
    most = min(launch.LAUNCH_RESULTS // m, launch.LAUNCH_PRODUCTS // (m * k), _MAX_PAIRS)
    step = max(min(most, launch.LAUNCH_ACTIVATIONS // k) // used, 1) * used
    bias = bias and launch.bias_matrix(plan, bias, out)
    with launch.written_as_matrix(plan, out) as target:
        for start in range(0, pairs, step):
            stop = min(start + step, pairs)
            own_x = rows.sliced(0, start // pairs_in_row, stop // pairs_in_row)
            part = Matrices(
                target.sliced(0, start, stop), own_x, bias and bias.sliced(0, start, stop)
            )
            experts = Experts(chosen.at(start), count, 0 if weights.dtype else m)
            if is_sorted:
                _sorted(plan, reading, m, part, experts, pairs_in_row)
            else:
                launch.launch(plan, reading, m, k, 1, part, experts)
