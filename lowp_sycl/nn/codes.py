"""Codes: the content of a quantized weight, and the products that torch's ops become on it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lowp_sycl import _torch
from lowp_sycl.errors import LowpError
from lowp_sycl.nn import gemm, operators
from lowp_sycl.nn.packed import SHARED, packed, parsed, unpacked, with_shape
from lowp_sycl.products import api as products
from lowp_sycl.quant.api import quantize
from lowp_sycl.quant.format import Layout
from lowp_sycl.quant.quantized import Quantized

aten = torch.ops.aten
FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def computed_in(dtype: torch.dtype) -> torch.dtype:
    """No kernel works in float64, so a model in that type gets float32's precision here."""
    return torch.float32 if dtype == torch.float64 else dtype


def converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    # Tensor.to costs microseconds even where it does nothing.
    return x if x.dtype is dtype else x.to(dtype)


def for_kernels(x: Tensor) -> Tensor:
    return x.float() if x.dtype is torch.float64 else x


@dataclass(frozen=True, eq=False)
class Codes:
    """A quantized matrix, or a stack of them. `description` and `bits` are as in packed.py."""

    description: str
    bits: list[Tensor]
    #: Whether its last two axes are those of the Quantized the other way round.
    is_transposed: bool = False
    #: The Quantized, by the addresses that the bits had when it was made.
    _made: dict[tuple[int, ...], Quantized] = field(default_factory=dict)

    @property
    def layout(self) -> Layout:
        return parsed(self.description)[0]

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, rows, columns = self.layout.shape
        return (*stack, columns, rows) if self.is_transposed else (*stack, rows, columns)

    @property
    def is_stack(self) -> bool:
        """Whether it is a stack whose arrays have the experts on their first axis."""
        layout = self.layout
        is_3d = len(layout.shape) == len(layout.data_shape) == 3
        return is_3d and layout.axis in (None, 2) and bool(layout.block_size)

    @property
    def has_values(self) -> bool:
        """Not on the meta device, nor while torch.compile traces."""
        return type(self.bits[0]) is Tensor and not self.bits[0].is_meta

    def transposed(self) -> Codes:
        return Codes(self.description, self.bits, not self.is_transposed, self._made)

    def copied(self, device: Any = None) -> Codes:
        bits = [x.to(device or x.device, copy=True) for x in self.bits]
        return Codes(self.description, bits, self.is_transposed)

    def quantized(self) -> Quantized:
        """A view: the same object, for as long as the bits stay where they are."""
        addresses = tuple([x.data_ptr() for x in self.bits])
        if (q := self._made.get(addresses)) is None:
            self._made.clear()
            q = self._made[addresses] = unpacked(self.description, self.bits)
        return q

    def _is_untraced(self, x: Tensor) -> bool:
        """The products below are outside autograd. Only a tracer needs their operators, whose
        dispatch is slow."""
        return type(x) is Tensor and self.has_values and not _torch.transform()

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self._is_untraced(x):
            return gemm.linear(x, self.quantized(), bias)
        return operators.linear(x, self.description, self.bits, bias)

    def by_expert(self, x: Tensor, experts: Tensor) -> Tensor:
        if self._is_untraced(x):
            y = products.linear_by_valid_experts(for_kernels(x), self.quantized(), experts)
        else:
            y = operators.experts_linear(for_kernels(x), self.description, self.bits, experts)
        return converted(y, x.dtype)

    def rows(self, indices: Tensor, dtype: torch.dtype) -> Tensor:
        if not torch.compiler.is_compiling() and self._is_untraced(indices) and not indices.is_meta:
            y = products.get_rows(self.quantized(), indices, computed_in(dtype))
        else:
            y = operators.get_rows(indices, self.description, self.bits, computed_in(dtype))
        return converted(y, dtype)

    def decoded(self, dtype: torch.dtype) -> Tensor:
        """A new, contiguous tensor."""
        values = operators.decoded(self.description, self.bits, computed_in(dtype))
        return (values.mT.contiguous() if self.is_transposed else values).to(dtype)

    def experts(self, key: int | slice | Tensor) -> Codes:
        """As torch indexes: a tensor gives a copy, and the others give a view."""

        def taken(field: str, x: Tensor) -> Any:
            if isinstance(key, Tensor):
                return x.clone() if field in SHARED else aten.index(x, [key])
            return x if field in SHARED else x[key]

        bits = list(map(taken, parsed(self.description)[1], self.bits))
        shape = *map(int, bits[0].shape[:-2]), *self.layout.shape[1:]
        return Codes(with_shape(self.description, shape), bits, self.is_transposed)

    def part(self, first: int, end: int, keeps_axis: bool) -> Codes | None:
        """A view of a range of the first axis, where the layout allows one."""
        layout = self.layout
        if self.is_stack:
            return self.experts(slice(first, end) if keeps_axis else first)
        is_matrix = len(layout.shape) == 2 and not self.is_transposed
        if is_matrix and self.has_values and layout.format.data_bits(layout.shape[1]) % 8 == 0:
            with contextlib.suppress(LowpError):
                return Codes(*packed(self.quantized()[first:end]))
        return None

    def times(self, factor: float) -> Codes | None:
        """The exact product in the same format, if a change of the scales gives it."""
        if math.frexp(factor)[0] != 0.5 or not self.has_values:
            return None
        wanted, product = self.decoded(torch.float32) * factor, self.copied()
        q = product.quantized()
        scale = q.scale if q.tensor_scale is None else q.tensor_scale
        if scale is not None and scale.dtype in FLOATS:
            scale.mul_(factor)
        else:
            with contextlib.suppress(LowpError):
                q = quantize(wanted.mT if self.is_transposed else wanted, q.format)
                product = Codes(*packed(q), self.is_transposed)
        return product if torch.equal(product.decoded(torch.float32), wanted) else None


def _embedding(dtype: torch.dtype, w: Any, indices: Tensor, *_: Any) -> Tensor | None:
    if not isinstance(w, Codes) or w.is_transposed:
        return None
    return w.rows(indices, dtype)


def _mm(dtype: torch.dtype, a: Any, b: Any) -> Tensor | None:
    if isinstance(a, Codes):
        y = None if isinstance(b, Codes) else _mm(dtype, b.mT, a.transposed())
        return None if y is None else y.mT.contiguous()
    if b.is_transposed:
        return converted(b.linear(for_kernels(a), None), a.dtype)
    return converted(operators.linear_backward(for_kernels(a), b.description, b.bits), a.dtype)


def _addmm(_: torch.dtype, bias: Any, a: Any, b: Any, **factors: Any) -> Tensor | None:
    if factors or isinstance(bias, Codes) or isinstance(a, Codes):
        return None
    if not b.is_transposed or bias.shape != b.shape[1:]:
        return None
    return converted(b.linear(for_kernels(a), converted(bias, computed_in(a.dtype))), a.dtype)


def _bmm(dtype: torch.dtype, a: Any, b: Any) -> Tensor | None:
    if isinstance(a, Codes):
        y = None if isinstance(b, Codes) else _bmm(dtype, b.mT, a.transposed())
        return None if y is None else y.mT.contiguous()
    if not (b.is_stack and b.is_transposed) or a.shape[0] != b.shape[0]:
        return None
    experts = torch.arange(a.shape[0], device=a.device).repeat_interleave(a.shape[1])
    return b.by_expert(a.flatten(0, 1), experts).view(*a.shape[:2], b.shape[2])


def _grouped_mm(
    _: torch.dtype, x: Any, w: Any, offs: Any = None, *rest: Any, **others: Any
) -> Tensor | None:
    """`offs` has the end of each expert's rows in `x`."""
    has_more = any(argument is not None for argument in (*rest, *others.values()))
    if has_more or offs is None or isinstance(x, Codes) or x.ndim != 2:
        return None
    if not (w.is_stack and w.is_transposed) or offs.shape != w.shape[:1]:
        return None
    rows = torch.arange(x.shape[0], dtype=offs.dtype, device=x.device)
    return w.by_expert(x, torch.searchsorted(offs[:-1], rows, right=True))


#: The ops that run on our kernels. Each takes the weight's dtype and then the op's arguments, of
#: which at least one is Codes. It gives None for a case that it leaves to the decoded values.
PRODUCTS: dict[Any, Callable[..., Tensor | None]] = {
    aten.embedding.default: _embedding,
    aten.mm.default: _mm,
    aten.addmm.default: _addmm,
    aten.bmm.default: _bmm,
    aten._grouped_mm.default: _grouped_mm,
}
