"""Error feedback: each column's rounding error is made up for by those that are rounded later.

The scales are chosen first, by importance, and stay. Then the codes are chosen again. So the result
is an ordinary tensor of its format. feedback.cpp is the other half.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lowp_sycl.dtypes.formats import DTYPES, FLOAT32, UINT8
from lowp_sycl.ops import staging
from lowp_sycl.ops.cast import as_dense_float32
from lowp_sycl.ops.operand import Operand, ceil_div
from lowp_sycl.ops.plan import Operands, Plan
from lowp_sycl.ops.rows import task_items
from lowp_sycl.quant.faults import Findings
from lowp_sycl.quant.format import Layout, Options
from lowp_sycl.quant.hessian import STRIP

#: The most weights in a band of rows. Each has four float32 in temporaries.
_BAND_WEIGHTS = 1 << 22
#: The places that one launch rounds. A CPU's cache then holds the rows of the factor that it reads,
#: and a GPU's launch stays short.
_LAUNCH_PLACES = 64


def _bands(rows: int, columns: int) -> range:
    return range(0, rows, ceil_div(_BAND_WEIGHTS // columns, STRIP) * STRIP)


class _Grid(NamedTuple):
    """The kernel's Grid: the values that each weight may become, and where its code goes."""

    lowest: Operand
    highest: Operand
    levels: Operand
    level_count: int
    codes: Operand


def _round(plan: Plan, x: Operand, places: range, grid: _Grid) -> None:
    """Rounds these places of the dense float32 matrix `x`."""
    (rows, columns), factor = x.shape, plan.input("factor")
    size = factor.shape[0]
    errors = plan.temporary((ceil_div(rows, STRIP) * STRIP, size), FLOAT32, "fed errors")
    items = task_items(plan, ceil_div(rows, STRIP) if plan.is_cpu else rows, size * _LAUNCH_PLACES)
    for first in reversed(places[::_LAUNCH_PLACES]):
        plan.launch(
            "feedback_round",
            items,
            rows=rows,
            first=first,
            end=min(first + _LAUNCH_PLACES, places.stop),
            factor=factor,
            size=size,
            columns=plan.input("columns"),
            units=plan.input("units"),
            count=columns,
            x=x,
            errors=errors,
            **grid._asdict(),
            code_bytes=grid.codes.dtype.itemsize,
        )


def _level_table(plan: Plan, layout: Layout) -> tuple[Operand, int, list[int]]:
    """The Grid's levels and their count, and the codes of the lowest and the highest."""
    values, codes = layout.format.levels(plan.context)
    levels = (values - (values[-1] + values[0]) / 2) / ((values[-1] - values[0]) / 2)
    table = np.full((3, 1 << (len(levels) - 1).bit_length()), np.inf, np.float32)
    table[:, : len(levels)] = levels, [-np.inf, *(levels[1:] + levels[:-1]) / 2], codes
    return plan.table(table), table.shape[1], [int(codes[0]), int(codes[-1])]


def choose_codes(plan: Plan, layout: Layout, x: Operand, arrays: Operands) -> None:
    """Replaces the codes in `arrays`, for a format in which each value has its own."""
    fmt, columns = layout.format, layout.shape[-1]
    is_wide = fmt.element is not None and fmt.element.itemsize == 2
    codes = plan.temporary((layout.size,), DTYPES["uint16"] if is_wide else UINT8)
    table, count, end_codes = _level_table(plan, layout)
    # Decoding these gives the ends of the range that each weight has under its scale.
    ends = [{**arrays, "data": plan.temporary(layout.data_shape, UINT8)} for _ in end_codes]
    for end, code in zip(ends, end_codes, strict=True):
        staging.copy(plan, end["data"], arrays["data"])
        staging.fill(plan, codes, code)
        fmt.set_codes(plan, end["data"], codes)
    matrix = staging.densified(plan, x).view((layout.size // columns, columns))
    bands = _bands(*matrix.shape)
    for top in bands:
        band = matrix.sliced(0, top, min(top + bands.step, bands.stop))
        limits = [plan.temporary(band.shape, FLOAT32, name) for name in ("lowest", "highest")]
        for end, limit in zip(ends, limits, strict=True):
            fmt.decode(plan, layout, end, limit, top * columns)
        grid = _Grid(limits[0], limits[1], table, count, codes.at(top * columns))
        places = range(plan.input("factor").shape[0])
        _round(plan, as_dense_float32(plan, band, "fed values"), places, grid)
    fmt.set_codes(plan, arrays["data"], codes)


def quantize_by_blocks(
    plan: Plan, layout: Layout, x: Operand, data: Operand, findings: Findings | None
) -> None:
    """For ggml's formats in which several values share their bits. A block's errors go to the
    blocks before it. `findings` tell only whether a block was bad, and not which."""
    fmt, columns = layout.format, layout.shape[-1]
    width, rows = fmt.block_size or 1, layout.size // columns
    nbytes, importance = fmt.data_bits(width) // 8, plan.input("importance")
    matrix, bands = staging.densified(plan, x).view((rows, columns)), _bands(rows, columns)
    data = data.view((rows, columns // width * nbytes))
    # With one level, at the middle of a range of no width, a weight becomes what `aims` holds.
    one_level = plan.table(np.zeros(3, np.float32))
    for top in bands:
        bottom = min(top + bands.step, rows)
        band = as_dense_float32(plan, matrix.sliced(0, top, bottom), "fed values")
        aims = plan.temporary(band.shape, FLOAT32, "lowest")
        unused = plan.temporary(band.shape, UINT8, "unused codes")
        part = fmt.layout((bottom - top, width))
        blocks = {"data": plan.temporary(part.data_shape, UINT8, "fed blocks")}
        for block in reversed(range(columns // width)):
            places = range(block * width, (block + 1) * width)
            own, weights = (a.sliced(1, places.start, places.stop) for a in (aims, importance))
            _round(plan, band, places, _Grid(aims, aims, one_level, 0, unused))
            fmt.quantize(plan, part, Options(), own, blocks, findings, weights)
            fmt.decode(plan, part, blocks, own)
            _round(plan, band, places, _Grid(aims, aims, one_level, 1, unused))
            target = data.sliced(0, top, bottom).sliced(1, block * nbytes, (block + 1) * nbytes)
            staging.copy(plan, target, blocks["data"])
