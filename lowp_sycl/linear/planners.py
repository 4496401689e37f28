"""The planners of linear, matmul and get_rows: each checks a call, and finds its result's shape."""

from __future__ import annotations

import numpy as np

from lowp_sycl.dtypes.formats import BY_NUMPY, FLOAT32, VALUE_TYPES, DType
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.linear import launch
from lowp_sycl.linear.weights import FloatWeights, Reading, weights_of
from lowp_sycl.ops import rules, staging
from lowp_sycl.ops.cast import cast
from lowp_sycl.ops.operand import Operand, Shape, merge_axes
from lowp_sycl.ops.plan import Plan
from lowp_sycl.ops.rows import extent, item_count
from lowp_sycl.quant import faults
from lowp_sycl.quant.format import Layout

_INT64 = BY_NUMPY[np.dtype(np.int64)]


def _check_values(plan: Plan, dtype: DType, name: str) -> None:
    if dtype not in VALUE_TYPES:
        remedy = "lp.cast goes on from there" if name == "dtype" else "convert it with lp.cast"
        raise LowpTypeError(f"{name} must be float32, float16 or bfloat16, not {dtype}; {remedy}")
    plan.context.element(dtype)


def _broadcast(*shapes: Shape) -> Shape | None:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        return None


def plan_linear(plan: Plan, layout: Layout | None, dtype: DType | None, invariant: bool) -> None:
    x, bias = plan.input("x"), plan.optional("bias")
    for name, given in ("x", x.dtype), ("bias", bias.dtype if bias else None), ("dtype", dtype):
        if given:
            _check_values(plan, given, name)
    weights = weights_of(plan, layout)
    if x.shape[-1:] != weights.shape[1:]:
        raise LowpValueError(
            f"x has shape {x.shape} and w has shape {weights.shape}, but their last axes must be "
            "equal, since the result is x @ w.T"
        )
    shape = *x.shape[:-1], weights.shape[0]
    if bias and _broadcast(bias.shape, shape) != shape:
        raise LowpValueError(
            f"bias has shape {bias.shape}, but w has shape {weights.shape} and the result {shape}"
        )
    out = plan.output("out", shape, dtype or x.dtype, in_place=["bias"])
    launch.multiply(plan, out, x, weights, bias, [], invariant)


def _matmul_type(a: DType, b: DType) -> DType:
    if b is FLOAT32:
        return b
    if a is not b and a.itemsize == b.itemsize:
        raise LowpTypeError(f"a is {a} and b is {b}; say what the result is with dtype=")
    return a


def plan_matmul(plan: Plan, dtype: DType | None) -> None:
    a, b = plan.input("a"), plan.input("b")
    _check_values(plan, a.dtype, "a")
    rules.require_computing(b.dtype, "b")
    plan.context.element(b.dtype)
    dtype = dtype or _matmul_type(a.dtype, b.dtype)
    _check_values(plan, dtype, "dtype")
    shapes = f"a has shape {a.shape} and b has shape {b.shape}"
    # As in NumPy, a vector is one row of `a` or one column of `b`, and that axis leaves the result.
    rows, columns = a.shape[-2:-1], b.shape[-1:] if len(b.shape) > 1 else ()
    if len(b.shape) == 1:
        b = b.view((*b.shape, 1), (*b.strides, 0))
    if not a.shape or a.shape[-1:] != b.shape[-2:-1]:
        raise LowpValueError(f"{shapes}, but the rows of a must be as long as the columns of b")
    batch = _broadcast(a.shape[:-2], b.shape[:-2])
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
    launch.multiply(plan, out, a.broadcast_to((*batch, *a.shape[-2:])), weights, None, axes, False)


def plan_get_rows(
    plan: Plan, layout: Layout | None, dtype: DType, check: bool
) -> faults.Findings | None:
    """With `check`, the findings tell of an index that is out of range."""
    _check_values(plan, dtype, "dtype")
    weights, indices = weights_of(plan, layout), plan.input("indices")
    m, k = weights.shape
    if m > launch.MAX_COLUMNS or k > launch.MAX_COLUMNS:
        raise LowpValueError(f"w has shape {weights.shape}, past the limit of 2**31 on each axis")
    out = plan.output("out", (*indices.shape, k), dtype)
    if indices.dtype.itemsize < 4:
        narrow, indices = indices, plan.temporary(indices.shape, _INT64)
        cast(plan, indices, narrow)
    indices = staging.densified(plan, indices)
    findings = faults.Findings() if check else None
    if findings:
        # With no rows, no code is allowed: all are 0 under the empty mask.
        faults.find_outside(plan, findings, indices, (-1, 0, m - 1) if m else (0, 1, 1))
    if out.size and m:
        with launch.written_as_matrix(plan, out) as target:
            _copy_rows(plan, target, indices, m, weights.for_rows(plan))
    return findings


def _copy_rows(plan: Plan, out: Operand, indices: Operand, m: int, reading: Reading) -> None:
    count, k = out.shape
    step = max(staging.LAUNCH_ELEMENTS // k, 1)
    for first in range(0, count, step):
        part = out.sliced(0, first, min(first + step, count))
        plan.launch(
            reading.stem,
            item_count(plan, *part.shape),
            *(extent(*part.shape), part, part.strides[0], out.dtype.word),
            *(indices.at(first), indices.dtype.itemsize, m, *reading.arguments),
        )
