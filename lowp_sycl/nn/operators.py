"""lp.linear and lp.get_rows as torch operators, which autograd and torch.compile understand.

A weight comes as the `description` and `bits` of packed.py.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lowp_sycl.linear import api as products
from lowp_sycl.nn.packed import parsed, unpacked

#: The most weights that the backward pass holds as floats at a time, unless one row has more.
DECODED_WEIGHTS = 1 << 21


@torch.library.custom_op("lowp_sycl::linear", mutates_args=())
def linear(x: Tensor, description: str, bits: list[Tensor], bias: Tensor | None) -> Tensor:
    return products.linear(x, unpacked(description, bits), bias)


@linear.register_fake
def _(x: Tensor, description: str, bits: list[Tensor], bias: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], parsed(description)[0].shape[0]))


@torch.library.custom_op("lowp_sycl::linear_backward", mutates_args=())
def linear_backward(gradient: Tensor, description: str, bits: list[Tensor]) -> Tensor:
    """gradient @ w, summed in float32 over a few rows of w at a time."""
    w = unpacked(description, bits)
    (rows, columns), batch = w.shape, gradient.shape[:-1]
    flat, step = gradient.reshape(batch.numel(), rows), max(DECODED_WEIGHTS // max(columns, 1), 1)
    total = flat.new_zeros((len(flat), columns), dtype=torch.float32)
    decoded = total.new_empty((min(step, rows), columns))
    for start in range(0, rows, step):
        part = range(start, min(start + step, rows))
        values = products.get_rows(w, part, out=decoded[: len(part)])
        total.addmm_(flat[:, start : part.stop].float(), values)
    return total.to(gradient.dtype).reshape(*batch, columns)


@linear_backward.register_fake
def _(gradient: Tensor, description: str, bits: list[Tensor]) -> Tensor:
    return gradient.new_empty((*gradient.shape[:-1], parsed(description)[0].shape[1]))


def _keep_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.description = inputs[1]
    ctx.save_for_backward(*inputs[2])


def _linear_gradients(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    bits, of_x, of_bias = list(ctx.saved_tensors), None, None
    if ctx.needs_input_grad[0]:
        of_x = linear_backward(gradient, ctx.description, bits)
    if ctx.needs_input_grad[3]:
        of_bias = torch.atleast_2d(gradient).flatten(end_dim=-2).sum(0, dtype=torch.float32)
    return of_x, None, [None] * len(bits), of_bias


def _second_gradients(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    bits = list(ctx.saved_tensors)
    return linear(gradient, ctx.description, bits, None), None, [None] * len(bits)


linear.register_autograd(_linear_gradients, setup_context=_keep_weight)
linear_backward.register_autograd(_second_gradients, setup_context=_keep_weight)


@torch.library.custom_op("lowp_sycl::get_rows", mutates_args=())
def get_rows(indices: Tensor, description: str, bits: list[Tensor], dtype: torch.dtype) -> Tensor:
    return products.get_rows(unpacked(description, bits), indices, dtype)


@get_rows.register_fake
def _(indices: Tensor, description: str, bits: list[Tensor], dtype: torch.dtype) -> Tensor:
    return indices.new_empty((*indices.shape, parsed(description)[0].shape[1]), dtype=dtype)
