"""Makes one Quantized of the matrices that a checkpoint has for each expert, with no rounding."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from lowp_sycl.nn.packed import SHARED, describe, packed, parsed, unpacked
from lowp_sycl.ops.operand import ceil_div
from lowp_sycl.quant.format import Layout
from lowp_sycl.quant.formats import FORMATS
from lowp_sycl.quant.quantized import Quantized

_Arrays = dict[str, torch.Tensor]


def _own_scales(layout: Layout, arrays: _Arrays) -> tuple[Layout, _Arrays]:
    """The same values, with scales that no two rows share."""
    (rows, columns), block = layout.shape, layout.block_size
    if "tensor_scale" in arrays:
        second = arrays["tensor_scale"].view(torch.float32)
        scale = arrays["scale"].view(torch.float8_e4m3fn).float() * second
        wide = FORMATS["float4_e2m1fn"].layout(layout.shape, 1, block)
        return wide, {"data": arrays["data"], "scale": scale.view(torch.int32)}
    if isinstance(block, int):
        return layout, arrays
    height, width = block or (1 if layout.axis == 0 else rows, columns)
    spread = {
        field: x.reshape(ceil_div(rows, height), -1).repeat_interleave(height, 0)[:rows]
        for field, x in arrays.items()
        if field != "data"
    }
    return layout._replace(axis=1, block_size=width), {**arrays, **spread}


def stacked(experts: Sequence[Sequence[Quantized]]) -> Quantized | None:
    """Each expert's matrices are put one below the other. None if their layouts do not allow it."""
    described = [packed(q) for matrices in experts for q in matrices]
    layout, fields = parsed(described[0][0])
    if len({description for description, _ in described}) > 1 or layout.is_reordered:
        return None
    if len(layout.data_shape) != 2 or layout.axis == (0 if layout.block_size else 1):
        return None
    each = [dict(zip(fields, bits, strict=True)) for _, bits in described]
    shares = all(torch.equal(a[k], each[0][k]) for a in each for k in SHARED if k in fields)
    cuts_blocks = len(experts[0]) > 1 and layout.shape[0] % layout.block_rows
    if not shares or cuts_blocks or layout.block_size is None:
        changed = [_own_scales(layout, arrays) for arrays in each]
        layout, each = changed[0][0], [arrays for _, arrays in changed]
    shape = len(experts), len(experts[0]) * layout.shape[0], layout.shape[1]
    layout = layout._replace(shape=shape, axis=None if layout.axis is None else 2)
    bits = [
        each[0][field] if field in SHARED else torch.cat([a[field] for a in each]).view(own)
        for field, (own, _) in layout.format.arrays(layout, "zero_point" in fields).items()
    ]
    return unpacked(describe(layout, "zero_point" in fields), bits)
