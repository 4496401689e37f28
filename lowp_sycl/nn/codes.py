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
from lowp_sycl.nn import operators
from lowp_sycl.nn.packed import SHARED, packed, parsed, unpacked, with_shape
from lowp_sycl.products.api import linear
from lowp_sycl.quant.api import quantize
from lowp_sycl.quant.format import Layout
from lowp_sycl.quant.quantized import Quantized

aten = torch.ops.aten
FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def computed_in(dtype: torch.dtype) -> torch.dtype:
    """No kernel works in float64, so a model in that type gets float32's precision here."""
    return torch.float32 if dtype == torch.float64 else dtype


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

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Below autograd. Only a tracer needs the operator, whose dispatch is slow."""
        if self.has_values and type(x) is Tensor and not _torch.transform():
            return linear(x, self.quantized(), bias)
        return operators.linear(x, self.description, self.bits, bias)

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
    return operators.get_rows(indices, w.description, w.bits, computed_in(dtype)).to(dtype)


def _mm(dtype: torch.dtype, a: Any, b: Any) -> Tensor | None:
    if isinstance(a, Codes):
        y = None if isinstance(b, Codes) else _mm(dtype, b.mT, a.transposed())
        return None if y is None else y.mT.contiguous()
    x = a.to(computed_in(a.dtype))
    if b.is_transposed:
        return b.linear(x, None).to(a.dtype)
    return operators.linear_backward(x, b.description, b.bits).to(a.dtype)


def _addmm(_: torch.dtype, bias: Any, a: Any, b: Any, **factors: Any) -> Tensor | None:
    if factors or isinstance(bias, Codes) or isinstance(a, Codes):
        return None
    if not b.is_transposed or bias.shape != b.shape[1:]:
        return None
    dtype = computed_in(a.dtype)
    return b.linear(a.to(dtype), bias.to(dtype)).to(a.dtype)


def _by_expert(x: Tensor, w: Codes, experts: Tensor) -> Tensor:
    y = operators.experts_linear(x.to(computed_in(x.dtype)), w.description, w.bits, experts)
    return y.to(x.dtype)


def _bmm(dtype: torch.dtype, a: Any, b: Any) -> Tensor | None:
    if isinstance(a, Codes):
        y = None if isinstance(b, Codes) else _bmm(dtype, b.mT, a.transposed())
        return None if y is None else y.mT.contiguous()
    if not (b.is_stack and b.is_transposed) or a.shape[0] != b.shape[0]:
        return None
    experts = torch.arange(a.shape[0], device=a.device).repeat_interleave(a.shape[1])
    return _by_expert(a.flatten(0, 1), b, experts).view(*a.shape[:2], b.shape[2])


def _grouped_mm(
    _: torch.dtype, x: Any, w: Any, offs: Any = None, *rest: Any, **others: Any
) -> Tensor | None:
    """`offs` has the end of each expert's rows in `x`."""
    has_more = any(argument is not None for argument in (*rest, *others.values()))
    if has_more or offs is None or isinstance(x, Codes) or x.ndim != 2:
        return None
    if not (w.is_stack and w.is_transposed):
        return None
    rows = torch.arange(x.shape[0], dtype=offs.dtype, device=x.device)
    return _by_expert(x, w, torch.searchsorted(offs[:-1], rows, right=True))


#: The ops that run on our kernels. Each takes the weight's dtype and then the op's arguments, of
#: which at least one is Codes. It gives None for a case that it leaves to the decoded values.
PRODUCTS: dict[Any, Callable[..., Tensor | None]] = {
    aten.embedding.default: _embedding,
    aten.mm.default: _mm,
    aten.addmm.default: _addmm,
    aten.bmm.default: _bmm,
    aten._grouped_mm.default: _grouped_mm,
}
