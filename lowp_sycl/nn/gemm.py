"""The two products of a quantized matrix in a model, each by the quickest route.

Our kernels read the codes as they are. With a large batch of 16-bit activations, decoding the
weights costs little beside the product, and torch's own GEMM is quicker where the hardware
multiplies in that type. It then gets the weights rounded to 16 bits, as a float model has them.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from lowp_sycl.ops.operand import even_ranges
from lowp_sycl.products import api as products
from lowp_sycl.products.onemkl import TILE_ELEMENTS
from lowp_sycl.quant.api import dequantize_part
from lowp_sycl.quant.quantized import Quantized
from lowp_sycl.runtime.context import context_of

#: The rows of a large batch. On an XPU, that is where lp.linear turns to oneMKL.
CPU_ROWS, XPU_ROWS = 256, 129


@functools.cache
def cpu_multiplies_bfloat16() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported())


def _suits_torch(x: Tensor, q: Quantized, axis: int) -> bool:
    """`axis` is that of `q` which the product sums over. lp's functions name any fault."""
    if x.numel() < XPU_ROWS * q.shape[axis] or not q.size or x.shape[-1] != q.shape[axis]:
        return False
    if x.is_cpu:
        is_quick = x.dtype is torch.bfloat16 and x.numel() >= CPU_ROWS * q.shape[axis]
        is_quick = is_quick and cpu_multiplies_bfloat16() and torch.backends.mkldnn.enabled
    else:
        is_quick = x.dtype in (torch.bfloat16, torch.float16)
    is_plain = x.device == q.data.device and x.layout is torch.strided and q.order is None
    return is_quick and is_plain and not context_of(q._queue).settings.deterministic


def _tiles(x: Tensor, q: Quantized) -> Iterator[tuple[slice, Tensor]]:
    """Some rows of `q` at a time, in the type of `x`."""
    height, width = q.shape
    for rows in even_ranges(range(height), max(TILE_ELEMENTS // width, 1)):
        tile = dequantize_part(q, rows.start * width, x.new_empty((len(rows), width)))
        yield slice(rows.start, rows.stop), tile


def linear(x: Tensor, q: Quantized, bias: Tensor | None) -> Tensor:
    """x @ q.T + bias, outside autograd."""
    if not _suits_torch(x, q, 1):
        return products.linear(x, q, bias)
    parts = [
        torch.nn.functional.linear(x, tile, None if bias is None else bias[rows].to(x.dtype))
        for rows, tile in _tiles(x, q)
    ]
    return torch.cat(parts, -1) if len(parts) > 1 else parts[0]


def linear_backward(gradient: Tensor, q: Quantized) -> Tensor:
    """gradient @ q, outside autograd."""
    if not _suits_torch(gradient, q, 0):
        return products.matmul(gradient, q)
    parts = (gradient[..., rows] @ tile for rows, tile in _tiles(gradient, q))
    return functools.reduce(lambda total, part: total.float() + part, parts).to(gradient.dtype)
