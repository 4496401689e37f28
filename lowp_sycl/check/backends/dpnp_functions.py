"""dpnp's own functions under lp's names."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import dpnp

from lowp_sycl.quant.quantized import Quantized


def _floats(w: Any) -> Any:
    if isinstance(w, Quantized):
        raise NotImplementedError("dpnp has no quantized formats")
    return w


def _matmul(a: Any, b: Any) -> Any:
    # dpnp would widen the result, which is not the op that was asked for.
    if _floats(b).dtype.itemsize > a.dtype.itemsize:
        raise NotImplementedError("dpnp has no product whose result is narrower than an operand")
    return dpnp.matmul(a, b)


_RENAMED = {"sgn": "sign", "neg": "negative", "sqr": "square"}
_RENAMED |= {"sub": "subtract", "mul": "multiply", "div": "divide"}
_SAME_NAMES = "abs tanh exp expm1 floor ceil rint trunc sqrt log sin cos add isnan isinf isfinite"
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(dpnp, name) for name in _SAME_NAMES.split()},
    **{ours: getattr(dpnp, theirs) for ours, theirs in _RENAMED.items()},
    "relu": lambda x: dpnp.maximum(x, 0),
    "step": lambda x: dpnp.heaviside(x, 0),
    "softplus": lambda x: dpnp.logaddexp(x, 0),
    "clip": lambda x, min=None, max=None: dpnp.clip(x, min, max),
    "cast": lambda x, dtype: x.astype(dtype),
    "argmax": lambda x: dpnp.argmax(x, axis=-1).astype("int32"),
    "matmul": _matmul,
    "linear": lambda x, w: _matmul(x, _floats(w).T),
    "get_rows": lambda w, indices, dtype="float32": dpnp.take(_floats(w), indices, axis=0).astype(
        dtype
    ),
}
