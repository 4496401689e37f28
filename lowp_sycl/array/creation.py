"""Making Arrays, and moving arrays between the host and devices. None of it is ever refused."""

from __future__ import annotations

import math
import operator
import sys
from typing import Any

import dpnp
import numpy as np
import numpy.typing as npt

from lowp_sycl.array import usm
from lowp_sycl.array.array import Array
from lowp_sycl.array.site import ArrayLike, device_array, dtype_of, host_array
from lowp_sycl.dtypes.formats import BOOL, FLOAT16, FLOAT64, DType, DTypeLike, resolve
from lowp_sycl.dtypes.limits import limits_of
from lowp_sycl.errors import LowpMemoryError, LowpTypeError, LowpValueError
from lowp_sycl.ops import cast, rows, rules
from lowp_sycl.ops.operand import Operand, Shape, download, new_operand, upload
from lowp_sycl.runtime.context import Context, context_for, context_of
from lowp_sycl.runtime.devices import DeviceLike


def _wrap(x: Operand, writable: bool = True) -> Array:
    return Array(usm.to_dpnp(x, x.dtype.bits, writable), x.dtype)


def _converted(context: Context, x: Operand, dtype: DType) -> Operand:
    if dtype is BOOL:
        raise LowpTypeError(f"dtype: {cast.NO_BOOL}")
    result = new_operand(context, x.shape, dtype)
    refused = context.half_path is None and FLOAT16 in (x.dtype, dtype)
    (cast.convert if refused else cast.cast)(context, result, x)
    return result


def asnumpy(x: ArrayLike) -> npt.NDArray[Any]:
    """The values of any kind of array in NumPy, with ml_dtypes' types. Waits for the device."""
    array = device_array(x)
    if array is None:
        return host_array(x, "x")
    context = context_of(array.sycl_queue)
    source = usm.to_operand(array, dtype_of(x, "x"))
    if source.offset or not source.is_dense:
        dense = new_operand(context, source.shape, source.dtype)
        rows.copy(context, dense, source)
        source = dense
    host: npt.NDArray[Any] = download(context, source)
    return host


def asarray(x: ArrayLike, dtype: DTypeLike = None, *, device: DeviceLike = None) -> Array:
    """`x` as an Array, rounded once to `dtype` if that is given.

    A device array that already has the type and the queue is viewed, not copied.
    """
    target = None if dtype is None else resolve(dtype)
    array = device_array(x)
    stays = array is not None and device is None
    context = context_of(array.sycl_queue) if stays else context_for(device)
    if array is not None and array.sycl_queue == context.queue:
        source, writable = usm.to_operand(array, dtype_of(x, "x")), array.flags.writable
    else:
        host = asnumpy(x)
        resolve(host.dtype, "x")
        source, writable = upload(context, host), True
    if target is None or target is source.dtype:
        return x if isinstance(x, Array) and stays else _wrap(source, writable)
    return _wrap(_converted(context, source, target))


def stored_value(value: Any, dtype: DType, device: DeviceLike) -> Array:
    """The argument `value`, a number or an array, rounded once to `dtype` on `device`."""
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 64:
        value = rules.number(value, "value", last_rounding=dtype is FLOAT64)
    if dtype_of(value, "value") is not BOOL and dtype is BOOL and np.ndim(value) == 0:
        value = bool(value)
    return asarray(value, dtype, device=device)


def _checked_shape(shape: Any) -> Shape:
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    except TypeError:
        raise LowpTypeError(f"shape must be an integer or a tuple of them, not {shape!r}") from None
    if any(size < 0 for size in sizes):
        raise LowpValueError(f"shape {sizes} has a negative size")
    return sizes


def _new(context: Context, shape: Any, dtype: DType) -> Operand:
    sizes = _checked_shape(shape)
    # An empty array needs no memory, but its strides must fit too.
    if math.prod(filter(None, sizes)) * dtype.itemsize > sys.maxsize:
        raise LowpMemoryError("shape spans 2**63 bytes or more; work on the array in parts")
    return new_operand(context, sizes, dtype)


def empty(shape: Any, dtype: DTypeLike, *, device: DeviceLike = None) -> Array:
    """An uninitialized Array. LOWP_SYCL_DETERMINISTIC=1 fills it with NaN, or else the maximum."""
    context = context_for(device)
    result = _new(context, shape, resolve(dtype))
    if context.settings.deterministic:
        codes = limits_of(result.dtype).bits
        rows.fill(context, result, codes.get("quiet_nan", codes["max"]))
    return _wrap(result)


def full(shape: Any, value: Any, dtype: DTypeLike, *, device: DeviceLike = None) -> Array:
    """An Array of `value`, rounded once to `dtype`."""
    context, target = context_for(device), resolve(dtype)
    code = stored_value(value, target, context.queue)
    if code.ndim != 0:
        raise LowpValueError(f"value must be one number, not an array of shape {code.shape}")
    result = _new(context, shape, target)
    rows.fill(context, result, int(asnumpy(code).view(target.bits)))
    return _wrap(result)


def zeros(shape: Any, dtype: DTypeLike, *, device: DeviceLike = None) -> Array:
    """An Array of +0."""
    context, target = context_for(device), resolve(dtype)
    if refusal := rules.zero_refusal(target):
        raise LowpValueError(f"dtype: {refusal}")
    result = _new(context, shape, target)
    rows.fill(context, result, 0)
    return _wrap(result)


def reinterpret(x: ArrayLike, target: DType) -> ArrayLike:
    """A view of `x` as `target`, which has its width, in the kind that `x` has."""
    array = device_array(x)
    if array is None:
        return host_array(x, "x").view(target.numpy)
    view = usm.to_operand(array, target)
    caps = context_of(array.sycl_queue).caps
    if isinstance(x, dpnp.ndarray) and usm.dpnp_holds(target, caps):
        return usm.to_dpnp(view, target.numpy, array.flags.writable)
    return _wrap(view, array.flags.writable)
