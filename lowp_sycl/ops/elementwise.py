"""The planners of the element-wise ops: each checks a call and picks its kernel."""

from __future__ import annotations

from lowp_sycl.dtypes.formats import BOOL, DType
from lowp_sycl.ops import rules
from lowp_sycl.ops.cast import cast
from lowp_sycl.ops.operand import Operand
from lowp_sycl.ops.plan import Arguments, Number, Plan, run
from lowp_sycl.ops.rows import SplatMask
from lowp_sycl.ops.staging import run_rows
from lowp_sycl.ops.table import Op
from lowp_sycl.runtime.context import Context

#: The `sign` of SumOrProduct in arithmetic.cpp.
_SIGNS = {"add": 1, "sub": -1, "mul": 0}


def table_length(dtype: DType) -> int:
    return 1 << (8 * dtype.itemsize)


def _plan_table(plan: Plan, op: Op, dtype: DType) -> None:
    table = plan.output("table", (table_length(dtype),), dtype)
    plan.launch(f"table_{op.name}", table.size, table=table, word=dtype.word)


def _table(context: Context, op: Op, dtype: DType) -> Operand:
    """The op's result for every code of `dtype`, filled by the device on first use."""
    table: Operand | None = context.shared.tables.get((op, dtype))
    if table is None:
        table = run(context, _plan_table, op, dtype)[1]["table"]
        # Launches on other queues are not ordered after this one.
        context.wait()
        context.shared.tables[op, dtype] = table
    return table


def plan_unary(plan: Plan, op: Op) -> None:
    """For an op with parameters, the call's numbers are those of rules.functor_parameters."""
    x = plan.input("x")
    rules.require_computing(x.dtype, "x")
    out = plan.output("out", x.shape, x.dtype, in_place=["x"])
    element = plan.context.element(x.dtype)
    stem = f"{op.name}_{element}"
    if op.family == "parametric":
        parameters: Arguments = {f"p{k}": Number(k) for k in range(4)}
        run_rows(plan, stem, out, {"x": x}, word=x.dtype.word, **parameters)
    elif op.family == "direct" or element == "f32":
        run_rows(plan, stem, out, {"x": x}, word=x.dtype.word)
    else:
        if plan.is_cpu or element not in ("f16", "bf16"):
            stem = f"lookup_{x.dtype.bits_tag}_{x.dtype.bits_tag}"
        run_rows(plan, stem, out, {"x": x}, table=_table(plan.context, op, x.dtype))


def plan_predicate(plan: Plan, predicate: str) -> None:
    x = plan.input("x")
    rules.require_computing(x.dtype, "x")
    out = plan.output("out", x.shape, BOOL, in_place=["x"])
    plan.context.element(x.dtype)
    members = rules.classifier(predicate, x.dtype)._asdict()
    run_rows(plan, f"classify_{x.dtype.bits_tag}", out, {"x": x}, **members)


def _widened(plan: Plan, x: Operand, dtype: DType) -> Operand:
    if x.dtype is dtype:
        return x
    wide = plan.temporary(x.shape, dtype)
    cast(plan, wide, x)
    return wide


def _inputs_word(scalars: int, sign: int, byte_format: int) -> SplatMask:
    """A binary kernel's `inputs`. These share one argument, since each adds to a launch's time."""
    return SplatMask(scalars << 2 | (sign + 1) << 4 | byte_format << 6)


def binary(plan: Plan, op: Op, out: Operand, a: Operand | None, b: Operand | None) -> None:
    """The call's numbers are one that takes the place of an absent input, then the op's own."""
    shape, dtype = out.shape, out.dtype
    inputs, scalar_mask = [], 0
    for k, x in enumerate((a, b)):
        if x is None:
            # The kernel needs a buffer here, though it takes the number instead.
            inputs.append(out.view(shape, (0,) * len(shape)))
            scalar_mask = 1 << k
        else:
            x = _widened(plan, x, dtype) if op.family == "gated" else x
            inputs.append(x.broadcast_to(shape))
    first, second = (plan.context.element(x.dtype) for x in inputs)
    parameters: Arguments = {f"p{k}": Number(1 + k) for k in range(op.parameter_count)}
    if op.family == "gated":
        stem = f"{op.name}_{first}"
    elif op.name in _SIGNS:
        stem = f"sum_or_product_{first}_{second}"
    else:
        stem = f"{op.name}_{first}_{second}"
    word = min((x.dtype for x in inputs), key=lambda dtype: dtype.itemsize).word
    scalar = Number(0) if scalar_mask else 0.0
    bits = _inputs_word(scalars=scalar_mask, sign=_SIGNS.get(op.name, 0), byte_format=word)
    named = dict(zip("ab", inputs, strict=True))
    run_rows(plan, stem, out, named, inputs=bits, scalar=scalar, **parameters)


def _plan_two(plan: Plan, op: Op, a: Operand | None, b: Operand | None) -> None:
    dtype = rules.result_type(*(x.dtype if x else None for x in (a, b)))
    shape = rules.broadcast_shape([x.shape for x in (a, b) if x])
    binary(plan, op, plan.output("out", shape, dtype, in_place=["a", "b"]), a, b)


def plan_binary(plan: Plan, op: Op) -> None:
    _plan_two(plan, op, plan.optional("a"), plan.optional("b"))


def plan_halves(plan: Plan, op: Op, swapped: bool) -> None:
    """A gated op on the two halves of the last axis of `a`."""
    whole = plan.input("a")
    rules.require_computing(whole.dtype, "a")
    length = rules.halves_length(whole.shape)
    halves = whole.sliced(-1, 0, length), whole.sliced(-1, length, 2 * length)
    _plan_two(plan, op, *(halves[::-1] if swapped else halves))
