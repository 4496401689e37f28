"""q[i] and q[a:b]: the layout and the arrays of part of a quantized tensor's first axis."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import Any

from lowp_sycl.array.storage import Storage, flat_part
from lowp_sycl.errors import LowpIndexError, LowpTypeError, LowpValueError
from lowp_sycl.quant.format import Layout

_OTHER_WAY = "lp.get_rows gives the values of any rows of a matrix"


def bounds(key: Any, layout: Layout) -> tuple[int, int, bool]:
    """The first index, the end, and whether the axis stays."""
    if not layout.shape:
        raise LowpIndexError("a Quantized of shape () has no axis to index")
    layout.require_whole_rows()
    length = layout.shape[0]
    try:
        if isinstance(key, slice):
            start, stop, step = key.indices(length)
        else:
            start = operator.index(None if isinstance(key, bool) else key)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise LowpTypeError(
            f"a Quantized takes an integer or a slice of its first axis, not {key!r}; {_OTHER_WAY}"
        ) from None
    if isinstance(key, slice):
        if step != 1:
            raise LowpValueError(f"a slice of a Quantized has no step; {_OTHER_WAY}")
        return start, max(start, stop), True
    if not -length <= start < length:
        raise LowpIndexError(f"index {start} is out of range for shape {layout.shape}")
    return start % length, start % length + 1, False


def _height(layout: Layout) -> int | None:
    """How many indices of the first axis share their scales; None if all do."""
    if isinstance(layout.block_size, tuple):
        return layout.block_size[0] if len(layout.shape) == 2 else 1
    if layout.axis == 0:
        return layout.block_size or 1
    return None if layout.block_size is None else 1


def _without_first_axis(layout: Layout) -> Layout:
    """For a layout whose first axis has length 1."""
    part, last = layout._replace(shape=layout.shape[1:]), len(layout.shape) - 2
    if isinstance(layout.block_size, tuple):
        return part if last > 0 else part._replace(axis=0, block_size=layout.block_size[1])
    if layout.axis != 0:
        return part._replace(axis=layout.axis and layout.axis - 1)
    if layout.block_size is None or (last < 0 and not layout.format.block_size):
        return part._replace(axis=None, block_size=None)
    if layout.format.block_size:
        raise LowpValueError(
            f"the blocks of this {layout.format.name} run along the first axis, so one index of it "
            f"is no such tensor; {_OTHER_WAY}"
        )
    # Each element now has a scale of its own.
    return part._replace(block_size=1)


def part_of(
    layout: Layout, arrays: dict[str, Storage], start: int, stop: int, keeps_axis: bool
) -> tuple[Layout, dict[str, Storage]]:
    """The layout of the part, and views of its arrays. `data` is left out if the part does not
    start and end on a byte."""
    fmt, height = layout.format, _height(layout)
    part = layout._replace(shape=(stop - start, *layout.shape[1:]))
    if not keeps_axis:
        part = _without_first_axis(part)
    elif height and height > 1 and stop > start:
        # ggml's blocks are whole, too. Another format's last block may be short.
        cut = start % height or (fmt.element is None and stop % height)
        if cut and (fmt.element is None or start // height != (stop - 1) // height):
            raise LowpValueError(
                f"rows {start}:{stop} cut the blocks of {height} along the first axis; {_OTHER_WAY}"
            )
    row = math.prod(layout.shape[1:])
    views = dict(arrays)
    for name, (shape, _) in fmt.arrays(part, "zero_point" in arrays).items():
        if name == "data":
            first, end = fmt.data_bits(start * row), fmt.data_bits(stop * row)
            if first % 8 or (end % 8 and stop < layout.shape[0]):
                del views[name]
            else:
                views[name] = flat_part(arrays[name], first // 8, shape)
        elif height and name not in ("tensor_scale", "order"):
            scales_in_row = math.prod(layout.scale_shape[1:])
            views[name] = flat_part(arrays[name], start // height * scales_in_row, shape)
    return part, views


def shared_fields(layout: Layout, fields: Iterable[str], start: int, stop: int) -> set[str]:
    """The arrays of the part on which the rest of the tensor depends too."""
    height, length = _height(layout), layout.shape[0]
    if stop - start in (0, length):
        return set()
    has_own_scales = height and start % height == 0 and (stop % height == 0 or stop == length)
    return {"tensor_scale", *(() if has_own_scales else ("scale", "zero_point"))} & set(fields)
