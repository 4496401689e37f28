"""lp.error: how far one array is from another."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from lowp_sycl._constants import CONSTANTS, ENUMS
from lowp_sycl._torch import uncompiled
from lowp_sycl.array.call import Call
from lowp_sycl.array.kinds import ArrayLike
from lowp_sycl.dtypes.formats import FLOAT32, DType
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.ops import staging
from lowp_sycl.ops.cast import cast
from lowp_sycl.ops.operand import Operand, Shape, download, split, upload
from lowp_sycl.ops.plan import Operands, Plan, run
from lowp_sycl.ops.rows import CPU_LANES, CPU_SHARE
from lowp_sycl.quant import narrow
from lowp_sycl.quant.format import Layout, checked_axis
from lowp_sycl.quant.grid import Grid, Tile, around, grid_of
from lowp_sycl.quant.importance import checked_importance
from lowp_sycl.quant.quantized import Quantized, bundled, unwrapped
from lowp_sycl.runtime.context import Context
from lowp_sycl.runtime.devices import DeviceLike

#: The most elements between two waits, and the most scales that they may come under. These bound
#: the memory of the partial sums, which take about 150 bytes each until they are added up.
_PART_ELEMENTS, _PART_SCALES = 1 << 25, 1 << 15
#: The spans of one partial sum: below each other, or along a run in each launch shape.
_COLUMN_STEPS, _CPU_RUN_STEPS, _GPU_RUN_STEPS = 128, CPU_SHARE // CPU_LANES, 256
#: Shorter runs would leave lanes empty, so each of their columns gets a sum of its own.
_MIN_RUN = 64


@dataclass(frozen=True, eq=False)
class ErrorStats:
    """What lp.error returns: Python numbers, or NumPy arrays with an entry for each index.

    Places where either array is NaN or infinite are counted. If both hold the same value there, the
    place is left out of the other figures. Otherwise every figure of the error is NaN.
    `a + b` gives the figures of two chunks together.
    """

    #: The sum of reference^2, each times its importance if that is given.
    signal: Any
    #: The sum of (x - reference)^2, weighted in the same way.
    noise: Any
    max_abs_error: Any
    non_finite: Any

    @property
    def nmse(self) -> Any:
        """noise / signal. It is 0 without noise, and else infinite without signal."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return _plain(np.where(self.noise == 0, 0.0, np.divide(self.noise, self.signal)))

    @property
    def snr_db(self) -> Any:
        """The signal-to-noise ratio, 10 log10(signal / noise). It is infinite without noise."""
        with np.errstate(divide="ignore"):
            return _plain(0.0 - 10 * np.log10(self.nmse))

    def __add__(self, other: ErrorStats) -> ErrorStats:
        if not isinstance(other, ErrorStats):
            return NotImplemented
        if np.shape(self.signal) != np.shape(other.signal):
            raise LowpValueError(
                f"figures of shapes {np.shape(self.signal)} and {np.shape(other.signal)} do not "
                "add up; measure both chunks along the same axis"
            )
        return ErrorStats(
            self.signal + other.signal,
            self.noise + other.noise,
            _plain(np.maximum(self.max_abs_error, other.max_abs_error)),
            self.non_finite + other.non_finite,
        )

    def __radd__(self, other: int) -> ErrorStats:
        """`sum` starts from 0."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __repr__(self) -> str:
        names = "snr_db", "nmse", "max_abs_error", "non_finite"
        return f"ErrorStats({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"


def _plain(value: Any) -> Any:
    return value.item() if value.ndim == 0 else value


def refusal(dtype: DType) -> str | None:
    """Why lp.error does not take `dtype`, if it does not."""
    return None if dtype.is_float else f"must be of a float type, not {dtype}; use lp.cast"


def _dense_values(
    plan: Plan, name: str, layout: Layout | None, first: int, shape: Shape
) -> Operand:
    """One part of an argument, in a type that the kernel reads. A Quantized has a `layout`."""
    if layout is None and plan.input(name).dtype.itemsize > 1:
        return staging.densified(plan, plan.input(name))
    values = plan.temporary(shape, FLOAT32)
    if layout is None:
        cast(plan, values, plan.input(name))
    else:
        layout.format.decode(plan, layout, plan.fields(name), values, first)
    return values


def _plan_part(
    plan: Plan, grid: Grid, first: int, shape: Shape, *layouts: Layout | None
) -> list[tuple[Tile, int]]:
    """Each tile and its lanes. Output K has tile K's partial sums, with a row for each ErrorSum."""
    reference, x = (
        _dense_values(plan, name, layout, first, shape)
        for name, layout in zip(("reference", "x"), layouts, strict=True)
    )
    weights = plan.optional("factors")
    stem = "quant_error_weighted" if weights else "quant_error"
    arrays = [reference, x, *([staging.densified(plan, weights)] if weights else [])]
    lanes = CPU_LANES if plan.is_cpu else CONSTANTS["GpuErrorLanes"]
    run_steps = _CPU_RUN_STEPS if plan.is_cpu else _GPU_RUN_STEPS
    found: list[tuple[Tile, int]] = []
    for tile in grid.tiles(first, x.size):
        tile, own = narrow.turned(plan, tile, *(array.at(tile.first - first) for array in arrays))
        steps = _COLUMN_STEPS if tile.by_column else run_steps
        team = tile.team(plan, stem, lanes * steps)
        items = tile.walkers(lanes, team, steps)
        count = items * lanes if tile.by_column else items
        sums = plan.output(str(len(found)), (len(ENUMS["ErrorSum"]), count), FLOAT32)
        plan.launch(
            stem,
            items,
            **tile.arguments,
            team=team,
            steps=steps,
            out=sums,
            row_size=count,
            reference=own[0],
            reference_type=reference.dtype.word,
            x=own[1],
            x_type=x.dtype.word,
            # Without factors, the kernel does not read this.
            factors=own[-1],
        )
        found.append((tile, lanes))
    return found


def _add_up(
    totals: list[npt.NDArray[Any]], tile: Tile, lanes: int, sums: npt.NDArray[Any], merged: int
) -> None:
    """Add a tile's partial sums to the figures of the indices that they belong to."""
    places = np.arange(sums.shape[1])
    if tile.by_column:
        columns = places % (tile.columns + -tile.columns % lanes)
        used = columns < tile.columns
        indices, sums = columns[used], sums[:, used]
    else:
        indices = places // (places.size // tile.runs) % (tile.runs // tile.rows * tile.period)
    indices = (tile.first_scale + indices) // merged
    named = dict(zip(ENUMS["ErrorSum"], sums.astype(np.float64), strict=True))
    np.add.at(totals[0], indices, named["signal"] * np.exp2(-2 * named["signal_shift"]))
    shift = np.where(named["unlike"] == 0, named["noise_shift"], np.nan)
    np.add.at(totals[1], indices, named["noise"] * np.exp2(-2 * shift))
    with np.errstate(invalid="ignore"):
        np.maximum.at(totals[2], indices, named["largest"] * np.exp2(-shift.clip(max=0)))
    np.add.at(totals[3], indices, named["non_finite"].astype(np.int64))


def _grid(shape: Shape, axis: int | None) -> tuple[Grid, int]:
    """The grid, and how many of its neighbouring indices make one index along `axis`."""
    if axis is not None:
        outer, length, inner = around(shape, axis)
        if outer > 1 and length > 1 and inner < _MIN_RUN:
            return Grid(length * inner, outer, outer, True), inner
    return grid_of(shape, axis), 1


def _part_limit(grid: Grid, is_direct: bool) -> int:
    limit = _PART_ELEMENTS if is_direct else staging.STAGED_ELEMENTS
    if grid.by_column:
        return _PART_SCALES if grid.columns > _PART_SCALES else limit
    return min(limit, _PART_SCALES * grid.block)


def _factors(
    context: Context, rows: npt.NDArray[np.float32], shape: Shape
) -> tuple[Operand, float]:
    """What the kernel multiplies each element's terms by, and the importance that 1 stands for."""
    largest = float(rows.max(initial=0)) or 1.0
    factors = upload(context, np.sqrt(rows.astype(np.float64) / largest).astype(np.float32))
    own_shape = (*shape[:-2], 1, shape[-1]) if len(rows) != 1 else shape[-1:]
    return factors.view(own_shape).broadcast_to(shape), largest


@uncompiled
def error(
    reference: ArrayLike | Quantized,
    x: ArrayLike | Quantized,
    *,
    axis: int | None = None,
    importance: ArrayLike | None = None,
    device: DeviceLike = None,
) -> ErrorStats:
    """The error of `x` against `reference`: overall, or for each index along `axis`.

    Each is an array of any float type, or a Quantized, which stands for its float32 values. For a
    matrix, axis=0 gives the figures of each row. The call waits for the device.

    `importance`, as in lp.quantize, multiplies each column's terms of `signal` and `noise`.
    """
    given = {"reference": unwrapped(reference), "x": unwrapped(x)}
    arguments = {name: bundled(value) for name, value in given.items()}
    call = Call(
        device,
        arguments if importance is None else {**arguments, "importance": importance},
        as_data=True,
    )
    layouts: list[Layout | None] = []
    operands: Operands = {}
    values = []
    for name, value in given.items():
        if isinstance(value, Quantized):
            layouts.append(value._layout)
            operands |= {
                f"{name}.{field}": call.operand(f"{name}.{field}") for field in value._arrays
            }
            # It stands in for the values when they are cut into parts, and is never read.
            values.append(call.operand(f"{name}.data").view(value.shape, (0,) * value.ndim))
        else:
            if reason := refusal(call.storage(name).dtype):
                raise LowpTypeError(f"{name} {reason}")
            call.context.element(call.storage(name).dtype)
            layouts.append(None)
            values.append(call.operand(name))
    shape = values[0].shape
    if values[1].shape != shape:
        raise LowpValueError(f"x has shape {values[1].shape}, but reference has {shape}")
    axis = checked_axis(axis, shape)
    length = 1 if axis is None else shape[axis]
    totals = [np.zeros(length, dtype) for dtype in ("f8", "f8", "f8", "i8")]
    unit = 1.0
    if importance is not None:
        rows = checked_importance(call.storage("importance"), shape)
        factors, unit = _factors(call.context, rows, shape)
        values.append(factors)
    direct = all(part.is_dense and part.dtype.itemsize > 1 for part in values)
    grid, merged = _grid(shape, axis)
    for first, parts in split(values, _part_limit(grid, direct)):
        options = grid, first, parts[0].shape, *layouts
        operands |= dict(zip(("reference", "x", "factors"), parts, strict=False))
        tiles, ran = run(call.context, _plan_part, *options, numbers=(), **operands)
        for k, (tile, lanes) in enumerate(tiles):
            _add_up(totals, tile, lanes, download(call.context, ran[str(k)]), merged)
    for total in totals[:2] if importance is not None else ():
        total *= unit
    return ErrorStats(*(total.item() if axis is None else total for total in totals))
