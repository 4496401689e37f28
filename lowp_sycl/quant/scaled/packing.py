"""Between one code to a byte and the stream of bits that packed.hpp describes."""

from __future__ import annotations

from lowp_sycl.dtypes.formats import UINT8
from lowp_sycl.ops import staging
from lowp_sycl.ops.operand import Operand
from lowp_sycl.ops.plan import Plan
from lowp_sycl.ops.rows import extent, item_count


def codes_per_group(width: int) -> int:
    """The fewest codes that fill whole bytes."""
    return {4: 2, 6: 4}.get(width, 1)


def _repack(
    plan: Plan, count: int, out: Operand, out_width: int, codes: Operand, width: int
) -> None:
    for first, size in staging.part_sizes(codes.view((count,))):
        plan.launch(
            "quant_repack",
            item_count(plan, 1, size),
            extent=extent(1, size),
            out=out.at(first * out_width // 8),
            out_width=out_width,
            codes=codes.at(first * width // 8),
            codes_width=width,
        )


def pack(plan: Plan, data: Operand, codes: Operand, width: int) -> None:
    if width >= 8:
        staging.copy(plan, data.viewed_as(codes.dtype).view(codes.shape), codes)
    else:
        _repack(plan, codes.size, data, width, staging.densified(plan, codes), 8)


def unpack(plan: Plan, codes: Operand, data: Operand, width: int) -> None:
    """Fill the dense `codes`."""
    if width >= 8:
        staging.copy(plan, codes, data.viewed_as(codes.dtype).view(codes.shape))
    else:
        _repack(plan, codes.size, codes, 8, data, width)


def unpacked(plan: Plan, data: Operand, width: int, first: int, count: int) -> Operand:
    """A byte for each of `count` codes, of which the first may start inside a byte. They last until
    the plan's next use of this function."""
    lead = first % codes_per_group(width)
    codes = plan.temporary((lead + count,), UINT8, "unpacked codes")
    unpack(plan, codes, data.at((first - lead) * width // 8), width)
    return codes.at(lead)
