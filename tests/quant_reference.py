"""The scaled, MX and nvfp4 formats in NumPy, written from their definitions."""

import ml_dtypes
import numpy as np

F32 = np.float32
INTEGERS = ["int8", "uint8", "int16", "uint16", "int4", "uint4"]
FLOATS = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float4_e2m1fn"]
MX = {
    "mxfp8_e4m3": "float8_e4m3fn",
    "mxfp8_e5m2": "float8_e5m2",
    "mxfp6_e2m3": "float6_e2m3fn",
    "mxfp6_e3m2": "float6_e3m2fn",
    "mxfp4": "float4_e2m1fn",
    "mxint8": "int8",
}
VALUE_TYPES = ["float32", "float16", "bfloat16"]


def dtype(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def info(name):
    return (ml_dtypes.iinfo if "int" in name else ml_dtypes.finfo)(dtype(name))


def weights(shape, name="float32", seed=0):
    """Heavy-tailed values whose size changes along every axis."""
    rng = np.random.default_rng(seed)
    x = rng.standard_t(4, shape)
    for axis, size in enumerate(shape):
        x = x * np.exp2(rng.uniform(-2, 2, size)).reshape((-1,) + (1,) * (len(shape) - axis - 1))
    return np.asarray(x, F32).astype(dtype(name))


def largest(x, axis, block):
    """The maximum of 0 and each scale's elements."""
    if axis is None:
        return x.max(initial=0)
    if block is None:
        return np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1).max(axis=1, initial=0)
    return np.maximum(np.maximum.reduceat(x, np.arange(0, x.shape[axis], block), axis), 0)


def spread(scale, shape, axis, block):
    """Each element's scale."""
    if axis is None:
        return np.broadcast_to(scale, shape)
    if block is None:
        return np.broadcast_to(scale.reshape((-1,) + (1,) * len(shape[axis:][1:])), shape)
    return np.take(scale, np.arange(shape[axis]) // block, axis)


def to_codes(y, name, zero_point=0):
    limits = info(name)
    if "int" in name:
        y = np.clip(np.rint(y.astype("f8")) + zero_point, limits.min, limits.max)
        return np.asarray(y).astype("i4").astype(dtype(name))
    return np.asarray(np.clip(y, -F32(limits.max), F32(limits.max))).astype(dtype(name))


def pack(codes):
    width = info(codes.dtype.name).bits
    raw = np.ascontiguousarray(codes).reshape(-1).view("u1")
    if width >= 8:
        return raw
    stream = np.unpackbits(raw[:, None], axis=1, bitorder="little")[:, :width]
    return np.packbits(stream, bitorder="little")


def scaled(x, name, axis=None, block=None, symmetric=True):
    """(codes, scale, zero point or None)."""
    x, limits = x.astype(F32), info(name)
    if symmetric:
        top = 2 ** (limits.bits - 1) - 1 if "int" in name else limits.max
        scale = largest(np.abs(x), axis, block) / F32(top)
    else:
        below = largest(-x, axis, block)
        scale = (largest(x, axis, block) + below) / F32(limits.max - limits.min)
    scale = np.where(scale == 0, F32(1), scale)
    zero_point = None
    if not symmetric:
        zero_point = to_codes(F32(limits.min) + below / scale, name)
    elif name.startswith("uint"):
        zero_point = np.full(scale.shape, 2 ** (limits.bits - 1), dtype(name))
    shift = 0 if zero_point is None else spread(zero_point.astype("i4"), x.shape, axis, block)
    return to_codes(x / spread(scale, x.shape, axis, block), name, shift), scale, zero_point


def mx(x, name, axis=-1, mode="floor"):
    """(codes, scale) of finite values."""
    x, element = x.astype("f8"), MX[name]
    if element == "int8":
        top, digits, unit = 127 / 64, 7, 64
    else:
        top, digits, unit = float(info(element).max), info(element).nmant + 1, 1
    peak = largest(np.abs(x), axis, 32)
    fraction, exponent = np.frexp(peak)
    exponent = exponent - np.frexp(top)[1]
    if mode == "ceil":
        exponent += fraction > 0.5
    elif mode == "even":
        exponent += fraction >= 1 - 2.0 ** -(digits + 1)
    elif mode == "rceil":
        ratio = np.maximum((peak.astype(F32) / F32(top)).astype("f8"), 1e-300)
        exponent = np.ceil(np.log2(ratio).astype(F32))
    exponent = np.where(peak == 0, -127, np.clip(exponent, -127, 127))
    y = x * unit / np.exp2(spread(exponent.astype("f8"), x.shape, axis, 32))
    scale = (exponent + 127).astype("u1").view(dtype("float8_e8m0fnu"))
    return to_codes(y.astype(F32), element), scale


def nvfp4(x, axis=-1):
    """(codes, scale, tensor scale)."""
    x = x.astype(F32)
    tensor_scale = np.abs(x).max() / F32(448 * 6) or F32(1)
    wanted = largest(np.abs(x), axis, 16) / F32(6) / tensor_scale
    scale = to_codes(np.maximum(wanted, F32(2**-6)), "float8_e4m3fn")
    factor = spread(F32(1) / tensor_scale / scale.astype(F32), x.shape, axis, 16)
    return to_codes(x * factor, "float4_e2m1fn"), scale, np.asarray(tensor_scale)


def rounded_once(exact, name):
    """float64 values in the type `name`. (ml_dtypes would round to float32 on the way.)"""
    limits = info(name)
    ulp = np.exp2(np.maximum(np.frexp(exact)[1] - 1.0, limits.minexp) - limits.nmant)
    with np.errstate(over="ignore"):
        return np.asarray(np.rint(exact / ulp) * ulp).astype(F32).astype(dtype(name))


def values(q, codes, name="float32"):
    """What `q`, which has NumPy's arrays and these codes, stands for. float64 holds it exactly."""
    exact = codes.astype("f8") / (64 if q.format == "mxint8" else 1)
    if q.zero_point is not None:
        exact = exact - spread(q.zero_point.astype("f8"), q.shape, q.axis, q.block_size)
    exact = exact * spread(q.scale.astype("f8"), q.shape, q.axis, q.block_size)
    return rounded_once(exact if q.tensor_scale is None else exact * float(q.tensor_scale), name)
