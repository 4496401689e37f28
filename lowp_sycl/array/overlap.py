"""Whether writing an output could change an input that has yet to be read."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np
import numpy.typing as npt

from lowp_sycl.errors import LowpValueError
from lowp_sycl.ops.operand import Operand

Layout = npt.NDArray[Any]
_MAX_WORK = 1 << 20


def layout_of(x: Operand) -> Layout:
    """A NumPy array at the addresses of `x`, for NumPy's overlap solver. Never read it."""
    itemsize = x.dtype.itemsize
    interface = {
        "version": 3,
        "data": (x.address, True),
        "typestr": x.dtype.bits.str,
        "shape": x.shape,
        "strides": tuple(stride * itemsize for stride in x.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def in_separate_allocations(a: Operand | Layout, b: Operand | Layout) -> bool:
    """A quick test that settles most calls on device arrays."""
    if not (isinstance(a, Operand) and isinstance(b, Operand)):
        return False
    distance = b.memory._pointer - a.memory._pointer
    return not -b.memory.nbytes < distance < a.memory.nbytes


def _is_same_view(a: Layout, b: Layout) -> bool:
    return (a.ctypes.data, a.shape, a.itemsize) == (b.ctypes.data, b.shape, b.itemsize) and all(
        n == 1 or s == t for n, s, t in zip(a.shape, a.strides, b.strides, strict=True)
    )


def check_apart(out: Layout, x: Layout, name: str, in_place: bool) -> None:
    """Raise unless `out` shares no memory with `x` or, if `in_place`, is exactly `x`."""
    if not np.may_share_memory(out, x) or (in_place and _is_same_view(out, x)):
        return
    try:
        if not np.shares_memory(out, x, max_work=_MAX_WORK):  # type: ignore[arg-type]
            return
    except np.exceptions.TooHardError:
        pass
    allowed = f"{name} itself or separate memory" if in_place else "separate memory"
    raise LowpValueError(f"out overlaps {name}; pass {allowed}")


def check_distinct_elements(out: Layout) -> None:
    """Raise if two elements of `out` share memory, as in a broadcast view."""
    if out.size == 0:
        return
    for axis, size in enumerate(out.shape):
        # Any two elements, moved back along the earlier axes, are in the first slab and the rest.
        head = (slice(0, 1),) * axis
        if size > 1 and np.shares_memory(out[(*head, slice(0, 1))], out[(*head, slice(1, None))]):
            raise LowpValueError("out overlaps itself, as a broadcast view does; pass a real array")
