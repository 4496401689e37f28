"""Every use of dpctl and dpnp that is private to them, or differs between their versions."""

from __future__ import annotations

import ctypes
import functools
import gc
import importlib
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from ctypes import c_char_p, c_void_p, py_object
from types import FrameType, MethodType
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


def _python_function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def _exported(module: str, name: str, result: Any, *parameters: Any) -> Any:
    """A C function that one of dpctl's modules offers to other extensions."""
    capsule = importlib.import_module(f"dpctl.{module}").__pyx_capi__[name]
    signature = _python_function("PyCapsule_GetName", c_char_p, py_object)(capsule)
    address = _python_function("PyCapsule_GetPointer", c_void_p, py_object, c_char_p)
    return ctypes.PYFUNCTYPE(result, *parameters)(address(capsule, signature))


#: Gives the shared_ptr that owns a USM allocation.
_shared_pointer_of = _exported(
    "memory._memory", "Memory_GetOpaquePointer", ctypes.POINTER(c_void_p), py_object
)
#: These give dpctl's object for a copy of the sycl::event or sycl::queue at an address.
event_at = _exported("_sycl_event", "SyclEvent_Make", py_object, c_void_p)
_queue_at = _exported("_sycl_queue", "SyclQueue_Make", py_object, c_void_p)

# As dpctl's own methods do, these keep the GIL. A busy thread would otherwise take its turn at each
# launch.
_c_interface = ctypes.PyDLL(C_LIBRARY)
submit_nd_range = _c_interface.DPCTLQueue_SubmitNDRange
delete_event = _c_interface.DPCTLEvent_Delete
submit_nd_range.restype, delete_event.restype, delete_event.argtypes = c_void_p, None, [c_void_p]
_are_one_queue = ctypes.PYFUNCTYPE(ctypes.c_bool, c_void_p, c_void_p)(
    ("DPCTLQueue_AreEq", _c_interface)
)
_queues: dict[int, dpctl.SyclQueue] = {}


def queue_at(address: int) -> dpctl.SyclQueue:
    """Another library's sycl::queue. A later queue may get the address of one that has gone."""
    known = _queues.get(address)
    if known is None or not _are_one_queue(known.addressof_ref(), address):
        known = _queues[address] = _queue_at(address)
    return known


def owners_of(memory: Any) -> int:
    """The use_count of the allocation that dpctl made for `memory`. Its owners are the memory
    objects made from this one, and dpnp's kernels in flight. In libstdc++'s ABI a shared_ptr's
    second word points to its control block, where the count follows the vtable pointer."""
    return ctypes.c_int.from_address(_shared_pointer_of(memory)[1] + 8).value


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
