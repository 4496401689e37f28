"""Quicker routes for a float32 model on a CPU, while it is calibrated or evaluated.

PyTorch's products go to MKL, which leaves most of an AMD processor's vector units idle. oneDNN,
which it also has, is up to three times as fast there, and so is our attention.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lowp_sycl.errors import LowpValueError
from lowp_sycl.nn.gemm import cpu_multiplies_bfloat16
from lowp_sycl.products.api import attention

aten = torch.ops.aten
#: With fewer multiplications, setting a route up costs more than it saves.
_FEWEST = 1 << 24


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, None] | None:
    """As torch's flash attention, without what only its gradient needs."""
    # With fewer queries than keys, torch's causal mask is not ours.
    is_same = not dropout_p and (not is_causal or q.shape[-2] == k.shape[-2])
    if is_same and q.dtype == torch.float32 and q.numel() * k.shape[-2] >= _FEWEST:
        # Heads may be past our limit in size.
        with contextlib.suppress(LowpValueError):
            return attention(q, k, v, scale=scale, mask=attn_mask, causal=is_causal), None
    return None


class FastPaths(TorchDispatchMode):
    def __init__(self, may_round: bool = False) -> None:
        """If it `may_round`, a processor with instructions for bfloat16 multiplies matrices in that
        type, which is twice as fast or more."""
        super().__init__()
        self._rounds = may_round and cpu_multiplies_bfloat16()

    def _product(self, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor | None:
        suits = a.is_cpu and a.dtype == torch.float32 and (bias is None or bias.ndim == 1)
        if not (suits and len(a) * b.numel() >= _FEWEST and torch.backends.mkldnn.is_available()):
            return None
        if not self._rounds:
            return torch.ops.mkldnn._linear_pointwise(a, b.T.contiguous(), bias, "none", [], "")
        result = torch.mm(a.bfloat16(), b.bfloat16()).float()
        return result if bias is None else result.add_(bias)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        found: Any = None
        if op in (aten.mm.default, aten.addmm.default) and not kwargs:
            found = self._product(*args[-2:], *args[:-2])
        elif op is aten._scaled_dot_product_flash_attention_for_cpu.default:
            found = _attention(*args, **kwargs or {})
        return op(*args, **kwargs or {}) if found is None else found
