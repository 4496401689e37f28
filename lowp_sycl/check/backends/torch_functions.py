"""PyTorch's own ops under lp's names. Each is what a user of PyTorch would write, so an op that it
has no function for is left out, but for the gated ones, which every model writes as a product."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from lowp_sycl.quant.quantized import Quantized


def _gated(activation: Callable[..., Any]) -> Callable[..., Any]:
    def gated(a: Any, b: Any = None, swapped: bool = False) -> Any:
        if b is None:
            a, b = a.chunk(2, -1)[:: -1 if swapped else 1]
        return activation(a) * b

    return gated


def _floats(*operands: Any) -> None:
    if any(isinstance(x, Quantized) for x in operands):
        raise NotImplementedError("PyTorch has no such op for this quantized format")
    if len({x.dtype for x in operands if x is not None}) > 1:
        raise NotImplementedError("PyTorch has this op only for operands of one type")


def _quantize(x: Any, format: str, scale: float) -> Any:
    if format != "int8" or x.dtype != torch.float32:
        raise NotImplementedError("PyTorch quantizes only float32 to int8")
    # It warns that its quantized tensors are deprecated.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        codes = torch.quantize_per_tensor(x, scale, 0, torch.qint8).int_repr()
    return codes.view(torch.uint8), torch.tensor(scale)


def _rms_norm(x: Any, weight: Any = None, eps: float = 1e-6) -> Any:
    _floats(x, weight)
    return functional.rms_norm(x, x.shape[-1:], weight, eps)


def _layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    _floats(x, weight, bias)
    return functional.layer_norm(x, x.shape[-1:], weight, bias, eps)


def _linear(x: Any, w: Any) -> Any:
    _floats(x, w)
    return functional.linear(x, w)


def _matmul(a: Any, b: Any) -> Any:
    _floats(a, b)
    return a @ b


def _get_rows(w: Any, indices: Any, dtype: Any = torch.float32) -> Any:
    _floats(w)
    return functional.embedding(indices, w).to(dtype)


def _attention(
    q: Any, k: Any, v: Any, scale: Any = None, mask: Any = None, causal: bool = False
) -> Any:
    _floats(q, k, v)
    queries, keys = q.shape[-2], k.shape[-2]
    if causal and (queries != keys or mask is not None):
        # PyTorch's own flag lines the first query up with the first key.
        hidden = q.new_full((queries, keys), -torch.inf).triu(1 + keys - queries)
        mask, causal = hidden if mask is None else mask + hidden, False
    return functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True
    )


def _top_k(x: Any, k: int) -> Any:
    values, indices = torch.topk(x, k)
    return values, indices.int()


def _declining(function: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch says in several ways that it lacks a type."""

    @functools.wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except RuntimeError as error:
            if any(words in str(error) for words in ("not implemented", "not supported")):
                raise NotImplementedError(str(error)) from error
            raise

    return wrapper


_SAME_NAMES = "abs neg relu tanh sigmoid exp expm1 floor ceil trunc sqrt log sin cos isnan isinf"
_gelu = functools.partial(functional.gelu, approximate="tanh")
_PLAIN: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in f"{_SAME_NAMES} isfinite add sub mul div".split()},
    **{n: getattr(functional, n) for n in ("elu", "silu", "hardsigmoid", "hardswish", "softplus")},
    **{"sgn": torch.sign, "rint": torch.round, "sqr": torch.square, "clip": torch.clamp},
    **{"gelu": _gelu, "gelu_erf": functional.gelu, "leaky_relu": functional.leaky_relu},
    "step": lambda x: torch.heaviside(x, x.new_zeros(())),
    **{"reglu": _gated(torch.relu), "swiglu": _gated(functional.silu)},
    **{"geglu": _gated(_gelu), "geglu_erf": _gated(functional.gelu)},
    "cast": lambda x, dtype: x.to(dtype),
    "softmax": lambda x: torch.softmax(x, -1),
    **{"top_k": _top_k, "argmax": lambda x: x.argmax(-1).int()},
    **{"quantize": _quantize, "rms_norm": _rms_norm, "layer_norm": _layer_norm},
    **{"linear": _linear, "matmul": _matmul, "get_rows": _get_rows, "attention": _attention},
}
FUNCTIONS = {name: _declining(function) for name, function in _PLAIN.items()}
