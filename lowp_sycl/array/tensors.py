"""PyTorch's tensors as a kind of array. torch is imported only to make one.

Neither NumPy nor dpnp takes bfloat16 or fp8 from torch, so tensors cross as integers of their size:
through NumPy if they are on the CPU, and through DLPack if they are on an XPU.
"""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any, NamedTuple

from lowp_sycl import _torch
from lowp_sycl._extras import require
from lowp_sycl.array.kinds import ADAPTERS, Adapter, ArrayLike, adapter_of
from lowp_sycl.array.storage import OnDevice, OnHost, Storage
from lowp_sycl.dtypes.formats import DTYPES, DType
from lowp_sycl.errors import DeviceError, LowpTypeError, LowpValueError
from lowp_sycl.ops.operand import Operand, Shape
from lowp_sycl.runtime import interop, process, recycling
from lowp_sycl.runtime.context import Context, context_of
from lowp_sycl.runtime.interop import dpnp

_INTEGERS = {size: DTYPES[f"int{8 * size}"] for size in (1, 2, 4, 8)}


class _Library(NamedTuple):
    torch: Any
    #: The types that a tensor can have, each way. torch only names its 4-bit integers.
    theirs: dict[DType, Any]
    ours: dict[Any, DType]
    #: The classes that add nothing to a tensor's memory.
    plain: tuple[type, ...]


@functools.cache
def _library() -> _Library:
    torch = require("torch")
    held = [dtype for name, dtype in DTYPES.items() if hasattr(torch, name) and dtype.width != 4]
    theirs = {dtype: getattr(torch, dtype.name) for dtype in held}
    ours = {their: our for our, their in theirs.items()}
    return _Library(torch, theirs, ours, (torch.Tensor, torch.nn.Parameter))


def _checked_dtype(x: Any, name: str) -> DType:
    """The type of `x`, if it is a tensor whose memory holds its values one by one."""
    torch, _, ours, _ = _library()
    if x.is_nested:
        raise LowpTypeError(f"{name} is a nested tensor; pass each tensor of its .unbind()")
    if x.layout is not torch.strided:
        raise LowpTypeError(f"{name} has the layout {x.layout}; pass its .to_dense()")
    if x.is_meta:
        raise LowpValueError(f"{name} is on the meta device, so it has no values; load them first")
    if not (x.is_cpu or x.is_xpu):
        raise LowpValueError(f"{name} is on {x.device}, not the CPU or an XPU; pass its .cpu()")
    if x.dtype in ours:
        return ours[x.dtype]
    if x.is_quantized:
        remedy = "pass its .dequantize()"
    elif x.is_complex():
        remedy = "pass its .real or .imag"
    else:
        remedy = "give its .view(torch.uint8) to Quantized.from_packed, if it holds packed codes"
    raise LowpTypeError(f"{name} has dtype {x.dtype}, which no kernel reads; {remedy}")


def _as_integers(x: Any, dtype: DType) -> Any:
    """A view, which is outside autograd's graph."""
    return x.view(_library().theirs[_INTEGERS[dtype.itemsize]])


class _InTensor(OnHost):
    """A plain tensor's elements. Every op of torch's, a view too, is slow beside a small call, so
    the NumPy view is made only if something asks for it."""

    __slots__ = ("_address", "_tensor", "extent")

    def __init__(self, x: Any, dtype: DType, address: int) -> None:
        self._tensor, self._address, self.dtype, self.shape = x, address, dtype, tuple(x.shape)
        self.extent = (address, address + x.nbytes) if x.is_contiguous() else None

    def __getattr__(self, name: str) -> Any:
        if name != "array":
            raise AttributeError(name)
        self.array = _as_integers(self._tensor, self.dtype).numpy().view(self.dtype.numpy)
        return self.array

    @property
    def writable(self) -> bool:
        return True

    def borrowed(self, context: Context) -> Operand | None:
        if not context.caps.shares_host_memory or self._address % self.dtype.itemsize:
            return None
        x, anchor = self._tensor, context.shared.anchor
        offset = self._address - interop.address_of(anchor)
        return Operand(anchor, offset, self.shape, x.stride(), self.dtype, x)


class TensorAdapter(Adapter):
    """A tensor on the CPU. A type that torch lacks comes as a NumPy array."""

    name, rank, on_host = "torch", 1, True
    outranks_bundles = True

    def recognises(self, array_type: type) -> bool:
        return _torch.is_tensor_type(array_type)

    def variant(self, x: ArrayLike) -> Adapter:
        return _ON_XPU if x.is_xpu else _ON_CPU

    def for_devices(self) -> Adapter:
        return _ON_XPU

    def read(self, x: ArrayLike, name: str) -> Storage:
        dtype = _checked_dtype(x, name)
        try:
            return self._storage(x.resolve_neg() if x.is_neg() else x, dtype, name)
        except (RuntimeError, ValueError) as error:
            if isinstance(error, DeviceError):
                raise
            raise LowpTypeError(
                f"{name} is a {type(x).__name__} with no memory of its own, as under torch.vmap or "
                f"in a wrapper subclass; pass a plain tensor ({error})"
            ) from error

    def _storage(self, x: Any, dtype: DType, name: str) -> Storage:
        if type(x) in _library().plain and (address := x.data_ptr()):
            return _InTensor(x, dtype, address)
        return OnHost(_as_integers(x, dtype).numpy().view(dtype.numpy), dtype)

    def write(self, x: ArrayLike, name: str) -> Storage:
        if x.is_neg():
            raise LowpValueError(
                f"{name} is a view that negates its memory, such as .conj().imag; pass a plain one"
            )
        return self.read(x, name)

    def refuse_gradient(self, x: ArrayLike, name: str) -> None:
        _torch.refuse_gradient(x, name)

    def note_write(self, x: ArrayLike) -> None:
        # A backward pass that needs the old values then fails, instead of using the new ones.
        _library().torch.autograd.graph.increment_version(x)

    def bitcast(self, x: ArrayLike, storage: Storage, dtype: DType) -> ArrayLike:
        self.refuse_gradient(x, "x")
        if x.is_neg():
            raise LowpValueError("x is a view that negates its memory; pass its .resolve_neg()")
        theirs = _library().theirs
        # torch's own view shares the version counter of `x`.
        return x.view(theirs[dtype]) if dtype in theirs else super().bitcast(x, storage, dtype)

    def new_on_host(self, shape: Shape, dtype: DType) -> tuple[ArrayLike, OnHost]:
        torch, theirs, _, _ = _library()
        if (
            dtype not in theirs
            or not 0 < math.prod(shape) * dtype.itemsize < recycling.LARGE_SIZES.start
        ):
            return super().new_on_host(shape, dtype)
        x = torch.empty(shape, dtype=theirs[dtype], device="cpu")
        return x, _InTensor(x, dtype, x.data_ptr())

    def make(self, storage: Any) -> ArrayLike:
        torch, theirs, _, _ = _library()
        dtype = storage.dtype
        if dtype not in theirs:
            return storage.array
        integers = storage.array.view(_INTEGERS[dtype.itemsize].numpy)
        return torch.from_numpy(integers).view(theirs[dtype])


class XpuTensorAdapter(TensorAdapter):
    """A tensor in a device's memory. It is an Array where torch lacks the type or the device.

    torch's streams know nothing of our queues, and its DLPack export does not wait. So reading a
    tensor waits for torch, and a call that has read one waits for its own kernels.
    """

    name, rank, on_host = "torch_xpu", 2, False
    needs_wait = True

    def _storage(self, x: Any, dtype: DType, name: str) -> Storage:
        process.enter()
        _library().torch.xpu.current_stream(x.device).synchronize()
        try:
            return OnDevice.of(dpnp.from_dlpack(_as_integers(x, dtype)).get_array(), dtype)
        except BufferError as error:
            raise DeviceError(
                f"dpnp cannot reach {name} on {x.device}; install torch and dpnp for the "
                f"same oneAPI release, or pass its .cpu() ({error})"
            ) from error

    def make(self, storage: OnDevice) -> ArrayLike:
        torch, theirs, _, _ = _library()
        x, size = storage.operand, storage.dtype.itemsize
        context_of(storage.queue).wait()
        if x.dtype in theirs and torch.xpu.is_available():
            # DLPack gets the whole allocation, since not every consumer heeds its byte offset.
            whole = Operand(x.memory, 0, (x.memory.nbytes // size,), (1,), x.dtype)
            integers = OnDevice(whole, storage.queue).to_dpnp(_INTEGERS[size].numpy)
            # torch refuses memory outside its own SYCL context, such as an OpenCL device's.
            with contextlib.suppress(RuntimeError, BufferError, dpnp.DLPackCreationError):
                flat = torch.from_dlpack(integers).view(theirs[x.dtype])
                return flat.as_strided(x.shape, x.strides, x.offset // size)
        if x.dtype in theirs and (host := storage.host_view()):
            return _ON_CPU.make(host)
        return ADAPTERS["lowp_sycl"].make(storage)


_ON_CPU, _ON_XPU = ADAPTERS["torch"], ADAPTERS["torch_xpu"]


@_torch.uncompiled
def to_torch(x: ArrayLike) -> Any:
    """The values of any kind of array as a torch.Tensor of the same type. Waits for the device.

    It is a view if torch can reach the memory, write to it and follow its strides. Otherwise it is
    a copy, which is on the CPU if torch does not know the device.
    """
    adapter, theirs = adapter_of(x), _library().theirs
    if isinstance(adapter, TensorAdapter):
        return x
    storage = adapter.read(x, "x")
    if storage.dtype not in theirs:
        wider = "float32" if storage.dtype.is_float else "int8"
        raise LowpTypeError(f'x: torch has no {storage.dtype} tensors; pass lp.cast(x, "{wider}")')
    if isinstance(storage, OnDevice):
        if not storage.writable or min(storage.operand.strides, default=0) < 0:
            storage = storage.dense()
        made = _ON_XPU.make(storage)
        if _torch.is_tensor_type(type(made)):
            return made
    host = storage.to_numpy()
    if not host.flags.writeable or any(s < 0 or s % host.itemsize for s in host.strides):
        host = host.copy()
    return _ON_CPU.make(OnHost(host, storage.dtype))
