"""Products with many rows of x, by oneMKL through dpnp, on tiles of bounded size.

Tiles are float32, or float16 for a GPU's matrix units (include/lowp/linear/half_tiles.hpp). Sums
are float32 either way.
"""

from __future__ import annotations

from typing import NamedTuple

from lowp_sycl.array.storage import OnDevice
from lowp_sycl.dtypes.formats import BFLOAT16, FLOAT16, FLOAT32, UINT32, VALUE_TYPES, DType
from lowp_sycl.ops import staging
from lowp_sycl.ops.cast import cast
from lowp_sycl.ops.operand import Operand, even_ranges
from lowp_sycl.ops.plan import Arguments, Plan
from lowp_sycl.ops.rows import GPU_WIDE_LANES, extent, item_count
from lowp_sycl.products import steps
from lowp_sycl.products.weights import Weights, suits_onemkl
from lowp_sycl.runtime import interop
from lowp_sycl.runtime.context import Context

#: The most elements in a tile of x, of the weights and of the result: 32 MiB each.
TILE_ELEMENTS = 1 << 23


def _gemm(context: Context, out: Operand, a: Operand, b: Operand) -> None:
    interop.gemm(*(OnDevice(x, context.queue).to_dpnp(x.dtype.numpy) for x in (out, a, b)))


class HalfTile(NamedTuple):
    """Rows that are each scaled by a power of two, and rounded to float16."""

    halves: Operand
    scalings: Operand
    #: What they were made from.
    rows: Operand

    def arguments(self, name: str) -> Arguments:
        return steps.values(name, self.rows) | {f"{name}_scalings": self.scalings}


def half_tile(plan: Plan, x: Operand, name: str) -> HalfTile:
    rows = x if x.has_dense_rows else staging.densified(plan, x, f"{name}'s rows")
    halves = plan.temporary(x.shape, FLOAT16, f"{name}'s halves")
    scalings = plan.temporary((x.shape[0], 2), UINT32, f"{name}'s scalings")
    group = plan.team_group("product_half_tile")
    plan.launch(
        "product_half_tile",
        x.shape[0] * group,
        columns=x.shape[1],
        out=halves,
        scalings=scalings,
        **steps.values("x", rows),
        group=group,
    )
    return HalfTile(halves, scalings, rows)


def finish_halves(
    plan: Plan, out: Operand, sums: Operand, x: HalfTile, w: HalfTile, bias: Operand | None
) -> None:
    """`sums` is the product of the two tiles."""
    plan.launch(
        "product_finish_halves",
        item_count(plan, out.shape[0], out.shape[1], GPU_WIDE_LANES),
        extent=extent(*out.shape),
        columns=x.halves.shape[1],
        **steps.values("out", out),
        sums=sums,
        sums_stride=sums.strides[0],
        **steps.optional("bias", bias, sums),
        **x.arguments("x"),
        **w.arguments("w"),
    )


def _transposed(matrix: Operand) -> Operand:
    return matrix.view(matrix.shape[::-1], matrix.strides[::-1])


def _sums(plan: Plan, x: Operand, w: Operand) -> Operand:
    sums = plan.temporary((x.shape[0], w.shape[0]), FLOAT32, "result tile")
    if x.shape[1] == 1:
        # dpnp takes a column and a row to be column-major, and then writes its result that way.
        plan.call(_gemm, _transposed(sums), w, _transposed(x))
    else:
        plan.call(_gemm, sums, x, _transposed(w))
    return sums


def multiply(
    plan: Plan, dtype: DType, weights: Weights, out: Operand, x: Operand, bias: Operand | None
) -> None:
    """The operands are matrices, and `dtype` is the type of the tiles."""
    (n, k), m = x.shape, weights.shape[0]
    x_tiles = even_ranges(range(n), min(TILE_ELEMENTS // k, 1 << 12))
    w_tiles = even_ranges(range(m), TILE_ELEMENTS // max(k, len(x_tiles[0])))
    # float16 holds every value of the narrower floats.
    is_scaled = dtype is FLOAT16 and (x.dtype is BFLOAT16 or weights.dtype in (None, BFLOAT16))
    for x_rows in x_tiles:
        x_row, x_stop = x_rows.start, x_rows.stop
        a, x_tile = x.sliced(0, x_row, x_stop), None
        if is_scaled:
            x_tile = half_tile(plan, a, "x")
        elif not suits_onemkl(a, dtype):
            given, a = a, plan.temporary(a.shape, dtype, "x tile")
            cast(plan, a, given)
        for rows in w_tiles:
            row, stop = rows.start, rows.stop
            target = out.sliced(0, x_row, x_stop).sliced(1, row, stop)
            addend = bias and bias.sliced(0, x_row, x_stop).sliced(1, row, stop)
            if x_tile:
                exact = weights.dtype if weights.dtype in VALUE_TYPES else FLOAT32
                w_tile = half_tile(plan, weights.decoded(plan, row, stop, exact), "w")
                sums = _sums(plan, x_tile.halves, w_tile.halves)
                finish_halves(plan, target, sums, x_tile, w_tile, addend)
            else:
                sums = _sums(plan, a, weights.decoded(plan, row, stop, dtype))
                steps.finish(plan, target, sums, addend)
