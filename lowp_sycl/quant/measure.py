"""lp.error: how far one array is from another."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from lowp_sycl.array.site import ArrayLike, Site
from lowp_sycl.dtypes.formats import FLOAT32
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.ops import cast
from lowp_sycl.ops.geometry import CPU_SHARE
from lowp_sycl.ops.operand import Operand, Shape, download, new_operand, split
from lowp_sycl.quant.api import decode
from lowp_sycl.quant.grid import Grid, Tile, around, grid_of
from lowp_sycl.quant.layout import Layout, checked_axis
from lowp_sycl.quant.parts import STAGED_ELEMENTS, Buffer, at
from lowp_sycl.quant.quantized import Quantized, read, site_with
from lowp_sycl.quant.scheme import Stored
from lowp_sycl.runtime.context import Context
from lowp_sycl.runtime.devices import DeviceLike

#: The elements between two waits, when nothing is staged. It bounds the partial sums' memory.
_DIRECT_ELEMENTS = 1 << 25
#: The elements of a span, as in lowp::quant::measure.
_LANES = {"cpu": 16, "gpu": 2}
#: The spans of one partial sum: below each other, or along a run.
_COLUMN_STEPS = 128
_RUN_STEPS = {"cpu": CPU_SHARE // _LANES["cpu"], "gpu": 256}
#: Shorter runs would leave lanes empty, so each of their columns gets a sum of its own.
_MIN_RUN = 64


@dataclass(frozen=True, eq=False)
class ErrorStats:
    """What lp.error returns: Python numbers, or NumPy arrays with an entry for each index.

    Places where either array is NaN or infinite are counted, and left out of the other figures.
    `a + b` gives the figures of two chunks together.
    """

    #: The sum of reference^2.
    signal: Any
    #: The sum of (x - reference)^2.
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


class _Values:
    """One argument of lp.error, as dense parts of a type that the kernel reads."""

    def __init__(self, site: Site, name: str, x: ArrayLike | Quantized) -> None:
        self._context = site.context
        self._quantized: tuple[Layout, Stored] | None = None
        if isinstance(x, Quantized):
            self._quantized = x._layout, read(site, name, x)
            # Only its shape is used.
            self.operand = Operand(None, 0, x.shape, (0,) * x.ndim, FLOAT32)
        else:
            self.operand = site.read(name)
        dtype = self.operand.dtype
        if not dtype.is_float:
            raise LowpTypeError(f"{name} must be of a float type, not {dtype}; use lp.cast")
        site.context.element(dtype)
        self.dtype = dtype if dtype.itemsize > 1 else FLOAT32
        self.direct = not self._quantized and self.dtype is dtype and self.operand.is_dense
        self._buffer = Buffer(site.context, self.dtype)

    def dense(self, first: int, part: Operand) -> Operand:
        if not self._quantized and part.dtype is self.dtype:
            return self._buffer.dense(part)
        values = self._buffer.like(part)
        if self._quantized:
            decode(self._context, *self._quantized, values, first)
        else:
            cast.cast(self._context, values, part)
        return values


def _partial_sums(
    context: Context, tile: Tile, reference: Operand, x: Operand
) -> tuple[npt.NDArray[np.intp], npt.NDArray[np.float64]]:
    """The index in the grid of each partial sum, and lowp::quant::Plane's six planes of them."""
    name, lanes = f"quant_error_{context.shape}", _LANES[context.shape]
    steps = _COLUMN_STEPS if tile.by_column else _RUN_STEPS[context.shape]
    team = tile.team(context, name, lanes * steps)
    items = tile.walkers(lanes, team, steps)
    count = items * lanes if tile.by_column else items
    planes = new_operand(context, (6, count), FLOAT32)
    context.launch(
        name,
        items,
        *(*tile.arguments, team, steps, planes, count),
        *(reference, reference.dtype.word, x, x.dtype.word),
    )
    sums, places = download(context, planes).astype(np.float64), np.arange(count)
    if tile.by_column:
        columns = places % (tile.columns + -tile.columns % lanes)
        used = columns < tile.columns
        return tile.first_scale + columns[used], sums[:, used]
    runs = places // (count // tile.runs)
    return tile.first_scale + runs % (tile.runs // tile.rows * tile.period), sums


def _grid(shape: Shape, axis: int | None) -> tuple[Grid, int]:
    """The grid, and how many of its neighbouring indices make one index along `axis`."""
    if axis is not None:
        outer, length, inner = around(shape, axis)
        if outer > 1 and length > 1 and inner < _MIN_RUN:
            return Grid(length * inner, outer, outer, True), inner
    return grid_of(shape, axis), 1


def error(
    reference: ArrayLike | Quantized,
    x: ArrayLike | Quantized,
    *,
    axis: int | None = None,
    device: DeviceLike = None,
) -> ErrorStats:
    """The error of `x` against `reference`: overall, or for each index along `axis`.

    Each is an array of any float type, or a Quantized, which stands for its float32 values. For a
    matrix, axis=0 gives the figures of each row. The call waits for the device.
    """
    site = site_with(device, reference=reference, x=x)
    wanted, got = _Values(site, "reference", reference), _Values(site, "x", x)
    shape = wanted.operand.shape
    if got.operand.shape != shape:
        raise LowpValueError(f"x has shape {got.operand.shape}, but reference has {shape}")
    axis = checked_axis(axis, shape)
    totals = np.zeros((4, 1 if axis is None else shape[axis]))
    if got.operand.size:
        grid, merged = _grid(shape, axis)
        limit = _DIRECT_ELEMENTS if wanted.direct and got.direct else STAGED_ELEMENTS
        for first, (left, right) in split([wanted.operand, got.operand], limit):
            dense = wanted.dense(first, left), got.dense(first, right)
            for tile in grid.tiles(first, left.size):
                operands = (at(part, tile.first - first) for part in dense)
                indices, sums = _partial_sums(site.context, tile, *operands)
                indices //= merged
                signal, signal_shift, noise, noise_shift, largest, non_finite = sums
                np.add.at(totals[0], indices, signal * np.exp2(-2 * signal_shift))
                np.add.at(totals[1], indices, noise * np.exp2(-2 * noise_shift))
                np.maximum.at(totals[2], indices, largest * np.exp2(-noise_shift))
                np.add.at(totals[3], indices, non_finite)
    site.finish()
    figures = [*totals[:3], totals[3].astype(np.int64)]
    return ErrorStats(*(figure.item() if axis is None else figure for figure in figures))
