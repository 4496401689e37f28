"""Inputs for the tests of quantization, and short ways to call the runner's NumPy reference."""

import numpy as np

from lowp_sycl.check import quant_references
from lowp_sycl.check.quant_references import MX, extreme, info, pack, to_codes
from lowp_sycl.check.rounding import round_once

__all__ = ["MX", "extreme", "info", "pack", "to_codes"]

F32 = np.float32
INTEGERS = ["int8", "uint8", "int16", "uint16", "int4", "uint4"]
FLOATS = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float4_e2m1fn"]
VALUE_TYPES = ["float32", "float16", "bfloat16"]


def weights(shape, name="float32", seed=0):
    """Heavy-tailed values whose size changes along every axis."""
    rng = np.random.default_rng(seed)
    x = rng.standard_t(4, shape)
    for axis, size in enumerate(shape):
        x = x * np.exp2(rng.uniform(-2, 2, size)).reshape((-1,) + (1,) * (len(shape) - axis - 1))
    return np.asarray(x, F32).astype(name)


def spread(scale, shape, axis, block):
    """Each element's scale."""
    return np.broadcast_to(quant_references.spread(scale, shape, axis, block), shape).astype(
        scale.dtype
    )


def scaled(x, name, axis=None, block=None, symmetric=True):
    """(codes, scale, zero point or None)."""
    fields = quant_references.quantize(x, name, axis, block, symmetric)
    return fields["codes"], fields["scale"], fields.get("zero_point")


def mx(x, name, axis=-1, mode="floor"):
    """(codes, scale) of finite values."""
    fields = quant_references.quantize(x, name, axis, scale_mode=mode)
    return fields["codes"], fields["scale"]


def nvfp4(x, axis=-1):
    """(codes, scale, tensor scale)."""
    fields = quant_references.quantize(x, "nvfp4", axis)
    return fields["codes"], fields["scale"], fields["tensor_scale"]


def values(q, codes, name="float32"):
    """What `q`, which has NumPy's arrays and these codes, stands for, rounded once."""
    exact = quant_references.dequantize(
        {**q._arrays, "codes": codes}, q.format, q.axis, q.block_size
    )
    return round_once(exact, np.dtype(name))
