"""Codes, scales and zero points that the caller supplies.

Those on the host are copied to the device, not borrowed, so that the call need not wait.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from lowp_sycl.array.site import Site, device_array, host_array
from lowp_sycl.dtypes.formats import BOOL, FLOAT32, UINT8, DType, resolve
from lowp_sycl.dtypes.limits import limits_of
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.ops import cast
from lowp_sycl.ops.operand import Operand, Shape, new_operand, upload
from lowp_sycl.quant import search
from lowp_sycl.quant.layout import Layout
from lowp_sycl.quant.scheme import Stored
from lowp_sycl.runtime.context import Context


def _read(site: Site, name: str, value: Any) -> Operand:
    if device_array(value) is not None:
        return site.read(name)
    host = host_array(value, name)
    resolve(host.dtype, name)
    return upload(site.context, host)


def _converted(context: Context, x: Operand, dtype: DType) -> Operand:
    if x.dtype is dtype:
        return x
    result = new_operand(context, x.shape, dtype)
    cast.convert(context, result, x)
    return result


def _fitted(x: Operand, name: str, shape: Shape, layout: Layout) -> Operand:
    """`x` in `shape`. One number serves every scale, and axes of length 1 do not matter."""
    if x.size == 1:
        return x.view((), ()).broadcast_to(shape)
    if x.shape == shape:
        return x
    if layout.block_size is None and layout.axis is not None:
        kept = tuple(n if k == layout.axis else 1 for k, n in enumerate(layout.shape))
        if x.shape == kept:
            return x.view(shape, (x.strides[layout.axis],))
    hint = "; pass the axis that it runs along" if layout.axis is None else ""
    raise LowpValueError(f"{name} has shape {x.shape}, but {layout} takes {shape}{hint}")


def as_codes(context: Context, x: Operand, name: str, element: DType, check: bool) -> Operand:
    """`x` in the element's type. Integers may come in any integer type that is a byte or wider."""
    if x.dtype is element:
        return x
    if element.is_float or x.dtype.is_float or x.dtype.width < 8:
        raise LowpTypeError(
            f"{name} has dtype {x.dtype}, but the format's codes are {element}; convert values "
            "with lp.cast, or bit patterns with lp.bitcast"
        )
    if check and (place := search.first_out_of_range(context, x, element)) is not None:
        limits = limits_of(element)
        raise LowpValueError(
            f"{search.describe(context, name, x, place)}, outside the range of {element}, "
            f"{limits.lowest} to {limits.max}"
        )
    return _converted(context, x, element)


def _float_scale(context: Context, x: Operand, name: str, check: bool) -> Operand:
    if x.dtype is BOOL:
        raise LowpTypeError(f"{name} must hold numbers, not bool")
    scale = _converted(context, x, FLOAT32)
    if check and (place := search.first_bad_scale(context, scale)) is not None:
        raise LowpValueError(
            f"{search.describe(context, name, x, place)}, but a scale must be positive and "
            "finite in float32"
        )
    return scale


def _scale(site: Site, value: Any, layout: Layout, check: bool) -> Operand:
    if value is None:
        raise LowpTypeError(f"scale is None, but {layout.format.name} needs one")
    x, dtype = _read(site, "scale", value), layout.format.scale_type
    if dtype is FLOAT32:
        x = _float_scale(site.context, x, "scale", check)
    elif dtype is not None and x.dtype in (dtype, UINT8):
        x = x.viewed_as(dtype)
    else:
        raise LowpTypeError(
            f"scale has dtype {x.dtype}, but {layout.format.name} takes {dtype}, or its bits as "
            "uint8; convert it with lp.cast"
        )
    return _fitted(x, "scale", layout.scale_shape, layout)


def tensor_scale(site: Site, value: Any) -> Operand:
    x = _read(site, "tensor_scale", value)
    if x.size != 1:
        raise LowpValueError(f"tensor_scale must be one number, not an array of shape {x.shape}")
    return _float_scale(site.context, x.view((), ()), "tensor_scale", check=True)


def _zero_point(site: Site, value: Any, layout: Layout, check: bool) -> Operand | None:
    """None if there is none to store."""
    if value is None:
        return None
    if layout.format.family == "scaled" and not layout.element.is_float:
        x = _read(site, "zero_point", value)
        # Values on the host can be looked at without a wait, so even check=False refuses them.
        if not check and device_array(value) is None and x.size and not x.dtype.is_float:
            host, limits = np.asarray(value), limits_of(layout.element)
            check = int(host.min()) < limits.lowest or int(host.max()) > limits.max
        x = as_codes(site.context, x, "zero_point", layout.element, check)
        return _fitted(x, "zero_point", layout.scale_shape, layout)
    # ONNX files give a float format a zero point of 0, only to name its type.
    if device_array(value) is not None or np.any(host_array(value, "zero_point") != 0):
        raise LowpValueError(f"zero_point: {layout.format.name} is symmetric; leave it out")
    return None


def scales(site: Site, layout: Layout, scale: Any, zero_point: Any, check: bool) -> Stored:
    """The scale, and the zero point if there is one, as views in the layout's shape."""
    supplied = {"scale": _scale(site, scale, layout, check)}
    if (codes := _zero_point(site, zero_point, layout, check)) is not None:
        supplied["zero_point"] = codes
    return supplied
