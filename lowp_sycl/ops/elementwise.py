"""Picks the kernel for an element-wise op, and runs it."""

from __future__ import annotations

from typing import Any

from lowp_sycl.dtypes.formats import DType
from lowp_sycl.ops import rules
from lowp_sycl.ops.cast import cast
from lowp_sycl.ops.operand import Operand, new_operand
from lowp_sycl.ops.rows import SPLAT_MASK, run_rows
from lowp_sycl.ops.table import Op
from lowp_sycl.runtime.context import Context

#: The argument of SumOrProduct in arithmetic.cpp.
_SIGNS = {"add": 1.0, "sub": -1.0, "mul": 0.0}


def table_length(dtype: DType) -> int:
    return 1 << (8 * dtype.itemsize)


def _table(context: Context, op: Op, dtype: DType) -> Operand:
    """The op's result for every code of `dtype`, filled by the device on first use."""
    table: Operand | None = context.cache.get((op.name, dtype))
    if table is None:
        table = new_operand(context, (table_length(dtype),), dtype)
        context.launch(f"table_{op.name}_{context.shape}", table.size, table, dtype.word)
        # Only a finished table is shared: other threads' launches are not ordered after this one.
        context.wait()
        context.cache[op.name, dtype] = table
    return table


def unary_kernel(
    context: Context, op: Op, dtype: DType, parameters: tuple[float | None, ...]
) -> tuple[str, tuple[Any, ...]]:
    """The kernel's stem, and its arguments after the operands."""
    element = context.element(dtype)
    stem = f"{op.name}_{element}"
    if op.family == "parametric":
        return stem, (dtype.word, *rules.functor_parameters(op, dtype, parameters))
    if op.family == "direct" or element == "f32":
        return stem, (dtype.word,)
    if context.shape == "cpu" or element not in ("f16", "bf16"):
        stem = f"lookup_{dtype.bits_tag}_{dtype.bits_tag}"
    return stem, (_table(context, op, dtype),)


def unary(
    context: Context, op: Op, out: Operand, x: Operand, parameters: tuple[float | None, ...]
) -> None:
    stem, arguments = unary_kernel(context, op, x.dtype, parameters)
    run_rows(context, stem, out, [x], *arguments)


def _widened(context: Context, x: Operand, dtype: DType) -> Operand:
    if x.dtype is dtype:
        return x
    wide = new_operand(context, x.shape, dtype)
    cast(context, wide, x)
    return wide


def binary(
    context: Context,
    op: Op,
    out: Operand,
    a: Operand | float,
    b: Operand | float,
    parameters: tuple[float, ...] = (),
) -> None:
    """The inputs broadcast to the shape of `out`. At most one of them is a number."""
    inputs, scalars, scalar = [], 0, 0.0
    for k, x in enumerate((a, b)):
        if isinstance(x, Operand):
            x = _widened(context, x, out.dtype) if op.family == "gated" else x
            inputs.append(x.broadcast_to(out.shape))
        else:
            # The kernel does not read this operand.
            inputs.append(out.view(out.shape, (0,) * len(out.shape)))
            scalars, scalar = 1 << k, x
    tags = [context.element(x.dtype) for x in inputs]
    if op.family == "gated":
        stem = f"{op.name}_{tags[0]}"
    elif op.name in _SIGNS:
        stem, parameters = f"sum_or_product_{tags[0]}_{tags[1]}", (_SIGNS[op.name],)
    else:
        stem = f"{op.name}_{tags[0]}_{tags[1]}"
    word = min((x.dtype for x in inputs), key=lambda dtype: dtype.itemsize).word
    padded = (*parameters, 0.0, 0.0)[:2]
    run_rows(context, stem, out, inputs, SPLAT_MASK, scalars, scalar, word, *padded)


def classify(context: Context, predicate: str, out: Operand, x: Operand) -> None:
    context.element(x.dtype)
    run_rows(
        context, f"classify_{x.dtype.bits_tag}", out, [x], *rules.classifier(predicate, x.dtype)
    )
