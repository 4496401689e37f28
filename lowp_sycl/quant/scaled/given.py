"""Checks the codes, scales and zero points that a caller supplies, and brings them into form.

Each function replaces an input of the call. Scales and zero points on the host are copied to the
device, not borrowed, so that the call need not wait.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from lowp_sycl.array.call import Call
from lowp_sycl.array.kinds import storage_of
from lowp_sycl.array.storage import OnDevice, OnHost, Storage, moved, reshaped
from lowp_sycl.dtypes.formats import BOOL, UINT8, VALUE_TYPES, DType
from lowp_sycl.dtypes.limits import limits_of
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.ops.cast import converted
from lowp_sycl.ops.operand import Operand, Shape
from lowp_sycl.quant import faults
from lowp_sycl.quant.format import Format, Layout
from lowp_sycl.runtime.context import Context


def _on_device(call: Call, name: str) -> Operand:
    return moved(call.storage(name), call.context).operand


def _fitted(x: Operand, name: str, shape: Shape, layout: Layout) -> Operand:
    """`x` in `shape`. One number serves every scale, and axes of length 1 do not matter."""
    if x.size == 1:
        return x.view((), ()).broadcast_to(shape)
    if x.shape == shape:
        return x
    if shape and layout.block_size is None and layout.axis is not None:
        kept = tuple(n if k == layout.axis else 1 for k, n in enumerate(layout.shape))
        if x.shape == kept:
            return x.view(shape, (x.strides[layout.axis],))
    hint = "; pass the axis that it runs along" if name != "tensor_scale" and not shape else ""
    raise LowpValueError(f"{name} has shape {x.shape}, but {layout} takes {shape}{hint}")


def _require(context: Context, x: Operand, name: str, allowed: faults.CodeRange, rule: str) -> None:
    if (index := faults.first_outside(context, x, allowed)) is not None:
        raise LowpValueError(f"{faults.describe(context, name, x, index)}, {rule}")


def _narrow_floats(context: Context, x: Operand, name: str, dtype: DType, owner: str) -> Operand:
    """`x`, which has the type `dtype` or holds its bit patterns as uint8."""
    if x.dtype is UINT8 and dtype.width < 8:
        rule = f"but a bit pattern of {dtype} has {dtype.width} bits; give each code its own byte"
        _require(context, x, name, (-1, 0, (1 << dtype.width) - 1), rule)
    if x.dtype in (dtype, UINT8):
        return x.viewed_as(dtype)
    remedy = f'round values with lp.cast({name}, "{dtype}")'
    if not x.dtype.is_float:
        function = "bitcast" if x.dtype.width == 8 else "cast"
        remedy = f'if it holds bit patterns, pass lp.{function}({name}, "uint8")'
    raise LowpTypeError(
        f"{name} has dtype {x.dtype}, but {owner} takes {dtype}, or its bits as uint8; {remedy}"
    )


def _integers(context: Context, x: Operand, name: str, dtype: DType, check: bool) -> Operand:
    """`x`, which may have any integer type of a byte or more, in `dtype`."""
    if x.dtype is dtype:
        return x
    if x.dtype.is_float or x.dtype.width < 8:
        raise LowpTypeError(
            f"{name} has dtype {x.dtype}, but the format's codes are {dtype}; convert its values "
            f'with lp.cast({name}, "{dtype}")'
        )
    if check:
        own, other = limits_of(x.dtype), limits_of(dtype)
        allowed = -1, int(max(own.lowest, other.lowest)), int(min(own.max, other.max))
        rule = f"outside the range of {dtype}, {other.lowest} to {other.max}"
        if x.dtype.width == dtype.width:
            rule += f'; if it holds bit patterns, pass lp.bitcast({name}, "{dtype}")'
        _require(context, x, name, allowed, rule)
    return converted(context, x, dtype)


def codes(call: Call, fmt: Format, element: DType) -> None:
    x = call.operand("codes")
    if element.is_float:
        call.replace("codes", _narrow_floats(call.context, x, "codes", element, fmt.name))
    else:
        call.replace("codes", _integers(call.context, x, "codes", element, check=True))


def as_array(data: Any) -> Any:
    return np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data


def sized_data(call: Call, layout: Layout) -> Storage:
    """The input "data", once it is known to hold as many bytes as the layout takes."""
    storage, needed = call.storage("data"), math.prod(layout.data_shape)
    if storage.dtype is not UINT8:
        raise LowpTypeError(f"data must be bytes or uint8, not {storage.dtype}")
    if math.prod(storage.shape) != needed:
        by_rows = len(layout.data_shape) == len(layout.shape)
        raise LowpValueError(
            f"data has {math.prod(storage.shape)} bytes, but {layout.format.name} of shape "
            f"{layout.shape} takes {needed}"
            + (f" ({layout.data_shape[-1]} for each row)" if by_rows else "")
        )
    return storage


def packed(call: Call, layout: Layout) -> Storage:
    """The input "data" as a Quantized holds it, copied only if need be. It may be flat, or have
    its rows cut into further axes."""
    storage, rows = sized_data(call, layout), layout.data_shape[:-1]
    if len(storage.shape) > 1 and storage.shape[: len(rows)] != rows:
        raise LowpValueError(
            f"data has shape {storage.shape}, but {layout} takes {layout.data_shape}; pass it flat "
            "if its bytes are in that order"
        )
    if not call.adapter.on_host:
        storage = moved(storage, call.context)
    storage = reshaped(storage, layout.data_shape)
    # Codes of 16 bits are read whole, so they cannot start at an odd address.
    if layout.format.data_bits(1) == 16:
        if isinstance(storage, OnDevice):
            return storage.dense() if storage.operand.address % 2 else storage
        if storage.array.ctypes.data % 2:
            return OnHost(storage.array.copy(), UINT8)
    return storage


def scale(call: Call, name: str, layout: Layout, check: bool, divides: bool) -> None:
    """The input "scale" or "tensor_scale". One that `divides` values must be positive.

    Otherwise it may be negative, as half of ONNX Runtime's int4 scales are, and one of several may
    be zero, for a block of zeros.
    """
    context, x = call.context, _on_device(call, name)
    shape, dtype = layout.format.arrays(layout)[name]
    if dtype not in VALUE_TYPES:
        result = _narrow_floats(context, x, name, dtype, layout.format.name)
    elif x.dtype is BOOL:
        raise LowpTypeError(f"{name} must hold numbers, not bool")
    else:
        result = converted(context, x, dtype)
        if divides:
            allowed, rule = faults.finite_and_positive(dtype), "positive and finite"
        elif x.size == 1:
            allowed, rule = faults.finite_and_not_zero(dtype), "other than zero, and finite"
        else:
            allowed, rule = faults.finite(dtype), "finite"
        if check and (index := faults.first_outside(context, result, allowed)) is not None:
            found = faults.describe(context, name, x, index)
            raise LowpValueError(f"{found}, but a scale must be {rule} in {dtype}")
    call.replace(name, _fitted(result, name, shape, layout))


def nan_fault(context: Context, x: Operand) -> Exception:
    """The error for values that were found to hold NaN under a given scale."""
    if (index := faults.first_outside(context, x, faults.not_nan(x.dtype))) is None:
        return faults.unsound(context)
    return LowpValueError(
        f"{faults.describe(context, 'x', x, index)}, which cannot be quantized; replace it, or "
        "pass check=False to get the code that ONNX gives it"
    )


def usable_zero_point(fmt: Format, value: Any) -> Any:
    """`value`, or None if there is nothing to store."""
    if value is None or "zero_point" in fmt.takes:
        return value
    # ONNX files give a float format a zero point of 0, only to name its type.
    storage = storage_of(value, "zero_point")
    if not isinstance(storage, OnHost) or np.any(storage.array != 0):
        raise LowpValueError(f"zero_point: {fmt.name} is symmetric; leave it out")
    return None


def scale_arguments(fmt: Format, scale: Any, zero_point: Any, tensor_scale: Any) -> dict[str, Any]:
    """The inputs of a call that assembles a Quantized, other than its codes."""
    if tensor_scale is not None and "tensor_scale" not in fmt.takes:
        raise LowpValueError(f"tensor_scale is for nvfp4, not {fmt.name}; leave it out")
    if scale is None:
        raise LowpTypeError(f"scale is None, but {fmt.name} needs one")
    inputs = {"scale": scale}
    if "tensor_scale" in fmt.takes:
        inputs["tensor_scale"] = 1.0 if tensor_scale is None else tensor_scale
    if (zero_point := usable_zero_point(fmt, zero_point)) is not None:
        inputs["zero_point"] = zero_point
    return inputs


def scales(call: Call, names: Iterable[str], layout: Layout) -> None:
    """The inputs that `scale_arguments` named."""
    for name in names:
        if name == "zero_point":
            zero_point(call, layout, check=True)
        else:
            scale(call, name, layout, check=True, divides=False)


def zero_point(call: Call, layout: Layout, check: bool) -> None:
    shape, dtype = layout.format.arrays(layout, zero_point=True)["zero_point"]
    storage, x = call.storage("zero_point"), _on_device(call, "zero_point")
    # Values on the host can be looked at without a wait, so even check=False refuses them.
    if not check and isinstance(storage, OnHost) and x.size and not x.dtype.is_float:
        limits = limits_of(dtype)
        check = int(storage.array.min()) < limits.lowest or int(storage.array.max()) > limits.max
    x = _integers(call.context, x, "zero_point", dtype, check)
    call.replace("zero_point", _fitted(x, "zero_point", shape, layout))
