"""What the ops accept and return. Plain calls and fused ones share these rules."""

from __future__ import annotations

import contextlib
import ctypes
import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lowp_sycl import _torch
from lowp_sycl.dtypes.formats import BOOL, FLOAT32, DType
from lowp_sycl.dtypes.limits import limits_of
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.ops.table import Op

SCALAR_TYPES = (float, int, np.integer)
#: NumPy's own limit.
MAX_AXES = 64


def dtype_refusal(dtype: DType) -> str | None:
    """Why ops do not take `dtype`, if they do not."""
    if dtype.computes:
        return None
    return (
        f"ops take float32 and the narrower signed float types, not {dtype}; convert it with "
        'lp.cast(x, "float32")'
    )


def require_computing(dtype: DType, argument: str) -> None:
    if not dtype.computes:
        raise LowpTypeError(f"{argument}: {dtype_refusal(dtype)}")


def bitcast_refusal(source: DType, target: DType) -> str | None:
    if source.width == target.width:
        return None
    return (
        f"bitcast needs equal widths, but {source} has {source.width} bits and {target} has "
        f"{target.width}; to convert the values, use lp.cast"
    )


def zero_refusal(dtype: DType) -> str | None:
    return f"{dtype} has no zero; use lp.full" if dtype.kind == "scale" else None


def is_scalar(x: Any) -> bool:
    """Whether `x` is a plain number. NumPy's float32 and narrower scalars are typed, 0-d arrays."""
    return isinstance(x, SCALAR_TYPES)


def integer(value: Any, argument: str, optional: bool = True) -> int:
    if not isinstance(value, bool):
        with contextlib.suppress(TypeError):
            return operator.index(value)
    raise LowpTypeError(f"{argument} must be an integer{' or None' * optional}, not {value!r}")


def _rounded_to_odd(value: int) -> int:
    """`value` cut to float64's 53 bits, so that rounding it again is like rounding it once."""
    dropped = max(value.bit_length() - 53, 0)
    kept = value >> dropped
    return (kept | (kept << dropped != value)) << dropped


def number(value: Any, argument: str, last_rounding: bool = False) -> float:
    """A parameter as a Python float. The launch rounds it to float32, unless `last_rounding`."""
    if type(value) is float:
        return value
    if _torch.is_tensor_type(type(value)) and value.ndim == 0 and not value.is_meta:
        _torch.refuse_gradient(value, argument)
        value = value.item()
    # float() would parse text, and drop the imaginary part of NumPy's complex numbers.
    kind = getattr(getattr(value, "dtype", None), "kind", "f")
    is_real = kind not in "SUc" and not isinstance(value, (str, bytes, bytearray, memoryview))
    if is_real and getattr(value, "ndim", 0) == 0:
        if isinstance(value, numbers.Integral) and not last_rounding:
            value = _rounded_to_odd(int(value))
        try:
            return float(value)
        except OverflowError:
            return math.inf if value > 0 else -math.inf
        except LowpValueError:
            # A recording refused to read it.
            raise
        except (TypeError, ValueError, RuntimeError):
            pass
    raise LowpTypeError(f"{argument} must be a real number, not {type(value).__name__}")


def result_type(a: DType | None, b: DType | None) -> DType:
    """The type of a binary op's result. None stands for a scalar."""
    for dtype, argument in ((a, "a"), (b, "b")):
        if dtype is not None:
            require_computing(dtype, argument)
    if a is None or b is None or a is b:
        if (either := a or b) is None:
            raise LowpTypeError("a and b are both plain numbers; at least one must be an array")
        return either
    if FLOAT32 in (a, b):
        return FLOAT32
    raise LowpTypeError(
        f"a is {a} and b is {b}, and neither holds the other's values; convert one with lp.cast"
    )


def check_seed_array(dtype: DType, shape: tuple[int, ...]) -> None:
    if dtype.is_float or dtype is BOOL or dtype.width < 8 or any(size != 1 for size in shape):
        raise LowpTypeError(
            f"seed must be an integer or an array of one, not {dtype} of shape {shape}; make one "
            'with lp.full(1, 7, "int64")'
        )


def check_rank(rank: int, name: str) -> None:
    if rank > MAX_AXES:
        raise LowpValueError(f"{name} has {rank} axes; the limit is {MAX_AXES}")


def checked_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    except TypeError:
        raise LowpTypeError(f"shape must be an integer or a tuple of them, not {shape!r}") from None
    if any(size < 0 for size in sizes):
        raise LowpValueError(f"shape {sizes} has a negative size")
    check_rank(len(sizes), "shape")
    return sizes


def broadcast_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes) if len(set(shapes)) > 1 else shapes[0]
    except ValueError:
        listed = " and ".join(map(str, dict.fromkeys(shapes)))
        raise LowpValueError(f"the shapes {listed} do not broadcast to one") from None


def halves_length(shape: tuple[int, ...]) -> int:
    """The last axis of each half, when a gated op is given one array."""
    if not shape or shape[-1] % 2:
        raise LowpValueError(
            f"a: with one array, a gated op splits the last axis in two, so its length must be "
            f"even; the shape is {shape}"
        )
    return shape[-1] // 2


def _softplus(x: float) -> float:
    return max(x, 0.0) + math.log1p(math.exp(-abs(x)))


def functor_parameters(op: Op, dtype: DType, given: tuple[float | None, ...]) -> list[float]:
    """The four floats from which ops.hpp makes the op's functor."""
    values = [0.0 if value is None else value for value in given]
    if op.name == "clip":
        limits = limits_of(dtype)
        ends = limits.lowest, limits.max
        values = [end if value is None else value for value, end in zip(given, ends, strict=True)]
    elif op.name == "xielu":
        values[:2] = [_softplus(ctypes.c_float(alpha).value) for alpha in values[:2]]
    return values + [0.0] * (4 - len(values))


class Classifier(NamedTuple):
    """The members of lowp::op::classify, in its order."""

    mask: int
    first: int
    count: int  # type: ignore[assignment]
    inverted: bool


def classifier(predicate: str, dtype: DType) -> Classifier:
    """The codes past the largest are infinity, then NaN."""
    if dtype.kind == "fnuz":
        mask, first, infinities, nans = 0xFF, 0x80, 0, 1
    else:
        mask = (1 << (dtype.width - 1)) - 1
        first = limits_of(dtype).bits["max"] + 1
        infinities = int(dtype.kind == "ieee")
        nans = mask + 1 - first - infinities
    if predicate == "isnan":
        first += infinities
    count = {"isnan": nans, "isinf": infinities, "isfinite": infinities + nans}[predicate]
    return Classifier(mask, first, count, inverted=predicate == "isfinite")


def finite_float32(x: Any, name: str) -> float:
    value = number(x, name)
    if not abs(value) <= float(np.finfo(np.float32).max):
        raise LowpValueError(f"{name} must be finite in float32, not {value}")
    return value
