"""The planner of set_rows. kernels/indexed_rows.cpp is the other half."""

from __future__ import annotations

from lowp_sycl.dtypes.formats import UINT8, UINT32, VALUE_TYPES
from lowp_sycl.errors import LowpValueError
from lowp_sycl.ops import staging
from lowp_sycl.ops.cast import cast
from lowp_sycl.ops.operand import Operand, Shape, ceil_div, each_batch
from lowp_sycl.ops.plan import Arguments, Plan
from lowp_sycl.ops.rows import CPU_SHARE, extent, item_count
from lowp_sycl.products import indices, launch
from lowp_sycl.products.planners import broadcast, check_values
from lowp_sycl.products.weights import shape_of
from lowp_sycl.quant.faults import Findings, words_up_to
from lowp_sycl.quant.format import Layout
from lowp_sycl.quant.importance import check_wanted


def _check_own_rows(layout: Layout) -> None:
    """A row can be written only if it shares neither a scale nor a byte with another."""
    rank, size = len(layout.shape), layout.shape[-1]
    if layout.block_size is None:
        has_own_scales = layout.axis == rank - 2
    else:
        has_own_scales = layout.axis != rank - 2 and layout.axis in (None, rank - 1)
    if not has_own_scales or layout.block_rows > 1:
        raise LowpValueError(
            f"the rows of w share their scales ({layout}), so one cannot be written alone; "
            f'quantize w in blocks along its last axis, as in "int8:{size}" or "q8_0"'
        )
    if len(layout.data_shape) != rank:
        raise LowpValueError(f"rows of {size} in {layout.format.name} end inside a byte; pad them")
    check_wanted(layout.format, is_given=False)


def _as_bytes(x: Operand) -> Operand:
    size = x.dtype.itemsize
    strides = *(stride * size for stride in x.strides[:-1]), 1
    return x.viewed_as(UINT8).view((*x.shape[:-1], x.shape[-1] * size), strides)


def _with_dense_rows(x: Operand) -> Operand:
    """Each column as a matrix of its own."""
    order = *range(len(x.shape) - 2), -1, -2
    return x.view((*(x.shape[k] for k in order), 1), (*(x.strides[k] for k in order), 1))


def _scatter(plan: Plan, w: Operand, x: Operand, where: Arguments) -> None:
    """The two have one type, or two of VALUE_TYPES."""
    if not w.has_dense_rows:
        w, x = _with_dense_rows(w), _with_dense_rows(x)
    stem, types = "set_rows_values", {"w_type": w.dtype.word, "x_type": x.dtype.word}
    if w.dtype is x.dtype:
        x = x if x.has_dense_rows else staging.densified(plan, x)
        stem, types, w, x = "set_rows_bytes", {}, _as_bytes(w), _as_bytes(x)
    if (matrix_size := x.shape[-2] * x.shape[-1]) > staging.LAUNCH_ELEMENTS:
        raise LowpValueError("values has matrices of over 2**30 bytes; write fewer rows at a time")
    step = staging.LAUNCH_ELEMENTS // matrix_size
    for stack, new in each_batch([w, x], 2):
        for first in range(0, stack.shape[0], step):
            rows = launch.readable(plan, new.sliced(0, first, min(first + step, stack.shape[0])))
            plan.launch(
                stem,
                item_count(plan, *rows.shape),
                extent=extent(*rows.shape),
                w=stack.sliced(0, first, first),
                w_stride=stack.strides[1],
                matrix_step=stack.strides[0],
                x=rows,
                x_stride=rows.strides[0],
                **(where | types),
            )


def _destinations(plan: Plan, limit: int, findings: Findings, is_recorded: bool) -> Arguments:
    """The kernel's arguments for its Destinations, and the reports that stop it from writing."""
    rows = indices.for_kernels(plan, "indices")
    owners = plan.temporary((limit,), UINT32) if rows.size > 1 else rows
    report = findings.word(plan, range(rows.size))
    arguments: Arguments = {"indices": rows, "index_bytes": rows.dtype.itemsize, "count": rows.size}
    arguments |= {"limit": limit, "owners": owners, "report": report}
    if rows.size > 1:
        staging.fill(plan, owners, 0)
        items = ceil_div(rows.size, CPU_SHARE) if plan.is_cpu else rows.size
        plan.launch("set_rows_owners", items, **arguments)
    checks = words_up_to(report)
    # A recording's reports last until the next wait, so they would stop its later replays too.
    return arguments | {"checks": checks, "check_count": 0 if is_recorded else checks.size}


def _checked_values(plan: Plan, shape: Shape) -> Operand:
    values, count = plan.input("values"), plan.input("indices").shape
    if len(shape) < 2 or shape[-2] > launch.MAX_COLUMNS:
        raise LowpValueError(f"w must be (..., rows, size), with at most 2**31 rows, not {shape}")
    wanted = (*shape[:-2], *count, shape[-1])
    fits = values.shape[-1:] == shape[-1:] and broadcast(values.shape, wanted) == wanted
    if len(count) != 1 or not fits:
        raise LowpValueError(
            f"indices has shape {count} and values has {values.shape}, but for w of shape {shape} "
            f"they must be (n,) and ({', '.join([*map(str, shape[:-2]), 'n', str(shape[-1])])})"
        )
    return values.broadcast_to(wanted)


def plan_set_rows(
    plan: Plan, layout: Layout | None, is_recorded: bool = False
) -> tuple[Findings, Findings]:
    """The findings tell of an index that is out of range, and of a value that is unfit. With
    either, nothing is written, unless the call `is_recorded`."""
    shape = shape_of(plan, "w", layout)
    values = _checked_values(plan, shape)
    outside = indices.findings_for("indices")
    unfit = Findings(layout.format.unfit_rows() if layout else LowpValueError())
    check_values(plan, values.dtype, "values")
    if layout:
        _check_own_rows(layout)
        stored = {f: plan.output(f"w.{f}", x.shape, x.dtype) for f, x in plan.fields("w").items()}
    else:
        stored = {"": plan.output("w", shape, plan.input("w").dtype)}
    if not (values.size and shape[-2]):
        rows = indices.for_kernels(plan, "indices")
        return indices.find_outside(plan, rows, shape[-2], "indices"), unfit
    new = {"": values}
    if layout:
        part = layout._replace(shape=values.shape)
        new = layout.format.quantize_rows(plan, part, values, stored, unfit)
    elif stored[""].dtype not in VALUE_TYPES:
        new = {"": plan.temporary(values.shape, stored[""].dtype)}
        cast(plan, new[""], values)
    where = _destinations(plan, shape[-2], outside, is_recorded)
    for field, x in new.items():
        w = stored[field]
        x = x.viewed_as(w.dtype) if layout else x
        if len(w.shape) == 1:
            w, x = w.view((w.size, 1)), x.view((x.size, 1))
        _scatter(plan, w, x, where)
    return outside, unfit
