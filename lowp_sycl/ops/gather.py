"""Copies between any two layouts, for the strides that the fast kernels do not take."""

from __future__ import annotations

import itertools

from lowp_sycl.ops.geometry import LAUNCH_ELEMENTS, extent, item_count
from lowp_sycl.ops.operand import Operand, merge_axes, new_operand, split
from lowp_sycl.runtime.context import Context

_AXES = 6


def gather(context: Context, out: Operand, x: Operand) -> None:
    """Copy the bits of `x` to `out`, which has its shape and does not overlap it."""
    if out.size == 0:
        return
    name = f"gather_{out.dtype.bits_tag}_{context.shape}"
    for _, (target, source) in split(merge_axes([out, x]), LAUNCH_ELEMENTS):
        inner, *outer = reversed(
            list(zip(target.shape, target.strides, source.strides, strict=True))
        )
        if len(outer) >= _AXES:
            outer.sort(reverse=True)
        launched, looped = outer[: _AXES - 1], outer[_AXES - 1 :]
        rows = 1
        for size, _, _ in launched:
            rows *= size
        axes = [inner, *launched] + [(1, 0, 0)] * (_AXES - 1 - len(launched))
        for index in itertools.product(*(range(size) for size, _, _ in looped)):
            steps = list(zip(index, looped, strict=True))
            context.launch(
                name,
                item_count(context, rows, inner[0], gpu_lanes=1),
                extent(rows, inner[0]),
                target.view((), skip=sum(k * axis[1] for k, axis in steps)),
                source.view((), skip=sum(k * axis[2] for k, axis in steps)),
                *itertools.chain.from_iterable(axes),
            )


def densified(context: Context, x: Operand) -> Operand:
    """`x` itself if it is dense, else a dense copy."""
    if x.is_dense:
        return x
    copy = new_operand(context, x.shape, x.dtype)
    gather(context, copy, x)
    return copy
