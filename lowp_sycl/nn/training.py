"""fake_quantize."""

from __future__ import annotations

from typing import Any

import torch

from lowp_sycl._torch import dtype_name, uncompiled
from lowp_sycl.array.casts import cast
from lowp_sycl.dtypes.formats import DTYPES, resolve
from lowp_sycl.errors import LowpTypeError
from lowp_sycl.nn.operators import transforms
from lowp_sycl.quant.api import dequantize, quantize
from lowp_sycl.quant.formats import FORMATS


def _rounded(x: torch.Tensor, format: Any, options: dict[str, Any]) -> torch.Tensor:
    name = dtype_name(format) or (format if isinstance(format, str) else resolve(format).name)
    if name.lower() in FORMATS or name.lower() not in DTYPES or not DTYPES[name.lower()].is_float:
        return dequantize(quantize(x, format, **options), x.dtype, out=torch.empty_like(x))
    if unknown := options.keys() - {"saturate", "rounding", "seed", "device"}:
        raise LowpTypeError(f"{min(unknown)}: {name} has no scales, and takes lp.cast's options")
    return cast(cast(x, name.lower(), **options), x.dtype, out=torch.empty_like(x))


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(x: torch.Tensor, format: Any, options: dict[str, Any]) -> torch.Tensor:
        return _rounded(x.detach(), format, options)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing is kept."""

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        return gradient, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: torch.Tensor, *_: None) -> torch.Tensor:
        return tangent

    @staticmethod
    def vmap(info: Any, axes: Any, x: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, int]:
        """Each sample has scales of its own."""
        if any(axis is not None for axis in axes[2].values()):
            raise LowpTypeError("only x may be batched in fake_quantize; loop over its options")
        return torch.stack([_StraightThrough.apply(own, *rest) for own in x.unbind(axes[0])]), 0


@uncompiled
def fake_quantize(x: torch.Tensor, format: str, **options: Any) -> torch.Tensor:
    """The values that `x` has after lp.quantize with these options, in its own type.

    A float type that is no format of lp.quantize, such as bfloat16, rounds as lp.cast does.
    The gradient passes through unchanged, also where a value was clipped.
    """
    if not isinstance(x, torch.Tensor):
        raise LowpTypeError(
            f"x must be a tensor; for a {type(x).__name__}, use lp.dequantize(lp.quantize(...))"
        )
    for name, value in options.items():
        if isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled():
            raise LowpTypeError(f"{name} requires a gradient, but only x gets one; use .detach()")
    if torch.jit.is_tracing() or "Functionalize" in transforms():
        raise LowpTypeError("fake_quantize cannot be traced; trace a model of quantized layers")
    return _StraightThrough.apply(x, format, options)
