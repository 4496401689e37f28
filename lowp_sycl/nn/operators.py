"""Our products and decoding as torch operators, which its tracers and transforms understand.

A weight comes as the `description` and `bits` of packed.py.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves

from lowp_sycl._torch import is_forward_mode
from lowp_sycl.nn import gemm
from lowp_sycl.nn.packed import parsed, unpacked
from lowp_sycl.products import api as products
from lowp_sycl.quant.api import dequantize


@torch.library.custom_op("lowp_sycl::linear", mutates_args=())
def linear(x: Tensor, description: str, bits: list[Tensor], bias: Tensor | None) -> Tensor:
    return gemm.linear(x, unpacked(description, bits), bias)


@linear.register_fake
def _(x: Tensor, description: str, bits: list[Tensor], bias: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], parsed(description)[0].shape[0]))


@torch.library.custom_op("lowp_sycl::linear_backward", mutates_args=())
def linear_backward(gradient: Tensor, description: str, bits: list[Tensor]) -> Tensor:
    return gemm.linear_backward(gradient, unpacked(description, bits))


@linear_backward.register_fake
def _(gradient: Tensor, description: str, bits: list[Tensor]) -> Tensor:
    return gradient.new_empty((*gradient.shape[:-1], parsed(description)[0].shape[1]))


def _keep_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.description = inputs[1]
    ctx.save_for_backward(*inputs[2])


def _gradients(ctx: Any, gradient: Tensor, is_transposed: bool) -> tuple[Any, ...]:
    """Of the first input, the description, the bits, and for `linear` the bias."""
    bits, of_x, of_bias = list(ctx.saved_tensors), None, None
    if ctx.needs_input_grad[0]:
        of_x = product(gradient, ctx.description, bits, None, not is_transposed)
    if not is_transposed and ctx.needs_input_grad[3]:
        of_bias = gradient.unsqueeze(0).sum(list(range(gradient.ndim)), dtype=torch.float32)
    return (of_x, None, [None] * len(bits), of_bias)[: 3 if is_transposed else 4]


linear.register_autograd(
    functools.partial(_gradients, is_transposed=False), setup_context=_keep_weight
)
linear_backward.register_autograd(
    functools.partial(_gradients, is_transposed=True), setup_context=_keep_weight
)


class _Transformed(torch.autograd.Function):
    """Either product under torch.func and in forward mode, which no operator can be taught."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, description: str, is_transposed: bool, bias: Any, *bits: Any) -> Tensor:
        if is_transposed:
            return linear_backward(x, description, list(bits))
        return linear(x, description, list(bits), bias)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.description, ctx.is_transposed, _, *bits = inputs
        ctx.save_for_backward(*bits)
        ctx.save_for_forward(*bits)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        of_x, _, of_bits, *of_bias = _gradients(ctx, gradient, ctx.is_transposed)
        return of_x, None, None, next(iter(of_bias), None), *of_bits

    @staticmethod
    def jvp(ctx: Any, of_x: Tensor, _: None, __: None, of_bias: Any, *___: Any) -> Tensor:
        return product(of_x, ctx.description, list(ctx.saved_tensors), of_bias, ctx.is_transposed)


def transforms() -> set[str]:
    """Those of torch.func under which this thread runs."""
    return {level.key().name for level in torch._C._functorch.get_interpreter_stack() or ()}


def product(
    x: Tensor, description: str, bits: list[Tensor], bias: Any, is_transposed: bool = False
) -> Tensor:
    """x @ w.T + bias, or x @ w if `is_transposed`, with every derivative."""
    is_eager = not torch.compiler.is_compiling()
    if is_eager and torch._C._functorch.is_legacy_batchedtensor(x):
        # autograd's `is_grads_batched` has no way to batch an operator that takes a list.
        w = decoded(description, bits, x.dtype)
        return x @ (w if is_transposed else w.T) + (0 if bias is None else bias)
    if is_eager and (is_forward_mode() or {"Grad", "Jvp"} & transforms()):
        return _Transformed.apply(x, description, is_transposed, bias, *bits)
    return _Transformed.forward(x, description, is_transposed, bias, *bits)


@torch.library.custom_op("lowp_sycl::get_rows", mutates_args=())
def get_rows(indices: Tensor, description: str, bits: list[Tensor], dtype: torch.dtype) -> Tensor:
    return products.get_rows(unpacked(description, bits), indices, dtype)


@get_rows.register_fake
def _(indices: Tensor, description: str, bits: list[Tensor], dtype: torch.dtype) -> Tensor:
    return indices.new_empty((*indices.shape, parsed(description)[0].shape[1]), dtype=dtype)


@torch.library.custom_op("lowp_sycl::experts_linear", mutates_args=())
def experts_linear(x: Tensor, description: str, bits: list[Tensor], experts: Tensor) -> Tensor:
    """Each row of the matrix `x` times the matrix that its entry of `experts` names."""
    return products.linear_by_valid_experts(x, unpacked(description, bits), experts)


@experts_linear.register_fake
def _(x: Tensor, description: str, bits: list[Tensor], experts: Tensor) -> Tensor:
    return x.new_empty((x.shape[0], parsed(description)[0].shape[1]))


@torch.library.custom_op("lowp_sycl::dequantize", mutates_args=())
def decoded(description: str, bits: list[Tensor], dtype: torch.dtype) -> Tensor:
    out = bits[0].new_empty(parsed(description)[0].shape, dtype=dtype)
    return dequantize(unpacked(description, bits), dtype, out=out)


@decoded.register_fake
def _(description: str, bits: list[Tensor], dtype: torch.dtype) -> Tensor:
    return bits[0].new_empty(parsed(description)[0].shape, dtype=dtype)


def _batched(operator: Any, info: Any, axes: Any, x: Tensor, *rest: Any) -> tuple[Tensor, int]:
    """The rule for torch.vmap. Each operator takes any leading axes in its first input, and only
    batches of weights or biases need a loop."""
    if all(axis is None for axis in tree_leaves(axes[1:])):
        return operator(x.movedim(axes[0], 0), *rest), 0
    (leaves, structure), flat_axes = tree_flatten((x, *rest)), tree_leaves(axes)
    results = []
    for k in range(info.batch_size):
        pairs = zip(leaves, flat_axes, strict=True)
        own = [leaf if axis is None else leaf.select(axis, k) for leaf, axis in pairs]
        results.append(operator(*structure.unflatten(own)))
    return torch.stack(results), 0


for _operator in linear, linear_backward, get_rows:
    _operator.register_vmap(functools.partial(_batched, _operator))
