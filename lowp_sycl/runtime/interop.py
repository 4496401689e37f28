"""Every use of dpctl and dpnp that is private to them, or differs between their versions."""

from __future__ import annotations

import ctypes
import functools
import gc
import importlib
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, MethodType, SimpleNamespace
from typing import Any

import dpctl
import dpctl.memory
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
_Memory: Any = importlib.import_module("dpctl.memory._memory")._Memory
_OrderKeeper: Any = importlib.import_module("dpctl.utils._seq_order_keeper")._OrderManager


#: Gives what dpnp asks for the `submitted_events` that its next kernel on a queue must follow.
order_manager: Callable[[dpctl.SyclQueue], Any] = dpctl.utils.SequentialOrderManager.__getitem__


def usm_type(array: Any) -> str:
    """Of a usm_ndarray. Its own attribute asks the driver."""
    return type(array.usm_data).__name__.removeprefix("MemoryUSM").lower()


def order_of(queue: dpctl.SyclQueue) -> Any:
    """The compiled object inside that manager. It can be told of a kernel that has no host task."""
    return order_manager(queue)._state


def memory_at(memory: Any, offset: int) -> Any:
    """A memory object that starts `offset` bytes into `memory`, and keeps that alive."""
    if not 0 < offset < memory.nbytes:
        return memory
    interface = memory.__sycl_usm_array_interface__
    interface |= {"data": (address_of(memory) + offset, True), "shape": (memory.nbytes - offset,)}
    return type(memory)(SimpleNamespace(__sycl_usm_array_interface__=interface, owner=memory))


def memories_in(values: Iterable[Any]) -> Iterator[Any]:
    """The USM allocations of those values that are dpnp's arrays or memory, also in lists, and
    among the local variables of a frame."""
    for x in values:
        if isinstance(x, list | tuple):
            yield from memories_in(x)
        elif isinstance(x, FrameType):
            yield from memories_in(x.f_locals.values())
        elif isinstance(x, dpnp.ndarray | dpnp.usm_ndarray):
            yield dpnp.get_usm_ndarray(x).usm_data
        elif isinstance(x, _Memory):
            yield x


def add_hook(owner: Any, name: str, hook: Callable[..., None], after: bool = False) -> Any:
    """Wraps a function of a class or a module, and returns the wrapper. `hook` gets its arguments
    before it runs, or else its result `after` it has."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def watched(*arguments: Any, **keywords: Any) -> Any:
        if not after:
            hook(*arguments, *keywords.values())
        result = function(*arguments, **keywords)
        if after:
            hook(result)
        return result

    set_attribute(owner, name, watched)
    return watched


def set_attribute(owner: Any, name: str, value: Any) -> None:
    try:
        setattr(owner, name, value)
    except TypeError:
        # A compiled class shows its attributes through a read-only proxy.
        gc.get_referents(vars(owner))[0][name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))


def unwatched(method: Any) -> Any:
    """A queue's bound method without the wrapper of `watch`, so that calling it runs no Python."""
    return (
        MethodType(method.__wrapped__, method.__self__)
        if hasattr(method, "__wrapped__")
        else method
    )


def watch(hook: Callable[..., None]) -> None:
    """From now on, dpnp and dpctl call hook(kind, *values) when they work on device memory. The
    arrays that they work on are among the values. They have no hooks, so their methods are wrapped.
    """

    def on_kernel(*_: Any) -> None:
        # dpnp asks for a queue's order before each kernel, and adds to it afterwards. Neither call
        # has the arrays, but the function that makes it does.
        caller = sys._getframe(2)
        if caller.f_globals is not globals():
            hook("kernel", caller)

    add_hook(type(dpctl.utils.SequentialOrderManager), "__getitem__", on_kernel)
    manager = importlib.import_module("dpctl.utils._order_manager")._SequentialOrderManager
    add_hook(manager, "add_event_pair", on_kernel)
    reads = "asnumpy", "__bool__", "__complex__", "__float__", "__index__", "__int__", "item"
    copies = "copy_to_host", "copy_from_host", "copy_from_device", "memset", "tobytes"
    for kind, owner, names in [
        ("read", dpnp.ndarray, reads),
        ("export", dpnp.ndarray, ["__dlpack__"]),
        ("submit", dpctl.SyclQueue, ["submit", "submit_async"]),
        ("copy", dpctl.SyclQueue, ["memcpy", "memcpy_async"]),
        ("copy", _Memory, copies),
    ]:
        for name in names:
            add_hook(owner, name, functools.partial(hook, kind))
    # dpnp's random numbers come from oneMKL, and bypass the queue's order.
    drawing = imported("dpnp.random.dpnp_iface_random")
    for name in {name for name in vars(drawing) if name.startswith("dpnp_rng_")} - {
        "dpnp_rng_srand"
    }:
        add_hook(drawing, name, lambda result: hook("kernel", result.get_pyobj()), after=True)
    for name in "normal", "uniform":
        add_hook(drawing.RandomState, name, functools.partial(hook, "kernel"), after=True)


def gemm(out: Any, a: Any, b: Any) -> None:
    """out = a @ b by oneMKL, for dpnp's contiguous matrices. `out` must be column-major if both
    inputs are, and else row-major.

    dpnp.matmul cannot keep the sums of float16 inputs in float32 without converting the inputs.
    """
    manager = order_manager(out.sycl_queue)
    holder, event, by_rows = imported("dpnp.backend.extensions.blas._blas_impl")._gemm(
        out.sycl_queue, *(x.get_array() for x in (a, b, out)), depends=manager.submitted_events
    )
    manager.add_event_pair(holder, event)
    if not (out.flags.c_contiguous if by_rows else out.flags.f_contiguous):
        raise RuntimeError("dpnp wrote a product transposed; pass invariant=True to avoid oneMKL")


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
