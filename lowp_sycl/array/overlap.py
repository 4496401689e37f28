"""Whether writing an output could change an input that has yet to be read."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from lowp_sycl.array.storage import OnDevice, OnHost, Storage
from lowp_sycl.errors import LowpValueError
from lowp_sycl.runtime import interop

_MAX_WORK = 1 << 20


def _addresses(storage: Storage) -> npt.NDArray[Any]:
    """A NumPy array at the addresses of `storage`, for NumPy's overlap solver. Never read it."""
    return storage.array if isinstance(storage, OnHost) else storage.addresses()


def _in_separate_allocations(a: Storage, b: Storage) -> bool:
    """A quick test that settles most calls on device arrays and on tensors."""
    if isinstance(a, OnHost) and isinstance(b, OnHost) and a.extent and b.extent:
        return a.extent[1] <= b.extent[0] or b.extent[1] <= a.extent[0]
    if isinstance(a, OnDevice) and isinstance(b, OnDevice):
        return _are_apart(a.operand.memory, b.operand.memory)
    return False


def _are_apart(a: Any, b: Any) -> bool:
    """Whether two USM allocations, or views of them, have no byte in common."""
    return not -b.nbytes < interop.address_of(b) - interop.address_of(a) < a.nbytes


def _is_same_view(a: npt.NDArray[Any], b: npt.NDArray[Any]) -> bool:
    return (a.ctypes.data, a.shape, a.itemsize) == (b.ctypes.data, b.shape, b.itemsize) and all(
        n == 1 or s == t for n, s, t in zip(a.shape, a.strides, b.strides, strict=True)
    )


def is_same(a: Storage, b: Storage) -> bool:
    """Whether the two have the same elements in the same places."""
    if a.shape != b.shape or _in_separate_allocations(a, b):
        return False
    return _is_same_view(_addresses(a), _addresses(b))


def check_apart(output: Storage, source: Storage, name: str, in_place: bool) -> None:
    """Raise unless `output` shares no memory with the input `name` or, if `in_place`, is it."""
    if _in_separate_allocations(output, source):
        return
    out, x = _addresses(output), _addresses(source)
    if not np.may_share_memory(out, x) or (in_place and _is_same_view(out, x)):
        return
    try:
        if not np.shares_memory(out, x, max_work=_MAX_WORK):  # type: ignore[arg-type]
            return
    except np.exceptions.TooHardError:
        pass
    allowed = f"{name} itself or separate memory" if in_place else "separate memory"
    raise LowpValueError(f"out overlaps {name}; pass {allowed}")


def check_distinct_elements(output: Storage) -> None:
    """Raise if two elements of `output` share memory, as in a broadcast view."""
    if isinstance(output, OnDevice):
        if output.operand.is_dense:
            return
    elif output.extent or output.array.flags.forc:
        return
    out = _addresses(output)
    for axis, size in enumerate(out.shape):
        # If two elements coincide and first differ on this axis, so do two with indices of 0 before
        # it, of which one has index 0 on it.
        head = (slice(0, 1),) * axis
        if size > 1 and np.shares_memory(out[(*head, slice(0, 1))], out[(*head, slice(1, None))]):
            raise LowpValueError("out overlaps itself, as a broadcast view does; pass a real array")
