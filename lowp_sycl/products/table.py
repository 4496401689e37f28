"""The table of kernel variants for products and for attention.

A call takes the first row that can run it, that suits its size, and that passes its trial on the
device (trials.py). The thresholds between a GPU's rows follow from counted instructions and
published rates. `lowp-sycl perf --variants` times every row that can run a case.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from lowp_sycl.dtypes.formats import BFLOAT16, FLOAT16, FLOAT32
from lowp_sycl.errors import DeviceError, UnsupportedError
from lowp_sycl.products import attention_cut, launch, onemkl, steps
from lowp_sycl.products.variant import (
    Attention,
    Family,
    Feature,
    Gemm,
    Product,
    Strides,
    Variant,
    Work,
)
from lowp_sycl.runtime.context import Context

_CPU, _GPU = Feature.CPU_SHAPE, Feature.GPU_SHAPE
_16_BITS = FLOAT16, BFLOAT16

_XMX = Product(
    name="xmx",
    needs=Feature.MATRIX_UNITS,
    families=Family.INTEGERS | Family.FLOAT16_OR_BFLOAT16,
    strides=Strides.ALIGNED_ROWS,
    # Longer rows would need too much memory for their terms.
    max_length=1 << 18,
    # Up to 8 rows, a result's bits must not depend on the batch.
    from_rows=9,
    from_products=1,
    stem="linear_{tag}_xmx{width}",
    prepare=steps.with_terms,
    task_rows=steps.rows_in_matrix_tile,
    parts=launch.matrix_parts,
    gathers=True,
)
# With fewer rows, decoding the weights into memory costs more than oneMKL saves. With fewer
# multiplications, the call of dpnp does. The tiles of longer rows would have too few of them.
_LARGE: dict[str, Any] = {"from_rows": 64, "from_products": 1 << 24}
_LARGE["max_length"] = onemkl.TILE_ELEMENTS // 64
_HALF_GEMM = Gemm(
    name="onemkl_float16",
    needs=_GPU | Feature.ONEMKL | Feature.HALF,
    families=~Family.FLOAT32,
    x_types=_16_BITS,
    tile_type=FLOAT16,
    **_LARGE,
)
_GEMM = Gemm(name="onemkl_float32", needs=_GPU | Feature.ONEMKL, tile_type=FLOAT32, **_LARGE)
_GEMV = Product(
    name="gemv",
    needs=_GPU,
    strides=Strides.ROWS,
    is_invariant=True,
    stem="linear_{tag}",
    prepare=steps.as_float32,
    task_rows=launch.gemv_rows,
    parts=launch.team_parts,
)
_BY_COLUMNS = replace(
    _GEMV,
    strides=Strides.COLUMNS,
    stem="linear_by_columns_{tag}",
    prepare=steps.as_given,
    parts=launch.column_parts,
)
_TILES = Product(
    name="tiles",
    needs=_CPU,
    strides=Strides.ROWS,
    from_rows=9,
    from_expert_rows=8,
    # With fewer, most lanes of a tile would be empty.
    from_outputs=6,
    stem="linear_tiles_{tag}",
    prepare=steps.for_tiles,
    task_rows=launch.tile_rows,
    parts=launch.float_tile_parts,
    gathers=True,
)

PRODUCTS: Sequence[Product | Gemm] = (
    replace(_HALF_GEMM, from_rows=129),
    _XMX,
    replace(
        _XMX,
        families=Family.FLOAT16_OR_BFLOAT16,
        strides=~Strides.ALIGNED_ROWS,
        stem="linear_strided_{tag}_xmx{width}",
    ),
    _HALF_GEMM,
    _GEMM,
    replace(
        _TILES,
        families=Family.INTEGERS,
        # Longer rows would need too much memory once they are packed.
        max_length=1 << 18,
        prepare=steps.packed_for_tiles,
        parts=launch.integer_tile_parts,
    ),
    replace(_TILES, families=Family.OTHER_SCALED | Family.BYTE_FLOATS),
    # GEMV has next to nothing to decode here, so it stays ahead for longer.
    replace(
        _TILES,
        families=Family.FLOAT32 | Family.FLOAT16_OR_BFLOAT16,
        from_rows=17,
        from_expert_rows=16,
    ),
    replace(_TILES, strides=Strides.COLUMNS, stem="linear_tiles_by_columns_{tag}"),
    replace(_GEMV, families=Family.INTEGERS, prepare=steps.with_digits),
    replace(_GEMV, families=~Family.INTEGERS),
    _BY_COLUMNS,
    replace(
        _GEMV,
        needs=_CPU,
        prepare=steps.as_given,
        task_rows=launch.cpu_gemv_rows,
        parts=launch.cpu_row_parts,
    ),
    replace(_BY_COLUMNS, needs=_CPU, parts=launch.cpu_column_parts),
)

_IN_FLOAT32 = Attention(
    name="float32",
    needs=_GPU,
    is_invariant=True,
    stem="attention_{tag}",
    geometry=attention_cut.gpu_geometry,
)

ATTENTION: Sequence[Attention] = (
    Attention(
        name="xmx",
        needs=Feature.MATRIX_UNITS,
        x_types=_16_BITS,
        # One packed head then takes 256 MiB.
        max_length=1 << 27,
        # With fewer, packing the keys and values costs more than it saves.
        from_rows=32,
        stem="attention_{tag}_xmx{width}",
        geometry=attention_cut.matrix_geometry,
        packs=True,
    ),
    _IN_FLOAT32,
    replace(_IN_FLOAT32, needs=_CPU, geometry=attention_cut.cpu_geometry),
)

#: By the name of lp's function.
VARIANTS: dict[str, Sequence[Variant]] = {
    "linear": PRODUCTS,
    "matmul": PRODUCTS,
    "attention": ATTENTION,
}

V = TypeVar("V", bound=Variant)


class VariantError(UnsupportedError):
    """The variant that the settings force cannot run a call."""


def candidates(context: Context, rows: Sequence[V], work: Work) -> Iterator[V]:
    """The rows that suit the work, the best first. Ask for more only after a failed trial."""
    able = [row for row in rows if row.can_run(context, work)]
    if forced := context.settings.variant:
        yield from (row for row in able if row.name == forced)
        name = context.caps.name
        if any(row.name == forced for row in able):
            raise DeviceError(f"the variant {forced} failed its self-check on {name}")
        raise VariantError(f"the variant {forced} cannot run this call on {name}")
    yield from (row for row in able if row.suits(work))


def plain(context: Context, rows: Sequence[V], work: Work) -> V:
    """The row that takes any size, and that the others are compared with."""
    return next(row for row in rows if row.can_run(context, work._replace(is_invariant=True)))


def names(context: Context, function: str, work: Work | None = None) -> list[str]:
    """Of the variants that the device has for a function, or for this work of it."""
    features = Feature.of(context)
    rows = [row for row in VARIANTS.get(function, ()) if row.needs in features]
    return sorted({row.name for row in rows if work is None or row.can_run(context, work)})
