"""Where an array's elements are, whatever its kind: in host memory, or in a device's."""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import Any

import dpctl
import numpy as np
import numpy.typing as npt

from lowp_sycl.dtypes.formats import DType
from lowp_sycl.ops import staging
from lowp_sycl.ops.operand import Operand, Shape, download, refuse_if_recording, upload
from lowp_sycl.ops.plan import run
from lowp_sycl.runtime import interop
from lowp_sycl.runtime.context import Context, context_of
from lowp_sycl.runtime.interop import dpnp


class OnHost:
    """A NumPy view of the elements."""

    __slots__ = ("array", "dtype", "shape")
    queue = None
    #: Its first address and the one past its last, if it is known to be dense without a look.
    extent: tuple[int, int] | None = None

    def __init__(self, array: npt.NDArray[Any], dtype: DType) -> None:
        self.array, self.dtype, self.shape = array, dtype, array.shape

    @property
    def writable(self) -> bool:
        return self.array.flags.writeable

    def viewed_as(self, dtype: DType) -> OnHost:
        return OnHost(self.array.view(dtype.numpy), dtype)

    def to_numpy(self) -> npt.NDArray[Any]:
        return self.array

    def borrowed(self, context: Context) -> Operand | None:
        """The same memory as an Operand, if the device's kernels can reach it."""
        array, anchor = self.array, context.shared.anchor
        if not (context.caps.shares_host_memory and array.flags.aligned):
            return None
        offset = array.__array_interface__["data"][0] - interop.address_of(anchor)
        strides = tuple([stride // self.dtype.itemsize for stride in array.strides])
        return Operand(anchor, offset, array.shape, strides, self.dtype, array)


class OnDevice:
    """An Operand in USM memory."""

    __slots__ = ("dtype", "operand", "queue", "shape", "writable")

    def __init__(self, operand: Operand, queue: dpctl.SyclQueue, writable: bool = True) -> None:
        self.operand, self.queue, self.writable = operand, queue, writable
        self.dtype, self.shape = operand.dtype, operand.shape

    @classmethod
    def of(cls, array: Any, dtype: DType) -> OnDevice:
        """`array` is a usm_ndarray."""
        offset = interop.element_offset(array) * dtype.itemsize
        operand = Operand(array.usm_data, offset, array.shape, array.strides, dtype)
        return cls(operand, array.sycl_queue, array.flags.writable)

    def viewed_as(self, dtype: DType) -> OnDevice:
        return OnDevice(self.operand.viewed_as(dtype), self.queue, self.writable)

    def dense(self) -> OnDevice:
        """A dense copy, at the start of its allocation."""
        copy = run(context_of(self.queue), staging.plan_copy, x=self.operand)[1]["out"]
        return OnDevice(copy, self.queue)

    def to_numpy(self) -> npt.NDArray[Any]:
        """A copy. It waits for the device."""
        whole = self.operand.is_dense and not self.operand.offset
        host: npt.NDArray[Any] = download(
            context_of(self.queue), (self if whole else self.dense()).operand
        )
        return host

    def addresses(self) -> npt.NDArray[Any]:
        """A NumPy array of bits at the same addresses, which only some devices let it read."""
        x = self.operand
        interface = {
            "version": 3,
            "data": (x.address, not self.writable),
            "typestr": x.dtype.bits.str,
            "shape": x.shape,
            "strides": tuple(stride * x.dtype.itemsize for stride in x.strides),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=x))

    def host_view(self) -> OnHost | None:
        """The same memory, if the host can reach it. It does not wait for the device."""
        if not context_of(self.queue).caps.shares_host_memory:
            return None
        return OnHost(self.addresses().view(self.dtype.numpy), self.dtype)

    def to_dpnp(self, numpy_dtype: np.dtype[Any]) -> Any:
        """A view. (dpnp's own `view` loses the offset of a slice.)"""
        context_of(self.queue).start_dpnp()
        x = self.operand
        if 0 in x.shape:
            view = dpnp.usm_ndarray(x.shape, numpy_dtype, buffer=x.memory)
        else:
            offset = x.offset // x.dtype.itemsize
            view = dpnp.usm_ndarray(x.shape, numpy_dtype, x.strides, x.memory, offset)
        if not self.writable:
            view.flags.writable = False
        return dpnp.from_usm_ndarray(view)


Storage = OnHost | OnDevice


def moved(storage: Storage, context: Context) -> OnDevice:
    """`storage` itself if it is on the context's queue, and else a copy there, made at once."""
    if isinstance(storage, OnDevice) and storage.queue == context.queue:
        return storage
    if storage.shape:
        refuse_if_recording("moving an array to a device", "do that before the block")
    return OnDevice(upload(context, storage.to_numpy()), context.queue)


def reshaped(storage: Storage, shape: Shape) -> Storage:
    """A dense view in this shape, or a copy if there is no such view."""
    if isinstance(storage, OnHost):
        return OnHost(np.ascontiguousarray(storage.array).reshape(shape), storage.dtype)
    dense = storage if storage.operand.is_dense else storage.dense()
    return OnDevice(dense.operand.view(shape), dense.queue, dense.writable)


def flat_part(storage: Storage, first: int, shape: Shape) -> Storage:
    """A view of a dense storage's elements from C-order index `first` on, in this shape."""
    if isinstance(storage, OnHost):
        flat = storage.array.reshape(-1)[first : first + math.prod(shape)]
        return OnHost(flat.reshape(shape), storage.dtype)
    return OnDevice(storage.operand.view(shape, skip=first), storage.queue, storage.writable)
