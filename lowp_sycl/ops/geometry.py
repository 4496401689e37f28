"""How many work items an element-wise launch gets. rows.hpp divides the work to match."""

from __future__ import annotations

from lowp_sycl.runtime.context import Context

#: The most elements in one launch; indices within it then fit 32 bits, and its range dpctl's 2^31.
LAUNCH_ELEMENTS = 1 << 30
#: The least and the most elements for an item in the CPU shape. A long share lets the prefetcher
#: get going, and a short one balances the cores.
CPU_SHARE, LONGEST_CPU_SHARE = 1 << 14, 1 << 16


def extent(rows: int, columns: int) -> int:
    """The argument that lowp::Extent unpacks."""
    return rows << 32 | columns


def item_count(context: Context, rows: int, columns: int, gpu_lanes: int) -> int:
    if context.shape == "cpu":
        size = rows * columns
        fair_share = size // (32 * context.caps.compute_units)
        return -(-size // min(max(fair_share, CPU_SHARE), LONGEST_CPU_SHARE))
    return rows * -(-columns // gpu_lanes)


def gpu_lanes(widest_bytes: int) -> int:
    return 4 if widest_bytes >= 4 else 8
