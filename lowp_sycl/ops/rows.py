"""Runs a kernel that is built on rows.hpp over operands of any layout."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from lowp_sycl.dtypes.formats import UINT8
from lowp_sycl.ops.gather import gather
from lowp_sycl.ops.geometry import LAUNCH_ELEMENTS, extent, gpu_lanes, item_count
from lowp_sycl.ops.operand import Operand, Shape, merge_axes, new_operand, split
from lowp_sycl.runtime.context import Context

#: The most elements that go through a temporary at once.
STAGED_ELEMENTS = 1 << 22
#: Rows shorter than this would leave most lanes empty, so they are made dense first.
MIN_COLUMNS = 16


class Placeholder:
    """Stands in a kernel's arguments for a value that depends on the part being launched."""


#: The C-order index of the part's first element.
FIRST_INDEX = Placeholder()
#: Bit k is set if input k has one element for each row. Passing it allows such inputs.
SPLAT_MASK = Placeholder()


Layout = tuple[int, int, tuple[int, ...], int]


@functools.lru_cache(maxsize=1024)
def _layout(shape: Shape, strides: tuple[Shape, ...], splats: bool) -> Layout | None:
    merged = merge_axes([Operand(None, 0, shape, own, UINT8) for own in strides])
    *outer, columns = merged[0].shape
    if len(outer) > 1 or (outer and columns < MIN_COLUMNS):
        return None
    mask = 0
    for k, x in enumerate(merged):
        # A lone element loses its strides in merging, and a kernel finds a number only in a splat.
        if splats and k > 0 and (x.strides[-1] == 0 or columns == 1):
            mask |= 1 << (k - 1)
        elif x.strides[-1] != 1:
            return None
    return outer[0] if outer else 1, columns, tuple(x.strides[0] for x in merged), mask


def _as_rows(operands: list[Operand], splats: bool) -> Layout | None:
    """(rows, columns, row strides, splat mask), if the kernel can take the operands as they are."""
    return _layout(operands[0].shape, tuple([x.strides for x in operands]), splats)


def run_rows(
    context: Context,
    stem: str,
    out: Operand,
    inputs: Sequence[Operand],
    *arguments: Any,
    widest_bytes: int = 1,
) -> None:
    """Launch `stem`_cpu or `stem`_gpu as (extent, out, inputs..., arguments...).

    The operands have one shape. `widest_bytes` is for a kernel whose `Widest` is wider than
    all of them.
    """
    size = out.size
    if size == 0:
        return
    operands = [out, *inputs]
    name = f"{stem}_{context.shape}"
    lanes = gpu_lanes(max(widest_bytes, *[x.dtype.itemsize for x in operands]))
    splats = SPLAT_MASK in arguments

    def launch(first: int, parts: list[Operand]) -> None:
        layout = _as_rows(parts, splats)
        assert layout is not None
        rows, columns, strides, mask = layout
        context.launch(
            name,
            item_count(context, rows, columns, lanes),
            extent(rows, columns),
            *[value for pair in zip(parts, strides, strict=True) for value in pair],
            *[first if a is FIRST_INDEX else mask if a is SPLAT_MASK else a for a in arguments],
        )

    if _as_rows(operands, splats) is not None:
        for first, parts in split(operands, LAUNCH_ELEMENTS):
            launch(first, parts)
        return

    # One temporary for each awkward operand serves every part: the queue runs them in order.
    temporaries = [
        None
        if x.is_dense or (splats and not any(x.strides))
        else new_operand(context, (min(size, STAGED_ELEMENTS),), x.dtype)
        for x in operands
    ]
    for first, parts in split(operands, STAGED_ELEMENTS):
        staged = [t.view(x.shape) if t else x for x, t in zip(parts, temporaries, strict=True)]
        for dense, x in zip(staged[1:], parts[1:], strict=True):
            if dense is not x:
                gather(context, dense, x)
        launch(first, staged)
        if staged[0] is not parts[0]:
            gather(context, parts[0], staged[0])


def copy(context: Context, out: Operand, x: Operand) -> None:
    """Copy the bits of `x` to `out`, which has its shape."""
    if out.size and _as_rows([out, x], splats=False) is not None:
        run_rows(context, f"copy_{out.dtype.bits_tag}", out, [x])
    else:
        gather(context, out, x)


def fill(context: Context, out: Operand, code: int) -> None:
    """Set every element of `out` to the bit pattern `code`."""
    run_rows(context, f"fill_{out.dtype.bits_tag}", out, [], code)
