"""The public products, and the functions that read and write rows of their weights."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lowp_sycl._torch import uncompiled
from lowp_sycl.array.call import Call
from lowp_sycl.array.kinds import AnyArray, ArrayLike, OfKind
from lowp_sycl.array.repeats import result_of
from lowp_sycl.dtypes.formats import DTypeLike, resolve
from lowp_sycl.errors import LowpIndexError, LowpTypeError, LowpValueError
from lowp_sycl.ops import rules
from lowp_sycl.ops.operand import Shape
from lowp_sycl.products import planners
from lowp_sycl.products.attention import plan_attention
from lowp_sycl.products.indices import Indices, as_array
from lowp_sycl.products.set_rows import plan_set_rows
from lowp_sycl.quant import faults
from lowp_sycl.quant.format import Layout
from lowp_sycl.quant.quantized import Quantized, bundled, unwrapped
from lowp_sycl.runtime import submission
from lowp_sycl.runtime.devices import DeviceLike


def _shape(call: Call, name: str, x: ArrayLike | Quantized) -> Shape:
    return x.shape if isinstance(x, Quantized) else call.storage(name).shape


def _given(**arguments: Any) -> dict[str, Any]:
    return {name: bundled(x) for name, x in arguments.items() if x is not None}


def _layout(w: ArrayLike | Quantized) -> Layout | None:
    return w._layout if isinstance(w, Quantized) else None


@uncompiled
def linear(
    x: ArrayLike,
    w: ArrayLike | Quantized,
    bias: ArrayLike | None = None,
    *,
    experts: ArrayLike | None = None,
    dtype: DTypeLike = None,
    invariant: bool = False,
    out: AnyArray | None = None,
    device: DeviceLike = None,
) -> OfKind:
    """x @ w.T + bias, for `x` of shape (..., k) and `w` of shape (m, k).

    `w` is a Quantized or an array of any signed float type, and is read as it is stored. `x`,
    `bias` and the result are float32, float16 or bfloat16; the result has the type of `x` unless
    `dtype` is given. Sums are kept in integers or float32, and are rounded once.

    With up to 8 rows of `x`, and with any number if `invariant`, a row of the result has the same
    bits whatever the other rows are. Otherwise batches go to a CPU's register tiles, or to a GPU's
    matrix units or oneMKL.

    With `experts` of shape (n, used), `w` is a stack of shape (experts, m, k), and each token is
    multiplied with the matrices that its row names. `x` is (n, k) or (n, used, k), and the result
    is (n, used, m). They are checked as the indices of get_rows are.
    """
    w = unwrapped(w)
    inputs = {"x": x, "w": bundled(w)}
    if bias is not None:
        inputs["bias"] = bundled(bias)
    options = _layout(w), None if dtype is None else resolve(dtype), bool(invariant)
    if experts is None:
        return result_of(device, inputs, out, planners.plan_linear, (*options, False), (), ("x",))
    call = Call(device, inputs | _given(experts=experts), out)
    call.copy_if_output("x")
    shape = _shape(call, "w", w)
    count = shape[0] if len(shape) == 3 else None
    chosen = Indices(call, "experts", count, f"w has {count} matrices")
    if out is not None:
        chosen.check_before_writing()
    result = call.run(planners.plan_linear, *options, chosen.on_device)["out"]
    chosen.raise_found(call.plan.value)
    return result


@uncompiled
def linear_by_valid_experts(x: OfKind, w: Quantized, experts: OfKind) -> OfKind:
    """Each row of the matrix `x` times the matrix that its entry of `experts` names. It is for a
    caller whose experts cannot be out of range, since a check would wait for them."""
    inputs = {"x": x, "w": bundled(w), "experts": experts[:, None]}
    return result_of(None, inputs, None, planners.plan_linear, (w._layout, None, False, False))[
        :, 0
    ]


@uncompiled
def matmul(
    a: ArrayLike,
    b: ArrayLike | Quantized,
    *,
    dtype: DTypeLike = None,
    out: AnyArray | None = None,
    device: DeviceLike = None,
) -> OfKind:
    """a @ b by NumPy's rules, with sums in float32. Transposed views are read in place.

    `a` is float32, float16 or bfloat16, and `b` of any signed float type. The result has the wider
    of the two types unless `dtype` is given.

    `b` may also be a Quantized matrix, and the result then has the type of `a`. For the weights `w`
    of lp.linear, lp.matmul(gradient, w) is the gradient of x.
    """
    if isinstance(unwrapped(a), Quantized):
        raise LowpTypeError("a must be an array; with a Quantized w, lp.linear(x, w) is x @ w.T")
    b, wanted = unwrapped(b), None if dtype is None else resolve(dtype)
    if isinstance(b, Quantized):
        inputs, planner = {"a": a, "b": bundled(b)}, planners.plan_quantized_matmul
        return result_of(device, inputs, out, planner, (b._layout, wanted), never_in_place=("a",))
    inputs = {"a": a, "b": b}
    return result_of(
        device, inputs, out, planners.plan_matmul, (wanted,), never_in_place=("a", "b")
    )


@uncompiled
def get_rows(
    w: ArrayLike | Quantized,
    indices: ArrayLike,
    dtype: DTypeLike = "float32",
    *,
    out: AnyArray | None = None,
    device: DeviceLike = None,
) -> OfKind:
    """The values of the rows of the matrix `w` that `indices` name, in shape (*indices.shape, k).

    An index that is negative or too large is an error. Indices on the host are checked there. To
    check those on a device, the call waits for it.
    """
    w = unwrapped(w)
    call = Call(device, {"w": bundled(w), "indices": as_array(indices)}, out)
    rows = _rows_of(call, _shape(call, "w", w))
    if out is not None:
        rows.check_before_writing()
    result = call.run(planners.plan_get_rows, _layout(w), resolve(dtype), rows.on_device)["out"]
    rows.raise_found(call.plan.value)
    return result


def _rows_of(call: Call, shape: Shape) -> Indices:
    count = shape[-2] if len(shape) >= 2 else None
    return Indices(call, "indices", count, f"w has {count} rows")


@uncompiled
def set_rows(
    w: ArrayLike | Quantized, indices: ArrayLike, values: ArrayLike, *, device: DeviceLike = None
) -> OfKind | Quantized:
    """w[..., indices, :] = values, in place, and returns `w`.

    `w` is (..., t, d), `indices` is (n,) and `values` is (..., n, d). The values are rounded once
    to the type of `w`. If that is a Quantized, they are quantized, and checked as by lp.quantize.
    Of equal indices the last counts. They are checked as those of get_rows are. Outside a
    recording, a call that raises writes nothing.
    """
    if w is None:
        raise LowpTypeError("w must be an array or an lp.Quantized, not None")
    inputs = {"indices": as_array(indices), "values": values}
    target = unwrapped(w)
    call, layout = Call(device, inputs, bundled(target), updated="w"), _layout(target)
    if layout:
        layout.require_plain_order()
        target._require_writable("w", {"tensor_scale": target.tensor_scale})
    rows = _rows_of(call, _shape(call, "w", target))
    call.run(plan_set_rows, layout, bool(submission.recorder.get()))
    outside, unfit = call.plan.value
    rows.raise_found(outside)
    if layout and (found := unfit.first(call.context, call.operands)) is not None:
        shape = (*layout.shape[:-2], *call.storage("indices").shape, layout.shape[-1])
        x = call.operand("values").broadcast_to(shape)
        raise layout.format.fault(call.context, layout, x, found)
    return w


def _window(window: Any, causal: bool, capacity: int) -> int:
    """The most keys that a query sees."""
    if window is None:
        return capacity
    keys = rules.integer(window, "window")
    if keys < 1:
        raise LowpValueError(f"window must be at least 1, the query's own position, not {keys}")
    if not causal:
        raise LowpValueError("window counts back from a query's position, so it needs causal=True")
    return min(keys, capacity)


def _softcap(softcap: Any) -> tuple[float, float]:
    """The kernel's softcap and its reciprocal, or zeros for none."""
    if softcap is None:
        return 0.0, 0.0
    if isinstance(softcap, bool):
        raise LowpTypeError(f"softcap must be a number, such as 50.0, or None, not {softcap}")
    cap = float(np.float32(rules.finite_float32(softcap, "softcap")))
    if cap <= 0:
        raise LowpValueError(f"softcap must be positive in float32, or None, not {softcap}")
    # Under so small a cap every score is as good as 0, if only the reciprocal is finite.
    return cap, min(1 / cap, 2.0**127)


@uncompiled
def attention(
    q: ArrayLike,
    k: ArrayLike | Quantized,
    v: ArrayLike | Quantized,
    *,
    scale: float | None = None,
    mask: ArrayLike | None = None,
    causal: bool = False,
    length: ArrayLike | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    out: AnyArray | None = None,
    device: DeviceLike = None,
) -> OfKind:
    """softmax(q @ k.mT * scale + mask) @ v, with sums in float32, and no matrix of all the scores.

    `q` is (..., heads, n, d), and the result has its type. `k` and `v` are (..., kv_heads, t, d),
    floats or Quantized, and each of their heads serves heads // kv_heads neighbouring ones of `q`.
    `scale` is 1 / sqrt(d) by default. `mask` broadcasts to (..., heads, n, t).

    Only the first `length` keys are read. It is a number, or an array with one for all sequences or
    one for each. With `causal`, the last query sees all of them, and each earlier one a key less.
    A query that sees nothing gives zeros.

    With `window`, which needs `causal`, a query sees its own position and the window - 1 before it.
    With `softcap`, the scaled scores become softcap * tanh(scores / softcap) before the mask is
    added. `sinks` is (heads,): one more score for each head, which has no value.

        y = lp.attention(q, keys, values, causal=True, length=300, window=128, softcap=50.0)
    """
    if getattr(causal, "ndim", 0):
        raise LowpTypeError("causal must be True or False; pass an array as mask=")
    k, v = unwrapped(k), unwrapped(v)
    number: Any = length if rules.is_scalar(length) else None
    inputs = {"q": q, "k": bundled(k), "v": bundled(v), **_given(sinks=sinks)}
    call = Call(device, inputs | _given(mask=mask, length=length if number is None else None), out)
    call.copy_if_output("q")
    capacity, size = (0, 0, *_shape(call, "k", k))[-2:]
    why, lengths = f"k has {capacity} tokens", None
    if number is not None and not 0 <= rules.integer(number, "length") <= capacity:
        raise LowpIndexError(f"length is {number}, but {why}")
    if number is None and length is not None:
        lengths = Indices(call, "length", capacity + 1, why)
        if out is not None:
            lengths.check_before_writing()
    factor = 1 / math.sqrt(size or 1) if scale is None else rules.finite_float32(scale, "scale")
    numbers = factor, capacity if number is None else int(number), *_softcap(softcap)
    options = _layout(k), _layout(v), bool(causal), _window(window, causal, capacity)
    result = call.run(plan_attention, *options, numbers=numbers)["out"]
    if lengths and lengths.on_device and call.plan.value.first(call.context, call.operands) == 0:
        x = call.operand("length")
        index = faults.first_outside(call.context, x, (-1, 0, capacity)) or (0,) * len(x.shape)
        raise LowpIndexError(f"{faults.describe(call.context, 'length', x, index)}, but {why}")
    return result
