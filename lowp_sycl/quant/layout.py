"""Layout: a format applied to a shape, from which the shapes of the stored arrays follow."""

from __future__ import annotations

import contextlib
import math
import operator
from dataclasses import dataclass
from typing import Any

from lowp_sycl.dtypes.formats import FLOAT32, UINT8, DType
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.ops.operand import Shape
from lowp_sycl.quant import ggml
from lowp_sycl.quant.formats import Format


@dataclass(frozen=True)
class Layout:
    format: Format
    shape: Shape
    #: Never negative.
    axis: int | None
    block_size: int | None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def element(self) -> DType:
        assert self.format.element is not None
        return self.format.element

    def data_bytes(self, elements: int) -> int:
        """The bytes that this many consecutive elements take in `data`."""
        if self.format.family == "ggml":
            blocks = ggml.FORMATS[self.format.name]
            return elements // blocks.block_size * blocks.block_bytes
        return -(-elements * self.element.width // 8)

    @property
    def data_shape(self) -> Shape:
        """(..., bytes per row), or flat where a row would end inside a byte."""
        if self.shape and (
            self.format.family == "ggml" or self.shape[-1] * self.element.width % 8 == 0
        ):
            return (*self.shape[:-1], self.data_bytes(self.shape[-1]))
        return (self.data_bytes(self.size),)

    @property
    def scale_shape(self) -> Shape:
        if self.axis is None:
            return ()
        length = self.shape[self.axis]
        if self.block_size is None:
            return (length,)
        blocks = -(-length // self.block_size)
        return (*self.shape[: self.axis], blocks, *self.shape[self.axis + 1 :])

    def arrays(self, zero_point: bool) -> dict[str, tuple[Shape, DType]]:
        """The shape and type of each array of a Quantized, by attribute."""
        arrays = {"data": (self.data_shape, UINT8)}
        if self.format.scale_type is not None:
            arrays["scale"] = self.scale_shape, self.format.scale_type
        if zero_point:
            arrays["zero_point"] = self.scale_shape, self.element
        if self.format.family == "nvfp4":
            arrays["tensor_scale"] = (), FLOAT32
        return arrays

    def __str__(self) -> str:
        text = f"format={self.format.name!r}, shape={self.shape}"
        return f"{text}, axis={self.axis}, block_size={self.block_size}"


def _integer(value: Any, name: str) -> int:
    if not isinstance(value, bool):
        with contextlib.suppress(TypeError):
            return operator.index(value)
    raise LowpTypeError(f"{name} must be an integer or None, not {value!r}")


def checked_axis(axis: Any, shape: Shape) -> int | None:
    if axis is None:
        return None
    index = _integer(axis, "axis")
    if not -len(shape) <= index < len(shape):
        raise LowpValueError(f"axis {index} is out of range for shape {shape}")
    return index % len(shape)


def checked_layout(fmt: Format, shape: Shape, axis: Any = None, block_size: Any = None) -> Layout:
    """The layout that a user's arguments ask for."""
    axis = checked_axis(axis, shape)
    if block_size is not None:
        block_size = _integer(block_size, "block_size")
        if block_size < 1:
            raise LowpValueError(f"block_size must be at least 1, not {block_size}")
    if fmt.block_size is None:
        if block_size is not None and axis is None:
            raise LowpValueError("block_size needs the axis that blocks run along, such as axis=-1")
        return Layout(fmt, shape, axis, block_size)

    blocks = f"{fmt.name} has blocks of {fmt.block_size}"
    if block_size not in (None, fmt.block_size):
        raise LowpValueError(f"block_size: {blocks}, not {block_size}; leave block_size out")
    if not shape:
        raise LowpValueError(f"{blocks} along an axis, and shape () has none; reshape the array")
    last = len(shape) - 1
    if fmt.family == "ggml":
        if axis not in (None, last):
            raise LowpValueError(f"axis: {blocks} along the last axis only; transpose the array")
        if shape[last] % fmt.block_size:
            raise LowpValueError(
                f"{blocks}, but shape {shape} has rows of {shape[last]}; pad the rows to a "
                f"multiple of {fmt.block_size}, or choose a format whose block divides them"
            )
    return Layout(fmt, shape, last if axis is None else axis, fmt.block_size)
