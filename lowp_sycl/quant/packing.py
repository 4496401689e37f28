"""Between one code to a byte and the stream of bits that packed.hpp describes."""

from __future__ import annotations

from lowp_sycl.dtypes.formats import UINT8
from lowp_sycl.ops import rows
from lowp_sycl.ops.gather import densified
from lowp_sycl.ops.geometry import LAUNCH_ELEMENTS, extent, item_count
from lowp_sycl.ops.operand import Operand, new_operand
from lowp_sycl.quant.grid import LANES
from lowp_sycl.quant.parts import at
from lowp_sycl.runtime.context import Context


def codes_per_group(width: int) -> int:
    """The fewest codes that fill whole bytes."""
    return {4: 2, 6: 4}.get(width, 1)


def _repack(
    context: Context, count: int, out: Operand, out_width: int, codes: Operand, width: int
) -> None:
    for first in range(0, count, LAUNCH_ELEMENTS):
        size = min(count - first, LAUNCH_ELEMENTS)
        context.launch(
            f"quant_repack_{context.shape}",
            item_count(context, 1, size, LANES["gpu"]),
            extent(1, size),
            *(at(out, first * out_width // 8), out_width, at(codes, first * width // 8), width),
        )


def pack(context: Context, data: Operand, codes: Operand, width: int) -> None:
    if width >= 8:
        rows.copy(context, data.viewed_as(codes.dtype).view(codes.shape), codes)
    else:
        _repack(context, codes.size, data, width, densified(context, codes), 8)


def unpack(context: Context, codes: Operand, data: Operand, width: int) -> None:
    """Fill the dense `codes`."""
    if width >= 8:
        rows.copy(context, codes, data.viewed_as(codes.dtype).view(codes.shape))
    else:
        _repack(context, codes.size, codes, 8, data, width)


def unpacked(context: Context, data: Operand, width: int, first: int, count: int) -> Operand:
    """A byte for each of `count` codes, of which the first may start inside a byte."""
    lead = first % codes_per_group(width)
    codes = new_operand(context, (lead + count,), UINT8)
    unpack(context, codes, at(data, (first - lead) * width // 8), width)
    return at(codes, lead)
