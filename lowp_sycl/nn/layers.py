"""Linear and Embedding."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lowp_sycl import _torch
from lowp_sycl.array.tensors import to_torch
from lowp_sycl.dtypes.formats import DTypeLike, resolve
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.models.rules.modules import Place
from lowp_sycl.nn import gemm, operators, state
from lowp_sycl.nn.codes import FLOATS, Codes, converted, for_kernels
from lowp_sycl.nn.weight import QuantizedWeight, codes_of, direct_codes, frozen, of_codes
from lowp_sycl.quant.quantized import Quantized


def _parameter(weight: Any, dtype: torch.dtype) -> Any:
    if not isinstance(weight, Quantized | QuantizedWeight):
        raise LowpTypeError(
            f"weight must be an lp.Quantized, not {type(weight).__name__}; make one with "
            "lp.quantize"
        )
    if weight.ndim != 2:
        raise LowpValueError(f"weight must be a matrix, but its shape is {tuple(weight.shape)}")
    if isinstance(weight, Quantized):
        weight = QuantizedWeight.of(weight, dtype)
    return weight if isinstance(weight, torch.nn.Parameter) else frozen(weight)


class Layer(torch.nn.Module):
    """A module around one quantized matrix, which is not trained. A Quantized of the same shape may
    be assigned to its `weight`."""

    def _hold(self, weight: Any, dtype: torch.dtype) -> None:
        self._parameters["weight"] = _parameter(weight, dtype)
        state.add_hooks(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and isinstance(value, Quantized):
            if value.shape != (shape := tuple(self.weight.shape)):
                raise LowpValueError(f"weight has shape {value.shape}, not {shape}")
            value = _parameter(value, self.weight.dtype)
        super().__setattr__(name, value)

    def __setstate__(self, content: dict[str, Any]) -> None:
        """In the pickles of earlier releases, the weight is in a PackedWeight."""
        dtype = content.pop("dtype", None)
        super().__setstate__(content)
        if (old := self._modules.pop("packed", None)) is not None:
            # Tied layers share it.
            if "weight" not in vars(old):
                weight = of_codes(Codes(old.description, list(old.buffers())), torch.float32)
                vars(old)["weight"] = frozen(weight)
            if dtype := dtype or getattr(self._parameters.get("bias"), "dtype", None):
                old.weight.data = old.weight.to(dtype)
            self._hold(old.weight, old.weight.dtype)

    def _layout_text(self) -> str:
        return f", {codes.layout}" if (codes := codes_of(self.weight)) else ""


class Linear(Layer, torch.nn.Linear):
    """x @ weight.T + bias, for a Quantized `weight` of shape (out_features, in_features).

    The result has the type of `x`. Gradients go to `x` and to the bias.
    """

    def __init__(self, weight: Quantized | QuantizedWeight, bias: Any = None) -> None:
        torch.nn.Module.__init__(self)
        bias = None if bias is None else to_torch(bias)
        self._hold(
            weight, bias.dtype if bias is not None and bias.dtype in FLOATS else torch.float32
        )
        self.out_features, self.in_features = self.weight.shape
        if bias is not None:
            if bias.dtype not in FLOATS:
                raise LowpTypeError(f"bias must hold floats of 16 bits or more, not {bias.dtype}")
            if bias.shape != (self.out_features,):
                raise LowpValueError(
                    f"bias has shape {tuple(bias.shape)}, but weight has {self.out_features} rows"
                )
            bias = bias if isinstance(bias, torch.nn.Parameter) else torch.nn.Parameter(bias)
        self.register_parameter("bias", bias)

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(input, Tensor):
            raise LowpTypeError(f"input must be a tensor; lp.linear takes {type(input).__name__}")
        if (codes := direct_codes(self.weight)) is None:
            return super().forward(input)
        dtype, bias = input.dtype, self.bias
        if torch._C._is_any_autocast_enabled() and not input.is_meta:
            device = input.device.type
            if torch.is_autocast_enabled(device) and dtype in FLOATS[:3]:
                dtype = torch.get_autocast_dtype(device)
                input = input.to(dtype)
        x, bias = for_kernels(input), None if bias is None else for_kernels(bias)
        if _is_watched(x, bias):
            return converted(operators.product(x, codes.description, codes.bits, bias), dtype)
        return converted(gemm.linear(x, codes.quantized(), bias), dtype)

    def extra_repr(self) -> str:
        return str(super().extra_repr()) + self._layout_text()


def _is_watched(x: Tensor, bias: Tensor | None) -> bool:
    """Whether torch must see the product. Its dispatch costs as much as a small layer's kernel."""
    if torch.compiler.is_compiling() or _torch.transform() or _torch.is_forward_mode():
        return True
    needs_gradient = x.requires_grad or (bias is not None and bias.requires_grad)
    return bool(type(x) is not Tensor or x.is_meta or (needs_gradient and torch.is_grad_enabled()))


class Embedding(Layer, torch.nn.Embedding):
    """The rows of a Quantized `weight` that the input names, in `dtype`.

    `dtype` follows the module's `.to`, `.half` and their kin, as a float weight's type would.
    """

    # The options of torch's Embedding.
    padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse = None, None, 2.0, False, False

    def __init__(
        self, weight: Quantized | QuantizedWeight, *, dtype: DTypeLike = "float32"
    ) -> None:
        torch.nn.Module.__init__(self)
        if (wanted := getattr(torch, resolve(dtype).name, None)) not in FLOATS:
            raise LowpTypeError(f"dtype must be a float of 16 bits or more, not {dtype}")
        self._hold(weight, wanted)
        self.num_embeddings, self.embedding_dim = self.weight.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.weight.dtype

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(input, Tensor):
            raise LowpTypeError(f"input must be a tensor; lp.get_rows takes {type(input).__name__}")
        if (codes := direct_codes(self.weight)) is None:
            return super().forward(input)
        return codes.rows(input, self.dtype)

    def extra_repr(self) -> str:
        return str(super().extra_repr()) + self._layout_text()


def obstacle(places: list[Place]) -> str:
    """Why these tied places cannot hold a quantized weight, if they cannot."""
    if len({place.is_transposed for place in places}) > 1:
        return "tied to its own transpose"
    if any(getattr(place.module, "max_norm", None) is not None for place in places):
        return "max_norm changes the weight"
    return ""


def install(places: list[Place], weight: QuantizedWeight) -> None:
    """`weight` is (..., outputs, inputs). Each module stays the same object, with its hooks and its
    bias. One of torch's own classes becomes ours, whose forward is quicker."""
    if places[0].is_transposed:
        weight = QuantizedWeight.of(weight.quantized(), weight.dtype, is_transposed=True)
    parameter = frozen(weight)
    for place in places:
        module = place.module
        if type(module) is torch.nn.Linear:
            module.__class__ = Linear
        elif type(module) is torch.nn.Embedding:
            module.__class__ = Embedding
        module._parameters[place.attribute] = parameter
        state.add_hooks(module)
