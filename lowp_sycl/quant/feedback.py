"""Error feedback, as in GPTQ: the columns that are rounded later make up for each column's error.

The scales are chosen first, by importance, and stay. Then the codes are chosen again. So the result
is an ordinary tensor of its format. That greedy choice can lose to plain rounding, so at the end
both are measured, and the better one stays. feedback.cpp is the other half.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lowp_sycl.dtypes.formats import DTYPES, FLOAT32, UINT8
from lowp_sycl.ops import staging
from lowp_sycl.ops.cast import as_dense_float32
from lowp_sycl.ops.operand import Operand, ceil_div
from lowp_sycl.ops.plan import Arguments, Operands, Plan
from lowp_sycl.ops.rows import task_items
from lowp_sycl.quant.faults import Findings
from lowp_sycl.quant.format import Layout, Options
from lowp_sycl.quant.grid import grid_of
from lowp_sycl.quant.hessian import ROWS, STRIP
from lowp_sycl.quant.scaled.launch import find_extremes

#: The most weights in a band of rows, by launch shape. Each has four float32 in temporaries.
_BAND_WEIGHTS = {"cpu": 1 << 22, "gpu": 1 << 24}
#: The places that one launch rounds in sequence.
_BLOCK_PLACES = 64


class _Grid(NamedTuple):
    """The kernel's Grid: the values that each weight may become, and where its code goes."""

    values: Operand
    ends: Operand
    levels: Operand
    codes: Operand
    level_count: int = 0
    is_given: bool = False

    @classmethod
    def without_levels(cls, values: Operand, is_given: bool) -> _Grid:
        """Each weight becomes its entry in `values` if `is_given`. Otherwise that entry receives
        the value that would make up for the errors so far."""
        return cls(values, values, values, values, is_given=is_given)


class _Band:
    """Adjacent rows of weights, with the errors that have been fed to each of their places."""

    def __init__(self, plan: Plan, x: Operand, top: int, peak: Operand, losses: Operand) -> None:
        self._plan, self._peak, self._losses = plan, peak, losses
        self.x = as_dense_float32(plan, x, "fed values")
        #: Its first row in the whole matrix, and the C-order index of its first weight there.
        self.top, self.first = top, top * x.shape[1]
        padded = ceil_div(x.shape[0], STRIP) * STRIP, plan.input("factor").shape[0]
        self._errors = plan.temporary(padded, FLOAT32, "fed errors")
        staging.fill(plan, self._errors, 0)

    def temporary(self, name: str) -> Operand:
        return self._plan.temporary(self.x.shape, FLOAT32, name)

    def round(self, grid: _Grid, places: range, fed: range, measures: bool = False) -> None:
        """Rounds `places`, and feeds each error to the earlier ones of `fed`. If it `measures`,
        they go through the Hessian in place of its factor."""
        plan, (rows, columns) = self._plan, self.x.shape
        factor, group = plan.input("factor"), plan.team_group("feedback_round")
        step = _BLOCK_PLACES if plan.is_cpu else min(_BLOCK_PLACES, group)
        strips = ceil_div(rows, STRIP) if plan.is_cpu else rows
        for first in reversed(places[::step]):
            block: Arguments = {"errors": self._errors, "rows": rows, "factor": factor}
            block |= {"size": factor.shape[0], "is_lower": measures}
            block |= {"first": first, "end": min(first + step, places.stop)}
            plan.launch(
                "feedback_round",
                task_items(plan, strips, STRIP * step * step) if plan.is_cpu else rows * step,
                group=group,
                **block,
                team=step,
                **{name: plan.input(name) for name in ("columns", "units", "diagonal")},
                count=columns,
                peak=self._peak,
                x=self.x,
                **grid._asdict(),
                code_bytes=grid.codes.dtype.itemsize,
                losses=self._losses.at(self.top),
            )
            if targets := range(fed.start, min(fed.stop, first)):
                items = task_items(plan, strips * len(targets) // ROWS, ROWS * step)
                bounds: Arguments = {"first_target": targets.start, "end_target": targets.stop}
                plan.launch("feedback_spread", items, **block, **bounds)


def _bands(plan: Plan, x: Operand, losses: Operand | None = None) -> Iterator[_Band]:
    """Of equal heights. Measuring all places of each fills `losses` with each row's e H e^T."""
    rows, columns = x.size // x.shape[-1], x.shape[-1]
    matrix = staging.densified(plan, x, "dense values").view((rows, columns))
    peak, _ = find_extremes(plan, grid_of(matrix.shape, None), 1, True, matrix)
    losses = losses or plan.temporary((rows,), FLOAT32)
    staging.fill(plan, losses, 0)
    count = ceil_div(x.size, _BAND_WEIGHTS[plan.context.launch_shape])
    height = ceil_div(rows, count * STRIP) * STRIP
    for top in range(0, rows, height):
        yield _Band(plan, matrix.sliced(0, top, min(top + height, rows)), top, peak, losses)


def _level_table(plan: Plan, layout: Layout) -> tuple[Operand, int, list[int]]:
    """The Grid's levels and their count, and the codes of the levels 0 and 1. The first is the
    value nearest to zero, so that a zero is exact however large its block's scale is."""
    values, codes = layout.format.levels(plan.context)
    zero = np.abs(values).argmin()
    one = np.abs(values - values[zero]).argmax()
    levels = (values - values[zero]) / (values[one] - values[zero])
    levels, rising_codes = np.sort(levels), codes[np.argsort(levels)]
    table = np.full((3, 1 << (len(levels) - 1).bit_length()), np.inf, np.float32)
    table[:, : len(levels)] = levels, [-np.inf, *(levels[1:] + levels[:-1]) / 2], rising_codes
    return plan.table(table), table.shape[1], [int(codes[zero]), int(codes[one])]


def choose_codes(plan: Plan, layout: Layout, x: Operand, arrays: Operands) -> None:
    """Replaces the codes in `arrays`, for a format in which each value has its own."""
    fmt, places = layout.format, range(layout.shape[-1])
    is_wide = fmt.element is not None and fmt.element.itemsize == 2
    codes = plan.temporary((layout.size,), DTYPES["uint16"] if is_wide else UINT8)
    table, count, end_codes = _level_table(plan, layout)
    # Decoding these gives each weight's levels 0 and 1 under its scale.
    ends = [{**arrays, "data": plan.temporary(layout.data_shape, UINT8)} for _ in end_codes]
    for end, code in zip(ends, end_codes, strict=True):
        staging.copy(plan, end["data"], arrays["data"])
        staging.fill(plan, codes, code)
        fmt.set_codes(plan, end["data"], codes)
    for band in _bands(plan, x):
        limits = band.temporary("values"), band.temporary("ends")
        for end, limit in zip(ends, limits, strict=True):
            fmt.decode(plan, layout, end, limit, band.first)
        band.round(_Grid(*limits, table, codes.at(band.first), count), places, places)
    fmt.set_codes(plan, arrays["data"], codes)


def quantize_by_blocks(
    plan: Plan, layout: Layout, x: Operand, data: Operand, findings: Findings | None
) -> None:
    """For ggml's formats in which several values share their bits. A block's errors go to the
    blocks before it. `findings` tell only whether a block was bad, and not which."""
    fmt, columns = layout.format, layout.shape[-1]
    width = fmt.block_size or 1
    nbytes, importance = fmt.data_bits(width) // 8, plan.input("importance")
    data = data.view((layout.size // columns, columns // width * nbytes))
    for band in _bands(plan, x):
        values, rows = band.temporary("values"), band.x.shape[0]
        part = fmt.layout((rows, width))
        blocks = {"data": plan.temporary(part.data_shape, UINT8, "fed blocks")}
        for block in reversed(range(columns // width)):
            places = range(block * width, (block + 1) * width)
            own, weights = (a.sliced(1, places.start, places.stop) for a in (values, importance))
            band.round(_Grid.without_levels(values, is_given=False), places, fed=places)
            fmt.quantize(plan, part, Options(), own, blocks, findings, weights)
            fmt.decode(plan, part, blocks, own)
            band.round(_Grid.without_levels(values, is_given=True), places, range(places.start))
            target = data.sliced(0, band.top, band.top + rows)
            target = target.sliced(1, block * nbytes, (block + 1) * nbytes)
            staging.copy(plan, target, blocks["data"])


def _losses(plan: Plan, layout: Layout, x: Operand, arrays: Operands) -> Operand:
    """e H e^T for the errors e of each row as it decodes, times a factor that `x` decides."""
    losses = plan.temporary((layout.size // layout.shape[-1],), FLOAT32)
    places = range(layout.shape[-1])
    for band in _bands(plan, x, losses):
        layout.format.decode(plan, layout, arrays, values := band.temporary("values"), band.first)
        band.round(_Grid.without_levels(values, is_given=True), places, places, measures=True)
    return losses


def _independent_rows(layout: Layout) -> tuple[int, int]:
    """How many adjacent rows share no scale and no byte with any other, and after how many rows
    that count starts afresh."""
    rank, rows = len(layout.shape), layout.size // layout.shape[-1]
    if rank > 1 and len(layout.data_shape) == rank:
        if isinstance(layout.block_size, tuple):
            return min(layout.block_rows, layout.shape[-2]), layout.shape[-2]
        if layout.axis is not None and (layout.block_size or layout.axis == 0):
            inner = math.prod(layout.shape[layout.axis + 1 : -1])
            if layout.axis == rank - 1:
                return 1, rows
            length = layout.shape[layout.axis]
            return min(layout.block_size or 1, length) * inner, length * inner
    return rows, rows


def fall_back_to_plain(
    plan: Plan, layout: Layout, options: Options, x: Operand, arrays: Operands
) -> None:
    """Replaces the rows of `arrays` that are no better than what `options` give with no Hessian."""
    fmt, (height, period) = layout.format, _independent_rows(layout)
    fixed = ["tensor_scale", *(["scale", "zero_point"] if plan.optional("scale") else [])]
    plain = {f: plan.temporary(a.shape, a.dtype) for f, a in arrays.items() if f not in fixed}
    importance = plan.input("importance") if fmt.needs_importance else None
    options = options._replace(has_tensor_scale=True)
    fmt.quantize(plan, layout, options, x, arrays | plain, None, importance)
    losses, plain_losses = (_losses(plan, layout, x, a) for a in (arrays, arrays | plain))
    count = losses.size // period * ceil_div(period, height)
    group = plan.team_group("feedback_fall_back")
    for field, array in plain.items():
        by_row = field == "data" and count > 1
        plan.launch(
            "feedback_fall_back",
            count * group,
            group=group,
            losses=losses,
            plain_losses=plain_losses,
            height=height,
            period=period,
            out=arrays[field],
            plain=array,
            bytes=array.size * array.dtype.itemsize // (losses.size if by_row else count),
            by_row=by_row,
        )
