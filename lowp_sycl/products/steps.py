"""The small launches before and after a product. kernels/linear_steps.cpp is the other half."""

from __future__ import annotations

from lowp_sycl._constants import CONSTANTS, ENUMS
from lowp_sycl.dtypes.formats import BFLOAT16, FLOAT16, FLOAT32, UINT8, UINT32, DType
from lowp_sycl.ops import staging
from lowp_sycl.ops.cast import as_dense_float32
from lowp_sycl.ops.operand import Operand, ceil_div
from lowp_sycl.ops.plan import Arguments, Plan
from lowp_sycl.ops.rows import GPU_WIDE_LANES, extent, item_count, task_items
from lowp_sycl.products.weights import PIECE, Reading

#: How many terms of bfloat16 hold a value of each type exactly.
BFLOAT16_TERMS = {BFLOAT16: 1, FLOAT16: 2, FLOAT32: 3}


def values(name: str, matrix: Operand) -> Arguments:
    """The arguments that a lowp::linear::Values is made from."""
    return {name: matrix, f"{name}_stride": matrix.strides[0], f"{name}_type": matrix.dtype.word}


def optional(name: str, matrix: Operand | None, stand_in: Operand) -> Arguments:
    """The same for a matrix that may be absent. The kernel needs a buffer even then."""
    if matrix:
        return values(name, matrix)
    return {name: stand_in, f"{name}_stride": 0, f"{name}_type": 0}


def as_given(plan: Plan, x: Operand, reading: Reading) -> tuple[Operand, Arguments]:
    return x, {}


def as_float32(plan: Plan, x: Operand, reading: Reading) -> tuple[Operand, Arguments]:
    return x if x.dtype is FLOAT32 else as_dense_float32(plan, x, "wide x"), {}


def with_digits(plan: Plan, x: Operand, reading: Reading) -> tuple[Operand, Arguments]:
    """`x` as float32, and the LOWP_DIGITS_ARGUMENTS of a packed product with it. A device whose
    packed products are wrong gets no digits, and so multiplies in float32."""
    if not plan.context.has_packed_products:
        return as_float32(plan, x, reading)[0], {
            "digits": x,
            "digits_stride": 0,
            "has_digits": False,
        }
    (rows, k), team = x.shape, CONSTANTS["SmallTeam"]
    wide = x if x.dtype is FLOAT32 else plan.temporary(x.shape, FLOAT32, "wide x")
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
        order=ENUMS["DigitOrder"].index(reading.digit_order or "natural"),
        # There are few items, and small groups spread them over the card.
        group=32,
    )
    return wide, {"digits": digits, "digits_stride": words, "has_digits": True}


def _sorted(x: Operand, reading: Reading) -> tuple[int, Arguments]:
    """The rows that a launch multiplies, and the arguments that give their order."""
    pairs, rows = reading.sorted or (x, x)
    is_sorted = reading.sorted is not None
    return pairs.shape[0], {"is_sorted": is_sorted, "sorted_pairs": pairs, "sorted_rows": rows}


def for_tiles(plan: Plan, x: Operand, reading: Reading) -> tuple[Operand, Arguments]:
    return x, _sorted(x, reading)[1] | {"is_wide": plan.context.has_512_bits}


def packed_for_tiles(plan: Plan, x: Operand, reading: Reading) -> tuple[Operand, Arguments]:
    """The same, with the LOWP_PACKED_X_ARGUMENTS of a product in 16-bit integers."""
    (rows, order), k = _sorted(x, reading), x.shape[1]
    shape = ceil_div(k, 256), rows, CONSTANTS["PackedStretchBytes"]
    packed: Arguments = {
        "packed": plan.temporary(shape, UINT8, "packed x"),
        "packed_rows": rows,
        "noise_factors": plan.temporary((rows,), FLOAT32, "noise factors"),
    }
    plan.launch(
        "product_pack",
        task_items(plan, rows, k),
        extent=extent(rows, k),
        **packed | order | values("x", x),
    )
    return x, for_tiles(plan, x, reading)[1] | packed


def _term_type(reading: Reading) -> DType:
    return BFLOAT16 if reading.tag == "bf16" else FLOAT16


def _term_count(x: DType, reading: Reading) -> int:
    if _term_type(reading) is FLOAT16:
        # Two hold 23 of float32's 24 bits.
        return 2 if x is FLOAT32 else 1
    return BFLOAT16_TERMS[x]


def rows_in_matrix_tile(x: DType, reading: Reading) -> int:
    return CONSTANTS["XmxRows"] // _term_count(x, reading)


def with_terms(plan: Plan, x: Operand, reading: Reading) -> tuple[Operand, Arguments]:
    """`x`, and the LOWP_TERMS_ARGUMENTS of a product with it on the matrix units."""
    (rows, order), k = _sorted(x, reading), x.shape[1]
    count, panels = _term_count(x.dtype, reading), 2 * ceil_div(k, PIECE)
    # The last task reads a whole tile of rows, too.
    term_rows = rows * count + CONSTANTS["XmxRows"]
    terms: Arguments = {
        "terms": plan.temporary((panels, term_rows, 8), UINT32, "terms"),
        "term_sums": plan.temporary((panels, 2, term_rows), FLOAT32, "terms' sums"),
        "row_facts": plan.temporary((rows, 4), FLOAT32, "rows' facts"),
        "term_rows": term_rows,
        "term_count": count,
        **order,
    }
    stem = f"product_terms_{plan.context.element(_term_type(reading))}"
    group = min(plan.team_group(stem), 1 << max(ceil_div(k, PIECE) - 1, 15).bit_length())
    digits = ENUMS["DigitOrder"].index(reading.digit_order or "natural")
    plan.launch(stem, rows * group, **terms, **values("x", x), columns=k, order=digits, group=group)
    return x, terms


def finish(plan: Plan, out: Operand, sums: Operand, bias: Operand | None) -> None:
    """`sums` is one or more float32 matrices of the shape of `out`, below each other. `out` gets
    their sum, plus the bias."""
    plan.launch(
        "product_finish",
        item_count(plan, out.shape[0], out.shape[1], GPU_WIDE_LANES),
        extent=extent(*out.shape),
        **values("out", out),
        sums=sums,
        sums_stride=sums.strides[0],
        sections=sums.shape[0] // out.shape[0],
        **optional("bias", bias, sums),
    )


def copy_rows(plan: Plan, out: Operand, indices: Operand, m: int, reading: Reading) -> None:
    """Fill the matrix `out` with those of `m` rows that the dense `indices` name."""
    count, k = out.shape
    step = max(staging.LAUNCH_ELEMENTS // k, 1)
    for first in range(0, count, step):
        part = out.sliced(0, first, min(first + step, count))
        plan.launch(
            f"get_rows_{reading.tag}",
            item_count(plan, *part.shape),
            out_extent=extent(*part.shape),
            **values("out", part),
            indices=indices.at(first),
            index_bytes=indices.dtype.itemsize,
            weight_rows=m,
            **reading.arguments,
        )
