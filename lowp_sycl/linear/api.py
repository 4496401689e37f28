"""lp.linear, lp.matmul and lp.get_rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from lowp_sycl._torch import uncompiled
from lowp_sycl.array.call import Call, result_of
from lowp_sycl.array.kinds import ArrayLike
from lowp_sycl.array.storage import OnHost, moved
from lowp_sycl.dtypes.formats import BOOL, DTypeLike, resolve
from lowp_sycl.errors import LowpIndexError, LowpTypeError
from lowp_sycl.linear import planners
from lowp_sycl.quant import faults
from lowp_sycl.quant.format import Layout
from lowp_sycl.quant.quantized import Quantized, bundled
from lowp_sycl.runtime.devices import DeviceLike


def _layout(w: ArrayLike | Quantized) -> Layout | None:
    return w._layout if isinstance(w, Quantized) else None


@uncompiled
def linear(
    x: ArrayLike,
    w: ArrayLike | Quantized,
    bias: ArrayLike = None,
    *,
    dtype: DTypeLike = None,
    invariant: bool = False,
    out: ArrayLike = None,
    device: DeviceLike = None,
) -> ArrayLike:
    """x @ w.T + bias, for `x` of shape (..., k) and `w` of shape (m, k).

    `w` is a Quantized or an array of any signed float type, and is read as it is stored. `x`,
    `bias` and the result are float32, float16 or bfloat16; the result has the type of `x` unless
    `dtype` is given. Sums are kept in integers or float32, and are rounded once.

    With up to 8 rows of `x`, and with any number if `invariant`, a row of the result has the same
    bits whatever the other rows are. Otherwise large batches go to oneMKL.
    """
    inputs = {"x": x, "w": bundled(w)}
    if bias is not None:
        inputs["bias"] = bias
    options = _layout(w), None if dtype is None else resolve(dtype), bool(invariant)
    return result_of(device, inputs, out, planners.plan_linear, options, never_in_place=("x",))


@uncompiled
def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    dtype: DTypeLike = None,
    out: ArrayLike = None,
    device: DeviceLike = None,
) -> ArrayLike:
    """a @ b by NumPy's rules, with sums in float32. Transposed views are read in place.

    `a` is float32, float16 or bfloat16, and `b` of any signed float type. The result has the wider
    of the two types unless `dtype` is given.
    """
    if isinstance(a, Quantized) or isinstance(b, Quantized):
        raise LowpTypeError("matmul takes arrays; with a Quantized w, lp.linear(x, w) is x @ w.T")
    inputs, options = {"a": a, "b": b}, (None if dtype is None else resolve(dtype),)
    return result_of(device, inputs, out, planners.plan_matmul, options, never_in_place=("a", "b"))


@uncompiled
def get_rows(
    w: ArrayLike | Quantized,
    indices: ArrayLike,
    dtype: DTypeLike = "float32",
    *,
    out: ArrayLike = None,
    device: DeviceLike = None,
) -> ArrayLike:
    """The values of the rows of the matrix `w` that `indices` name, in shape (*indices.shape, k).

    An index that is negative or too large is an error. Indices on the host are checked there. To
    check those on a device, the call waits for it.
    """
    if isinstance(indices, (list, tuple, range)) and len(indices) == 0:
        indices = np.empty(0, np.int64)
    call = Call(device, {"w": bundled(w), "indices": indices}, out)
    given, layout = call.storage("indices"), _layout(w)
    if given.dtype.is_float or given.dtype is BOOL:
        raise LowpTypeError(f"indices must be integers, not {given.dtype}")
    shape = layout.shape if layout else call.storage("w").shape

    def refuse(place: int, index: Any) -> LowpIndexError:
        where = [int(k) for k in np.unravel_index(place, given.shape)] or ""
        return LowpIndexError(f"indices{where} is {index}, but w has {shape[0]} rows")

    if isinstance(given, OnHost) and len(shape) == 2:
        numbers = given.array.astype(np.int64)
        if (outside := np.flatnonzero((numbers < 0) | (numbers >= shape[0]))).size:
            raise refuse(int(outside[0]), given.array.flat[outside[0]])
        # A copy, so that the call need not wait to give the caller's memory back.
        call.replace("indices", moved(given, call.context).operand)
    check = not isinstance(given, OnHost)
    result = call.run(planners.plan_get_rows, layout, resolve(dtype), check)["out"]
    if check and (place := call.plan.value.first(call.context, call.operands)) is not None:
        index = tuple(map(int, np.unravel_index(place, given.shape)))
        raise refuse(place, faults.value_at(call.context, call.operand("indices"), index))
    return result
