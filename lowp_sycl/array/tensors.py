"""PyTorch's tensors as a kind of array. torch is imported only to make one.

Neither NumPy nor dpnp takes bfloat16 or fp8 from torch, so tensors cross as integers of their size:
through NumPy if they are on the CPU, and through DLPack if they are on an XPU.

torch allocates every result, and makes every view of a tensor. Only so can it tell when memory is
free again, and take the views along when it moves that memory, as `share_memory_` does.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lowp_sycl import _torch
from lowp_sycl._extras import require
from lowp_sycl.array.kinds import ADAPTERS, Adapter, Glance, OfKind, adapter_of, storage_of
from lowp_sycl.array.storage import OnDevice, OnHost, Storage
from lowp_sycl.dtypes.formats import DTYPES, DType
from lowp_sycl.errors import DeviceError, LowpMemoryError, LowpTypeError, LowpValueError
from lowp_sycl.ops import rules
from lowp_sycl.ops.operand import Operand, Shape, refuse_if_recording
from lowp_sycl.ops.plan import Plan
from lowp_sycl.runtime import interop, loans, openmp, process, recycling
from lowp_sycl.runtime.context import Context, context_of
from lowp_sycl.runtime.interop import dpnp
from lowp_sycl.runtime.launch import Place

_INTEGERS = {size: DTYPES[f"int{8 * size}"] for size in (1, 2, 4, 8)}
#: A call on fewer bytes is over sooner than torch's threads could be put to sleep.
_LARGE_CALL_BYTES = 1 << 17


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
    rules.check_rank(x.ndim, name)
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


def _empty(shape: Shape, dtype: DType, device: Any) -> Any:
    torch, theirs, _, _ = _library()
    try:
        x = torch.empty(shape, dtype=theirs[dtype], device=device)
    except RuntimeError as error:
        raise LowpMemoryError(f"no room for a {dtype} result of shape {shape}") from error
    if device == "cpu":
        recycling.ask_for_huge_pages(x.data_ptr(), x.nbytes)
    return x


def _first_array(array: Any) -> Any:
    """The NumPy array that `array` and all its fellow views keep alive."""
    return _first_array(array.base) if isinstance(array.base, np.ndarray) else array


def _view(x: Any, address: int, shape: Shape, strides: Shape, dtype: DType) -> Any:
    """A tensor at this address in the memory of `x`."""
    torch, theirs, _, _ = _library()
    memory = x.untyped_storage()
    offset = (address - memory.data_ptr()) // dtype.itemsize
    return torch.empty(0, dtype=theirs[dtype], device=x.device).set_(memory, offset, shape, strides)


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

    def variant(self, x: OfKind) -> Adapter:
        return _ON_XPU if x.is_xpu else _ON_CPU

    def for_devices(self) -> Adapter:
        return _ON_XPU

    def read(self, x: OfKind, name: str) -> Storage:
        if transform := _torch.transform():
            raise LowpTypeError(
                f"{name} is a tensor under {transform}, which cannot see lowp_sycl's functions; "
                "call them outside it, or use the layers of lowp_sycl.nn"
            )
        dtype = _checked_dtype(x, name)
        try:
            return self._storage(x.resolve_neg() if x.is_neg() else x, dtype, name)
        except (RuntimeError, ValueError) as error:
            if isinstance(error, DeviceError):
                raise
            raise LowpTypeError(
                f"{name} is a {type(x).__name__} with no memory of its own, such as a fake tensor "
                f"or a wrapper subclass; pass a plain tensor ({error})"
            ) from error

    def glance(self, x: OfKind) -> Glance | None:
        library = _library()
        if type(x) not in library.plain:
            return None
        try:
            address, shape, strides = x.data_ptr(), x.shape, x.stride()
        except RuntimeError:
            return None
        needs_gradient = x.requires_grad and library.torch.is_grad_enabled()
        facts = (
            x.is_cpu or x.device,
            x.dtype,
            shape,
            strides,
            x.is_neg(),
            needs_gradient,
            address % 8,
        )
        return (facts, (address, 0), None) if address else None

    def is_watched(self) -> bool:
        return _torch.is_forward_mode() or bool(_torch.transform())

    def submit_and_wait(self, context: Context, plan: Plan, submit: Callable[[], None]) -> None:
        if plan.nbytes < _LARGE_CALL_BYTES or not context.caps.shares_host_memory:
            return submit()
        openmp.with_threads_asleep(submit, _library().torch.get_num_threads())

    def new_placed(
        self, x: OfKind, context: Context, shape: Shape, dtype: DType
    ) -> tuple[OfKind, Place, Any]:
        if dtype not in _library().theirs:
            return super().new_placed(x, context, shape, dtype)
        result = _empty(shape, dtype, "cpu" if self.on_host else x.device)
        return result, (result.data_ptr(), 0), None

    def _storage(self, x: Any, dtype: DType, name: str) -> Storage:
        if type(x) in _library().plain and (address := x.data_ptr()):
            return _InTensor(x, dtype, address)
        return OnHost(_as_integers(x, dtype).numpy().view(dtype.numpy), dtype)

    def write(self, x: OfKind, name: str) -> Storage:
        if x.is_neg():
            raise LowpValueError(
                f"{name} is a view that negates its memory, such as .conj().imag; pass a plain one"
            )
        return self.read(x, name)

    def refuse_gradient(self, x: OfKind, name: str) -> None:
        _torch.refuse_gradient(x, name)

    def note_write(self, x: OfKind) -> None:
        # A backward pass that needs the old values then fails, instead of using the new ones.
        _library().torch.autograd.graph.increment_version(x)

    def bitcast(self, x: OfKind, storage: Storage, dtype: DType) -> OfKind:
        self.refuse_gradient(x, "x")
        if x.is_neg():
            raise LowpValueError("x is a view that negates its memory; pass its .resolve_neg()")
        theirs = _library().theirs
        # torch's own view shares the version counter of `x`.
        if dtype in theirs:
            return x.view(theirs[dtype])
        return super().bitcast(x, storage_of(x, "x"), dtype)

    def new_on_host(self, shape: Shape, dtype: DType) -> tuple[OfKind, OnHost]:
        if dtype not in _library().theirs or 0 in shape:
            return super().new_on_host(shape, dtype)
        x = _empty(shape, dtype, "cpu")
        return x, _InTensor(x, dtype, x.data_ptr())

    def make(self, storage: Any) -> OfKind:
        torch, theirs, _, _ = _library()
        dtype = storage.dtype
        if dtype not in theirs:
            return storage.array
        x = torch.from_numpy(storage.array.view(_INTEGERS[dtype.itemsize].numpy))
        owner = _first_array(storage.array).base
        if isinstance(owner, torch.Tensor) and x.numel():
            return _view(owner, x.data_ptr(), storage.shape, x.stride(), dtype)
        return x.view(theirs[dtype])


class XpuTensorAdapter(TensorAdapter):
    """A tensor in a device's memory. It is an Array where torch lacks the type or the device.

    Its storage is on dpnp's queue for the device, which knows nothing of torch's stream.
    """

    name, rank, on_host = "torch_xpu", 2, False
    has_stream = True

    def stream(self, x: OfKind) -> Any:
        return interop.queue_at(_library().torch.xpu.current_stream(x.device).sycl_queue)

    def _storage(self, x: Any, dtype: DType, name: str) -> OnDevice:
        process.enter()
        try:
            storage = OnDevice.of(dpnp.from_dlpack(_as_integers(x, dtype)).get_array(), dtype)
        except BufferError as error:
            raise DeviceError(
                f"dpnp cannot reach {name} on {x.device}; install torch and dpnp for the "
                f"same oneAPI release, or pass its .cpu() ({error})"
            ) from error
        storage.operand.owner = x
        return storage

    def new_beside(
        self, x: OfKind, context: Context, shape: Shape, dtype: DType
    ) -> tuple[OfKind, OnDevice]:
        if dtype not in _library().theirs:
            return super().new_beside(x, context, shape, dtype)
        result = _empty(shape, dtype, x.device)
        return result, self._storage(result, dtype, "out")

    def make(self, storage: OnDevice) -> OfKind:
        """Memory that is not a tensor's is copied, unless it is the host's."""
        torch, theirs, _, _ = _library()
        x = storage.operand
        context_of(storage.queue).wait()
        if x.dtype in theirs and isinstance(x.owner, torch.Tensor):
            return _view(x.owner, x.address, x.shape, x.strides, x.dtype)
        if x.dtype in theirs and (host := storage.host_view()):
            loans.lend(x.memory, _first_array(host.array))
            return _ON_CPU.make(host)
        if x.dtype in theirs and torch.xpu.is_available():
            # Not every consumer of DLPack heeds an offset. torch refuses memory outside its own
            # SYCL context, such as an OpenCL device's.
            whole = storage if x.is_dense and not x.offset else storage.dense()
            context_of(storage.queue).wait()
            with contextlib.suppress(RuntimeError, BufferError, dpnp.DLPackCreationError):
                ours = torch.from_dlpack(whole.to_dpnp(_INTEGERS[x.dtype.itemsize].numpy))
                result = ours.clone()
                torch.xpu.current_stream(result.device).synchronize()
                return result.view(theirs[x.dtype])
        return ADAPTERS["lowp_sycl"].make(storage)


_ON_CPU, _ON_XPU = ADAPTERS["torch"], ADAPTERS["torch_xpu"]


@_torch.uncompiled
def to_torch(x: OfKind) -> Any:
    """The values of any kind of array as a torch.Tensor of the same type. Waits for the device.

    It is a view of NumPy's memory or the CPU device's, if torch can write to that and follow its
    strides. Otherwise it is a copy, which is on the CPU if torch does not know the device.
    """
    refuse_if_recording("making a tensor", "do that after the block")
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
