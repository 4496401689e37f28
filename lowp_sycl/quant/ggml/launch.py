"""Runs the kernels of ggml's formats, which take dense values, over operands of any layout."""

from __future__ import annotations

from lowp_sycl.dtypes.formats import UINT32
from lowp_sycl.ops.geometry import CPU_SHARE
from lowp_sycl.ops.operand import Operand, download, new_operand, split
from lowp_sycl.ops.rows import STAGED_ELEMENTS, copy, fill
from lowp_sycl.quant.ggml.faults import NO_FAULT, error_from
from lowp_sycl.quant.ggml.formats import GgmlFormat
from lowp_sycl.quant.ggml.grids import grid_for
from lowp_sycl.runtime.context import Context

#: The most values in one launch; the key of lowp::ggml::Report then fits 32 bits.
LAUNCH_VALUES = 1 << 28
#: Values for each item in the CPU shape, where a search makes each some 20 times dearer.
SEARCH_SHARE = 1 << 11
#: lowp::ggml::kMaxGroup.
MAX_GROUP = 256
#: Values for each item of a dequantize kernel in the GPU shape.
GPU_LANES = 8


def _parts(context: Context, values: Operand) -> list[tuple[int, Operand, Operand]]:
    """(first index, part of `values`, the dense operand that the kernel takes for it).

    That is the part itself where the kernel can reach it. Otherwise one temporary serves every
    part, since the queue runs them in order. Parts are whole blocks: they are whole rows, or cut
    from a row at a multiple of the limit.
    """
    # The GPU shape moves 32-bit words.
    if values.is_dense and (context.shape == "cpu" or values.address % 4 == 0):
        flat = values.view((values.size,))
        return [(first, part, part) for first, (part,) in split([flat], LAUNCH_VALUES)]
    temporary = new_operand(context, (min(values.size, STAGED_ELEMENTS),), values.dtype)
    return [
        (first, part, temporary.view(part.shape))
        for first, (part,) in split([values], STAGED_ELEMENTS)
    ]


def _blocks_from(fmt: GgmlFormat, data: Operand, first: int) -> Operand:
    return data.view((), skip=first // fmt.block_size * fmt.block_bytes)


def quantize(context: Context, fmt: GgmlFormat, x: Operand, data: Operand, check: bool) -> None:
    """Fill the dense bytes `data` from `x`, whose rows are whole blocks.

    With `check`, wait and raise BadBlockError for the first block that the format cannot hold.
    """
    element = context.element(x.dtype)
    if x.size == 0:
        return
    searched = fmt.kind == "searched"
    name = f"ggml_quantize_{fmt.name}_{'any' if searched else element}_{context.shape}"
    if context.shape == "cpu":
        share, group = SEARCH_SHARE if searched else CPU_SHARE, 1
    else:
        share, group = fmt.sub_block_size, min(context.group_for(name), MAX_GROUP)

    parts = _parts(context, x)
    reports = new_operand(context, (len(parts),), UINT32) if check else None
    if reports:
        fill(context, reports, NO_FAULT)
    for k, (first, part, dense) in enumerate(parts):
        if dense is not part:
            copy(context, dense, part)
        context.launch(
            name,
            -(-part.size // share),
            part.size // fmt.block_size,
            _blocks_from(fmt, data, first),
            dense,
            x.dtype.word,
            reports.view((), skip=k) if reports else data,
            reports is not None,
            group=group,
        )
    if reports:
        for (first, _, _), key in zip(parts, download(context, reports).tolist(), strict=True):
            if key != NO_FAULT:
                raise error_from(fmt, key, first, x.shape)


def dequantize(context: Context, fmt: GgmlFormat, data: Operand, out: Operand) -> None:
    """Fill `out`, whose rows are whole blocks, from the dense bytes `data`."""
    element = context.element(out.dtype)
    if out.size == 0:
        return
    name = f"ggml_dequantize_{fmt.name}_{element if fmt.writable else 'any'}_{context.shape}"
    share = CPU_SHARE if context.shape == "cpu" else GPU_LANES
    grid = grid_for(context, fmt) or data
    for first, part, dense in _parts(context, out):
        context.launch(
            name,
            -(-part.size // share),
            part.size // fmt.block_size,
            dense,
            _blocks_from(fmt, data, first),
            out.dtype.word,
            grid,
        )
        if dense is not part:
            copy(context, part, dense)
