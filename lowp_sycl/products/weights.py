"""A matrix of weights while a call is planned, whether it is quantized or an array of floats."""

from __future__ import annotations

import abc
from typing import NamedTuple

from lowp_sycl.dtypes.formats import DType
from lowp_sycl.errors import LowpValueError
from lowp_sycl.ops import rules
from lowp_sycl.ops.cast import cast
from lowp_sycl.ops.operand import Operand, Shape
from lowp_sycl.ops.plan import Arguments, Operands, Plan
from lowp_sycl.products.variant import Family, Strides
from lowp_sycl.quant.format import Format, Layout
from lowp_sycl.quant.scaled.launch import widens_as_half

#: The adjacent weights of a row that a GPU's kernels decode at once.
PIECE = 32
#: The size and the stride of each axis of a batch of matrices.
BatchAxes = list[tuple[int, int]]


class Reading(NamedTuple):
    """How kernels read some weights."""

    #: Their part of a kernel's stem, and the arguments that describe them.
    tag: str
    arguments: Arguments
    family: Family = Family.ANY
    strides: Strides = Strides.ANY
    #: The DigitOrder in which a GPU's kernels want the activations of each 32 columns.
    digit_order: str | None = None
    #: As in a format's Reader.
    run: int | None = None
    #: If a stack meets its rows of x sorted by expert: the pair at each place, and its row of x.
    sorted: tuple[Operand, Operand] | None = None


def family_of(stored_as: DType | Format) -> Family:
    """Small integers in a layout without a kernel of its own count as OTHER_SCALED instead."""
    if isinstance(stored_as, DType):
        by_size = {4: Family.FLOAT32, 2: Family.FLOAT16_OR_BFLOAT16, 1: Family.BYTE_FLOATS}
        return by_size[stored_as.itemsize]
    if stored_as.element is None:
        return Family.GGML
    is_small = stored_as.element.width <= (4 if stored_as.element.is_float else 8)
    return Family.SMALL_INTEGERS if is_small else Family.OTHER_SCALED


def suits_onemkl(x: Operand, dtype: DType) -> bool:
    """Whether it needs no copy. dpnp cannot view NumPy's memory. To let go of a tensor's, it would
    hold up the queue until it has the GIL."""
    return x.dtype is dtype and x.is_dense and not x.memory.is_borrowed


class Weights(abc.ABC):
    shape: Shape
    #: The type of an array of floats, and None if they are quantized.
    dtype: DType | None = None

    @abc.abstractmethod
    def for_product(self, plan: Plan, batch: BatchAxes) -> Reading:
        """Its arguments cover the last two batch axes."""

    @abc.abstractmethod
    def for_rows(self, plan: Plan) -> Reading: ...

    @abc.abstractmethod
    def decoded(self, plan: Plan, start: int, stop: int, dtype: DType) -> Operand:
        """These rows in that type: dense, or the transpose of a dense matrix."""

    def moved(self, elements: int) -> Weights:
        """Another matrix of the batch, this far on."""
        raise NotImplementedError


class FloatWeights(Weights):
    def __init__(self, w: Operand) -> None:
        self._w, self.shape, self.dtype = w, w.shape, w.dtype

    @property
    def _lies_by_rows(self) -> bool:
        return self._w.strides[1] == 1 or self.shape[1] <= 1

    def for_product(self, plan: Plan, batch: BatchAxes) -> Reading:
        w, tag = self._w, plan.context.element(self._w.dtype)
        (_, outer_step), (inner, inner_step) = [(1, 0), (1, 0), *batch][-2:]
        arguments = self._arguments | {"inner_batches": inner}
        arguments |= {"outer_step": outer_step, "inner_step": inner_step}
        strides = Strides.COLUMNS
        if self._lies_by_rows:
            tag = "half8" if widens_as_half(plan, w.dtype) else tag
            steps = w.strides[0], *(step for _, step in batch)
            is_aligned = plan.is_word_aligned(w) and self.shape[1] % PIECE == 0
            is_aligned &= all(step * w.dtype.itemsize % 4 == 0 for step in steps)
            strides = Strides.ALIGNED_ROWS if is_aligned else Strides.OTHER_ROWS
        # The terms of the matrix units have the natural order if they start from this one.
        return Reading(tag, arguments, family_of(w.dtype), strides, "pairs_1")

    def for_rows(self, plan: Plan) -> Reading:
        return Reading("floats", self._arguments)

    @property
    def _arguments(self) -> Arguments:
        w = self._w
        return {
            "w": w,
            "w_stride": w.strides[0],
            "column_stride": w.strides[1],
            "word": w.dtype.word,
        }

    def decoded(self, plan: Plan, start: int, stop: int, dtype: DType) -> Operand:
        rows = self._w.sliced(0, start, stop)
        if suits_onemkl(rows, dtype):
            return rows
        memory = plan.temporary(rows.shape, dtype, "weight tile")
        if self._lies_by_rows:
            cast(plan, memory, rows)
            return memory
        # The copy keeps the weights' order in memory, which is much faster than transposing them.
        transposed = memory.view(memory.shape[::-1])
        cast(plan, transposed, rows.view(rows.shape[::-1], rows.strides[::-1]))
        return memory.view(memory.shape, transposed.strides[::-1])

    def moved(self, elements: int) -> Weights:
        return FloatWeights(self._w.view(self.shape, self._w.strides, elements))


class QuantizedWeights(Weights):
    def __init__(self, layout: Layout, arrays: Operands) -> None:
        self.layout, self.arrays, self.shape = layout, arrays, layout.shape[-2:]

    def for_product(self, plan: Plan, batch: BatchAxes) -> Reading:
        reader = self.layout.format.reader(plan, self.layout, self.arrays)
        family = family_of(self.layout.format) if reader.digit_order else Family.OTHER_SCALED
        is_aligned = plan.is_word_aligned(self.arrays["data"]) and self.shape[1] % PIECE == 0
        strides = Strides.ALIGNED_ROWS if is_aligned else Strides.OTHER_ROWS
        return Reading(
            reader.product_tag, reader.arguments, family, strides, reader.digit_order, reader.run
        )

    def for_rows(self, plan: Plan) -> Reading:
        reader = self.layout.format.reader(plan, self.layout, self.arrays)
        return Reading(reader.tag, reader.arguments)

    def decoded(self, plan: Plan, start: int, stop: int, dtype: DType) -> Operand:
        k = self.shape[1]
        memory = plan.temporary((stop - start, k), dtype, "weight tile")
        self.layout.format.decode(plan, self.layout, self.arrays, memory, start * k)
        return memory


def shape_of(plan: Plan, name: str, layout: Layout | None) -> Shape:
    """Of the argument `name`, which has a `layout` if it is quantized. Its type is checked."""
    if layout:
        layout.require_whole_rows()
        return layout.shape
    x = plan.input(name)
    rules.require_computing(x.dtype, name)
    plan.context.element(x.dtype)
    return x.shape


def weights_of(plan: Plan, layout: Layout | None, is_stack: bool = False) -> Weights:
    """The call's argument `w`. For a stack, that is its first matrix, with the others after it.
    Its columns are in the order in which they are stored."""
    shape = shape_of(plan, "w", layout)
    if is_stack and len(shape) != 3:
        raise LowpValueError(f"with experts=, w must be a stack of matrices, but has shape {shape}")
    if not is_stack and len(shape) != 2:
        hint = "; w[i] is one matrix of a stack" if len(shape) > 2 else ""
        raise LowpValueError(f"w must be a matrix, but has shape {shape}{hint}")
    if layout:
        return QuantizedWeights(layout._replace(is_reordered=False), plan.fields("w"))
    w = plan.input("w")
    return FloatWeights(w.view(shape[-2:], w.strides[-2:]))
