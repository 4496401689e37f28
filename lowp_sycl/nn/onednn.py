"""PyTorch's float32 products on a CPU go to MKL, which leaves most of an AMD processor's vector
units idle. oneDNN, which it also has, is up to three times as fast there."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
#: With fewer multiplications, setting oneDNN up costs more than it saves.
_FEWEST = 1 << 24


class OneDnnProducts(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if op in (aten.mm.default, aten.addmm.default) and not kwargs:
            *bias, a, b = args
            suits = a.is_cpu and a.dtype == torch.float32 and all(x.ndim == 1 for x in bias)
            if suits and len(a) * b.numel() >= _FEWEST and torch.backends.mkldnn.is_available():
                linear = torch.ops.mkldnn._linear_pointwise
                return linear(a, b.T.contiguous(), next(iter(bias), None), "none", [], "")
        return op(*args, **(kwargs or {}))
