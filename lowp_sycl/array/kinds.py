"""One adapter for each kind of array. Array's is in array.py, and PyTorch's in tensors.py."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np
import numpy.typing as npt

from lowp_sycl.array.storage import OnDevice, OnHost, Storage
from lowp_sycl.dtypes.formats import BY_NUMPY, FLOAT16, FLOAT64, DType, resolve
from lowp_sycl.errors import LowpMemoryError, LowpTypeError
from lowp_sycl.ops import rules
from lowp_sycl.ops.operand import Operand, Shape, dense_strides, refuse_if_recording
from lowp_sycl.ops.plan import Plan
from lowp_sycl.runtime import interop, recycling, submission
from lowp_sycl.runtime.context import Context, context_of
from lowp_sycl.runtime.interop import dpnp
from lowp_sycl.runtime.launch import Place


class AnyArray(Protocol):
    """A NumPy array, a torch.Tensor, a dpnp array or an lp.Array."""

    @property
    def dtype(self) -> object: ...


#: A function's input.
ArrayLike = AnyArray | Sequence[Any] | float
#: An array whose kind only its adapter knows. A result is one, since its kind follows the inputs'.
OfKind = Any

#: All that a Call's checks and plan depend on, where the first element is, and the USM allocation
#: that a launch must hold, if any.
Glance = tuple[Any, Place, Any]

_KINDS = "a NumPy, PyTorch, dpnp or lp.Array array"

#: By name. Stored pickles use these names.
ADAPTERS: dict[str, Adapter] = {}


class Adapter(abc.ABC):
    """Recognises one kind of array, finds its storage, and makes one around a storage."""

    name: ClassVar[str]
    #: With mixed kinds, the result is of the one with the highest rank.
    rank: ClassVar[int]
    #: Whether a new result of this kind goes into host memory.
    on_host: ClassVar[bool] = False
    #: Whether it gives the result its kind beside a Quantized of any rank.
    outranks_bundles: ClassVar[bool] = False
    #: Whether its library works on its device memory on a queue of its own.
    has_stream: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        ADAPTERS[cls.name] = cls()

    @abc.abstractmethod
    def recognises(self, array_type: type) -> bool: ...

    def variant(self, x: OfKind) -> Adapter:
        """The adapter for `x`, where that depends on more than its Python type."""
        return self

    def for_devices(self) -> Adapter:
        """The adapter of what an array of this kind becomes in a device's memory."""
        return ADAPTERS["lowp_sycl"] if self.on_host else self

    @abc.abstractmethod
    def read(self, x: OfKind, name: str) -> Storage:
        """The elements of the argument `name`. Work on its stream may still be changing them."""

    @abc.abstractmethod
    def glance(self, x: OfKind) -> Glance | None:
        """A quick look, for repeats.py. It gives None for an array that needs a closer one."""

    def is_watched(self) -> bool:
        """Whether its library is tracing this thread, so that a glance does not tell enough."""
        return False

    def stream(self, x: OfKind) -> Any:
        """The in-order queue on which its library now works on `x`, if it `has_stream`."""
        return None

    def submit_and_wait(self, context: Context, plan: Plan, submit: Callable[[], None]) -> None:
        """Calls `submit`, which runs a plan whose result is of this kind to its end."""
        submit()

    def write(self, x: OfKind, name: str) -> Storage:
        """As `read`, but never a copy."""
        return self.read(x, name)

    def refuse_gradient(self, x: OfKind, name: str) -> None:  # noqa: B027
        """Raise if an op on `x` would have to record a gradient."""

    def note_write(self, x: OfKind) -> None:  # noqa: B027
        """Tell the library of `x` that its elements are about to change."""

    @abc.abstractmethod
    def make(self, storage: Any) -> OfKind:
        """A view of `storage`. It is of another kind if this one cannot hold the type."""

    def new_on_host(self, shape: Shape, dtype: DType) -> tuple[OfKind, OnHost]:
        """An uninitialized array in host memory, and its storage."""
        try:
            host = recycling.empty_host(shape, dtype.numpy, math.prod(shape) * dtype.itemsize)
        except (MemoryError, ValueError) as error:
            raise LowpMemoryError(f"no room for a {dtype} result of shape {shape}") from error
        storage = OnHost(host, dtype)
        return self.make(storage), storage

    def usm_type(self, x: OfKind) -> str:
        return "device"

    def new_beside(
        self, x: OfKind, context: Context, shape: Shape, dtype: DType
    ) -> tuple[OfKind, OnDevice]:
        """An uninitialized array on the queue of `x`, and its storage. As in dpnp, it is in the
        same sort of USM memory."""
        memory = context.allocate_result(math.prod(shape) * dtype.itemsize, self.usm_type(x))
        storage = OnDevice(Operand(memory, 0, shape, dense_strides(shape), dtype), context.queue)
        return self.make(storage), storage

    def new_placed(
        self, x: OfKind, context: Context, shape: Shape, dtype: DType
    ) -> tuple[OfKind, Place, Any]:
        """A result of either sort, with its place and memory as a glance has them."""
        if self.on_host:
            result, host = self.new_on_host(shape, dtype)
            return result, (host.array.ctypes.data, 0), None
        result, storage = self.new_beside(x, context, shape, dtype)
        return result, storage.operand.place, storage.operand.memory

    def bitcast(self, x: OfKind, storage: Storage, dtype: DType) -> OfKind:
        """A view of `x`, whose elements are `storage`, as another type of the same size."""
        return self.make(storage.viewed_as(dtype))


class NumPyAdapter(Adapter):
    """It also takes whatever numpy.asarray does, such as lists and numbers."""

    name, rank, on_host = "numpy", 0, True

    def recognises(self, array_type: type) -> bool:
        return issubclass(array_type, np.ndarray)

    def read(self, x: OfKind, name: str) -> Storage:
        host = self.aligned(x, name)
        return OnHost(host, BY_NUMPY.get(host.dtype) or resolve(host.dtype, name))

    def glance(self, x: OfKind) -> Glance | None:
        if type(x) is not np.ndarray:
            return None
        address = x.ctypes.data
        return (x.dtype, x.shape, x.strides, x.flags.writeable, address % 8), (address, 0), None

    @staticmethod
    def aligned(x: OfKind, name: str) -> npt.NDArray[Any]:
        """`x` as an aligned NumPy array in native byte order."""
        if isinstance(x, np.ma.MaskedArray):
            raise LowpTypeError(
                f"{name} is a masked array, whose mask would be lost; pass .filled()"
            )
        try:
            host = np.asarray(x)
        except (TypeError, ValueError) as error:
            raise LowpTypeError(f"{name}: {type(x).__name__} is not an array ({error})") from error
        if host.dtype.hasobject:
            raise LowpTypeError(f"{name} must be {_KINDS}, not {type(x).__name__}")
        if not (host.dtype.isnative and host.flags.aligned):
            host = host.astype(host.dtype.newbyteorder("="))
        return host

    def write(self, x: OfKind, name: str) -> Storage:
        if not isinstance(x, np.ndarray):
            raise LowpTypeError(f"{name} must be {_KINDS}, not {type(x).__name__}")
        if isinstance(x, np.ma.MaskedArray):
            raise LowpTypeError(f"{name} is a masked array, whose mask would be stale; pass .data")
        try:
            return OnHost(np.asarray(x), BY_NUMPY[x.dtype])
        except KeyError:
            raise LowpTypeError(f"{name} has dtype {x.dtype}, which no result has") from None

    def make(self, storage: OnHost) -> OfKind:
        return storage.array


class DpnpAdapter(Adapter):
    name, rank = "dpnp", 3
    _ALWAYS_HELD = frozenset(
        {"float32", "bool", *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64))}
    )

    def recognises(self, array_type: type) -> bool:
        return interop.may_have_dpnp_arrays() and issubclass(
            array_type, (dpnp.ndarray, dpnp.usm_ndarray)
        )

    def read(self, x: OfKind, name: str) -> Storage:
        array = x if isinstance(x, dpnp.usm_ndarray) else x.get_array()
        rules.check_rank(array.ndim, name)
        return OnDevice.of(array, BY_NUMPY.get(array.dtype) or resolve(array.dtype, name))

    def glance(self, x: OfKind) -> Glance | None:
        return device_glance(x if isinstance(x, dpnp.usm_ndarray) else x.get_array(), self)

    def usm_type(self, x: OfKind) -> str:
        return interop.usm_type(x if isinstance(x, dpnp.usm_ndarray) else x.get_array())

    @classmethod
    def holds(cls, dtype: DType, queue: Any) -> bool:
        if dtype is FLOAT16:
            return context_of(queue).caps.fp16
        return context_of(queue).caps.fp64 if dtype is FLOAT64 else dtype.name in cls._ALWAYS_HELD

    def make(self, storage: OnDevice) -> OfKind:
        if self.holds(storage.dtype, storage.queue):
            return storage.to_dpnp(storage.dtype.numpy)
        return ADAPTERS["lowp_sycl"].make(storage)


NUMPY = ADAPTERS["numpy"]


def device_glance(array: Any, kind: Hashable) -> Glance:
    """`array` is a usm_ndarray, and `kind` tells what it stands for."""
    memory, first = array.usm_data, interop.address_of(array)
    start = interop.address_of(memory)
    # Some GPUs cannot address all of an allocation of more than 4 GiB.
    place = array.sycl_queue, type(memory), memory.nbytes > 1 << 32, first % 8
    facts = kind, array.dtype, array.shape, array.strides, array.flags.writable, place
    return facts, (start, first - start), memory


class _ByType(dict[type, Adapter]):
    def __missing__(self, array_type: type) -> Adapter:
        found = next((a for a in ADAPTERS.values() if a.recognises(array_type)), NUMPY)
        return self.setdefault(array_type, found)


BY_TYPE = _ByType()


def adapter_of(x: OfKind) -> Adapter:
    return BY_TYPE[type(x)].variant(x)


def storage_of(x: OfKind, name: str) -> Storage:
    """Its elements, for work on the storage's own queue."""
    adapter = adapter_of(x)
    storage = adapter.read(x, name)
    if adapter.has_stream:
        submission.wait_for_queue(adapter.stream(x))
    return storage


def dtype_of(x: OfKind, name: str) -> DType:
    return adapter_of(x).read(x, name).dtype


def viewed_as(x: OfKind, dtype: DType) -> OfKind:
    """Unlike lp.bitcast, this also goes between a byte and a 4-bit code that has one to itself."""
    storage = adapter_of(x).read(x, "x")
    return x if storage.dtype is dtype else adapter_of(x).bitcast(x, storage, dtype)


def refuse_foreign(x: OfKind, name: str) -> None:
    """For an argument that is no device array of dpnp's or ours. A recording would not see it
    change, unless it is a number, which cannot."""
    if not isinstance(x, int | float | np.generic):
        remedy = "make it an lp.Array before the block, with lp.asarray or Quantized.to"
        refuse_if_recording(f"{name}, which is a {type(x).__name__},", remedy)
