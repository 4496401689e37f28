"""Array's comparisons and reductions. dpnp computes them, on values that were widened exactly."""

from __future__ import annotations

import ctypes
import math
import operator
from typing import Any

import numpy as np

from lowp_sycl.array import transfer
from lowp_sycl.array.kinds import DpnpAdapter, storage_of
from lowp_sycl.array.storage import OnDevice
from lowp_sycl.dtypes.formats import BOOL, BY_NUMPY, FLOAT32, FLOAT64, DType, resolve
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.ops import rules
from lowp_sycl.runtime.context import Context, context_of
from lowp_sycl.runtime.interop import dpnp

_JOINS = {
    "sum": "add",
    "mean": "add",
    "max": "maximum",
    "min": "minimum",
    "all": "logical_and",
    "any": "logical_or",
}


def widened(dtype: DType) -> DType:
    """The narrowest type that holds every value of `dtype` and that dpnp has everywhere.
    float64 stays as it is."""
    if dtype.is_float:
        return FLOAT64 if dtype is FLOAT64 else FLOAT32
    return resolve(dtype.name[:-1] + "8") if dtype.width == 4 else dtype


def _values(x: Any, dtype: DType, context: Context) -> Any:
    if not DpnpAdapter.holds(dtype, context.queue):
        raise LowpTypeError(
            f"this would be computed in {dtype}, which {context.caps.name} lacks; convert the "
            'arrays with lp.cast(x, "float32")'
        )
    return transfer.to_device(x, dtype, context).to_dpnp(dtype.numpy)


def _storage(result: Any) -> OnDevice:
    return OnDevice.of(result.get_array(), BY_NUMPY[result.dtype])


def _integers_against(relation: str, values: Any, number: Any) -> Any:
    """A comparison with a number that the integers' own type need not hold."""
    info, holds = np.iinfo(values.dtype), getattr(operator, relation)
    number = number if isinstance(number, float) else int(number)
    if not info.min <= number <= info.max or (relation in ("eq", "ne") and number % 1):
        # Every integer gives the same answer.
        return dpnp.full_like(values, holds(0, number), dtype=bool)
    return holds(values, (math.ceil if relation in ("lt", "ge") else math.floor)(number))


def compare(relation: str, x: OnDevice, other: Any) -> OnDevice:
    """`relation` is a name in the operator module, such as "lt"."""
    context, own, holds = context_of(x.queue), widened(x.dtype), getattr(operator, relation)
    if rules.is_scalar(other):
        if not own.is_float:
            integers = _values(x, resolve("uint8") if own is BOOL else own, context)
            return _storage(_integers_against(relation, integers, other))
        number = rules.number(other, "other", last_rounding=own is FLOAT64)
        rounded = number if own is FLOAT64 else ctypes.c_float(number).value
        return _storage(holds(_values(x, own, context), rounded))
    y = _operand(x, other)
    theirs = widened(y.dtype)
    if own.is_float or theirs.is_float:
        own = theirs = BY_NUMPY[np.result_type(own.numpy, theirs.numpy)]
    return _storage(holds(_values(x, own, context), _values(y, theirs, context)))


def _operand(x: OnDevice, other: Any) -> Any:
    y = storage_of(other, "other")
    if y.queue is not None and y.queue != x.queue:
        raise LowpValueError(
            "the arrays are on different queues; move one with lp.asarray(b, device=a.device)"
        )
    rules.broadcast_shape([x.shape, y.shape])
    return y


def combine(operation: str, x: OnDevice, other: Any) -> OnDevice:
    """`operation` is "and_", "or_" or "xor", on masks."""
    context, y = context_of(x.queue), _operand(x, other)
    if x.dtype is not BOOL or y.dtype is not BOOL:
        found = y.dtype if x.dtype is BOOL else x.dtype
        raise LowpTypeError(f"& | ^ and ~ take bool arrays, not {found}; for its bits, use .bits")
    masks = _values(x, BOOL, context), _values(y, BOOL, context)
    return _storage(getattr(operator, operation)(*masks))


def reduce(name: str, x: OnDevice, axis: Any, keepdims: bool) -> OnDevice:
    """dpnp's function `name`, with floats in float32 at least. Extremes have the type of `x`."""
    context, is_extreme = context_of(x.queue), name in ("max", "min")
    axes = checked_axes(axis, x.shape)
    if is_extreme and any(x.shape[k] == 0 for k in axes):
        raise LowpValueError(f"an empty axis has no {name}; the shape is {x.shape}")
    values = _values(x, widened(x.dtype), context)
    # dpnp's reductions divide by a device's first sub-group size, which PoCL reports as 0.
    if values.size and 0 in context.caps.sub_group_sizes:
        reduced = _folded(name, values, axes)
        result = _storage(reduced if keepdims else reduced.squeeze(axes))
    else:
        result = _storage(getattr(dpnp, name)(values, axis=axes, keepdims=bool(keepdims)))
    return transfer.to_device(result, x.dtype, context) if is_extreme else result


def _folded(name: str, values: Any, axes: tuple[int, ...]) -> Any:
    """A reduction by element-wise steps, each of which joins the two halves of an axis."""
    join, count = getattr(dpnp, _JOINS[name]), math.prod(values.shape[k] for k in axes)
    values = values.astype(getattr(np, name)(np.ones(1, values.dtype)).dtype)
    for axis in axes:
        rest = dpnp.moveaxis(values, axis, 0)
        while half := len(rest) // 2:
            rest[:half] = join(rest[:half], rest[-half:])
            rest = rest[:-half]
        values = dpnp.moveaxis(rest, 0, axis)
    return values / count if name == "mean" else values.copy()


def checked_axes(axis: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    rank = len(shape)
    if axis is None:
        return tuple(range(rank))
    axes = [rules.integer(k, "axis") for k in (axis if isinstance(axis, tuple | list) else [axis])]
    if not all(-rank <= k < rank for k in axes):
        raise LowpValueError(f"axis {axis} is out of range for shape {shape}")
    if len({k % rank for k in axes}) < len(axes):
        raise LowpValueError(f"axis {axis} names an axis twice")
    return tuple(k % rank for k in axes)
