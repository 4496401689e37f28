"""Takes a checkpoint's tensors as the parts of quantized weights, checking each one's type and
shape against what the scheme in config.json implies."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import numpy as np

from lowp_sycl.dtypes.formats import DTYPES, FLOAT32
from lowp_sycl.errors import LowpValueError
from lowp_sycl.models.mapped import FileTensor
from lowp_sycl.models.safetensors.coded import CodedTensor, Host, elements
from lowp_sycl.ops.operand import Shape
from lowp_sycl.quant.format import Layout
from lowp_sycl.quant.formats import FORMATS
from lowp_sycl.quant.grid import BlockSize

WIDE_FLOATS = ("float32", "float16", "bfloat16", "float64")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
#: The types in which files hold the scales of the MX formats.
EXPONENTS = ("uint8", "float8_e8m0fnu")


class Unreadable(Exception):
    """A scheme that we do not read. The message names it."""


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


class Parts:
    def __init__(self, tensors: dict[str, FileTensor], config: Path) -> None:
        self.tensors, self._config = tensors, config

    def stems(self, suffix: str) -> Iterator[str]:
        return (name.removesuffix(suffix) for name in self.tensors if name.endswith(suffix))

    def take(self, name: str, types: Collection[str], shape: Shape | None = None) -> FileTensor:
        """Axes of length 1 do not count. Without a `shape`, any of two axes or more will do."""
        tensor = self.tensors.get(name)
        if tensor is None:
            raise LowpValueError(
                f"tensor '{name}' is missing, though the scheme in {self._config} needs it; "
                "give the folder with all of the model's shards"
            )
        fits = (
            len(tensor.shape) >= 2 if shape is None else _squeezed(tensor.shape) == _squeezed(shape)
        )
        if tensor.type not in types or not fits:
            wanted = "two axes or more" if shape is None else f"shape {shape}"
            raise tensor.error(
                f"is {tensor.type} of shape {tensor.shape}, but the scheme in {self._config} needs "
                f"{' or '.join(types)} of {wanted}"
            )
        return tensor

    def scale(self, name: str, layout: Layout) -> tuple[FileTensor, Layout]:
        """The scales, and the layout with their type. Read them with `scales_of`."""
        own = layout.format.arrays(layout)["scale"][1]
        types = (*WIDE_FLOATS, "float8_e8m0fnu") if own is FLOAT32 else (own.name, "uint8")
        tensor = self.take(name, types, layout.scale_shape)
        return tensor, layout.keeping(DTYPES[tensor.type])

    def float8(self, name: str, scale_name: str, block_size: BlockSize | None) -> CodedTensor:
        """A weight of fp8 under blocks, or else under one scale or one for each row."""
        codes, scale = self.take(name, FLOAT8), self.tensors.get(scale_name)
        if block_size == (1, 32) and scale and scale.type in EXPONENTS:
            return self.mxfp8(name, scale_name)
        by_rows = block_size is None and scale and scale.size == codes.shape[0] > 1
        layout = FORMATS[codes.type].layout(codes.shape, 0 if by_rows else None, block_size)
        return self.plain(name, codes, layout, scale_name)

    def mxfp8(self, name: str, scale_name: str) -> CodedTensor:
        codes = self.take(name, ["float8_e4m3fn"])
        return self.plain(name, codes, FORMATS["mxfp8_e4m3"].layout(codes.shape), scale_name)

    def order(self, name: str, layout: Layout) -> Host | None:
        """From the group of each column, if there is such a tensor: the order in which the groups
        follow each other, unless that is the columns' own."""
        if name not in self.tensors:
            return None
        tensor = self.take(name, ["int32", "int64"], layout.shape[-1:])
        groups = elements(tensor).reshape(-1)
        size = layout.block_size if isinstance(layout.block_size, int) else max(groups.size, 1)
        plain = np.arange(groups.size) // size
        if (groups == -1).all() or (groups == plain).all():
            return None
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if (groups[order] != plain).any():
            raise tensor.error(f"does not give each group {size} columns, as {self._config} says")
        return order

    def plain(self, name: str, codes: FileTensor, layout: Layout, scale_name: str) -> CodedTensor:
        """A weight without zero points, whose codes are packed as ours are."""
        scale, layout = self.scale(scale_name, layout)
        return CodedTensor.of(
            name,
            layout,
            [codes, scale],
            lambda: {"data": codes.data, "scale": scales_of(scale, layout)},
        )

    def nvfp4(self, name: str, codes_name: str, second_name: str, divides: bool) -> CodedTensor:
        """`second_name` is the scale of the whole tensor, or what `divides` it."""
        codes = self.take(codes_name, ["uint8"])
        layout = FORMATS["nvfp4"].layout(unpacked_shape(codes))
        scale, _ = self.scale(f"{name}_scale", layout)
        second = self.take(second_name, WIDE_FLOATS, ())
        value = float(elements(second).item())
        if not math.isfinite(value) or (divides and value == 0):
            raise second.error(
                f"is {value}, which scales nothing; fetch or convert the model again"
            )
        arrays: dict[str, Host] = {"data": codes.data, "scale": scale.data}
        arrays["tensor_scale"] = np.array(1 / value if divides else value, np.float32)
        return CodedTensor.of(name, layout, [codes, scale, second], lambda: arrays)


#: Finds the quantized weights among a checkpoint's tensors.
CodedReader = Callable[[Parts], Iterator[CodedTensor]]


def unpacked_shape(pairs: FileTensor) -> Shape:
    """Of codes of 4 bits, two to a byte."""
    return (*pairs.shape[:-1], 2 * pairs.shape[-1])


def scales_of(scale: FileTensor, layout: Layout) -> Host:
    dtype = layout.format.arrays(layout)["scale"][1]
    return scale.data if dtype.itemsize == 1 else elements(scale).astype(dtype.numpy, copy=False)
