"""Exact and fast low-precision maths for Intel GPUs, in SYCL kernels."""

from lowp_sycl._files import get_include
from lowp_sycl._support import Support, supports
from lowp_sycl.array.array import Array
from lowp_sycl.array.casts import bitcast, cast
from lowp_sycl.array.creation import asarray, asnumpy, empty, full, zeros
from lowp_sycl.array.functions import (
    abs,
    add,
    ceil,
    clip,
    cos,
    div,
    elu,
    exp,
    expm1,
    floor,
    geglu,
    geglu_erf,
    geglu_quick,
    gelu,
    gelu_erf,
    gelu_quick,
    hardsigmoid,
    hardswish,
    isfinite,
    isinf,
    isnan,
    leaky_relu,
    log,
    mul,
    neg,
    reglu,
    relu,
    rint,
    round,
    scale,
    sgn,
    sigmoid,
    silu,
    sin,
    softplus,
    sqr,
    sqrt,
    step,
    sub,
    swiglu,
    swiglu_oai,
    tanh,
    trunc,
    xielu,
)
from lowp_sycl.array.fuse import fuse
from lowp_sycl.dtypes.limits import Limits, limits
from lowp_sycl.errors import (
    DeviceError,
    LowpError,
    LowpMemoryError,
    LowpTypeError,
    LowpValueError,
    UnsupportedError,
)
from lowp_sycl.models import Tensors, load_gguf, load_safetensors
from lowp_sycl.quant import ErrorStats, Quantized, dequantize, error, quantize
from lowp_sycl.runtime.context import synchronize
from lowp_sycl.runtime.devices import Capabilities, capabilities, devices

__version__ = "0.1.0"

# fmt: off
__all__ = [
    "Array", "Capabilities", "DeviceError", "ErrorStats", "Limits", "LowpError", "LowpMemoryError",
    "LowpTypeError", "LowpValueError", "Quantized", "Support", "Tensors", "UnsupportedError", "abs",
    "add", "asarray", "asnumpy", "bitcast", "capabilities", "cast", "ceil", "clip", "cos",
    "dequantize", "devices", "div", "elu", "empty", "error", "exp", "expm1", "floor", "full",
    "fuse", "geglu", "geglu_erf", "geglu_quick", "gelu", "gelu_erf", "gelu_quick", "get_include",
    "hardsigmoid", "hardswish", "isfinite", "isinf", "isnan", "leaky_relu", "limits", "load_gguf",
    "load_safetensors", "log", "mul", "neg", "quantize", "reglu", "relu", "rint", "round", "scale",
    "sgn", "sigmoid", "silu", "sin", "softplus", "sqr", "sqrt", "step", "sub", "supports", "swiglu",
    "swiglu_oai", "synchronize", "tanh", "trunc", "xielu", "zeros",
]
# fmt: on
