"""The `importance` argument of lp.quantize and lp.error."""

from __future__ import annotations

import math

import numpy as np
import numpy.typing as npt

from lowp_sycl.array.storage import Storage
from lowp_sycl.dtypes.formats import BOOL
from lowp_sycl.errors import LowpTypeError, LowpValueError, warn
from lowp_sycl.ops.operand import Shape
from lowp_sycl.quant.format import Format

_LARGEST = float(np.finfo(np.float32).max)


def check_wanted(fmt: Format, is_given: bool) -> None:
    if fmt.needs_importance and not is_given:
        raise LowpValueError(
            f"{fmt.name} needs importance=, a weight for each column; measure it with "
            "llama-imatrix, or choose a format that needs none, such as iq2_s or iq1_m"
        )


def _check_shape(given: Shape, shape: Shape) -> None:
    if not shape:
        raise LowpValueError("importance weighs columns, and shape () has none; leave it out")
    shared, by_expert = shape[-1:], (*shape[:-2], shape[-1])
    if given not in (shared, (1, *shared), by_expert, (math.prod(by_expert),)):
        other = f", or {by_expert} with a row for each expert" if len(shape) > 2 else ""
        raise LowpValueError(
            f"importance has shape {given}, but values of shape {shape} take {shared}, a weight "
            f"for each column{other}"
        )


def checked_importance(importance: Storage, shape: Shape) -> npt.NDArray[np.float32]:
    """A new array with one row, or a row for each matrix of values of `shape`.

    Importance is small, so it is checked on the host, before anything is launched.
    """
    if importance.dtype is BOOL:
        raise LowpTypeError("importance must hold numbers, not bool; convert it to float32")
    _check_shape(importance.shape, shape)
    given = importance.to_numpy().astype(np.float64)
    bad = ~((given >= 0) & (given <= _LARGEST))
    if bad.any():
        index = [int(k) for k in np.unravel_index(bad.argmax(), bad.shape)]
        raise LowpValueError(
            f"importance{index} is {given[tuple(index)]:g}; each weight must be at least 0 and "
            "finite in float32"
        )
    # The absolute value turns -0 into 0.
    rows = (
        np.abs(given)
        .astype(np.float32)
        .reshape(-1 if given.size else math.prod(given.shape[:-1]), shape[-1])
    )
    unused = ~rows.any(axis=1)
    if rows.size and unused.any():
        which = f" for expert {', '.join(map(str, np.flatnonzero(unused)))}" * (len(rows) > 1)
        warn(
            f"importance is all zero{which}, so every column there gets the weight 1",
            RuntimeWarning,
        )
        rows[unused] = 1
    return rows
