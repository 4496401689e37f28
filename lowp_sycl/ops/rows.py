"""Launches a kernel that is built on rows.hpp, which sees its operands as matrices."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from lowp_sycl._constants import CONSTANTS
from lowp_sycl.ops.operand import Operand, ceil_div, merge_axes
from lowp_sycl.ops.plan import Arguments, Plan

CPU_LANES, GPU_LANES = CONSTANTS["CpuLanes"], CONSTANTS["GpuLanes"]
GPU_WIDE_LANES, GPU_STEPS = CONSTANTS["GpuWideLanes"], CONSTANTS["GpuSteps"]
#: The least and the most elements for an item in the CPU shape. A long share lets the prefetcher
#: get going, and a short one balances the cores.
CPU_SHARE, LONGEST_CPU_SHARE = 1 << 14, 1 << 16
#: Rows shorter than this would leave most lanes empty, so they are made dense first.
MIN_COLUMNS = 16


#: Stands in a kernel's arguments for the C-order index of the first element of a launch.
FIRST_INDEX = object()


class SplatMask(NamedTuple):
    """Stands for an argument whose bit k is set if input k is a splat: one element for each row.
    Passing it allows such inputs."""

    other_bits: int = 0


def allows_splats(arguments: Arguments) -> bool:
    return any(isinstance(argument, SplatMask) for argument in arguments.values())


def extent(rows: int, columns: int) -> int:
    """The argument that lowp::Extent unpacks."""
    return rows << 32 | columns


def gpu_lanes(widest_bytes: int) -> int:
    """The elements of a span of `transform` in the GPU shape."""
    return {1: CONSTANTS["GpuByteLanes"], 2: GPU_LANES}.get(widest_bytes, GPU_WIDE_LANES)


def item_count(plan: Plan, rows: int, columns: int, gpu_elements: int = GPU_LANES) -> int:
    """The items for a matrix. rows.hpp divides the work to match."""
    if plan.is_cpu:
        fair_share = rows * columns // (32 * plan.context.caps.compute_units)
        return ceil_div(rows * columns, min(max(fair_share, CPU_SHARE), LONGEST_CPU_SHARE))
    return rows * ceil_div(columns, gpu_elements)


class Strides(NamedTuple):
    rows: int
    columns: int
    row_strides: list[int]
    splat_mask: int


def as_matrices(operands: list[Operand], splats: bool = False) -> Strides | None:
    """The output and inputs as a kernel sees them, or None if their strides do not allow that."""
    merged = merge_axes(operands)
    *outer, columns = merged[0].shape
    if len(outer) > 1 or (outer and columns < MIN_COLUMNS):
        return None
    mask = 0
    for k, x in enumerate(merged):
        # Merging gives a single element a stride of 1. It must still count as a splat, since a
        # kernel takes a plain number in place of an input only where that input's bit is set.
        if splats and k > 0 and (x.strides[-1] == 0 or columns == 1):
            mask |= 1 << (k - 1)
        elif x.strides[-1] != 1:
            return None
    return Strides(outer[0] if outer else 1, columns, [x.strides[0] for x in merged], mask)


def launch_rows(
    plan: Plan,
    stem: str,
    first: int,
    operands: Mapping[str, Operand],
    arguments: Arguments,
    gpu_elements: int | None = None,
) -> None:
    """Launch `stem` on operands that `as_matrices` takes, with their extent and strides.

    `gpu_elements` are an item's, for a kernel where they do not follow from the operands' types.
    """
    matrices = as_matrices(list(operands.values()), allows_splats(arguments))
    assert matrices is not None
    rows, columns, strides, mask = matrices
    widest_bytes = max(x.dtype.itemsize for x in operands.values())
    filled: Arguments = {
        f"{name}_stride": stride for name, stride in zip(operands, strides, strict=True)
    }
    for name, argument in arguments.items():
        if argument is FIRST_INDEX:
            filled[name] = first
        elif isinstance(argument, SplatMask):
            filled[name] = mask | argument.other_bits
    items = item_count(plan, rows, columns, gpu_elements or GPU_STEPS * gpu_lanes(widest_bytes))
    plan.launch(stem, items, **{**arguments, **filled, **operands}, extent=extent(rows, columns))


def task_items(plan: Plan, tasks: int, elements: int) -> int:
    """The items for a kernel that uses lowp::for_each_own, if a task has about so many elements."""
    return min(tasks, ceil_div(tasks * elements, CPU_SHARE)) if plan.is_cpu else tasks
