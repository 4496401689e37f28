"""The keys of an Array, checked and made into what dpnp takes."""

from __future__ import annotations

from typing import Any

import numpy as np

from lowp_sycl.array.kinds import NUMPY, adapter_of, storage_of
from lowp_sycl.errors import LowpIndexError
from lowp_sycl.ops.operand import Shape
from lowp_sycl.runtime.interop import dpnp


def _on_host(part: Any) -> Any:
    """An array of indices or a mask as a NumPy array. Any other part of a key stays as it is."""
    if isinstance(part, list | tuple | range):
        return np.asarray(part) if len(part) else np.empty(0, np.int64)
    if adapter_of(part) is NUMPY:
        return part
    storage = storage_of(part, "key")
    indices = storage.to_numpy()
    return (
        indices.astype(np.int8)
        if storage.dtype.width == 4 and not storage.dtype.is_float
        else indices
    )


def _axes_taken(part: Any) -> int:
    if isinstance(part, np.ndarray) and part.dtype == bool:
        return part.ndim
    return 0 if part is None or part is ... or isinstance(part, bool | np.bool_) else 1


def for_dpnp(key: Any, shape: Shape, queue: Any) -> Any:
    """dpnp would clip an array of indices to its axis, so each is read and checked here first."""
    parts = [_on_host(part) for part in (key if isinstance(key, tuple) else (key,))]
    axis, spare = 0, len(shape) - sum(map(_axes_taken, parts))
    for part in parts:
        if (
            isinstance(part, np.ndarray)
            and part.dtype.kind in "iu"
            and part.size
            and axis < len(shape)
        ):
            for index in int(part.min()), int(part.max()):
                if not -shape[axis] <= index < shape[axis]:
                    raise LowpIndexError(
                        f"index {index} is out of range for axis {axis} of shape {shape}"
                    )
        axis += max(spare, 0) if part is ... else _axes_taken(part)
    return tuple(
        dpnp.asarray(part, sycl_queue=queue) if isinstance(part, np.ndarray) else part
        for part in parts
    )
