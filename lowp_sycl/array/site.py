"""The one adapter between users' arrays and Operands."""

from __future__ import annotations

import math
from typing import Any

import dpctl
import dpnp
import numpy as np
import numpy.typing as npt

from lowp_sycl.array import overlap, usm
from lowp_sycl.array.array import Array
from lowp_sycl.dtypes.formats import BY_NUMPY, DType, resolve
from lowp_sycl.errors import LowpMemoryError, LowpTypeError, LowpValueError
from lowp_sycl.ops.operand import Operand, Shape, download, new_operand, upload
from lowp_sycl.runtime import recycling
from lowp_sycl.runtime.context import Context, context_of
from lowp_sycl.runtime.devices import DeviceLike, queue_for

ArrayLike = Any
"""A NumPy, dpnp or lp.Array array."""

#: The kinds of array. With mixed kinds, the largest is that of the result.
NUMPY, DPNP, ARRAY = range(3)


def device_array(x: ArrayLike) -> Any:
    """The usm_ndarray behind `x`, or None if `x` is on the host."""
    if isinstance(x, dpnp.ndarray):
        return x.get_array()
    if isinstance(x, Array):
        return x.bits.get_array()
    return x if isinstance(x, usm.usm_ndarray) else None


def host_array(x: ArrayLike, name: str) -> npt.NDArray[Any]:
    """`x` as an aligned NumPy array in native byte order."""
    if isinstance(x, np.ma.MaskedArray):
        raise LowpTypeError(f"{name} is a masked array, whose mask would be lost; pass .filled()")
    try:
        host = np.asarray(x)
    except (TypeError, ValueError) as error:
        raise LowpTypeError(f"{name}: {type(x).__name__} is not an array ({error})") from error
    if host.dtype == object:
        raise LowpTypeError(
            f"{name} must be a NumPy, dpnp or lp.Array array, not {type(x).__name__}"
        )
    if not (host.dtype.isnative and host.flags.aligned):
        host = host.astype(host.dtype.newbyteorder("="))
    return host


def dtype_of(x: ArrayLike, name: str) -> DType:
    """The DType of an array of any kind."""
    dtype = (x if device_array(x) is not None else host_array(x, name)).dtype
    return BY_NUMPY.get(dtype) or resolve(dtype, name)


class Site:
    """Where one call runs, and which kind of array it returns.

    site = Site(device, x=x, out=out)      # every array of the call, by argument name
    source = site.read("x")
    target, result = site.output(shape, dtype, "out")
    ...launch kernels on site.context...
    site.finish()
    """

    __slots__ = ("_arrays", "_borrowed", "_read", "_staged", "_usm_type", "context", "kind")

    def __init__(self, device: DeviceLike, /, **arrays: ArrayLike) -> None:
        self._arrays = arrays
        self._read: list[tuple[str, Any]] = []
        self._staged: list[tuple[Operand, npt.NDArray[Any]]] = []
        self._borrowed = False
        self._usm_type = "device"
        self.kind = NUMPY
        queue, first = None, ""
        for name, x in arrays.items():
            array = device_array(x)
            if array is None:
                continue
            self.kind = max(self.kind, ARRAY if isinstance(x, Array) else DPNP)
            if queue is None:
                queue, first, self._usm_type = array.sycl_queue, name, array.usm_type
            elif array.sycl_queue != queue:
                raise LowpValueError(
                    f"{name} and {first} are on different queues; move one with "
                    f"lp.asarray({name}, device={first}.device)"
                )
        if queue is None:
            queue = queue_for(device)
        elif device is not None and not _is_at(queue, device):
            raise LowpValueError(
                f"device= is for host input, and {first} is on another queue; move it with "
                f"lp.asarray({first}, device=device)"
            )
        self.context: Context = context_of(queue)

    def read(self, name: str) -> Operand:
        """The argument `name`, for a kernel to read."""
        x = self._arrays[name]
        array = device_array(x)
        if array is not None:
            operand = usm.to_operand(array, BY_NUMPY.get(x.dtype) or resolve(x.dtype, name))
            self._read.append((name, operand))
            return operand
        host = host_array(x, name)
        dtype = BY_NUMPY.get(host.dtype) or resolve(host.dtype, name)
        self._read.append((name, host))
        if self.context.caps.shares_host_memory:
            return self._borrow(host, dtype)
        return upload(self.context, host)

    def output(
        self, shape: Shape, dtype: DType, name: str | None = None, in_place: bool = True
    ) -> tuple[Operand, ArrayLike]:
        """The operand to write, and the array to return once `finish` has been called.

        That is the argument `name`, checked against all that has been read, or a new dense array
        if there is no such argument or it is None. `in_place` lets it be an input itself.
        """
        out = self._arrays.get(name) if name else None
        if out is None:
            return self._new(shape, dtype)
        array = device_array(out)
        if array is None and not isinstance(out, np.ndarray):
            raise LowpTypeError(
                f"{name} must be a NumPy, dpnp or lp.Array array, not {type(out).__name__}"
            )
        if array is None and isinstance(out, np.ma.MaskedArray):
            raise LowpTypeError(f"{name} is a masked array, whose mask would be stale; pass .data")
        if out.dtype != dtype.numpy:
            raise LowpTypeError(f"{name} has dtype {out.dtype}, but the result is {dtype}")
        if out.shape != shape:
            raise LowpValueError(f"{name} has shape {out.shape}, but the result has {shape}")
        if not (out.flags.writeable if array is None else array.flags.writable):
            raise LowpValueError(f"{name} is read-only; pass a writable array")
        if array is None:
            self._check_overlap(out, out.flags.forc, in_place)
            return self._host_output(out, dtype), out
        operand = usm.to_operand(array, dtype)
        self._check_overlap(operand, array.flags.forc, in_place)
        return operand, out

    def finish(self) -> None:
        """Complete the host's part: NumPy arrays are the caller's again on return."""
        for operand, host in self._staged:
            download(self.context, operand, host)
        if self._borrowed:
            self.context.wait()

    def _new(self, shape: Shape, dtype: DType) -> tuple[Operand, ArrayLike]:
        if self.kind == NUMPY:
            try:
                host = recycling.empty_host(shape, dtype.numpy, math.prod(shape) * dtype.itemsize)
            except (MemoryError, ValueError) as error:
                raise LowpMemoryError(f"no room for a {dtype} result of shape {shape}") from error
            return self._host_output(host, dtype), host
        operand = new_operand(self.context, shape, dtype, self._usm_type)
        if self.kind == DPNP and usm.dpnp_holds(dtype, self.context.caps):
            return operand, usm.to_dpnp(operand, dtype.numpy)
        return operand, Array(usm.to_dpnp(operand, dtype.bits), dtype)

    def _host_output(self, host: npt.NDArray[Any], dtype: DType) -> Operand:
        if self.context.caps.shares_host_memory and host.flags.aligned:
            return self._borrow(host, dtype)
        operand = new_operand(self.context, host.shape, dtype)
        self._staged.append((operand, host))
        return operand

    def _borrow(self, host: npt.NDArray[Any], dtype: DType) -> Operand:
        self._borrowed = True
        offset = host.ctypes.data - self.context.anchor_address
        strides = tuple([stride // dtype.itemsize for stride in host.strides])
        return Operand(self.context.anchor, offset, host.shape, strides, dtype, host)

    def _check_overlap(self, out: Any, contiguous: bool, in_place: bool) -> None:
        if not contiguous:
            overlap.check_distinct_elements(_layout(out))
        for name, x in self._read:
            if not overlap.in_separate_allocations(out, x):
                overlap.check_apart(_layout(out), _layout(x), name, in_place)


def _layout(x: Operand | npt.NDArray[Any]) -> overlap.Layout:
    return overlap.layout_of(x) if isinstance(x, Operand) else x


def _is_at(queue: dpctl.SyclQueue, device: DeviceLike) -> bool:
    """Whether `queue` is the queue that `device` names, or is on the device that it names."""
    wanted = queue_for(device)
    if isinstance(getattr(device, "sycl_queue", device), dpctl.SyclQueue):
        return bool(wanted == queue)
    return bool(wanted.sycl_device == queue.sycl_device)
