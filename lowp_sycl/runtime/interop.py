"""Every use of dpctl and dpnp that is private to them, or differs between their versions."""

from __future__ import annotations

import ctypes
import functools
import importlib
import operator
import sys
from collections.abc import Callable
from typing import Any

import dpctl
import dpctl.utils

from lowp_sycl._extras import imported


class _Dpnp:
    """Stands for dpnp, and imports it when one of its names is first used. That takes half a
    second, and work on host arrays never needs it. It also has the three names below."""

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, getattr(imported("dpnp"), name))

    @property
    def _tensor(self) -> str:
        # dpnp 0.20 took this package over from dpctl.
        return "dpnp.tensor" if hasattr(imported("dpnp"), "tensor") else "dpctl.tensor"

    @functools.cached_property
    def usm_ndarray(self) -> Any:
        """Its strides are in elements in every version."""
        return imported(self._tensor).usm_ndarray

    @functools.cached_property
    def DLPackCreationError(self) -> Any:
        """Raised for memory outside its platform's default context, which DLPack cannot name."""
        return imported(f"{self._tensor}._dlpack").DLPackCreationError

    @functools.cached_property
    def from_usm_ndarray(self) -> Any:
        """Gives the dpnp array that is a view of a usm_ndarray, without dpnp.asarray's checks."""
        return self.ndarray._create_from_usm_ndarray


dpnp = _Dpnp()


def may_have_dpnp_arrays() -> bool:
    return "dpnp" in sys.modules or "dpctl.tensor" in sys.modules


#: The address of a USM allocation, or of a usm_ndarray's first element.
address_of: Callable[[Any], int] = operator.attrgetter("_pointer")
#: How many elements into its allocation a usm_ndarray starts.
element_offset: Callable[[Any], int] = operator.attrgetter("_element_offset")
#: The queue that dpnp uses on a device, unless it is given one.
dpnps_queue: Callable[[dpctl.SyclDevice], dpctl.SyclQueue] = importlib.import_module(
    "dpctl._sycl_queue_manager"
).get_device_cached_queue
#: An extension module that is linked to dpctl's C interface, wherever that is installed.
C_LIBRARY = importlib.import_module("dpctl._sycl_queue").__file__
_OrderKeeper: Any = importlib.import_module("dpctl.utils._seq_order_keeper")._OrderManager


#: Gives what dpnp asks for the `submitted_events` that its next kernel on a queue must follow.
order_manager: Callable[[dpctl.SyclQueue], Any] = dpctl.utils.SequentialOrderManager.__getitem__


def usm_type(array: Any) -> str:
    """Of a usm_ndarray. Its own attribute asks the driver."""
    return type(array.usm_data).__name__.removeprefix("MemoryUSM").lower()


def order_of(queue: dpctl.SyclQueue) -> Any:
    """The compiled object inside that manager. It can be told of a kernel that has no host task."""
    return order_manager(queue)._state


@functools.cache
def watch_dpnp(on_launch: Callable[[Any], None], on_read: Callable[[Any], None]) -> None:
    """From now on, dpnp calls these with its queue before it launches a kernel of its own, and
    before it reads an array. It has no hooks for that, so its methods are wrapped."""

    def wrap(owner: type, name: str, note: Callable[..., None]) -> None:
        method = getattr(owner, name)

        @functools.wraps(method)
        def noted(*arguments: Any, **keywords: Any) -> Any:
            note(*arguments)
            return method(*arguments, **keywords)

        setattr(owner, name, noted)

    wrap(type(dpctl.utils.SequentialOrderManager), "__getitem__", lambda _, queue: on_launch(queue))
    for name in "asnumpy", "__bool__", "__complex__", "__float__", "__index__", "__int__", "item":
        wrap(dpnp.ndarray, name, lambda x, *_: on_read(x.sycl_queue))


def gemm(out: Any, a: Any, b: Any) -> None:
    """out = a @ b by oneMKL, for dpnp's matrices. `out` and `a` are dense, and `b` is dense or the
    transpose of a dense one.

    dpnp.matmul cannot keep the sums of float16 inputs in float32 without converting the inputs.
    """
    manager = order_manager(out.sycl_queue)
    holder, event, _ = imported("dpnp.backend.extensions.blas._blas_impl")._gemm(
        out.sycl_queue, *(x.get_array() for x in (a, b, out)), depends=manager.submitted_events
    )
    manager.add_event_pair(holder, event)


@functools.cache
def _shared_pointer_of() -> Callable[[Any], Any]:
    """dpctl's Memory_GetOpaquePointer, which gives the shared_ptr that owns a USM allocation."""
    capsule = importlib.import_module("dpctl.memory._memory").__pyx_capi__[
        "Memory_GetOpaquePointer"
    ]
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
        ("PyCapsule_GetName", ctypes.pythonapi)
    )(capsule)
    address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )(capsule, name)
    return ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object)(address)


def owners_of(memory: Any) -> int:
    """The use_count of the allocation that dpctl made for `memory`. Its owners are the memory
    objects made from this one, and dpnp's kernels in flight. In libstdc++'s ABI a shared_ptr's
    second word points to its control block, where the count follows the vtable pointer."""
    return ctypes.c_int.from_address(_shared_pointer_of()(memory)[1] + 8).value


def has_extension(device: dpctl.SyclDevice, name: str) -> bool:
    """dpctl does not offer sycl::device::has_extension, so the SYCL runtime is asked. It takes the
    name as a pointer, and from oneAPI 2026 on with its length."""
    ask = ctypes.CDLL(C_LIBRARY)["_ZNK4sycl3_V16device13has_extensionENS0_6detail11string_viewE"]
    ask.argtypes, ask.restype = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t], ctypes.c_bool
    return bool(ask(device.addressof_ref(), name.encode(), len(name)))


def wait_or_raise(event: dpctl.SyclEvent) -> None:
    """Wait for `event`. A driver's error is a RuntimeError.

    SyclEvent.wait swallows that error, and SyclQueue.wait aborts the process. Only the compiled
    class behind the order manager passes it on.
    """
    keeper = _OrderKeeper(1)
    keeper.add_to_submitted_events(event)
    keeper.wait()
