"""The planners of top_k and argmax. include/lowp/top_k/problem.hpp is the other half."""

from __future__ import annotations

from collections.abc import Iterator

from lowp_sycl._constants import CONSTANTS
from lowp_sycl.dtypes.formats import DTYPES
from lowp_sycl.dtypes.limits import limits_of
from lowp_sycl.errors import LowpValueError
from lowp_sycl.ops import row_ops, staging
from lowp_sycl.ops.operand import Operand, ceil_div
from lowp_sycl.ops.plan import Arguments, Plan
from lowp_sycl.ops.rows import item_count

#: The most elements or entries in one launch. Each costs a few hundred comparisons at most.
LAUNCH_ENTRIES = 1 << 22
#: A part of a row has at most 2 to this power of columns. On a CPU a vocabulary is one part, since
#: scanning it takes about as long as the launch that would merge two.
PART_BITS = {"cpu": 19, "gpu": CONSTANTS["GpuPartBits"]}
#: A merge takes so many lists that an entry's binary searches make about this many loads.
_MERGE_LOADS = 128
_INDEX, _ENTRY = DTYPES["int32"], DTYPES["int64"]


def _lists(name: str, lists: Operand) -> Arguments:
    return {name: lists, f"{name}_per_row": lists.shape[1], f"{name}_length": lists.shape[2]}


def _launches(total: int, most: int) -> Iterator[Arguments]:
    return ({"first": first, "count": min(total - first, most)} for first in range(0, total, most))


def _select(plan: Plan, stem: str, lists: Operand, part_bits: int, problem: Arguments) -> None:
    group, part = plan.team_group(stem), 1 << part_bits
    arguments = problem | _lists("made", lists) | {"part_bits": part_bits}
    for own in _launches(lists.shape[0] * lists.shape[1], max(LAUNCH_ENTRIES // part, 1)):
        if plan.is_cpu:
            items = min(item_count(plan, own["count"], part), own["count"])
        else:
            items = ceil_div(own["count"], max(2 * group // part, 1)) * group
        plan.launch(stem, items, group=group, **arguments, **own)


def _launch_rows(plan: Plan, x: Operand, k: int, results: Arguments) -> None:
    """For an `x` whose rows are evenly spaced, and dense results."""
    (starts,), columns, tag = row_ops.outer_axes([x]), x.shape[-1], x.dtype.bits_tag
    problem: Arguments = results | {"x": x, "x_stride": starts.strides[0], "columns": columns}
    problem["infinity"] = limits_of(x.dtype).bits["infinity"]

    def lists_for(part: int, name: str) -> Operand:
        return plan.temporary((starts.size, ceil_div(columns, part), min(k, part)), _ENTRY, name)

    part_bits = min((columns - 1).bit_length(), PART_BITS[plan.context.launch_shape])
    part, names = 1 << part_bits, ("lists", "other lists")
    lists = lists_for(part, names[0])
    _select(plan, f"top_k_select_{tag}", lists, part_bits, problem)
    while part < columns:
        ways = max(_MERGE_LOADS // lists.shape[2].bit_length(), CONSTANTS["MergeSearches"])
        names = names[::-1]
        merged = lists_for(part * ways, names[0])
        arguments = problem | _lists("given", lists) | _lists("made", merged)
        for own in _launches(lists.size, LAUNCH_ENTRIES):
            items = item_count(plan, own["count"], _MERGE_LOADS) if plan.is_cpu else own["count"]
            plan.launch(f"top_k_merge_{tag}", items, part=part, ways=ways, **arguments, **own)
        lists, part = merged, part * ways


def _plan(plan: Plan, x: Operand, k: int, **outputs: Operand) -> None:
    """`outputs` are the indices and perhaps the values, with k elements for each row of `x`."""
    if not outputs["indices"].size:
        return
    columns = x.shape[-1]
    dense = {n: y if y.is_dense else plan.temporary(y.shape, y.dtype) for n, y in outputs.items()}

    def fits(x: Operand) -> bool:
        return x.has_dense_rows and len(row_ops.outer_axes([x])[0].shape) == 1

    for first, (rows,) in staging.in_parts(plan, [], [x], fits, LAUNCH_ENTRIES, whole=columns):
        results: Arguments = {name: y.at(first // columns * k) for name, y in dense.items()}
        # The kernel needs a buffer for the values, even if it writes none.
        results = {"values": results["indices"], "has_values": "values" in outputs} | results
        _launch_rows(plan, rows, k, results)
    for name, y in outputs.items():
        if dense[name] is not y:
            staging.copy(plan, y, dense[name])


def plan_top_k(plan: Plan, k: int) -> None:
    x = row_ops.checked_rows(plan)
    if not 0 <= k <= x.shape[-1]:
        raise LowpValueError(f"k is {k}, but must be from 0 to {x.shape[-1]}, the length of a row")
    shape = (*x.shape[:-1], k)
    values = plan.output("out.values", shape, x.dtype)
    _plan(plan, x, k, values=values, indices=plan.output("out.indices", shape, _INDEX))


def plan_argmax(plan: Plan) -> None:
    x = row_ops.checked_rows(plan)
    if not x.shape[-1]:
        raise LowpValueError(f"x has shape {x.shape}, but an empty row has no largest element")
    _plan(plan, x, 1, indices=plan.output("out", x.shape[:-1], _INDEX))
