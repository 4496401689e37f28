"""The products of a mixture of experts: each pair of a token and an expert has its own matrix."""

from __future__ import annotations

from lowp_sycl.dtypes.formats import FLOAT32, UINT32
from lowp_sycl.ops.operand import Operand
from lowp_sycl.ops.plan import Plan
from lowp_sycl.products import launch, steps
from lowp_sycl.products.launch import Experts, Matrices
from lowp_sycl.products.variant import Product
from lowp_sycl.products.weights import FloatWeights, Reading, Weights

#: The most pairs at once. Sorting them takes time in proportion to them, for each expert.
_MAX_PAIRS = 1 << 15
#: With this many pairs for each expert, sorting them pays even if x and the results must be copied.
_SORTED_FROM = 2


def _gathered(plan: Plan, x: Operand, rows: Operand, name: str) -> Operand:
    out = plan.temporary((rows.size, x.shape[1]), x.dtype, name)
    steps.copy_rows(plan, out, rows, x.shape[0], FloatWeights(x).for_rows(plan))
    return out


def _sorted(
    plan: Plan, variant: Product, reading: Reading, matrices: Matrices, experts: Experts
) -> None:
    """As `Routes` in indexed_rows.cpp has it."""
    out, x, bias = matrices
    pairs, group_rows = out.shape[0], variant.task_rows(x.dtype, reading)
    groups = plan.temporary((pairs // group_rows + experts.matrices + 1, 3), UINT32, "groups")
    sorted_pairs, sorted_rows, places = (
        plan.temporary((pairs,), UINT32, name) for name in ("sorted pairs", "sorted rows", "places")
    )
    items = min(plan.team_group("route_experts"), 64)
    plan.launch(
        "route_experts",
        (experts.matrices + 1) * items,
        experts=experts.chosen,
        pairs=pairs,
        expert_count=experts.matrices,
        group_rows=group_rows,
        pairs_in_row=pairs // x.shape[0],
        groups=groups,
        sorted_pairs=sorted_pairs,
        sorted_rows=sorted_rows,
        places=places,
        group=items,
    )
    experts = experts._replace(chosen=groups)
    if variant.gathers:
        reading = reading._replace(sorted=(sorted_pairs, sorted_rows))
        return launch.launch(plan, variant, reading, 0, matrices, experts)
    sums = plan.temporary(out.shape, FLOAT32, "sorted sums")
    in_order = Matrices(sums, _gathered(plan, x, sorted_rows, "sorted x"), None)
    launch.launch(plan, variant, reading, 0, in_order, experts)
    steps.finish(plan, out, _gathered(plan, sums, places, "sums"), bias)


def multiply(
    plan: Plan,
    variant: Product,
    out: Operand,
    x: Operand,
    weights: Weights,
    bias: Operand | None,
    chosen: Operand,
    stack: tuple[int, int],
) -> None:
    """`out` is (..., used, m), and `x` is (..., used, k) or (..., 1, k). `stack` is the number of
    experts, and for floats their stride. None of these sizes is 0."""
    (m, k), used, count = weights.shape, out.shape[-2], stack[0]
    reading, pairs = weights.for_product(plan, [stack]), chosen.size
    is_sorted = variant.gathers or pairs >= _SORTED_FROM * count
    rows = launch.readable(plan, x if is_sorted else x.broadcast_to((*out.shape[:-1], k)))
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
                _sorted(plan, variant, reading, part, experts)
            else:
                launch.launch(plan, variant, reading, 1, part, experts)
