"""The public row ops: rms_norm, layer_norm, softmax, rope, top_k and argmax.

Each takes float32, float16 or bfloat16, and a row's bits do not depend on the other rows. The first
four compute in float32 and round once to the type of `x`, and their `out` may be `x` itself.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from lowp_sycl._torch import uncompiled
from lowp_sycl.array import overlap
from lowp_sycl.array.call import Bundle, Call
from lowp_sycl.array.kinds import AnyArray, ArrayLike, OfKind, refuse_foreign
from lowp_sycl.array.repeats import result_of
from lowp_sycl.array.traced import Traced
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.ops import rules
from lowp_sycl.ops.operand import ceil_div
from lowp_sycl.ops.rope import Angles, plan_rope
from lowp_sycl.ops.row_ops import plan_norm, plan_softmax
from lowp_sycl.ops.top_k import plan_argmax, plan_top_k
from lowp_sycl.runtime.devices import DeviceLike

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def _inputs(op: str, x: ArrayLike, **others: ArrayLike | None) -> dict[str, ArrayLike]:
    inputs = {"x": x}
    for name, array in others.items():
        if array is not None:
            inputs[name] = array
    for array in inputs.values():
        if isinstance(array, Traced):
            raise LowpTypeError(
                f"{op} works on whole rows, and a fused function only element by element; call "
                f"lp.{op} outside it"
            )
    return inputs


def _eps(eps: Any) -> tuple[float]:
    value = rules.number(eps, "eps")
    if not 0.0 <= value <= _FLOAT32_MAX:
        raise LowpValueError(f"eps must be zero or more, and finite in float32, not {value}")
    return (value,)


@uncompiled
def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    out: AnyArray | None = None,
    device: DeviceLike = None,
) -> OfKind:
    """x / sqrt(mean(x^2) + eps) * weight, along the last axis. `weight` is as long as a row."""
    inputs = _inputs("rms_norm", x, weight=weight)
    return result_of(device, inputs, out, plan_norm, ("rms_norm",), _eps(eps))


@uncompiled
def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    out: AnyArray | None = None,
    device: DeviceLike = None,
) -> OfKind:
    """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias, along the last axis.

    The variance divides by the length of a row. `weight` and `bias` are as long as a row.
    """
    inputs = _inputs("layer_norm", x, weight=weight, bias=bias)
    return result_of(device, inputs, out, plan_norm, ("layer_norm",), _eps(eps))


@uncompiled
def softmax(
    x: ArrayLike,
    *,
    scale: float = 1.0,
    mask: ArrayLike | None = None,
    out: AnyArray | None = None,
    device: DeviceLike = None,
) -> OfKind:
    """The softmax of x * scale + mask, along the last axis.

    `mask` broadcasts to the shape of `x`, and hides an element with -inf. A row that is all -inf
    gives zeros.
    """
    factor = rules.finite_float32(scale, "scale")
    return result_of(device, _inputs("softmax", x, mask=mask), out, plan_softmax, (), (factor,))


class TopK(NamedTuple):
    values: OfKind
    indices: OfKind


@uncompiled
def top_k(
    x: ArrayLike, k: int, *, out: tuple[AnyArray, AnyArray] | None = None, device: DeviceLike = None
) -> TopK:
    """The `k` largest elements along the last axis, and their int32 indices, the largest first.

    `k` is from 0 to the length of a row. NaN counts as the largest. Of equal elements, such as the
    two zeros, the lower index comes first. The values have the bits that they have in `x`. `out` is
    a pair of arrays, for the values and the indices.

        weights, experts = lp.top_k(lp.softmax(router_logits), 8)
    """
    is_pair = isinstance(out, tuple | list) and len(out) == 2 and all(y is not None for y in out)
    if out is not None and not is_pair:
        raise LowpTypeError("out must be a pair of arrays: (values, indices)")
    pair = out and Bundle({"values": out[0], "indices": out[1]}, None)
    call = Call(device, _inputs("top_k", x), pair)
    if pair:
        overlap.check_apart(
            call.storage("out.values"), call.storage("out.indices"), "itself", False
        )
    results = call.run(plan_top_k, rules.integer(k, "k", optional=False))
    return TopK(results["out.values"], results["out.indices"])


@uncompiled
def argmax(x: ArrayLike, *, out: AnyArray | None = None, device: DeviceLike = None) -> OfKind:
    """The int32 index of the first largest element along the last axis. NaN counts as the largest.

    The result has the shape of `x` without that axis.

        token = lp.argmax(logits)
    """
    return result_of(device, _inputs("argmax", x), out, plan_argmax, ())


def _check_int64(*positions: int) -> None:
    if positions and (min(positions) < -(1 << 63) or max(positions) >= 1 << 63):
        raise LowpValueError("positions must lie in the range of int64")


def _listed(positions: list[Any] | tuple[Any, ...]) -> OfKind:
    """NumPy alone would make floats of an empty list, and of integers past int64."""
    if not all(isinstance(p, (int, np.integer)) and type(p) is not bool for p in positions):
        return positions
    _check_int64(*map(int, positions))
    if len(positions) == 1:
        return range(int(positions[0]), int(positions[0]) + 1)
    return np.array([*map(int, positions)], np.int64)


@uncompiled
def rope(
    x: ArrayLike,
    positions: ArrayLike,
    *,
    base: float = 10000.0,
    dims: int | None = None,
    neox: bool = False,
    freq_factors: ArrayLike | None = None,
    freq_scale: float = 1.0,
    ext_factor: float = 0.0,
    attn_factor: float = 1.0,
    n_ctx_orig: int | None = None,
    beta_fast: float = 32.0,
    beta_slow: float = 1.0,
    out: AnyArray | None = None,
    device: DeviceLike = None,
) -> OfKind:
    """Rotary position embedding, as in ggml. `x` is (..., tokens, heads, head size).

    In the first `dims` elements of each head (all by default), pair k is turned by the angle
    position * base^(-2k / dims) / freq_factors[k]. It is elements 2k and 2k + 1, or with `neox`,
    k and k + dims / 2. `positions` has an integer for each token, or for each token of each
    sequence. A range is quickest: it needs no memory, and so no wait for the device.

    For linear scaling by s, pass freq_scale=1 / s. For YaRN, add ext_factor=1 and `n_ctx_orig`, the
    length that the model was trained on. `attn_factor` multiplies the turned pairs.
    """
    angles = Angles.checked(
        base, freq_scale, ext_factor, attn_factor, beta_fast, beta_slow, n_ctx_orig
    )
    if dims is not None:
        dims = rules.integer(dims, "dims")
    if positions is None:
        raise LowpTypeError("positions must be integers, one for each token, not None")
    if isinstance(positions, (list, tuple)):
        refuse_foreign(positions, "positions")
        positions = _listed(positions)
    count, numbers = None, (0, 0)
    listed: ArrayLike | None = positions
    if type(positions) is range:
        start, stop, step = positions.start, positions.stop, positions.step
        # len() fails on a very long range.
        count, numbers, listed = max(ceil_div(stop - start, step), 0), (start, step), None
        _check_int64(start, start + (count - 1) * step)
    inputs = _inputs("rope", x, positions=listed, freq_factors=freq_factors)
    return result_of(device, inputs, out, plan_rope, (angles, dims, bool(neox), count), numbers)
