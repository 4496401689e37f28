"""What each element-wise op should return: the oracle, which shares no code with the kernels.

`exact` evaluates an op in float64, with formulas that neither cancel nor overflow in the tails.
`expected` rounds that once, and asks mpmath wherever float64 is too near a tie to decide.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import mpmath
import numpy as np

from lowp_sycl.check.rounding import Tensor, Values, round_once, spacing, widen

#: In ulps. The formulas err by less than 2^-42 relative, which is 2^-18 ulp of float32.
_TIE_MARGIN = 2.0**-16

#: The parameters that a call may leave out, which are its last ones.
_DEFAULTS: dict[str, tuple[float | None, ...]] = {
    "leaky_relu": (0.01,),
    "scale": (None, 0.0),
    "clip": (None, None),
    "swiglu_oai": (1.702, 7.0),
}


def _sigmoid(x: Any) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1.0) / (1 + small)


def _softplus(x: Any) -> Any:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _times(x: Any, gate: Any) -> Any:
    """x * gate, for a gate that falls to 0 faster than x grows."""
    return np.where(gate == 0, np.copysign(0.0, x), x * gate)


def _hardsigmoid(x: Any) -> Any:
    return np.clip((x + 3) / 6, 0, 1)


def _gelu(x: Any) -> Any:
    # (1 + tanh(u)) / 2 is sigmoid(2u).
    return _times(x, _sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)))


def _gelu_erf(x: Any) -> Any:
    return _times(x, np.vectorize(math.erfc, otypes="d")(-x / math.sqrt(2)) / 2)


def _round(x: Any) -> Any:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _clip(x: Any, low: Any, high: Any) -> Any:
    raised = np.where((x < low) | np.isnan(low), low, x)
    return np.where((raised > high) | np.isnan(high), high, raised)


def xielu_terms(x: Any, alpha_n: Any, alpha_p: Any, beta: Any, eps: Any) -> list[Any]:
    """The terms that add up to xielu. Its error bound is in ulps of the largest."""
    a_p, a_n = _softplus(alpha_p), beta + _softplus(alpha_n)
    curve = np.where(x > 0, a_p * x * x, a_n * np.expm1(np.minimum(x, eps)))
    return [curve, np.where(x > 0, 0.0, -a_n * x), beta * x]


def _xielu(x: Any, alpha_n: Any, alpha_p: Any, beta: Any, eps: Any) -> Any:
    # beta x - a_n x is -softplus(alpha_n) x. Factored so, an infinite x gives the limit.
    slope = _softplus(alpha_n)
    below = (beta + slope) * np.expm1(np.minimum(x, eps)) - slope * x
    return np.where(x > 0, x * (_softplus(alpha_p) * x + beta), below)


def oai_activation(a: Any, alpha: Any, limit: Any) -> Any:
    capped = np.minimum(a, limit)
    return _times(capped, _sigmoid(alpha * capped))


def _swiglu_oai(a: Any, b: Any, alpha: Any, limit: Any) -> Any:
    return oai_activation(a, alpha, limit) * (_clip(b, -limit, limit) + 1)


def _gated(activation: str) -> Callable[..., Any]:
    return lambda a, b: _FORMULAS[activation](a) * b


#: The activation of each gated op but swiglu_oai.
ACTIVATIONS = {
    "reglu": "relu",
    "geglu": "gelu",
    "geglu_erf": "gelu_erf",
    "geglu_quick": "gelu_quick",
    "swiglu": "silu",
}

_FORMULAS: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "sgn": lambda x: np.where(x == 0, 0.0, np.sign(x)),
    "neg": np.negative,
    "step": lambda x: np.heaviside(x, 0.0),
    "relu": lambda x: np.where(x <= 0, 0.0, x),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
    "silu": lambda x: _times(x, _sigmoid(x)),
    "gelu": _gelu,
    "gelu_erf": _gelu_erf,
    "gelu_quick": lambda x: _times(x, _sigmoid(1.702 * x)),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: _times(x, _hardsigmoid(x)),
    "exp": np.exp,
    "expm1": np.expm1,
    "softplus": _softplus,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": _round,
    "rint": np.rint,
    "trunc": np.trunc,
    "sqr": np.square,
    "sqrt": np.sqrt,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "leaky_relu": lambda x, slope: np.where(x > 0, x, x * slope),
    "scale": lambda x, scale, bias: x * scale + bias,
    "clip": _clip,
    "xielu": _xielu,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    **{name: _gated(activation) for name, activation in ACTIVATIONS.items()},
    "swiglu_oai": _swiglu_oai,
    "isnan": np.isnan,
    "isinf": np.isinf,
    "isfinite": np.isfinite,
}
_TWO_INPUTS = {"add", "sub", "mul", "div", "swiglu_oai", *ACTIVATIONS}

# bfloat16's smallest x needs 270 bits for x^2 to show beside x, and a tail loses 160 in 1 + tanh.
_mp = mpmath.mp.clone()
_mp.prec = 600


def _precise_gelu(x: Any) -> Any:
    return x / 2 * (1 + _mp.tanh(_mp.sqrt(2 / _mp.pi) * (x + _mp.mpf("0.044715") * x**3)))


#: The textbook definitions. The ops that are not here are exact in float64, or (sqrt and the four
#: of arithmetic) rounded correctly with more than twice float32's digits, so no tie is lost.
_PRECISE: dict[str, Callable[..., Any]] = {
    "elu": lambda x: x if x > 0 else _mp.expm1(x),
    "tanh": _mp.tanh,
    "sigmoid": lambda x: 1 / (1 + _mp.exp(-x)),
    "silu": lambda x: x / (1 + _mp.exp(-x)),
    "gelu": _precise_gelu,
    "gelu_erf": lambda x: x / 2 * (1 + _mp.erf(x / _mp.sqrt(2))),
    "gelu_quick": lambda x: x / (1 + _mp.exp(-_mp.mpf("1.702") * x)),
    "hardsigmoid": lambda x: min(max((x + 3) / 6, 0), 1),
    "hardswish": lambda x: x * min(max(x + 3, 0), 6) / 6,
    "exp": _mp.exp,
    "expm1": _mp.expm1,
    "softplus": lambda x: _mp.log1p(_mp.exp(x)),
    "log": _mp.log,
    "sin": _mp.sin,
    "cos": _mp.cos,
    "scale": lambda x, scale, bias: x * scale + bias,
}


def exact(op: str, *arguments: Any) -> Values:
    """`op` in float64, on its inputs and then all its parameters, each taken as it is given."""
    with np.errstate(all="ignore"):
        return np.asarray(_FORMULAS[op](*map(widen, arguments)))


def float32_parameters(op: str, dtype: Any, given: tuple[Any, ...]) -> list[float]:
    """All the parameters of a call on `dtype` as the op sees them: defaults added, in float32."""
    values = [*given, *_DEFAULTS.get(op, ())[len(given) :]]
    if op == "clip":
        largest = float(ml_dtypes.finfo(dtype).max)
        values = [s * largest if v is None else v for s, v in zip((-1, 1), values, strict=True)]
    return [float(round_once(widen(value), np.float32)) for value in values]


def _settled(op: str, values: Values, x: Values, parameters: list[float], dtype: Any) -> Values:
    """`values`, with each that is near a tie moved to the true value's side of it."""
    shape, values, x = values.shape, values.flatten(), x.ravel()
    with np.errstate(all="ignore"):
        ulps = spacing(values, dtype)
        ties = (np.floor(values / ulps) + 0.5) * ulps
        near = np.abs(values - ties) < _TIE_MARGIN * ulps
    near &= np.abs(values) < 2 * float(ml_dtypes.finfo(dtype).max)
    for k in np.flatnonzero(near):
        true_value = _PRECISE[op](*(_mp.mpf(float(a)) for a in (x[k], *parameters)))
        values[k] = ties[k] + float(_mp.sign(true_value - float(ties[k]))) * ulps[k] / 4
    return values.reshape(shape)


def expected(op: str, x: Tensor, *rest: Any) -> Tensor:
    """The correctly rounded result, in the type of `x`.

    `rest` is the second input, if `op` has one, and then the parameters. A one-input op with
    parameters rounds to float32 first, and narrows that.
    """
    others, given = (rest[:1], rest[1:]) if op in _TWO_INPUTS else ((), rest)
    parameters = float32_parameters(op, x.dtype, given)
    values = exact(op, x, *others, *parameters)
    if values.dtype == bool:
        return values
    first_dtype = np.dtype(np.float32) if parameters and not others else x.dtype
    if op in _PRECISE:
        values = _settled(op, values, widen(x), parameters, first_dtype)
    return round_once(widen(round_once(values, first_dtype)), x.dtype)
