"""The scaled, MX and nvfp4 formats, and q1_0 and q2_0, in NumPy and their owners' float32 order.

It is written from the formats' definitions and shares nothing with lowp_sycl.quant. The runner and
the tests both use it, and the tests check it against ONNX, gfloat and torchao.
"""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from lowp_sycl.check.judge import bits_of
from lowp_sycl.check.rounding import Tensor, round_once, widen
from lowp_sycl.dtypes.formats import BY_NUMPY

#: The arrays of a Quantized by attribute, with "codes" in place of the packed data.
Fields = dict[str, Tensor]
#: So many elements along one axis, or (rows, columns) of the last two.
Block = int | tuple[int, int] | None

#: The element type of each MX format.
MX = {
    "mxfp8_e4m3": "float8_e4m3fn",
    "mxfp8_e5m2": "float8_e5m2",
    "mxfp6_e2m3": "float6_e2m3fn",
    "mxfp6_e3m2": "float6_e3m2fn",
    "mxfp4": "float4_e2m1fn",
    "mxint8": "int8",
}
#: The values in a block of ggml's formats that the gguf package lacks. Each block has 18 bytes.
FEW_BITS = {"q1_0": 128, "q2_0": 64}

_F32 = np.float32
_MX_BLOCK, _NVFP4_BLOCK = 32, 16
#: An mxint8 code counts 64ths.
_MXINT8_UNIT = _F32(2.0**-6)


def info(element: str) -> Any:
    """ml_dtypes' description of a type."""
    return (ml_dtypes.iinfo if "int" in element else ml_dtypes.finfo)(np.dtype(element))


def extreme(function: Any, x: Tensor, axis: int | None, block: Block) -> Any:
    """`function` (np.maximum or np.minimum) over what shares a scale."""
    if isinstance(block, tuple):
        return extreme(function, extreme(function, x, -2, block[0]), -1, block[1])
    if axis is None:
        return np.asarray(function.reduce(x, None))
    if block is None:
        return function.reduce(np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1), 1)
    return function.reduceat(x, np.arange(0, x.shape[axis], block), axis)


def spread(scale: Tensor, shape: tuple[int, ...], axis: int | None, block: Block) -> Any:
    """Each element's scale in float32, ready to broadcast."""
    if isinstance(block, tuple):
        return spread(spread(scale, shape, -2, block[0]), shape, -1, block[1])
    wide = scale.astype(_F32)
    if axis is None:
        return wide
    if block is None:
        return wide.reshape(-1, *(1,) * (len(shape) - 1 - axis % len(shape)))
    return np.take(wide, np.arange(shape[axis]) // block, axis)


def _noise(seed: int, shape: tuple[int, ...]) -> Tensor:
    """The random word of each element, for fewer than 2^32 of them."""

    def mix(words: Any) -> Any:
        words = (words ^ words >> 16) * 0x7FEB352D % 2**32
        words = (words ^ words >> 15) * 0x846CA68B % 2**32
        return words ^ words >> 16

    first_key = mix((seed + 0x9E3779B9) % 2**32)
    second_key = mix(seed >> 32 ^ first_key)
    indices = np.arange(np.prod(shape), dtype=np.uint64).reshape(shape)
    return np.asarray(mix((mix(indices ^ first_key) + second_key) % 2**32))


def _rounded_stochastically(values: Tensor, element: str, seed: int) -> Tensor:
    """A magnitude goes up if its fraction of a step, in 32 bits, exceeds its random word."""
    step: Any = 1.0
    if "int" not in element:
        exponent = np.frexp(np.maximum(np.abs(values), float(info(element).smallest_normal)))[1]
        step = np.exp2(exponent - 1.0 - info(element).nmant)
    fraction, whole = np.modf(np.abs(values) / step)
    goes_up = np.floor(fraction * 2.0**32) > _noise(seed, values.shape)
    return np.asarray(np.copysign((whole + goes_up) * step, values))


def to_codes(values: Any, element: str, zero_point: Any = 0, seed: int | None = None) -> Tensor:
    """ONNX's saturate(round(values) + zero_point). With a seed, the rounding is stochastic."""
    if seed is not None:
        values = _rounded_stochastically(widen(values), element, seed)
    if "int" not in element:
        return round_once(widen(values), np.dtype(element), saturate=True)
    whole = np.clip(np.rint(widen(values)) + zero_point, info(element).min, info(element).max)
    return np.asarray(whole).astype(np.int32).astype(element)


def _scaled(
    x: Tensor,
    element: str,
    axis: int | None,
    block: Block,
    symmetric: bool,
    given: Any,
    scale_dtype: str,
    seed: int | None,
) -> Fields:
    limits = info(element)
    low = np.minimum(extreme(np.minimum, x, axis, block), _F32(0))
    high = np.maximum(extreme(np.maximum, x, axis, block), _F32(0))
    centre = (int(limits.max) + 1) // 2 if limits.min == 0 else 0
    if symmetric:
        scale = np.maximum(high, -low) / _F32(float(limits.max) - centre)
    else:
        scale = (high - low) / _F32(limits.max - limits.min)
    scale = np.where(scale == 0, _F32(1), scale if given is None else _F32(given))
    scale = np.maximum(scale, _F32(info(scale_dtype).smallest_subnormal))
    fields = {"scale": np.asarray(scale).astype(scale_dtype)}
    if not symmetric:
        fields["zero_point"] = to_codes(
            _F32(limits.min) - low / fields["scale"].astype(_F32), element
        )
    elif centre and given is None:
        fields["zero_point"] = to_codes(np.full(np.shape(scale), centre), element)
    zero = spread(fields["zero_point"], x.shape, axis, block) if "zero_point" in fields else 0
    return {
        **fields,
        "codes": to_codes(x / spread(fields["scale"], x.shape, axis, block), element, zero, seed),
    }


def _mx(x: Tensor, element: str, axis: int, mode: str, seed: int | None) -> Fields:
    largest, digits, unit = _F32(127 / 64), 6, _MXINT8_UNIT
    if element != "int8":
        largest, digits, unit = _F32(info(element).max), info(element).nmant, _F32(1)
    peak = extreme(np.maximum, np.abs(x), axis, _MX_BLOCK)
    # frexp's fraction is in [0.5, 1).
    fraction, exponent = np.frexp(peak)
    if mode == "rceil":
        exponent = np.ceil(np.log2(widen(peak / largest)).astype(_F32))
    else:
        goes_up = {"ceil": fraction > 0.5, "even": fraction >= 1 - 2.0 ** -(digits + 2)}
        exponent = exponent + goes_up.get(mode, 0) - np.frexp(largest)[1]
    biased = np.where(fraction == 0, 0, np.clip(exponent + 127, 0, 254))
    scale = biased.astype(np.uint8).view(ml_dtypes.float8_e8m0fnu)
    step = widen(spread(scale, x.shape, axis, _MX_BLOCK)) * unit
    return {"scale": scale, "codes": to_codes(x / step, element, seed=seed)}


def _nvfp4(x: Tensor, axis: int, seed: int | None) -> Fields:
    peak = extreme(np.maximum, np.abs(x), axis, _NVFP4_BLOCK)
    tensor_scale = np.asarray(peak.max() / _F32(448 * 6) or _F32(1))
    scale = np.clip(peak / _F32(6) / tensor_scale, 2.0**-6, 448).astype(ml_dtypes.float8_e4m3fn)
    reciprocal = _F32(1) / tensor_scale / spread(scale, x.shape, axis, _NVFP4_BLOCK)
    reciprocal[np.isinf(reciprocal)] = 0
    return {
        "tensor_scale": tensor_scale,
        "scale": scale,
        "codes": to_codes(x * reciprocal, "float4_e2m1fn", seed=seed),
    }


def quantize(
    x: Tensor,
    format: str,
    axis: int | None = None,
    block_size: Block = None,
    symmetric: bool = True,
    scale: float | None = None,
    scale_mode: str = "floor",
    scale_dtype: str = "float32",
    rounding: str = "nearest_even",
    seed: int | None = None,
) -> Fields:
    """For finite `x`, with the options of lp.quantize."""
    x, seed = x.astype(_F32), seed if rounding == "stochastic" else None
    with np.errstate(all="ignore"):
        along = -1 if axis is None else axis
        if format in MX:
            return _mx(x, MX[format], along, scale_mode, seed)
        if format == "nvfp4":
            return _nvfp4(x, along, seed)
        return _scaled(x, format, axis, block_size, symmetric, scale, scale_dtype, seed)


def dequantize(
    fields: Fields, format: str, axis: int | None = None, block_size: Block = None
) -> Tensor:
    """The values in float64, which holds them exactly."""
    if format in MX or format == "nvfp4":
        axis, block_size = -1 if axis is None else axis, _MX_BLOCK if format in MX else _NVFP4_BLOCK
    values = widen(fields["codes"]) * (_MXINT8_UNIT if format == "mxint8" else 1)
    if "zero_point" in fields:
        values = values - spread(fields["zero_point"], values.shape, axis, block_size)
    values = values * spread(fields["scale"], values.shape, axis, block_size)
    return np.asarray(values * fields.get("tensor_scale", 1))


def quantize_few_bits(x: Tensor, format: str) -> Tensor:
    """The bytes of q1_0 or q2_0: a float16 scale, then the codes from the lowest bit up."""
    blocks = x.astype(_F32).reshape(-1, FEW_BITS[format])
    with np.errstate(all="ignore"):
        if format == "q1_0":
            # A cumulative sum adds one by one, as ggml does.
            d, bits = np.abs(blocks).cumsum(axis=1)[:, -1:] / _F32(128), blocks >= 0
        else:
            d = np.abs(blocks).max(axis=1, keepdims=True)
            inverse = np.where(d > 0, _F32(1) / d, _F32(0))
            codes = 1 + np.sign(blocks) * (np.abs(blocks * inverse) >= 0.5)
            # Where the inverse overflows, ggml on x86-64 gives code 0.
            codes = np.where(np.isinf(inverse), 0, codes)
            bits = np.stack([codes == 1, codes == 2], axis=-1).reshape(-1, 128)
        fields = d.astype(np.float16).view(np.uint8), np.packbits(bits, axis=1, bitorder="little")
    return np.hstack(fields).reshape(*x.shape[:-1], x.shape[-1] // FEW_BITS[format] * 18)


def dequantize_few_bits(data: Tensor, format: str) -> Tensor:
    blocks = data.reshape(-1, 18)
    d = blocks[:, :2].copy().view(np.float16).astype(_F32)
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(_F32)
    with np.errstate(invalid="ignore"):
        values = d * (2 * bits - 1 if format == "q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1)
    return np.asarray(values).reshape(*data.shape[:-1], data.shape[-1] // 18 * FEW_BITS[format])


def pack(codes: Tensor) -> Tensor:
    """The codes as flat bytes. Narrow ones follow each other from the lowest bit up, as in ONNX."""
    width, flat = BY_NUMPY[codes.dtype].width, bits_of(codes).ravel().view(np.uint8)
    if width >= 8:
        return flat
    bits = np.unpackbits(flat[:, None], axis=1, count=width, bitorder="little")
    return np.packbits(bits, bitorder="little")


def unpack(data: Tensor, shape: tuple[int, ...], dtype: Any) -> Tensor:
    width, flat = BY_NUMPY[dtype].width, data.ravel()
    if width < 8:
        bits = np.unpackbits(flat, count=int(np.prod(shape)) * width, bitorder="little")
        flat = np.packbits(bits.reshape(-1, width), axis=1, bitorder="little")
    codes: Tensor = flat.reshape(-1).view(dtype).reshape(shape)
    return codes
