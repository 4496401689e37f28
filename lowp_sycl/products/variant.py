"""What a row of the table of kernel variants (table.py) is, and what a call asks of one."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from lowp_sycl.dtypes.formats import VALUE_TYPES, DType
from lowp_sycl.runtime.context import Context

if TYPE_CHECKING:
    from lowp_sycl.ops.operand import Operand
    from lowp_sycl.ops.plan import Arguments, Plan
    from lowp_sycl.products.attention_cut import Geometry
    from lowp_sycl.products.launch import Parts
    from lowp_sycl.products.weights import Reading


class Feature(enum.Flag):
    """What a variant may need of a device."""

    CPU_SHAPE = enum.auto()
    GPU_SHAPE = enum.auto()
    HALF = enum.auto()
    ONEMKL = enum.auto()
    MATRIX_UNITS = enum.auto()

    @staticmethod
    def of(context: Context) -> Feature:
        found = Feature.CPU_SHAPE if context.launch_shape == "cpu" else Feature.GPU_SHAPE
        for feature, is_there in (
            (Feature.HALF, context.half_path == "native"),
            (Feature.ONEMKL, context.caps.platform.startswith("Intel")),
            (Feature.MATRIX_UNITS, not context.lack_of_matrix_units()),
        ):
            found |= feature if is_there else found
        return found


class Family(enum.Flag):
    """How weights are stored."""

    GGML = enum.auto()
    #: Integer or fp4 codes whose scales go by runs of a multiple of 16.
    SMALL_INTEGERS = enum.auto()
    OTHER_SCALED = enum.auto()
    FLOAT32 = enum.auto()
    FLOAT16_OR_BFLOAT16 = enum.auto()
    BYTE_FLOATS = enum.auto()
    INTEGERS = GGML | SMALL_INTEGERS
    ANY = INTEGERS | OTHER_SCALED | FLOAT32 | FLOAT16_OR_BFLOAT16 | BYTE_FLOATS


class Strides(enum.Flag):
    """How a matrix of weights lies in memory."""

    #: Row by row, where the rows are a multiple of 32 weights, and the matrix starts on a 32-bit
    #: word, as does each row of floats.
    ALIGNED_ROWS = enum.auto()
    OTHER_ROWS = enum.auto()
    #: With any distance between the weights of a row.
    COLUMNS = enum.auto()
    ROWS = ALIGNED_ROWS | OTHER_ROWS
    ANY = ROWS | COLUMNS


class Work(NamedTuple):
    """A call, as far as the choice of a variant goes. For attention, x is the queries."""

    x: DType
    #: The rows of x that meet one matrix or one head of keys. With experts, the tokens.
    rows: int
    #: That of a row of x. For attention, the terms in a packed head of keys and values.
    length: int
    #: The multiplications for one matrix.
    products: int = 1
    family: Family = Family.ANY
    strides: Strides = Strides.ANY
    has_experts: bool = False
    is_invariant: bool = False
    #: The rows of x that an expert's matrix meets on average. It is 0 without experts.
    expert_rows: int = 0


@dataclass(frozen=True, kw_only=True)
class Variant:
    #: Rows that differ only in the weights or the device that they serve share a name.
    name: str
    needs: Feature
    families: Family = Family.ANY
    strides: Strides = Strides.ANY
    x_types: Collection[DType] = VALUE_TYPES
    max_length: int = 1 << 62
    #: Whether it serves batches of any size, so that a product's row has the same bits in each.
    is_invariant: bool = False
    #: It is the choice from so many rows and multiplications on, unless an earlier row is.
    from_rows: int = 0
    from_products: int = 0
    #: With experts, each must also meet so many rows on average.
    from_expert_rows: int = 0
    #: The same for the rows of weights.
    from_outputs: int = 0

    def suits(self, work: Work) -> bool:
        return (
            work.rows >= self.from_rows
            and work.products >= self.from_products
            and work.products >= self.from_outputs * work.rows * work.length
            and (work.expert_rows >= self.from_expert_rows or not work.has_experts)
        )

    def can_run(self, context: Context, work: Work) -> bool:
        return (
            self.needs in Feature.of(context)
            and bool(self.families & work.family and self.strides & work.strides)
            and work.x in self.x_types
            and work.length <= self.max_length
            and (self.is_invariant or not (work.is_invariant or context.settings.deterministic))
        )


@dataclass(frozen=True, kw_only=True)
class Kernels(Variant):
    """A variant with modules of ours."""

    #: That of its modules. {tag} stands for the format, and {width} for that of the matrix units.
    stem: str

    def stem_for(self, context: Context, tag: str) -> str:
        return self.stem.format(tag=tag, width=context.caps.matrix_width)


@dataclass(frozen=True, kw_only=True)
class Product(Kernels):
    #: Gives x as the kernel reads it, with any further arguments that describe it.
    prepare: Callable[[Plan, Operand, Reading], tuple[Operand, Arguments]]
    #: The most rows of a given type of x that one task takes, with these weights.
    task_rows: Callable[[DType, Reading], int]
    #: How a stem's (m, k) weights are cut up, if x is cut into so many tasks.
    parts: Callable[[Plan, str, int, int, int], Parts]
    #: Whether its kernels follow the sorted order of a mixture of experts, with no copy of x.
    gathers: bool = False


@dataclass(frozen=True, kw_only=True)
class Gemm(Variant):
    """The weights are decoded to tiles of `tile_type`, which oneMKL multiplies."""

    tile_type: DType

    def can_run(self, context: Context, work: Work) -> bool:
        return super().can_run(context, work) and not work.has_experts


@dataclass(frozen=True, kw_only=True)
class Attention(Kernels):
    #: For a stem, and the size of a value.
    geometry: Callable[[Plan, str, int], Geometry]
    #: Whether a first launch packs the keys and values as the operands of the matrix units.
    packs: bool = False
