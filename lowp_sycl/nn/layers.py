"""Linear and Embedding."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowp_sycl import _torch
from lowp_sycl.array.tensors import to_torch
from lowp_sycl.dtypes.formats import DTypeLike, resolve
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.nn import operators
from lowp_sycl.nn.packed import PackedWeight
from lowp_sycl.products.api import linear
from lowp_sycl.quant.quantized import Quantized

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def _computed_in(dtype: torch.dtype) -> torch.dtype:
    """No kernel works in float64, so a model in that type gets float32's precision here."""
    return torch.float32 if dtype == torch.float64 else dtype


def _converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    # Tensor.to costs microseconds even where it does nothing.
    return x if x.dtype == dtype else x.to(dtype)


class Layer(torch.nn.Module):
    """A module around one quantized matrix, which is not trained."""

    def __init__(self, weight: Quantized | PackedWeight) -> None:
        super().__init__()
        self.packed = weight if isinstance(weight, PackedWeight) else PackedWeight(weight)

    @property
    def weight(self) -> Quantized:
        """A view of the layer's buffers. Another of the same shape may be assigned."""
        return self.packed.quantized()

    @weight.setter
    def weight(self, weight: Quantized) -> None:
        if self.packed.data.is_meta or weight is not self.weight:
            packed = PackedWeight(weight)
            if packed.shape != self.packed.shape:
                raise LowpValueError(f"weight has shape {packed.shape}, not {self.packed.shape}")
            self.packed = packed


class Linear(Layer):
    """x @ weight.T + bias, for a Quantized `weight` of shape (out_features, in_features).

    The result has the type of `x`. Gradients go to `x` and to the bias.
    """

    def __init__(self, weight: Quantized | PackedWeight, bias: Any = None) -> None:
        super().__init__(weight)
        self.out_features, self.in_features = self.packed.shape
        if bias is not None:
            tensor = to_torch(bias)
            if tensor.dtype not in _FLOATS:
                raise LowpTypeError(f"bias must hold floats of 16 bits or more, not {tensor.dtype}")
            if tensor.shape != (self.out_features,):
                raise LowpValueError(
                    f"bias has shape {tuple(tensor.shape)}, but weight has {self.out_features} rows"
                )
            bias = tensor if isinstance(tensor, torch.nn.Parameter) else torch.nn.Parameter(tensor)
        self.register_parameter("bias", bias)

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(input, Tensor):
            raise LowpTypeError(f"input must be a tensor; lp.linear takes {type(input).__name__}")
        dtype, bias, packed, device = input.dtype, self.bias, self.packed, input.device.type
        if device != "meta" and torch.is_autocast_enabled(device) and dtype in _FLOATS[:3]:
            dtype = torch.get_autocast_dtype(device)
        x = _converted(input, _computed_in(dtype))
        bias = None if bias is None else _converted(bias, _computed_in(bias.dtype))
        if _is_watched(x, bias):
            return _converted(operators.product(x, packed.description, packed.bits(), bias), dtype)
        return _converted(linear(x, packed.quantized(), bias), dtype)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"


def _is_watched(x: Tensor, bias: Tensor | None) -> bool:
    """Whether torch must see the product. Its dispatch costs as much as a small layer's kernel."""
    if torch.compiler.is_compiling() or _torch.transform() or operators.is_forward_mode():
        return True
    needs_gradient = x.requires_grad or (bias is not None and bias.requires_grad)
    return bool(type(x) is not Tensor or x.is_meta or (needs_gradient and torch.is_grad_enabled()))


class Embedding(Layer):
    """The rows of a Quantized `weight` that the input names, in `dtype`.

    `dtype` follows the module's `.to`, `.half` and their kin, as a float weight's type would.
    """

    def __init__(self, weight: Quantized | PackedWeight, *, dtype: DTypeLike = "float32") -> None:
        super().__init__(weight)
        self.num_embeddings, self.embedding_dim = self.packed.shape
        #: As in torch's Embedding. It only ever concerns the weight's gradient.
        self.padding_idx: int | None = None
        self.dtype = getattr(torch, resolve(dtype).name, None)
        if self.dtype not in _FLOATS:
            raise LowpTypeError(f"dtype must be a float of 16 bits or more, not {dtype}")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device=self.packed.data.device)).dtype
        return super()._apply(fn, recurse)

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(input, Tensor):
            raise LowpTypeError(f"input must be a tensor; lp.get_rows takes {type(input).__name__}")
        packed, dtype = self.packed, _computed_in(self.dtype)
        return operators.get_rows(input, packed.description, packed.bits(), dtype).to(self.dtype)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, dtype={self.dtype}"
