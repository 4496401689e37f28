"""Finds the first unusable element of an array, on the device. Every search waits for it."""

from __future__ import annotations

import numpy as np

from lowp_sycl.dtypes.formats import UINT32, DType
from lowp_sycl.dtypes.limits import limits_of
from lowp_sycl.ops import rows
from lowp_sycl.ops.geometry import extent, item_count
from lowp_sycl.ops.operand import Operand, Shape, download, new_operand
from lowp_sycl.quant.grid import LANES
from lowp_sycl.quant.parts import Buffer, parts
from lowp_sycl.runtime.context import Context

_NOWHERE = (1 << 32) - 1


def _first_outside(context: Context, x: Operand, mask: int, low: int, high: int) -> Shape | None:
    buffer = Buffer(context, x.dtype)
    for first, part in parts(x):
        found = new_operand(context, (), UINT32)
        rows.fill(context, found, _NOWHERE)
        context.launch(
            f"quant_find_{x.dtype.bits_tag}_{context.shape}",
            item_count(context, 1, part.size, LANES["gpu"]),
            *(extent(1, part.size), found, buffer.dense(part), mask, low, high - low),
        )
        index = int(download(context, found))
        if index != _NOWHERE:
            return tuple(map(int, np.unravel_index(first + index, x.shape)))
    return None


def first_non_finite(context: Context, x: Operand) -> Shape | None:
    magnitude = (1 << (x.dtype.width - 1)) - 1
    return _first_outside(context, x, magnitude, 0, limits_of(x.dtype).bits["max"])


def first_bad_scale(context: Context, scale: Operand) -> Shape | None:
    """The first element that is not positive and finite."""
    return _first_outside(context, scale, -1, 1, limits_of(scale.dtype).bits["max"])


def first_out_of_range(context: Context, x: Operand, dtype: DType) -> Shape | None:
    """The first of the integers `x` that `dtype` does not hold."""
    own, other = limits_of(x.dtype), limits_of(dtype)
    low, high = int(max(own.lowest, other.lowest)), int(min(own.max, other.max))
    return _first_outside(context, x, -1, low, high)


def describe(context: Context, name: str, x: Operand, index: Shape) -> str:
    """Such as "x[3, 5] is nan"."""
    copy = new_operand(context, (), x.dtype)
    skip = sum(k * stride for k, stride in zip(index, x.strides, strict=True))
    rows.copy(context, copy, x.view((), (), skip))
    return f"{name}{list(index) if index else ''} is {download(context, copy)[()]}"
