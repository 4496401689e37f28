"""fake_quantize."""

from __future__ import annotations

from typing import Any

import torch

from lowp_sycl._torch import uncompiled
from lowp_sycl.errors import LowpTypeError
from lowp_sycl.quant.api import dequantize, quantize


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, format: str, options: dict[str, Any]) -> torch.Tensor:
        return dequantize(quantize(x, format, **options), x.dtype, out=torch.empty_like(x))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        return gradient, None, None


@uncompiled
def fake_quantize(x: torch.Tensor, format: str, **options: Any) -> torch.Tensor:
    """The values that `x` has after lp.quantize with these options, in its own type.

    The gradient passes through unchanged, also where a value was clipped.
    """
    if not isinstance(x, torch.Tensor):
        raise LowpTypeError(
            f"x must be a tensor; for a {type(x).__name__}, use lp.dequantize(lp.quantize(...))"
        )
    for name, value in options.items():
        if isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled():
            raise LowpTypeError(f"{name} requires a gradient, but only x gets one; use .detach()")
    return _StraightThrough.apply(x, format, options)
