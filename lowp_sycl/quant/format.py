"""The interface that every quantization format implements, and a format applied to a shape."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from lowp_sycl.dtypes.formats import FLOAT32, VALUE_TYPES, DType, resolve
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.ops import rules
from lowp_sycl.ops.operand import Operand, Shape, ceil_div
from lowp_sycl.ops.plan import Arguments, Operands, Plan
from lowp_sycl.quant.faults import Findings
from lowp_sycl.quant.grid import BlockSize
from lowp_sycl.runtime.context import Context

#: The scale_mode in which a scale's sign gives the largest magnitude the lowest code.
SIGNED = "signed"
Levels = tuple[npt.NDArray[np.float64], npt.NDArray[np.intp]]


def rising(values: npt.NDArray[Any]) -> Levels:
    """From the value of each code: the finite ones, each once, with their first codes."""
    with np.errstate(invalid="ignore"):
        levels, codes = np.unique(values.astype(np.float64), return_index=True)
    return levels[np.isfinite(levels)], codes[np.isfinite(levels)]


class Options(NamedTuple):
    """The arguments of lp.quantize that are no arrays, and do not change the layout."""

    symmetric: bool = True
    #: One of lowp::ScaleMode for an MX format, or SIGNED for integers.
    scale_mode: str = "floor"
    #: Whether codes are rounded stochastically. The seed is `cast.seed_of` the plan.
    stochastic: bool = False
    #: Whether nvfp4's tensor scale is already in the result.
    has_tensor_scale: bool = False


class Layout(NamedTuple):
    """A format applied to a shape. The shapes of a Quantized's arrays follow from it."""

    format: Format
    shape: Shape
    #: Never negative. None for one scale, and for 2-D blocks.
    axis: int | None
    block_size: BlockSize | None
    #: A scaled format's type of scale, if that is not float32.
    scale_dtype: DType | None = None
    #: Whether a matrix's columns are stored in the order of a further array; see order.py.
    is_reordered: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def crosses_rows(self) -> bool:
        """Whether a block of ggml's runs on from one row to the next, as in ComfyUI's files."""
        return self.format.element is None and self.shape[-1] % (self.format.block_size or 1) != 0

    def require_whole_rows(self) -> None:
        if self.crosses_rows:
            raise LowpValueError(
                f"the blocks of this {self.format.name} run across its rows of {self.shape[-1]}, "
                "so it can only be decoded whole; use lp.dequantize"
            )

    def require_plain_order(self) -> None:
        if self.is_reordered:
            raise LowpValueError(
                "this Quantized has its columns in GPTQ's order, which only lp.linear, lp.get_rows "
                "and lp.dequantize follow; quantize its values again"
            )

    @property
    def data_shape(self) -> Shape:
        """(..., bytes per row), or flat where a row would end inside a byte or a block."""
        if self.shape and not self.crosses_rows and self.format.data_bits(self.shape[-1]) % 8 == 0:
            return (*self.shape[:-1], self.format.data_bits(self.shape[-1]) // 8)
        return (ceil_div(self.format.data_bits(self.size), 8),)

    @property
    def scale_shape(self) -> Shape:
        if isinstance(self.block_size, tuple):
            return (*self.shape[:-2], *map(ceil_div, self.shape[-2:], self.block_size))
        if self.axis is None:
            return ()
        length = self.shape[self.axis]
        if self.block_size is None:
            return (length,)
        blocks = ceil_div(length, self.block_size)
        return (*self.shape[: self.axis], blocks, *self.shape[self.axis + 1 :])

    @property
    def block_rows(self) -> int:
        """The height of 2-D blocks, and else 1."""
        return self.block_size[0] if isinstance(self.block_size, tuple) else 1

    def with_scale_dtype(self, dtype: Any) -> Layout:
        """This layout, with the type of scale that a user's argument asks for."""
        dtype = FLOAT32 if dtype is None else resolve(dtype, "scale_dtype")
        if dtype is not FLOAT32 and "scale" not in self.format.takes:
            raise LowpValueError(
                f"scale_dtype is for the scaled formats, not {self.format.name}; leave it out"
            )
        if dtype not in VALUE_TYPES:
            raise LowpTypeError(f"scale_dtype must be float32, float16 or bfloat16, not {dtype}")
        return self._replace(scale_dtype=None if dtype is FLOAT32 else dtype)

    def keeping(self, dtype: DType) -> Layout:
        """This layout for scales that arrive in `dtype`, which they keep if the format can."""
        can = "scale" in self.format.takes and dtype in VALUE_TYPES
        return self.with_scale_dtype(dtype) if can else self

    def __str__(self) -> str:
        text = f"format={self.format.name!r}, shape={self.shape}"
        text = f"{text}, axis={self.axis}, block_size={self.block_size}"
        text += ", reordered" * self.is_reordered
        return f"{text}, scale_dtype={self.scale_dtype.name!r}" if self.scale_dtype else text


class Reader(NamedTuple):
    """How the kernels of lowp_sycl.products read a quantized matrix (see reader.hpp)."""

    #: The last part of a kernel's stem: in general, and for the fastest product that applies.
    tag: str
    product_tag: str
    arguments: Arguments
    #: If that product is a packed one in the GPU shape (see packed.hpp): the DigitOrder of its x.
    digit_order: str | None = None
    #: If the product's tag names what the length of a run of weights under one scale divides by.
    run: int | None = None


class Format(abc.ABC):
    """One instance for each name. `arrays` below are a Quantized's, dense, by attribute."""

    name: str
    #: The type of a code. None if codes exist only inside the format's blocks.
    element: DType | None = None
    #: The elements that share a scale, if the format fixes that.
    block_size: int | None = None
    #: The number of its type in ggml and in GGUF files, if it has one.
    ggml_type: int | None = None
    #: Whether `importance` changes what lp.quantize writes, and whether it must be given.
    uses_importance = needs_importance = False
    #: Whether each value has a code of its own, so that `levels` and `set_codes` apply.
    has_levels = True
    #: The optional arguments of lp.quantize and from_codes that it takes.
    takes: frozenset[str] = frozenset()
    #: For a format whose blocks' scales span too little for a model's weights: from a tensor's
    #: largest magnitude to one more scale, for all of it.
    tensor_scale: Callable[[float], float] | None = None

    def __repr__(self) -> str:
        return self.name

    def layout(self, shape: Shape, axis: Any = None, block_size: Any = None) -> Layout:
        """The layout that a user's arguments ask for."""
        axis = checked_axis(axis, shape)
        block_size = checked_block_size(block_size)
        if self.block_size is None:
            if isinstance(block_size, tuple):
                blocks = f"blocks of {block_size[0]} by {block_size[1]} lie over the last two axes"
                if axis is not None:
                    raise LowpValueError(f"axis: {blocks}; leave axis out")
                if len(shape) < 2:
                    raise LowpValueError(f"{blocks}, but the shape is {shape}; reshape the array")
            elif block_size is not None and axis is None:
                raise LowpValueError(
                    "block_size needs the axis that blocks run along, such as axis=-1"
                )
            return Layout(self, shape, axis, block_size)
        blocks = f"{self.name} has blocks of {self.block_size}"
        if block_size not in (None, self.block_size):
            raise LowpValueError(f"block_size: {blocks}, not {block_size}; leave block_size out")
        if not shape:
            raise LowpValueError(
                f"{blocks} along an axis, and shape () has none; reshape the array"
            )
        return Layout(self, shape, len(shape) - 1 if axis is None else axis, self.block_size)

    def stored_layout(self, shape: Shape, axis: Any = None, block_size: Any = None) -> Layout:
        """The layout that a file describes, which need not be one that lp.quantize makes."""
        return self.layout(shape, axis, block_size)

    def refusal(self) -> str | None:
        """Why its kernels cannot run in this installation, if they cannot."""
        return None

    def computes_zero_point(self, options: Options) -> bool:
        """Whether `quantize` writes a zero point where it chooses the scales."""
        return False

    @abc.abstractmethod
    def data_bits(self, elements: int) -> int:
        """The bits that this many consecutive elements take in `data`."""

    @abc.abstractmethod
    def arrays(self, layout: Layout, zero_point: bool = False) -> dict[str, tuple[Shape, DType]]:
        """The shape and type of each array of a Quantized, by attribute, `data` first."""

    @abc.abstractmethod
    def quantize(
        self,
        plan: Plan,
        layout: Layout,
        options: Options,
        x: Operand,
        arrays: Operands,
        findings: Findings | None,
        importance: Operand | None = None,
    ) -> None:
        """Fill `arrays` from `x`. With `findings`, report there if `x` has values that the format
        cannot hold. `importance` has one row, or one for each matrix."""

    def quantize_rows(
        self, plan: Plan, layout: Layout, x: Operand, stored: Operands, findings: Findings
    ) -> Operands:
        """The arrays of `x`, whose rows are to replace some of the tensor with the arrays `stored`.
        An array that all its rows share is left out."""
        has_zero_point = "zero_point" in stored
        new = {f: plan.temporary(*kind) for f, kind in self.arrays(layout, has_zero_point).items()}
        self.quantize(plan, layout, Options(symmetric=not has_zero_point), x, new, findings)
        return new

    def unfit_rows(self) -> LowpValueError:
        """The error for what `quantize_rows` finds, where the place is not known."""
        return LowpValueError(f"a value was NaN, infinite or too large for {self.name}")

    @abc.abstractmethod
    def levels(self, context: Context) -> Levels:
        """What a value can become under some scale, rising, and the code of each."""

    @abc.abstractmethod
    def set_codes(self, plan: Plan, data: Operand, codes: Operand) -> None:
        """Replace every code in `data` with one of the dense `codes`. The scales stay."""

    @abc.abstractmethod
    def fault(self, context: Context, layout: Layout, x: Operand, found: int) -> Exception:
        """The error that names the bad value in `x`, given the index that `quantize` reported."""

    @abc.abstractmethod
    def decode(
        self, plan: Plan, layout: Layout, arrays: Operands, out: Operand, first: int = 0
    ) -> None:
        """Fill `out`, of any strides, with the values from C-order index `first` on. They are whole
        rows, or a part that `split` has cut from one."""

    @abc.abstractmethod
    def reader(self, plan: Plan, layout: Layout, arrays: Operands) -> Reader:
        """For a matrix that is not empty, or a stack of them, whose rows then count through all."""


def checked_block_size(block_size: Any) -> BlockSize | None:
    if block_size is None:
        return None
    is_pair = isinstance(block_size, tuple | list)
    if is_pair and len(block_size) != 2:
        raise LowpValueError(f"block_size must be a number or (rows, columns), not {block_size}")
    sizes = [rules.integer(n, "block_size") for n in (block_size if is_pair else [block_size])]
    if min(sizes) < 1:
        raise LowpValueError(f"block_size must be at least 1, not {block_size}")
    return (sizes[0], sizes[1]) if is_pair else sizes[0]


def checked_axis(axis: Any, shape: Shape) -> int | None:
    if axis is None:
        return None
    index = rules.integer(axis, "axis")
    if not -len(shape) <= index < len(shape):
        raise LowpValueError(f"axis {index} is out of range for shape {shape}")
    return index % len(shape)
