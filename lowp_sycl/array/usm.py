"""dpnp arrays as Operands and back, in the same way on both oneAPI generations."""

from __future__ import annotations

import importlib
from typing import Any

import dpnp

from lowp_sycl.dtypes.formats import FLOAT16, FLOAT64, DType
from lowp_sycl.ops.operand import Operand
from lowp_sycl.runtime.devices import Capabilities

# dpnp 0.20 took this class over from dpctl.
usm_ndarray: Any = importlib.import_module(
    "dpnp.tensor" if hasattr(dpnp, "tensor") else "dpctl.tensor"
).usm_ndarray

_ALWAYS_HELD = {"float32", "bool", *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64))}


def dpnp_holds(dtype: DType, caps: Capabilities) -> bool:
    if dtype is FLOAT16:
        return caps.fp16
    return caps.fp64 if dtype is FLOAT64 else dtype.name in _ALWAYS_HELD


def to_operand(array: Any, dtype: DType) -> Operand:
    """`array` is a usm_ndarray: unlike dpnp's, its strides are in elements in every version."""
    offset = array._element_offset * dtype.itemsize
    return Operand(array.usm_data, offset, array.shape, array.strides, dtype)


def to_dpnp(x: Operand, numpy_dtype: Any, writable: bool = True) -> Any:
    """A dpnp view of `x`. (dpnp's own `view` loses the offset of a slice.)"""
    offset = x.offset // x.dtype.itemsize
    if x.size == 0:
        view = usm_ndarray(x.shape, numpy_dtype, buffer=x.memory)
    else:
        view = usm_ndarray(x.shape, numpy_dtype, strides=x.strides, buffer=x.memory, offset=offset)
    if not writable:
        view.flags.writable = False
    return dpnp.ndarray._create_from_usm_ndarray(view)
