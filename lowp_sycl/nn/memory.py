"""The memory that a quantized weight and its views share, and how a view finds its codes there.

A view is a shape, strides and an offset, just as torch would give them for a float tensor. They
count in the elements that the codes would decode to.
"""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowp_sycl.errors import LowpTypeError
from lowp_sycl.nn.codes import Codes


class Window(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, x: Tensor) -> Window:
        return cls(tuple(x.shape), x.stride(), x.storage_offset(), x.dtype)

    @classmethod
    @functools.lru_cache(maxsize=4096)
    def dense(cls, shape: tuple[int, ...], dtype: torch.dtype, offset: int = 0) -> Window:
        strides = tuple(math.prod(shape[k + 1 :]) for k in range(len(shape)))
        return cls(shape, strides, offset, dtype)

    @property
    def end(self) -> int:
        """The position after its last element."""
        last: int = sum(map(operator.mul, self.shape, self.strides)) - sum(self.strides)
        return self.offset + last + 1

    def transposed(self) -> Window:
        (*stack, rows, columns), (*steps, down, across), offset, dtype = self
        return Window((*stack, columns, rows), (*steps, across, down), offset, dtype)

    def is_like(self, other: Window) -> bool:
        """Whether both show the same elements in the same places."""
        if self.strides == other.strides or self.shape != other.shape:
            return self == other
        if (self.offset, self.dtype) != (other.offset, other.dtype):
            return False
        pairs = zip(self.shape, self.strides, other.strides, strict=True)
        return all(a == b or size == 1 for size, a, b in pairs)

    def on(self, x: Tensor, start: int = 0) -> Tensor:
        """The view of `x`, a contiguous tensor that holds the elements from `start` on."""
        x = x if x.dtype == self.dtype else x.view(self.dtype)
        return x.as_strided(self.shape, self.strides, self.offset - start)


@functools.lru_cache(maxsize=4096)
def viewed(window: Window, whole: tuple[int, ...], op: Any, *args: Any) -> Window | list[Window]:
    """What a view op makes of a window on memory of the shape `whole`. torch works that out, on a
    tensor without memory that no tracer sees."""
    with torch._C._DisableTorchDispatch():
        views = op(window.on(torch.empty(whole, dtype=window.dtype, device="meta")), *args)
    if not isinstance(views, Tensor):
        return [Window.of(view) for view in views]
    if views.itemsize != window.dtype.itemsize:
        raise LowpTypeError("a quantized weight has no floats' bytes; view its .dequantize()")
    return Window.of(views)


class Part(NamedTuple):
    """Adjacent elements of a Memory."""

    codes: Codes
    start: int

    def narrowed(self, window: Window) -> Part:
        """The fewest experts or rows of these that hold the window."""
        length, *rest = self.codes.shape
        step = math.prod(rest)
        if not step or 0 in window.shape or type(window.end) is not int:
            return self
        first, end = (window.offset - self.start) // step, -((self.start - window.end) // step)
        drops_axis = len(rest) > 1 and end - first == 1 and len(window.shape) <= len(rest)
        if end - first == length and not drops_axis:
            return self
        if (codes := self.codes.part(first, end, not drops_axis)) is None:
            return self
        return Part(codes, self.start + first * step).narrowed(window)

    def codes_of(self, window: Window, dtype: torch.dtype) -> Codes | None:
        """Its codes, if the window shows just these, either way round."""
        whole = Window.dense(self.codes.shape, dtype, self.start)
        if window.is_like(whole):
            return self.codes
        return self.codes.transposed() if window.is_like(whole.transposed()) else None


@dataclass(eq=False)
class Memory:
    codes: Codes
    dtype: torch.dtype
    #: A contiguous tensor that holds the elements now, after a write that the codes could not take.
    successor: Tensor | None = None
    #: Whether a traced graph has the codes, which would miss a successor.
    is_traced: bool = False
    #: Whether it is a slice of a Quantized, whose other rows need the same scales.
    shares_scales: bool = False
