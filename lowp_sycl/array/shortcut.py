"""The commonest call, a one-input op on dense device arrays, with its launch prepared once.

For a small array the general path's Python costs more than the launch. Whatever is unusual or wrong
is left to that path, which names it.
"""

from __future__ import annotations

from ctypes import c_int64
from typing import Any

import dpnp

from lowp_sycl.array import usm
from lowp_sycl.array.array import Array
from lowp_sycl.dtypes.formats import BY_NUMPY, DType
from lowp_sycl.ops.elementwise import unary_kernel
from lowp_sycl.ops.geometry import extent, gpu_lanes, item_count
from lowp_sycl.ops.operand import Operand
from lowp_sycl.ops.table import Op
from lowp_sycl.runtime.context import Context, Launch, context_of

KINDS = (dpnp.ndarray, Array)
_LARGEST = 1 << 18
#: From this many elements into an allocation on, a GPU's 32-bit offsets may not reach.
_FAR = 1 << 29
_MOST_PREPARED = 1024
_wrap = dpnp.ndarray._create_from_usm_ndarray


def _prepare(context: Context, op: Op, dtype: DType, size: int) -> Launch:
    stem, arguments = unary_kernel(context, op, dtype, ())
    items = item_count(context, 1, size, gpu_lanes(dtype.itemsize))
    blank = Operand(None, 0, (), (), dtype)
    rows = extent(1, size), blank, 0, blank, 0
    return context.prepare(f"{stem}_{context.shape}", items, *rows, *arguments)


def unary(op: Op, x: Any, out: Any) -> Any:
    """The result, or None if the general path must run. `x` is of one of KINDS."""
    is_array = type(x) is Array
    source = (x.bits if is_array else x).get_array()
    size, dtype = source.size, BY_NUMPY.get(x.dtype)
    if not (0 < size <= _LARGEST and dtype and dtype.computes and source.flags.c_contiguous):
        return None
    queue = source.sycl_queue
    context = context_of(queue)
    launch = context.prepared.get((op.code, dtype, size))
    if launch is None:
        if len(context.prepared) >= _MOST_PREPARED:
            context.prepared.clear()
        launch = context.prepared[op.code, dtype, size] = _prepare(context, op, dtype, size)

    if out is None:
        memory = context.allocate(source.nbytes, source.usm_type)
        target = usm.usm_ndarray(source.shape, source.dtype, buffer=memory)
        out = Array(_wrap(target), dtype) if is_array else _wrap(target)
    elif type(out) is type(x):
        target = (out.bits if is_array else out).get_array()
        flags, distance = target.flags, abs(target._pointer - source._pointer)
        if not (
            flags.c_contiguous
            and flags.writable
            and out.dtype == dtype.numpy
            and target.shape == source.shape
            and target.sycl_queue == queue
            and not 0 < distance < size * dtype.itemsize
        ):
            return None
    else:
        return None

    kernel, blank, items, group = launch
    values = blank.copy()
    for place, array in ((1, target), (4, source)):
        offset = array._element_offset
        values[place] = array.usm_data
        if offset:
            if offset >= _FAR:
                return None
            values[place + 1] = c_int64(offset * dtype.itemsize)
    context.submit((kernel, values, items, group), values)
    return out
