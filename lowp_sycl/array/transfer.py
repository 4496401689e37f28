"""Brings an array of any kind, or a number, to a device in a given type."""

from __future__ import annotations

from typing import Any

from lowp_sycl.array.kinds import adapter_of, storage_of
from lowp_sycl.array.storage import OnDevice, Storage, moved
from lowp_sycl.dtypes.formats import BOOL, FLOAT64, DType
from lowp_sycl.errors import LowpTypeError
from lowp_sycl.ops import cast, rules
from lowp_sycl.runtime import loans
from lowp_sycl.runtime.context import Context


def to_device(storage: Storage, dtype: DType | None, context: Context) -> OnDevice:
    """On the context's queue, rounded once to `dtype` if that is given. A view, if it can be."""
    there = moved(storage, context)
    if dtype is None or dtype is there.dtype:
        return there
    if dtype is BOOL:
        raise LowpTypeError(f"dtype: {cast.NO_BOOL}")
    return OnDevice(cast.converted(context, there.operand, dtype), context.queue)


def hand_back(x: Any, context: Context) -> None:
    """Wait for the kernels that work on `x`, if another library might use it meanwhile."""
    adapter = adapter_of(x)
    storage = None if adapter.on_host or adapter.has_stream else adapter.read(x, "x")
    if adapter.has_stream or (
        isinstance(storage, OnDevice) and loans.any_lent([storage.operand.memory])
    ):
        context.wait()


def assigned(value: Any, dtype: DType, context: Context) -> OnDevice:
    """`to_device` for a value to be stored, which may be an integer of any size."""
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 64:
        value = rules.number(value, "value", last_rounding=dtype is FLOAT64)
    if dtype is BOOL and storage_of(value, "value").shape == ():
        value = bool(value)
    return to_device(storage_of(value, "value"), dtype, context)
