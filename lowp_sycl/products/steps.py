"""The small launches before and after a product. kernels/linear_steps.cpp is the other half."""

from __future__ import annotations

from lowp_sycl._constants import CONSTANTS, ENUMS
from lowp_sycl.dtypes.formats import FLOAT16, FLOAT32, UINT32
from lowp_sycl.ops import staging
from lowp_sycl.ops.cast import cast
from lowp_sycl.ops.operand import Operand, ceil_div
from lowp_sycl.ops.plan import Arguments, Plan
from lowp_sycl.ops.rows import GPU_WIDE_LANES, extent, item_count
from lowp_sycl.products.weights import Reading

#: The columns that an item of a packed product takes at once.
PIECE = 32


def values(name: str, matrix: Operand) -> Arguments:
    """The arguments that a lowp::linear::Values is made from."""
    return {name: matrix, f"{name}_stride": matrix.strides[0], f"{name}_type": matrix.dtype.word}


def optional(name: str, matrix: Operand | None, stand_in: Operand) -> Arguments:
    """The same for a matrix that may be absent. The kernel needs a buffer even then."""
    if matrix:
        return values(name, matrix)
    return {name: stand_in, f"{name}_stride": 0, f"{name}_type": 0}


def _wide(plan: Plan, x: Operand) -> Operand:
    return x if x.dtype is FLOAT32 else plan.temporary(x.shape, FLOAT32, "wide x")


def as_float32(plan: Plan, x: Operand) -> Operand:
    wide = _wide(plan, x)
    if wide is not x:
        cast(plan, wide, x)
    return wide


def with_digits(plan: Plan, x: Operand, order: str) -> tuple[Operand, Arguments]:
    """`x` as float32, and the LOWP_DIGITS_ARGUMENTS of a packed product with it. A device whose
    packed products are wrong gets no digits, and so multiplies in float32."""
    if not plan.context.has_packed_products:
        return as_float32(plan, x), {"digits": x, "digits_stride": 0, "has_digits": False}
    (rows, k), team, wide = x.shape, CONSTANTS["SmallTeam"], _wide(plan, x)
    pieces = ceil_div(k, PIECE * team) * team
    words = pieces * CONSTANTS["PieceDigitBytes"] // 4
    digits = plan.temporary((rows, words), UINT32, "digits")
    plan.launch(
        "product_digits",
        rows * pieces,
        extent=extent(rows, k),
        digits=digits,
        digits_stride=words,
        wide=wide,
        wide_stride=wide.strides[0],
        **values("x", x),
        order=ENUMS["DigitOrder"].index(order),
        # There are few items, and small groups spread them over the card.
        group=32,
    )
    return wide, {"digits": digits, "digits_stride": words, "has_digits": True}


def half_tile(plan: Plan, w: Operand) -> tuple[Operand, Operand]:
    """The dense float32 matrix `w` as float16, and the power of two that each row must be
    multiplied by again."""
    halves = plan.temporary(w.shape, FLOAT16, "half tile")
    factors = plan.temporary(w.shape[:1], FLOAT32, "factors")
    group = plan.team_group("product_half_tile")
    plan.launch(
        "product_half_tile",
        w.shape[0] * group,
        columns=w.shape[1],
        out=halves,
        factors=factors,
        w=w,
        group=group,
    )
    return halves, factors


def finish(
    plan: Plan, out: Operand, sums: Operand, factors: Operand | None, bias: Operand | None
) -> None:
    """`sums` is one or more float32 matrices of the shape of `out`, below each other. `out` gets
    their sum, times a factor for each column, plus the bias."""
    plan.launch(
        "product_finish",
        item_count(plan, out.shape[0], out.shape[1], GPU_WIDE_LANES),
        extent=extent(*out.shape),
        **values("out", out),
        sums=sums,
        sums_stride=sums.strides[0],
        sections=sums.shape[0] // out.shape[0],
        factors=factors or sums,
        has_factors=factors is not None,
        **optional("bias", bias, sums),
    )


def copy_rows(plan: Plan, out: Operand, indices: Operand, m: int, reading: Reading) -> None:
    """Fill the matrix `out` with those of `m` rows that the dense `indices` name."""
    count, k = out.shape
    step = max(staging.LAUNCH_ELEMENTS // k, 1)
    for first in range(0, count, step):
        part = out.sliced(0, first, min(first + step, count))
        plan.launch(
            reading.stem,
            item_count(plan, *part.shape),
            out_extent=extent(*part.shape),
            **values("out", part),
            indices=indices.at(first),
            index_bytes=indices.dtype.itemsize,
            weight_rows=m,
            **reading.arguments,
        )
