"""The planners of linear, matmul and get_rows: each checks a call, and finds its result's shape."""

from __future__ import annotations

import functools
import math

import numpy as np

from lowp_sycl.dtypes.formats import FLOAT32, VALUE_TYPES, DType
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.ops import rules, staging
from lowp_sycl.ops.operand import Operand, Shape, even_ranges, merge_axes
from lowp_sycl.ops.plan import Plan
from lowp_sycl.products import experts, indices, launch, steps, table, trials
from lowp_sycl.products.variant import Product, Work
from lowp_sycl.products.weights import BatchAxes, FloatWeights, Weights, shape_of, weights_of
from lowp_sycl.quant import faults, order
from lowp_sycl.quant.format import Layout

#: matmul decodes so many quantized weights at a time, which stay in a CPU's cache, unless `a` has
#: many rows.
DECODED_WEIGHTS = 1 << 21


def check_values(plan: Plan, dtype: DType, name: str) -> None:
    if dtype not in VALUE_TYPES:
        remedy = "lp.cast goes on from there" if name == "dtype" else "convert it with lp.cast"
        raise LowpTypeError(f"{name} must be float32, float16 or bfloat16, not {dtype}; {remedy}")
    plan.context.element(dtype)


def broadcast(*shapes: Shape) -> Shape | None:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        return None


def _by_expert(x: Operand, chosen: Shape) -> Operand:
    """`x` with an axis for the experts of each token."""
    if chosen and x.shape[:-1] == chosen[:-1]:
        return x.view((*chosen[:-1], 1, x.shape[-1]), (*x.strides[:-1], 0, x.strides[-1]))
    if not chosen or x.shape[:-1] not in (chosen, (*chosen[:-1], 1)):
        raise LowpValueError(
            f"x has shape {x.shape} and experts has {chosen}, but for experts of shape (n, used), "
            "x must be (n, k) or (n, used, k)"
        )
    return x


def _multiply(
    plan: Plan,
    out: Operand,
    x: Operand,
    weights: Weights,
    batch: BatchAxes,
    bias: Operand | None = None,
    invariant: bool = False,
    chosen: Operand | None = None,
) -> None:
    """By the variant that suits it. With `chosen` experts, the one batch axis is their stack."""
    m, k = weights.shape
    launch.check_size(m, k)
    if out.size == 0:
        return
    if k == 0 or (chosen and batch[0][0] == 0):
        # Nothing is read, so any memory will do.
        x = out.view((*out.shape[:-1], 0), (0,) * len(out.shape))
        weights, batch, chosen, k = FloatWeights(out.view((m, 0), (0, 1))), [], None, 0
    rows = out.size // m // (chosen.shape[-1] if chosen else math.prod(size for size, _ in batch))
    reading = weights.for_product(plan, batch)
    work = Work(
        x.dtype, rows, k, rows * m * k, reading.family, reading.strides, bool(chosen), invariant
    )
    if chosen:
        work = work._replace(expert_rows=chosen.size // batch[0][0])
    trial = functools.partial(trials.of_product, plan_linear, x.dtype, weights, reading)
    variant = trials.chosen(plan.context, table.PRODUCTS, work, reading.tag, trial)
    if chosen and isinstance(variant, Product):
        experts.multiply(plan, variant, out, x, weights, bias, chosen, batch[0])
    else:
        launch.multiply(plan, variant, out, x, weights, bias, batch)


def plan_linear(
    plan: Plan, layout: Layout | None, dtype: DType | None, invariant: bool, check: bool
) -> faults.Findings | None:
    """With `check`, the findings tell of an expert that is out of range."""
    x, bias, chosen = plan.input("x"), plan.optional("bias"), plan.optional("experts")
    for name, given in ("x", x.dtype), ("bias", bias.dtype if bias else None), ("dtype", dtype):
        if given:
            check_values(plan, given, name)
    weights, w_shape = weights_of(plan, layout, chosen is not None), shape_of(plan, "w", layout)
    if x.shape[-1:] != weights.shape[1:]:
        raise LowpValueError(
            f"x has shape {x.shape} and w has shape {w_shape}, but their last axes must be "
            "equal, since the result is x @ w.T"
        )
    if stored_order := plan.optional("w.order"):
        x = order.as_stored(plan, x, stored_order)
    x = _by_expert(x, chosen.shape) if chosen else x
    shape = *(chosen.shape if chosen else x.shape[:-1]), weights.shape[0]
    if bias and broadcast(bias.shape, shape) != shape:
        hint = "; with one for each expert, pass lp.get_rows(bias, experts)" if chosen else ""
        raise LowpValueError(
            f"bias has shape {bias.shape}, but w has shape {w_shape} and the result {shape}{hint}"
        )
    out = plan.output("out", shape, dtype or x.dtype, in_place=["bias"])
    if chosen is None:
        _multiply(plan, out, x, weights, [], bias, invariant)
        return None
    chosen = indices.for_kernels(plan, "experts", max_bytes=4)
    findings = indices.find_outside(plan, chosen, w_shape[0], "experts") if check else None
    stack = w_shape[0], 0 if layout else plan.input("w").strides[0]
    _multiply(plan, out, x, weights, [stack], bias, invariant, chosen)
    return findings


def _matmul_type(a: DType, b: DType) -> DType:
    if b is FLOAT32:
        return b
    if a is not b and a.itemsize == b.itemsize:
        raise LowpTypeError(f"a is {a} and b is {b}; say what the result is with dtype=")
    return a


def plan_matmul(plan: Plan, dtype: DType | None) -> None:
    a, b = plan.input("a"), plan.input("b")
    check_values(plan, a.dtype, "a")
    rules.require_computing(b.dtype, "b")
    plan.context.element(b.dtype)
    dtype = dtype or _matmul_type(a.dtype, b.dtype)
    check_values(plan, dtype, "dtype")
    shapes = f"a has shape {a.shape} and b has shape {b.shape}"
    # As in NumPy, a vector is one row of `a` or one column of `b`, and that axis leaves the result.
    rows, columns = a.shape[-2:-1], b.shape[-1:] if len(b.shape) > 1 else ()
    if len(b.shape) == 1:
        b = b.view((*b.shape, 1), (*b.strides, 0))
    if not a.shape or a.shape[-1:] != b.shape[-2:-1]:
        raise LowpValueError(f"{shapes}, but the rows of a must be as long as the columns of b")
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    if batch is None:
        raise LowpValueError(f"{shapes}, but their axes before the last two do not broadcast")
    out = plan.output("out", (*batch, *rows, *columns), dtype)
    if not columns:
        out = out.view((*out.shape, 1), (*out.strides, 1))
    b = b.broadcast_to((*batch, *b.shape[-2:]))
    (starts,) = merge_axes([b.view(batch, b.strides[:-2])])
    axes = [axis for axis in zip(starts.shape, starts.strides, strict=True) if axis[0] > 1]
    # Along a last batch axis on which `b` stays the same, `a` simply has more rows.
    if axes and axes[-1][1] == 0:
        axes.pop()
    weights = FloatWeights(b.view(b.shape[:-3:-1], b.strides[:-3:-1]))
    _multiply(plan, out, a.broadcast_to((*batch, *a.shape[-2:])), weights, axes)


def plan_quantized_matmul(plan: Plan, layout: Layout, dtype: DType | None) -> None:
    """The sums run down the rows of b, across its blocks. So some rows at a time are decoded, and
    their product is added to that of the rows before."""
    a = plan.input("a")
    check_values(plan, a.dtype, "a")
    dtype = dtype or a.dtype
    check_values(plan, dtype, "dtype")
    if len(layout.shape) != 2 or a.shape[-1:] != layout.shape[:1]:
        raise LowpValueError(
            f"a has shape {a.shape} and b has shape {layout.shape}, but a Quantized b must be a "
            "matrix with a row for each column of a; for a @ b.T, use lp.linear(a, b)"
        )
    (k, m), stored_order = layout.shape, plan.optional("b.order")
    out = plan.output("out", (*a.shape[:-1], m), dtype)
    if not (out.size and k):
        return staging.fill(plan, out, 0)
    # Each tile reads and writes all the sums, which for a large batch must not take longer than
    # its product. The tiles fix the order of the sums, so otherwise they follow from b alone.
    batch = out.size // m
    is_large = batch > 8 and not plan.context.settings.deterministic
    tiles = even_ranges(range(k), max(DECODED_WEIGHTS // m, min(batch, 512) if is_large else 1))
    last = plan.temporary(out.shape, dtype, "stored columns") if stored_order else out
    as_stored, total = layout._replace(is_reordered=False), None
    for rows in tiles:
        tile = plan.temporary((len(rows), m), FLOAT32, "decoded rows")
        layout.format.decode(plan, as_stored, plan.fields("b"), tile, rows.start * m)
        sums = last if rows.stop == k else plan.temporary(out.shape, FLOAT32, "running sums")
        by_columns = FloatWeights(tile.view(tile.shape[::-1], tile.strides[::-1]))
        _multiply(plan, sums, a.sliced(-1, rows.start, rows.stop), by_columns, [], total)
        total = sums
    if stored_order:
        order.restore(plan, out, last, stored_order)


def plan_get_rows(
    plan: Plan, layout: Layout | None, dtype: DType, check: bool
) -> faults.Findings | None:
    """With `check`, the findings tell of an index that is out of range."""
    check_values(plan, dtype, "dtype")
    weights, rows = weights_of(plan, layout), indices.for_kernels(plan, "indices")
    m, k = weights.shape
    if m > launch.MAX_COLUMNS or k > launch.MAX_COLUMNS:
        raise LowpValueError(f"w has shape {weights.shape}, past the limit of 2**31 on each axis")
    out = plan.output("out", (*rows.shape, k), dtype)
    findings = indices.find_outside(plan, rows, m, "indices") if check else None
    if out.size and m and (stored_order := plan.optional("w.order")):
        stored = plan.temporary((rows.size, k), dtype)
        steps.copy_rows(plan, stored, rows, m, weights.for_rows(plan))
        order.restore(plan, out, stored, stored_order)
    elif out.size and m:
        with launch.written_as_matrix(plan, out) as target:
            steps.copy_rows(plan, target, rows, m, weights.for_rows(plan))
    return findings
