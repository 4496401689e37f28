"""lp.quantize and lp.dequantize."""

from __future__ import annotations

from typing import Any

import numpy as np

from lowp_sycl.array.site import ArrayLike, Site, dtype_of
from lowp_sycl.dtypes.formats import DTypeLike, Kind, resolve
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.ops import rows
from lowp_sycl.ops.operand import Operand
from lowp_sycl.quant import coding, ggml, given, search
from lowp_sycl.quant.formats import VALUE_TYPES, Format, lookup
from lowp_sycl.quant.layout import Layout, checked_layout
from lowp_sycl.quant.quantized import Quantized, allocate, read, site_with
from lowp_sycl.quant.scheme import SCALE_MODES, Scheme, Stored, scheme_of
from lowp_sycl.runtime.context import Context
from lowp_sycl.runtime.devices import DeviceLike


def _check_options(
    fmt: Format, symmetric: Any, scale: Any, zero_point: Any, scale_mode: Any
) -> None:
    if not fmt.writable:
        raise LowpValueError(f"format: {fmt.name} can be dequantized but not written")
    if not isinstance(symmetric, int | np.bool_):
        raise LowpTypeError(f"symmetric must be True or False, not {symmetric!r}")
    if scale_mode is not None and fmt.family != "mx":
        raise LowpValueError(f"scale_mode is for the MX formats, not {fmt.name}; leave it out")
    if scale_mode is not None and str(scale_mode) not in SCALE_MODES:
        raise LowpValueError(f"scale_mode: {scale_mode!r} is not one of {', '.join(SCALE_MODES)}")
    if fmt.family != "scaled":
        for name, value in ("scale", scale), ("zero_point", zero_point):
            if value is not None:
                raise LowpValueError(f"{name}: {fmt.name} computes its own scales; leave it out")
    if not symmetric and (fmt.family != "scaled" or fmt.element is None or fmt.element.is_float):
        raise LowpValueError(
            f"symmetric=False is for the scaled integer formats, not {fmt.name}; leave it out"
        )
    if zero_point is not None and scale is None:
        raise LowpValueError("zero_point needs a scale; to compute both, pass symmetric=False")


def _check_finite(context: Context, scheme: Scheme, x: Operand) -> None:
    """NaN or infinity makes a scale NaN, so `x` is read again only to name the place."""
    if search.first_bad_scale(context, scheme.tensor_scale or scheme.scale) is None:
        return
    place = search.first_non_finite(context, x)
    assert place is not None
    raise LowpValueError(
        f"{search.describe(context, 'x', x, place)}, so no scale can be computed from it; replace "
        "it, or pass check=False to get a NaN scale"
    )


def quantize(
    x: ArrayLike,
    format: str,
    *,
    axis: int | None = None,
    block_size: int | None = None,
    symmetric: bool = True,
    scale: Any = None,
    zero_point: Any = None,
    scale_mode: str | None = None,
    check: bool = True,
    out: Quantized | None = None,
    device: DeviceLike = None,
) -> Quantized:
    """`x`, which is float32, float16 or bfloat16, in a scaled, MX, nvfp4 or ggml format.

    A scaled format has one scale, one for each index along `axis`, or one for each `block_size`
    elements along `axis`. They come from the data unless `scale` is given. `scale_mode` is how an
    MX format rounds its scales: "floor" (the default), "ceil", "even" or "rceil".

    `check` waits for the device and raises if a scale, or what it is computed from, is unusable.
    """
    fmt = lookup(format)
    _check_options(fmt, symmetric, scale, zero_point, scale_mode)
    if not isinstance(out, Quantized | None):
        raise LowpTypeError(f"out must be an lp.Quantized, not {type(out).__name__}")
    if isinstance(x, Quantized):
        raise LowpTypeError(f"x is already {x.format}; pass lp.dequantize(x)")
    site = site_with(device, x=x, scale=scale, zero_point=zero_point, out=out)
    source = site.read("x")
    if source.dtype not in VALUE_TYPES:
        raise LowpTypeError(
            f"x must be float32, float16 or bfloat16, not {source.dtype}; convert it with lp.cast"
        )
    context = site.context
    context.element(source.dtype)
    layout = checked_layout(fmt, source.shape, axis, block_size)
    if out is not None and out.scale is not None and out.scale.shape == source.shape:
        # The site lets `out.scale` be an input itself, but that is meant for `scale`.
        pair = Site(context.queue, x=x, out=out.scale)
        pair.read("x")
        pair.output(source.shape, dtype_of(out.scale, "out"), "out", in_place=False)
    if fmt.family == "ggml":
        stored, result = allocate(site, layout, False, out)
        if layout.size:
            ggml.quantize(context, ggml.FORMATS[fmt.name], source, stored["data"], check)
    elif scale is not None:
        supplied = given.scales(site, layout, scale, zero_point, check)
        stored, result = allocate(site, layout, "zero_point" in supplied, out)
        for field, operand in supplied.items():
            rows.copy(context, stored[field], operand)
        coding.encode(context, layout, scheme_of(layout, stored), stored["data"], source)
    else:
        centred = not symmetric or layout.element.kind == Kind.unsigned_int
        stored, result = allocate(site, layout, centred, out)
        scheme = scheme_of(layout, stored, bool(symmetric), scale_mode or "floor")
        coding.choose_tensor_scale(context, scheme, source)
        coding.quantize(context, layout, scheme, stored["data"], source)
        if check and fmt.family != "mx":
            _check_finite(context, scheme, source)
    site.finish()
    return result


def nvfp4_part(x: ArrayLike, peak: float, device: DeviceLike) -> Quantized:
    """The finite `x` in nvfp4, as part of a tensor whose largest magnitude is `peak`."""
    site = Site(device, x=x, peak=np.array([peak], np.float32))
    source = site.read("x")
    layout = checked_layout(lookup("nvfp4"), source.shape)
    stored, result = allocate(site, layout, False)
    scheme = scheme_of(layout, stored)
    coding.choose_tensor_scale(site.context, scheme, site.read("peak"))
    coding.quantize(site.context, layout, scheme, stored["data"], source)
    site.finish()
    return result


def decode(context: Context, layout: Layout, stored: Stored, out: Operand, first: int = 0) -> None:
    """Fill `out` with the values from C-order index `first` on: whole blocks, for ggml."""
    if layout.format.family != "ggml":
        coding.decode(context, layout, scheme_of(layout, stored), stored["data"], out, first)
    elif out.size:
        shape = *out.shape[:-1], layout.data_bytes(out.shape[-1])
        data = stored["data"].view(shape, None, layout.data_bytes(first))
        ggml.dequantize(context, ggml.FORMATS[layout.format.name], data, out)


def dequantize(
    q: Quantized, dtype: DTypeLike = "float32", *, out: ArrayLike = None, device: DeviceLike = None
) -> ArrayLike:
    """The values of `q` in float32, float16 or bfloat16, rounded once."""
    if not isinstance(q, Quantized):
        raise LowpTypeError(
            f"q must be an lp.Quantized, not {type(q).__name__}; make one with lp.quantize, "
            "Quantized.from_codes or Quantized.from_bytes"
        )
    target = resolve(dtype)
    if target not in VALUE_TYPES:
        raise LowpTypeError(
            f"dtype must be float32, float16 or bfloat16, not {target}; lp.cast goes on from there"
        )
    if isinstance(out, Quantized):
        raise LowpTypeError("out must be a NumPy, dpnp or lp.Array array, not Quantized")
    site = site_with(device, q=q, out=out)
    site.context.element(target)
    stored = read(site, "q", q)
    values, result = site.output(q.shape, target, "out", in_place=False)
    decode(site.context, q._layout, stored, values)
    site.finish()
    return result
