"""Rounding float64 to any format, once. It knows the formats from ml_dtypes alone."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

Values = npt.NDArray[np.float64]
Tensor = npt.NDArray[Any]


def widen(x: Any) -> Values:
    """`x` in float64, with no warning for a signalling NaN."""
    with np.errstate(invalid="ignore"):
        return np.asarray(x).astype(np.float64)


def spacing(values: Values, dtype: npt.DTypeLike) -> Values:
    """The ulp of `dtype` at each value. It keeps growing past the largest finite value."""
    info = ml_dtypes.finfo(dtype)
    magnitudes = np.fmax(np.abs(values), float(info.smallest_normal))
    exponents = np.frexp(np.minimum(magnitudes, np.finfo(np.float64).max))[1]
    ulps: Values = np.ldexp(1.0, exponents - 1 - info.nmant)
    return ulps


def round_once(
    values: Values, dtype: npt.DTypeLike, *, toward_zero: bool = False, saturate: bool = False
) -> Tensor:
    """The nearest value of a signed float format, ties to even. Every NaN is stored as +NaN is.

    ml_dtypes rounds float64 through float32, which is twice. Here it only stores values that are
    already on the format's grid, and applies the format's rule for overflow.
    """
    largest = float(ml_dtypes.finfo(dtype).max)
    with np.errstate(all="ignore"):
        ulps = spacing(values, dtype)
        rounded = (np.trunc if toward_zero else np.rint)(values / ulps) * ulps
        clamped = saturate | (toward_zero & np.isfinite(values))
        rounded = np.where(clamped, np.clip(rounded, -largest, largest), rounded)
        rounded = np.where(np.isnan(rounded), np.nan, rounded)
        if np.dtype(dtype) == np.float64:
            return rounded
        return rounded.astype(np.float32).astype(dtype)
