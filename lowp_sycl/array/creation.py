"""Making Arrays, and moving arrays between the host and devices. The fp16 policy refuses none."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy.typing as npt

from lowp_sycl._torch import uncompiled
from lowp_sycl.array import transfer
from lowp_sycl.array.array import Array, array_of
from lowp_sycl.array.kinds import (
    NUMPY,
    NumPyAdapter,
    OfKind,
    adapter_of,
    refuse_foreign,
    storage_of,
)
from lowp_sycl.array.storage import OnDevice
from lowp_sycl.dtypes.formats import DType, DTypeLike, resolve
from lowp_sycl.dtypes.limits import limits_of
from lowp_sycl.errors import LowpMemoryError, LowpValueError
from lowp_sycl.ops import rules, staging
from lowp_sycl.ops.operand import new_operand
from lowp_sycl.ops.plan import run
from lowp_sycl.runtime import submission
from lowp_sycl.runtime.context import Context, context_for
from lowp_sycl.runtime.devices import DeviceLike


@uncompiled
def asnumpy(x: OfKind) -> npt.NDArray[Any]:
    """The values of any kind of array in NumPy, with ml_dtypes' types. Waits for the device."""
    if adapter_of(x) is NUMPY:
        # This passes types that no kernel takes, too.
        return NumPyAdapter.aligned(x, "x")
    return storage_of(x, "x").to_numpy()


@uncompiled
def asarray(x: OfKind, dtype: DTypeLike = None, *, device: DeviceLike = None) -> Array:
    """`x` as an Array, rounded once to `dtype` if that is given.

    An Array or a dpnp array that already has the type and the queue is viewed, not copied.
    """
    target, storage = None if dtype is None else resolve(dtype), storage_of(x, "x")
    context = context_for(storage.queue if device is None else device)
    if adapter_of(x).on_host or adapter_of(x).has_stream:
        refuse_foreign(x, "x")
    if isinstance(x, Array) and device is None and target in (None, storage.dtype):
        return x
    there = transfer.to_device(storage, target, context)
    # torch's kernels and ours could not be kept in order on a view of a tensor.
    is_tensors = there is storage and adapter_of(x).has_stream
    # No replay uploads a number again, but each can start from a fresh copy of it.
    is_recorded_number = storage.queue is None and submission.recorder.get()
    result = array_of(there.dense() if is_tensors or is_recorded_number else there)
    transfer.hand_back(x, context)
    return result


def _filled(context: Context, shape: Any, dtype: DType, code: int | None) -> Array:
    """With a `code` of None, the elements are left as they are found."""
    sizes = rules.checked_shape(shape)
    # An empty array needs no memory, but its strides must fit too.
    if math.prod(filter(None, sizes)) * dtype.itemsize > sys.maxsize:
        raise LowpMemoryError("shape spans 2**63 bytes or more; work on the array in parts")
    result = new_operand(context, sizes, dtype)
    if code is not None:
        run(context, staging.plan_fill, numbers=[code], out=result)
    return array_of(OnDevice(result, context.queue))


def empty(shape: Any, dtype: DTypeLike, *, device: DeviceLike = None) -> Array:
    """An uninitialized Array. LOWP_SYCL_DETERMINISTIC=1 fills it with NaN, or else the maximum."""
    context, target = context_for(device), resolve(dtype)
    codes = limits_of(target).bits
    code = codes.get("quiet_nan", codes["max"]) if context.settings.deterministic else None
    return _filled(context, shape, target, code)


@uncompiled
def full(shape: Any, value: Any, dtype: DTypeLike, *, device: DeviceLike = None) -> Array:
    """An Array of `value`, rounded once to `dtype`."""
    context, target = context_for(device), resolve(dtype)
    refuse_foreign(value, "value")
    with submission.unrecorded():
        rounded = transfer.assigned(value, target, context)
        if rounded.shape != ():
            raise LowpValueError(f"value must be one number, not an array of shape {rounded.shape}")
        code = int(rounded.to_numpy().view(target.bits))
    return _filled(context, shape, target, code)


def zeros(shape: Any, dtype: DTypeLike, *, device: DeviceLike = None) -> Array:
    """An Array of +0."""
    context, target = context_for(device), resolve(dtype)
    if refusal := rules.zero_refusal(target):
        raise LowpValueError(f"dtype: {refusal}")
    return _filled(context, shape, target, 0)
