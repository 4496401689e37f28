"""The scaled, MX and nvfp4 formats in NumPy, in their owners' order of float32 arithmetic."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from lowp_sycl.check.judge import bits_of
from lowp_sycl.check.rounding import Tensor, round_once, widen
from lowp_sycl.dtypes.formats import BY_NUMPY
from lowp_sycl.quant.formats import Format

#: The arrays of a Quantized by attribute, with "codes" in place of the packed data.
Fields = dict[str, Tensor]

_F32 = np.float32
#: An mxint8 code counts 64ths.
_MXINT8_UNIT = _F32(2.0**-6)


def _extreme(function: Any, x: Tensor, axis: int | None, block: int | None) -> Any:
    """`function` (np.maximum or np.minimum) over what shares a scale."""
    if axis is None:
        return np.asarray(function.reduce(x, None))
    if block is None:
        return function.reduce(np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1), 1)
    return function.reduceat(x, np.arange(0, x.shape[axis], block), axis)


def _spread(scale: Tensor, shape: tuple[int, ...], axis: int | None, block: int | None) -> Any:
    """Each element's scale in float32, ready to broadcast."""
    wide = scale.astype(_F32)
    if axis is None:
        return wide
    if block is None:
        return wide.reshape(-1, *(1,) * (len(shape) - 1 - axis % len(shape)))
    return np.take(wide, np.arange(shape[axis]) // block, axis)


def _codes(values: Any, fmt: Format, zero_point: Any = 0) -> Tensor:
    """ONNX's saturate(round(values) + zero_point)."""
    assert fmt.element is not None
    if fmt.element.is_float:
        return round_once(widen(values), fmt.element.numpy, saturate=True)
    info = ml_dtypes.iinfo(fmt.element.numpy)
    whole = np.clip(np.rint(widen(values)) + zero_point, info.min, info.max)
    return np.asarray(whole).astype(np.int32).astype(fmt.element.numpy)


def _scaled(
    x: Tensor, fmt: Format, axis: int | None, block: int | None, symmetric: bool, given: Any
) -> Fields:
    assert fmt.element is not None
    info = (ml_dtypes.finfo if fmt.element.is_float else ml_dtypes.iinfo)(fmt.element.numpy)
    low = np.minimum(_extreme(np.minimum, x, axis, block), _F32(0))
    high = np.maximum(_extreme(np.maximum, x, axis, block), _F32(0))
    centre = (int(info.max) + 1) // 2 if info.min == 0 else 0
    if symmetric:
        scale = np.maximum(high, -low) / _F32(float(info.max) - centre)
    else:
        scale = (high - low) / _F32(info.max - info.min)
    fields = {"scale": np.where(scale == 0, _F32(1), scale if given is None else _F32(given))}
    if not symmetric:
        fields["zero_point"] = _codes(_F32(info.min) - low / fields["scale"], fmt)
    elif centre and given is None:
        fields["zero_point"] = _codes(np.full(np.shape(scale), centre), fmt)
    zero = _spread(fields["zero_point"], x.shape, axis, block) if "zero_point" in fields else 0
    return {
        **fields,
        "codes": _codes(x / _spread(fields["scale"], x.shape, axis, block), fmt, zero),
    }


def _mx(x: Tensor, fmt: Format, axis: int, mode: str) -> Fields:
    assert fmt.element is not None
    largest, digits, unit = _F32(127 / 64), 6, _MXINT8_UNIT
    if fmt.element.is_float:
        info = ml_dtypes.finfo(fmt.element.numpy)
        largest, digits, unit = _F32(info.max), info.nmant, _F32(1)
    peak = _extreme(np.maximum, np.abs(x), axis, fmt.block_size)
    # frexp's fraction is in [0.5, 1).
    fraction, exponent = np.frexp(peak)
    if mode == "rceil":
        exponent = np.ceil(np.log2(widen(peak / largest)).astype(_F32))
    else:
        goes_up = {"ceil": fraction > 0.5, "even": fraction >= 1 - 2.0 ** -(digits + 2)}
        exponent = exponent + goes_up.get(mode, 0) - np.frexp(largest)[1]
    biased = np.where(fraction == 0, 0, np.clip(exponent + 127, 0, 254))
    scale = biased.astype(np.uint8).view(ml_dtypes.float8_e8m0fnu)
    step = widen(_spread(scale, x.shape, axis, fmt.block_size)) * unit
    return {"scale": scale, "codes": _codes(x / step, fmt)}


def _nvfp4(x: Tensor, fmt: Format, axis: int) -> Fields:
    peak = _extreme(np.maximum, np.abs(x), axis, fmt.block_size)
    tensor_scale = np.asarray(peak.max() / _F32(448 * 6) or _F32(1))
    scale = np.clip(peak / _F32(6) / tensor_scale, 2.0**-6, 448).astype(ml_dtypes.float8_e4m3fn)
    reciprocal = _F32(1) / tensor_scale / _spread(scale, x.shape, axis, fmt.block_size)
    reciprocal[np.isinf(reciprocal)] = 0
    return {"tensor_scale": tensor_scale, "scale": scale, "codes": _codes(x * reciprocal, fmt)}


def quantize(
    x: Tensor,
    fmt: Format,
    axis: int | None = None,
    block_size: int | None = None,
    symmetric: bool = True,
    scale: float | None = None,
    scale_mode: str = "floor",
) -> Fields:
    """For finite `x`, with the options of lp.quantize."""
    x = x.astype(_F32)
    with np.errstate(all="ignore"):
        if fmt.family == "scaled":
            return _scaled(x, fmt, axis, block_size, symmetric, scale)
        along = -1 if axis is None else axis
        return _mx(x, fmt, along, scale_mode) if fmt.family == "mx" else _nvfp4(x, fmt, along)


def dequantize(
    fields: Fields, fmt: Format, axis: int | None = None, block_size: int | None = None
) -> Tensor:
    """The values in float32."""
    if fmt.block_size:
        axis, block_size = -1 if axis is None else axis, fmt.block_size
    codes = fields["codes"].astype(_F32)
    scale = _spread(fields["scale"], codes.shape, axis, block_size)
    if "zero_point" in fields:
        codes -= _spread(fields["zero_point"], codes.shape, axis, block_size)
    if "tensor_scale" in fields:
        # A code times its block's scale is exact, so the value is rounded once.
        codes, scale = codes * scale, fields["tensor_scale"]
    if fmt.name == "mxint8":
        codes *= _MXINT8_UNIT
    with np.errstate(over="ignore"):
        return np.asarray(codes * scale)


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
