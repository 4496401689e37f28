"""The element-wise functions that users call.

Each takes NumPy, PyTorch, dpnp or lp.Array arrays of any strides and returns that kind. `out` may
be an input itself, and `device` says where host input is worked on.
"""

from __future__ import annotations

from typing import Protocol, TypeVar

from lowp_sycl.array import dispatch
from lowp_sycl.array.kinds import AnyArray, ArrayLike, OfKind
from lowp_sycl.ops.rules import number
from lowp_sycl.ops.table import OPS
from lowp_sycl.runtime.devices import DeviceLike

_Function = TypeVar("_Function")


class _Unary(Protocol):
    def __call__(
        self, x: ArrayLike, *, out: AnyArray | None = None, device: DeviceLike = None
    ) -> OfKind: ...


class _Binary(Protocol):
    def __call__(
        self, a: ArrayLike, b: ArrayLike, *, out: AnyArray | None = None, device: DeviceLike = None
    ) -> OfKind: ...


class _Gated(Protocol):
    def __call__(
        self,
        a: ArrayLike,
        b: ArrayLike | None = None,
        *,
        swapped: bool = False,
        out: AnyArray | None = None,
        device: DeviceLike = None,
    ) -> OfKind: ...


def _named(function: _Function, name: str, doc: str) -> _Function:
    for attribute, value in (("__name__", name), ("__qualname__", name), ("__doc__", doc)):
        setattr(function, attribute, value)
    return function


def _unary(name: str, doc: str) -> _Unary:
    op = OPS[name]

    def function(x: ArrayLike, *, out: AnyArray | None = None, device: DeviceLike = None) -> OfKind:
        return dispatch.unary(op, x, out, device)

    return _named(function, name, doc)


def _predicate(name: str, doc: str) -> _Unary:
    def function(x: ArrayLike, *, out: AnyArray | None = None, device: DeviceLike = None) -> OfKind:
        return dispatch.predicate(name, x, out, device)

    return _named(function, name, doc)


def _binary(name: str, formula: str) -> _Binary:
    op = OPS[name]

    def function(
        a: ArrayLike, b: ArrayLike, *, out: AnyArray | None = None, device: DeviceLike = None
    ) -> OfKind:
        return dispatch.binary(op, a, b, out, device)

    return _named(function, name, f"{formula}, with broadcasting. One side may be a number.")


def _gated(name: str, activation: str) -> _Gated:
    op = OPS[name]

    def function(
        a: ArrayLike,
        b: ArrayLike | None = None,
        *,
        swapped: bool = False,
        out: AnyArray | None = None,
        device: DeviceLike = None,
    ) -> OfKind:
        return dispatch.gated(op, a, b, swapped, out, device)

    halves = "Without b, they are the halves of a's last axis, in the other order if `swapped`."
    return _named(function, name, f"{activation}(a) * b, rounded once. {halves}")


abs = _unary("abs", "|x|.")
sgn = _unary("sgn", "-1, 0 or 1, by the sign of x.")
neg = _unary("neg", "-x.")
step = _unary("step", "1 where x > 0, else 0.")
relu = _unary("relu", "max(x, 0).")
elu = _unary("elu", "x where x > 0, else e^x - 1.")
tanh = _unary("tanh", "The hyperbolic tangent.")
sigmoid = _unary("sigmoid", "1 / (1 + e^-x).")
silu = _unary("silu", "x * sigmoid(x).")
gelu = _unary("gelu", "x/2 * (1 + tanh(sqrt(2/pi) * (x + 0.044715 x^3))).")
gelu_erf = _unary("gelu_erf", "x/2 * (1 + erf(x / sqrt(2))).")
gelu_quick = _unary("gelu_quick", "x * sigmoid(1.702 x).")
hardsigmoid = _unary("hardsigmoid", "clip((x + 3) / 6, 0, 1).")
hardswish = _unary("hardswish", "x * hardsigmoid(x).")
exp = _unary("exp", "e^x.")
expm1 = _unary("expm1", "e^x - 1.")
softplus = _unary("softplus", "log(1 + e^x).")
floor = _unary("floor", "The largest integer not above x.")
ceil = _unary("ceil", "The smallest integer not below x.")
round = _unary("round", "The nearest integer, ties away from zero.")
rint = _unary("rint", "The nearest integer, ties to even.")
trunc = _unary("trunc", "The nearest integer towards zero.")
sqr = _unary("sqr", "x * x.")
sqrt = _unary("sqrt", "The square root.")
log = _unary("log", "The natural logarithm.")
sin = _unary("sin", "The sine.")
cos = _unary("cos", "The cosine.")

isnan = _predicate("isnan", "Whether x is NaN, as bool.")
isinf = _predicate("isinf", "Whether x is infinite, as bool.")
isfinite = _predicate("isfinite", "Whether x is neither NaN nor infinite, as bool.")

add = _binary("add", "a + b")
sub = _binary("sub", "a - b")
mul = _binary("mul", "a * b")
div = _binary("div", "a / b")

reglu = _gated("reglu", "relu")
geglu = _gated("geglu", "gelu")
geglu_erf = _gated("geglu_erf", "gelu_erf")
geglu_quick = _gated("geglu_quick", "gelu_quick")
swiglu = _gated("swiglu", "silu")


def leaky_relu(
    x: ArrayLike,
    negative_slope: float = 0.01,
    *,
    out: AnyArray | None = None,
    device: DeviceLike = None,
) -> OfKind:
    """x where x > 0, else x * negative_slope."""
    return dispatch.unary(
        OPS["leaky_relu"], x, out, device, number(negative_slope, "negative_slope")
    )


def scale(
    x: ArrayLike,
    scale: float,
    bias: float = 0.0,
    *,
    out: AnyArray | None = None,
    device: DeviceLike = None,
) -> OfKind:
    """x * scale + bias, as one fused multiply-add in float32."""
    return dispatch.unary(
        OPS["scale"], x, out, device, number(scale, "scale"), number(bias, "bias")
    )


def clip(
    x: ArrayLike,
    min: float | None = None,
    max: float | None = None,
    *,
    out: AnyArray | None = None,
    device: DeviceLike = None,
) -> OfKind:
    """x raised to `min`, then lowered to `max`. An omitted bound is the type's finite limit."""
    low = None if min is None else number(min, "min")
    high = None if max is None else number(max, "max")
    return dispatch.unary(OPS["clip"], x, out, device, low, high)


def xielu(
    x: ArrayLike,
    alpha_n: float,
    alpha_p: float,
    beta: float,
    eps: float,
    *,
    out: AnyArray | None = None,
    device: DeviceLike = None,
) -> OfKind:
    """softplus(alpha_p) x^2 + beta x where x > 0, and elsewhere
    (beta + softplus(alpha_n)) (expm1(min(x, eps)) - x) + beta x."""
    given = {"alpha_n": alpha_n, "alpha_p": alpha_p, "beta": beta, "eps": eps}
    return dispatch.unary(OPS["xielu"], x, out, device, *(number(v, k) for k, v in given.items()))


def swiglu_oai(
    a: ArrayLike,
    b: ArrayLike | None = None,
    *,
    swapped: bool = False,
    alpha: float = 1.702,
    limit: float = 7.0,
    out: AnyArray | None = None,
    device: DeviceLike = None,
) -> OfKind:
    """g * sigmoid(alpha g) * (clip(b, -limit, limit) + 1), with g = min(a, limit)."""
    parameters = number(alpha, "alpha"), number(limit, "limit")
    return dispatch.gated(OPS["swiglu_oai"], a, b, swapped, out, device, *parameters)
