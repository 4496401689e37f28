"""Brings operands of any strides and size to kernels: copies, and parts that fit one launch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from lowp_sycl._constants import CONSTANTS
from lowp_sycl.ops.operand import Operand, ceil_div, merge_axes, split
from lowp_sycl.ops.plan import Arguments, Number, Plan
from lowp_sycl.ops.rows import (
    FIRST_INDEX,
    MIN_COLUMNS,
    allows_splats,
    as_matrices,
    extent,
    item_count,
    launch_rows,
)

#: The most elements in one launch; indices within it then fit 32 bits, and its range dpctl's 2^31.
LAUNCH_ELEMENTS = 1 << 30
#: The most elements that go through a temporary at once. A multiple of every format's block.
STAGED_ELEMENTS = 1 << 21

_AXES = CONSTANTS["GatherAxes"]
#: The most launches of one copy in tiles. Past that, one launch without tiles is quicker.
_MAX_LOOPS = 64

#: An axis of a copy: its size, and its strides in the output and in the input.
_Axis = tuple[int, int, int]
_UNIT = (1, 0, 0)


def _transpose(plan: Plan, out: Operand, x: Operand, axes: list[_Axis]) -> bool:
    """A copy in tiles, if each side is dense along another axis, and both axes fill a tile."""
    stem = f"transpose_{out.dtype.bits_tag}"
    across = next((axis for axis in axes if axis[1] == 1), None)
    down = next((axis for axis in axes if axis[2] == 1), None)
    if not across or not down or across is down or min(across[0], down[0]) < MIN_COLUMNS:
        return False
    stack, *looped = sorted(a for a in axes if a is not across and a is not down)[::-1] or [_UNIT]
    group, height, width = plan.team_group(stem), CONSTANTS["GpuTile"], CONSTANTS["GpuTile"]
    if plan.is_cpu:
        height, width = CONSTANTS["CpuTileRows"], CONSTANTS["CpuTileBytes"] // out.dtype.itemsize
    if math.prod(size for size, _, _ in looped) > _MAX_LOOPS or not (plan.is_cpu or group >= width):
        return False
    for target, source in _corners(out, x, looped):
        plan.launch(
            stem,
            stack[0] * ceil_div(down[0], height) * ceil_div(across[0], width) * group,
            extent=extent(down[0], across[0]),
            out=target,
            out_stride=down[1],
            out_step=stack[1],
            x=source,
            x_stride=across[2],
            x_step=stack[2],
            group=group,
        )
    return True


def _corners(out: Operand, x: Operand, looped: list[_Axis]) -> Iterator[tuple[Operand, Operand]]:
    """Where both sides start, for each index on the axes that a kernel does not cover."""
    for index in itertools.product(*(range(size) for size, _, _ in looped)):
        steps = list(zip(index, looped, strict=True))
        yield out.at(sum(k * a[1] for k, a in steps)), x.at(sum(k * a[2] for k, a in steps))


def _gather(plan: Plan, out: Operand, x: Operand, axes: list[_Axis]) -> None:
    """A copy between any two layouts, element by element. `axes` has the fastest first."""
    # A CPU divides once for each row, so it does best with long ones.
    is_short = plan.is_cpu and axes[0][0] < MIN_COLUMNS
    inner, *outer = sorted(axes, reverse=True) if is_short else axes
    if len(outer) >= _AXES:
        outer.sort(reverse=True)
    launched, looped = outer[: _AXES - 1], outer[_AXES - 1 :]
    rows = math.prod(size for size, _, _ in launched)
    axes = [inner, *launched] + [_UNIT] * (_AXES - 1 - len(launched))
    named_axes: Arguments = {
        f"{name}{k}": number
        for k, axis in enumerate(axes)
        for name, number in zip(("size", "out", "in"), axis, strict=True)
    }
    for target, source in _corners(out, x, looped):
        plan.launch(
            f"gather_{out.dtype.bits_tag}",
            item_count(plan, rows, inner[0], gpu_elements=1),
            extent=extent(rows, inner[0]),
            out=target,
            x=source,
            **named_axes,
        )


def copy(plan: Plan, out: Operand, x: Operand) -> None:
    """Copy the bits of `x` to `out`, which has its shape."""
    for first, parts in split(_in_memory_order([out, x]), LAUNCH_ELEMENTS):
        if as_matrices(parts) is not None:
            launch_rows(
                plan, f"copy_{out.dtype.bits_tag}", first, {"out": parts[0], "x": parts[1]}, {}
            )
            continue
        target, source = merge_axes(parts)
        axes = list(zip(target.shape, target.strides, source.strides, strict=True))[::-1]
        if not _transpose(plan, target, source, axes):
            _gather(plan, target, source, axes)


def _in_memory_order(operands: list[Operand]) -> list[Operand]:
    """With their axes in the order that they have in the first one's memory."""
    strides = operands[0].strides
    order = sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))
    return [
        x.view(tuple(x.shape[k] for k in order), tuple(x.strides[k] for k in order))
        for x in operands
    ]


def densified(plan: Plan, x: Operand, name: str = "") -> Operand:
    """`x` itself if it is dense, else a dense copy of all of it, in the temporary `name`."""
    if x.is_dense:
        return x
    dense = plan.temporary(x.shape, x.dtype, name)
    copy(plan, dense, x)
    return dense


def _staged_limit(x: Operand) -> int:
    """A part of a transposed array takes only a short piece of each column, so it is larger."""
    is_transposed = 1 in x.strides[:-1] and abs(x.strides[-1]) >= 512
    return STAGED_ELEMENTS * min(max(x.size // 4 // STAGED_ELEMENTS, 1), 4 if is_transposed else 1)


def _part_limit(limit: int | None, staged: Iterable[Operand]) -> int:
    """The most elements in a part, where these operands go through temporaries."""
    return min(limit or LAUNCH_ELEMENTS, LAUNCH_ELEMENTS, *map(_staged_limit, staged))


def in_parts(
    plan: Plan,
    outputs: Sequence[Operand],
    inputs: Sequence[Operand],
    fits: Callable[[Operand], bool] = lambda x: x.is_dense,
    limit: int | None = None,
    whole: int = 1,
) -> Iterator[tuple[int, list[Operand]]]:
    """Cut operands of one shape into parts, as `split` does, of at most `limit` elements.

    An operand that the kernel cannot take as it is, by `fits`, is staged: each of its parts is
    replaced by a dense temporary, copied in before an input is yielded and out after an output was.
    Rows of `whole` elements are never cut, even if that passes a limit.
    """
    operands = [*outputs, *inputs]
    is_staged = [not fits(x) for x in operands]
    limit = max(_part_limit(limit, itertools.compress(operands, is_staged)), whole)
    temporaries = [
        plan.temporary((min(x.size, limit),), x.dtype) if staged else None
        for x, staged in zip(operands, is_staged, strict=True)
    ]
    for first, parts in split(operands, limit):
        pairs = [(t.view(x.shape) if t else x, x) for x, t in zip(parts, temporaries, strict=True)]
        for dense, x in pairs[len(outputs) :]:
            if dense is not x:
                copy(plan, dense, x)
        yield first, [dense for dense, _ in pairs]
        for dense, x in pairs[: len(outputs)]:
            if dense is not x:
                copy(plan, x, dense)


def part_sizes(x: Operand, limit: int | None = None) -> list[tuple[int, int]]:
    """The first index and the size of each part that `in_parts` makes of `x` alone."""
    limit = _part_limit(limit, [] if x.is_dense else [x])
    return [(first, part.size) for first, (part,) in split([x], limit)]


def run_rows(
    plan: Plan,
    stem: str,
    out: Operand,
    named_inputs: Mapping[str, Operand],
    /,
    gpu_elements: int | None = None,
    **arguments: Any,
) -> None:
    """`launch_rows` for operands of one shape, with any strides."""
    names, inputs = ("out", *named_inputs), list(named_inputs.values())
    if FIRST_INDEX not in arguments.values():
        out, *inputs = _in_memory_order([out, *inputs])
    splats = allows_splats(arguments)
    all_fit = as_matrices([out, *inputs], splats) is not None

    def fits(x: Operand) -> bool:
        return all_fit or x.is_dense or (splats and not any(x.strides))

    for first, parts in in_parts(plan, [out], inputs, fits):
        launch_rows(
            plan, stem, first, dict(zip(names, parts, strict=True)), arguments, gpu_elements
        )


def fill(plan: Plan, out: Operand, code: int | Number) -> None:
    """Set every element of `out` to the bit pattern `code`."""
    run_rows(plan, f"fill_{out.dtype.bits_tag}", out, {}, code=code)


def plan_copy(plan: Plan) -> None:
    """The planner of out = x, as bits."""
    x = plan.input("x")
    copy(plan, plan.output("out", x.shape, x.dtype), x)


def plan_fill(plan: Plan) -> None:
    """The planner that sets `out` to the call's number, a bit pattern."""
    fill(plan, plan.input("out"), Number(0))
