"""What a model's weight is quantized to, and how a file describes a quantized tensor."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

import numpy as np

from lowp_sycl.array.casts import cast
from lowp_sycl.array.functions import scale
from lowp_sycl.array.kinds import AnyArray, ArrayLike, OfKind
from lowp_sycl.dtypes.formats import DTYPES, DTypeLike
from lowp_sycl.ops.operand import Shape
from lowp_sycl.ops.rules import checked_shape
from lowp_sycl.quant.api import dequantize, quantize
from lowp_sycl.quant.format import SIGNED, Format, Layout
from lowp_sycl.quant.formats import FORMATS, lookup, parse, spelled, with_blocks
from lowp_sycl.quant.grid import BlockSize
from lowp_sycl.quant.hessian import Hessian
from lowp_sycl.runtime.devices import DeviceLike

FLOATS = ("float32", "float16", "bfloat16")


class Keywords(TypedDict, total=False):
    """Those of lp.quantize that can apply to all of a model's weights."""

    axis: int | None
    block_size: BlockSize | None
    symmetric: bool
    scale: ArrayLike
    zero_point: ArrayLike
    tensor_scale: ArrayLike
    scale_mode: str | None
    scale_dtype: DTypeLike
    rounding: str
    seed: int | AnyArray | None
    importance: ArrayLike | None
    hessian: ArrayLike | None
    check: bool
    device: DeviceLike


class Result(NamedTuple):
    """What a weight has become."""

    #: A Quantized, or for a float type an array.
    value: Any
    #: A tensor scale that a GGUF keeps beside the blocks.
    factor: float | None = None

    def decoded(self, device: DeviceLike) -> Any:
        """What a reader gets, as lp.error takes it."""
        if self.factor is None:
            return self.value
        return scale(dequantize(self.value), self.factor, device=device)


@dataclasses.dataclass(frozen=True)
class Spec:
    """A format for weights of any shape, or one of FLOATS.

    It has the defaults that suit a model, where lp.quantize has ONNX's: a scale for each row, in
    the weight's own type; zero points in the unsigned formats; and all 16 codes of int4.
    """

    name: str
    block_size: BlockSize | None = None
    #: These win over the defaults.
    options: Keywords = dataclasses.field(default_factory=Keywords, hash=False)

    @classmethod
    def parse(cls, text: Any, argument: str = "format") -> Spec:
        if isinstance(text, str) and text.lower() in FLOATS:
            return cls(text.lower())
        fmt, block_size = parse(text, argument)
        return cls(fmt.name, block_size)

    def __str__(self) -> str:
        return spelled(self.name, self.block_size)

    @property
    def is_float(self) -> bool:
        return self.name in FLOATS

    @property
    def format(self) -> Format:
        return FORMATS[self.name]

    @property
    def is_ggml(self) -> bool:
        """Whether a GGUF can hold it."""
        return self.is_float or self.format.ggml_type is not None

    @property
    def has_tensor_scale(self) -> bool:
        """Whether `quantize` needs the `peak` of the whole, to quantize a part of it."""
        is_given = "tensor_scale" in self.options
        return not (self.is_float or is_given) and self.format.tensor_scale is not None

    @property
    def has_factor(self) -> bool:
        """Whether that scale is the `factor` of a Result, and no part of its Quantized."""
        return self.has_tensor_scale and "tensor_scale" not in self.format.takes

    @property
    def block_rows(self) -> int:
        return self.block_size[0] if isinstance(self.block_size, tuple) else 1

    def fits(self, row_size: int) -> bool:
        """Whether such rows are whole groups, and whole bytes. Files hold no others."""
        if self.is_float:
            return True
        group = self.block_size if isinstance(self.block_size, int) else self.format.block_size
        return row_size % (group or 1) == 0 and self.format.data_bits(row_size) % 8 == 0

    def arguments(self, shape: Shape, dtype: str) -> dict[str, Any]:
        """Those of lp.quantize, for a weight of this shape that was stored in `dtype`."""
        given: dict[str, Any] = dict(self.options)
        if "scale" not in self.format.takes:
            return given
        found: dict[str, Any] = {"block_size": self.block_size}
        if isinstance(self.block_size, int) or (self.block_size is None and len(shape) != 2):
            found = {"axis": -1, "block_size": self.block_size or shape[-1]}
        elif self.block_size is None and given.keys().isdisjoint({"scale", "block_size"}):
            found = {"axis": 0}
        found["scale_dtype"] = dtype if dtype in FLOATS else "float32"
        if "scale" not in given and self.name.startswith("uint"):
            found["symmetric"] = False
        elif "scale" not in given and self.name == "int4" and given.get("symmetric", True):
            found["scale_mode"] = SIGNED
        return found | given

    def quantize(
        self,
        x: OfKind,
        dtype: str,
        *,
        peak: float | None = None,
        importance: ArrayLike | None = None,
        hessian: Hessian | None = None,
        is_calibrated: bool = False,
        device: DeviceLike = None,
    ) -> Result:
        """A weight, or some of its rows, that was stored in `dtype`.

        `peak` is the largest magnitude among all that share its tensor scale. A `hessian` wins over
        an `importance`. If the model `is_calibrated`, and this weight has neither, its columns
        count alike in a format that must have importance.
        """
        if self.is_float:
            return Result(cast(x, self.name, device=device))
        fmt, factor = self.format, None
        arguments = {"device": device} | self.arguments(tuple(x.shape), dtype)
        # lp.quantize names a value that is not finite.
        if fmt.tensor_scale and peak is not None and math.isfinite(peak):
            if self.has_factor:
                factor, x = fmt.tensor_scale(peak), cast(x, "float32", device=device)
                scale(x, 1 / factor, out=x, device=device)
            else:
                arguments["tensor_scale"] = fmt.tensor_scale(peak)
        if hessian:
            arguments["hessian"] = hessian
        elif importance is not None:
            arguments["importance"] = importance
        elif is_calibrated and fmt.needs_importance:
            arguments.setdefault("importance", np.ones(x.shape[-1], np.float32))
        return Result(quantize(x, self.name, **arguments), factor)

    def layout(self, shape: Shape, dtype: str) -> Layout:
        arguments = self.arguments(shape, dtype)
        fmt, *blocks = with_blocks(self.name, arguments.get("axis"), arguments.get("block_size"))
        return fmt.layout(shape, *blocks).with_scale_dtype(arguments.get("scale_dtype"))

    def nbytes(self, shape: Shape, dtype: str) -> int:
        if self.is_float:
            return math.prod(shape) * DTYPES[self.name].itemsize
        has_zero_point = not self.arguments(shape, dtype).get("symmetric", True)
        arrays = self.format.arrays(self.layout(shape, dtype), has_zero_point).values()
        return sum(math.prod(sizes) * own.itemsize for sizes, own in arrays)


def to_dict(layout: Layout) -> dict[str, Any]:
    """For JSON. Files and state dicts hold this, so it must go on being read."""
    content = {"format": layout.format.name, "shape": layout.shape, "axis": layout.axis}
    reordered = {"reordered": True} if layout.is_reordered else {}
    return {**content, "block_size": layout.block_size, **reordered}


def from_dict(content: Mapping[str, Any]) -> Layout:
    """The inverse of `to_dict`, but for the type of the scales."""
    fmt, shape = lookup(content["format"]), checked_shape(content["shape"])
    layout = fmt.stored_layout(shape, content["axis"], content["block_size"])
    return layout._replace(is_reordered=bool(content.get("reordered")))
