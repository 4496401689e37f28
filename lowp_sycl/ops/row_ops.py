"""The planners of rms_norm, layer_norm and softmax, which work along the last axis.

Their kernels see the other axes as a grid of rows; sycl_src/include/lowp/row_ops/grid.hpp is the
other half of that contract.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from lowp_sycl.dtypes.formats import BOOL, FLOAT32, VALUE_TYPES, DType
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.ops import staging
from lowp_sycl.ops.operand import Operand, ceil_div, merge_axes
from lowp_sycl.ops.plan import Arguments, Number, Plan
from lowp_sycl.ops.rows import CPU_LANES, extent, gpu_lanes, item_count

NAMES = ("rms_norm", "layer_norm", "softmax", "rope", "top_k", "argmax")
#: The outer axes that a kernel has a stride argument for.
_GRID_AXES = 3
#: On a GPU, an item takes about this many spans of a long row, so that folding is a small part of
#: its work. But a team has at least this many items if it can, so that it reads whole cache lines.
SPANS_PER_ITEM, _SMALL_TEAM = 8, 8
#: On a GPU, softmax cuts a longer row into parts, each for a work-group of at most this many items.
LONGEST_UNSPLIT, _PART_GROUP = 1 << 15, 128


def dtype_refusal(dtype: DType) -> str | None:
    """Why the row ops do not take `dtype`, if they do not."""
    if dtype in VALUE_TYPES:
        return None
    return (
        f"the row ops take float32, float16 and bfloat16, not {dtype}; convert it with "
        'lp.cast(x, "float32")'
    )


def element_of(plan: Plan, x: Operand, name: str) -> str:
    """The tag of the element type of the argument `name`, which is checked."""
    if refusal := dtype_refusal(x.dtype):
        raise LowpTypeError(f"{name}: {refusal}")
    return plan.context.element(x.dtype)


def checked_rows(plan: Plan) -> Operand:
    """The call's `x`."""
    x = plan.input("x")
    element_of(plan, x, "x")
    if not x.shape:
        raise LowpValueError("x has shape (), but a row op works along a last axis; reshape it")
    if x.shape[-1] > staging.LAUNCH_ELEMENTS:
        raise LowpValueError(
            f"x has shape {x.shape}, but a row holds at most {staging.LAUNCH_ELEMENTS:,} elements"
        )
    return x


def rows_in_and_out(plan: Plan) -> tuple[Operand, Operand]:
    """The call's `x` and `out`, checked."""
    x = checked_rows(plan)
    return x, plan.output("out", x.shape, x.dtype, in_place=["x"])


def vector_arguments(plan: Plan, name: str, length: int, why: str) -> Arguments:
    """The buffer and the word of an optional input of shape (length,)."""
    vector = plan.optional(name)
    if vector is None:
        # The kernel needs a buffer, though it does not read it.
        return {name: plan.input("x"), f"{name}_word": 0}
    element_of(plan, vector, name)
    if vector.shape != (length,):
        raise LowpValueError(
            f"{name} has shape {vector.shape}, but x has {plan.input('x').shape}; it must be "
            f"({length},), {why}"
        )
    return {name: staging.densified(plan, vector), f"{name}_word": vector.dtype.word}


def outer_axes(operands: Sequence[Operand]) -> list[Operand]:
    """The operands' first columns, on the fewest axes."""
    return merge_axes([x.view(x.shape[:-1], x.strides[:-1]) for x in operands])


def grid_arguments(name: str, x: Operand, strides: Sequence[int]) -> Arguments:
    """An operand's buffer and its strides on lowp::Grid's axes, the fastest first."""
    padded = (*strides, *(0,) * (_GRID_AXES - len(strides)))
    return {name: x} | {f"{name}_{axis}": stride for axis, stride in enumerate(padded)}


def _grids(plan: Plan, out: Operand, **named: Operand) -> Iterator[tuple[int, Arguments]]:
    """For each launch: its rows, and the arguments for lowp::Grid's `sizes` and the operands."""
    inputs = list(named.values())
    usable = [x for x in (out, *inputs) if x.has_dense_rows]
    axes_fit = not usable or len(outer_axes(usable)[0].shape) <= _GRID_AXES

    def fits(x: Operand) -> bool:
        return x.is_dense or (axes_fit and x.has_dense_rows)

    for _, parts in staging.in_parts(plan, [out], inputs, fits, whole=out.shape[-1]):
        merged = outer_axes(parts)
        inner, middle, *_ = *reversed(merged[0].shape), 1
        arguments: Arguments = {"sizes": extent(middle, inner)}
        for name, x in zip(("out", *named), merged, strict=True):
            arguments |= grid_arguments(name, x, x.strides[::-1])
        yield merged[0].size, arguments


def _launch(plan: Plan, op: str, rows: int, x: Operand, arguments: Arguments) -> None:
    columns, stem = x.shape[-1], f"{op}_{plan.context.element(x.dtype)}"
    arguments = {"extent": extent(rows, columns), "number": Number(0), **arguments}
    if not plan.is_cpu:
        # The team's size fixes the order of sums, so it must not depend on the number of rows.
        spans = ceil_div(columns, gpu_lanes(x.dtype.itemsize))
        group = plan.team_group(stem)
        wanted = min(spans, max(ceil_div(spans, SPANS_PER_ITEM), _SMALL_TEAM), group)
        team_bits = math.ceil(math.log2(wanted))
        plan.launch(stem, rows << team_bits, group=group, team_bits=team_bits, **arguments)
    elif columns < CPU_LANES:
        plan.launch(f"{op}_short", item_count(plan, rows, columns), word=x.dtype.word, **arguments)
    else:
        plan.launch(stem, min(item_count(plan, rows, columns), rows), **arguments)


def plan_norm(plan: Plan, op: str) -> None:
    """rms_norm or layer_norm. The call's number is eps."""
    x, out = rows_in_and_out(plan)
    vectors: Arguments = {}
    for name in ("weight", "bias") if op == "layer_norm" else ("weight",):
        vectors |= vector_arguments(plan, name, x.shape[-1], "as long as a row")
    for rows, arguments in _grids(plan, out, x=x):
        _launch(plan, op, rows, x, arguments | vectors)


def _broadcast_mask(plan: Plan, mask: Operand, x: Operand) -> Operand:
    if mask.dtype is BOOL:
        raise LowpTypeError(
            "mask: it is added to x, so it cannot be bool; pass 0 to keep an element and -inf to "
            'hide it, as in np.where(keep, 0, -np.inf).astype("float32")'
        )
    element_of(plan, mask, "mask")
    sizes = zip(reversed(mask.shape), reversed(x.shape), strict=False)
    if len(mask.shape) > len(x.shape) or any(own not in (1, size) for own, size in sizes):
        raise LowpValueError(
            f"mask has shape {mask.shape}, which does not broadcast to the {x.shape} of x"
        )
    return mask.broadcast_to(x.shape)


def _launch_split_softmax(plan: Plan, rows: int, x: Operand, arguments: Arguments) -> None:
    """The cuts fix the order of sums, so they must not depend on the number of rows."""
    columns, element = x.shape[-1], plan.context.element(x.dtype)
    stems = [f"softmax_{step}_{element}" for step in ("sum", "write")]
    group = min(_PART_GROUP, *map(plan.team_group, stems))
    turn = group * gpu_lanes(x.dtype.itemsize)
    # Each item of a group reads the sum of one part, so there are no more parts than items.
    part_columns = turn * max(SPANS_PER_ITEM, ceil_div(columns, turn * group))
    parts = ceil_div(columns, part_columns)
    sums = plan.temporary((rows, parts, 2), FLOAT32, "sums of parts")
    arguments = {"extent": extent(rows, columns), "number": Number(0), **arguments}
    arguments |= {"sums": sums, "parts": parts, "part_columns": part_columns}
    for stem in stems:
        plan.launch(stem, rows * parts * group, group=group, **arguments)


def plan_softmax(plan: Plan) -> None:
    """The call's number is the scale."""
    x, out = rows_in_and_out(plan)
    mask = plan.optional("mask")
    masks = {"mask": _broadcast_mask(plan, mask, x)} if mask else {}
    for rows, arguments in _grids(plan, out, x=x, **masks):
        arguments["mask_word"] = mask.dtype.word if mask else 0
        if not mask:
            arguments |= grid_arguments("mask", arguments["x"], ())
        if plan.is_cpu or x.shape[-1] <= LONGEST_UNSPLIT:
            _launch(plan, "softmax", rows, x, arguments)
        else:
            _launch_split_softmax(plan, rows, x, arguments)
