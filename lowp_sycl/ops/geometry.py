"""How many work items an element-wise launch gets. rows.hpp divides the work to match."""

from __future__ import annotations

from lowp_sycl.runtime.context import Context

#: The most elements in one launch; indices within a launch then fit 32 bits.
LAUNCH_ELEMENTS = 1 << 30
#: Elements for each item in the CPU shape: enough to hide an item's start, few enough to balance.
CPU_SHARE = 1 << 14


def extent(rows: int, columns: int) -> int:
    """The argument that lowp::Extent unpacks."""
    return rows << 32 | columns


def item_count(context: Context, rows: int, columns: int, gpu_lanes: int) -> int:
    if context.shape == "cpu":
        return -(-rows * columns // CPU_SHARE)
    return rows * -(-columns // gpu_lanes)


def gpu_lanes(widest_bytes: int) -> int:
    return 4 if widest_bytes >= 4 else 8
