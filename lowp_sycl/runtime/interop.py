"""Every use of dpctl and dpnp that is private to them, or differs between their versions.

Where a name has been replaced, the new one is taken if it exists.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.util
import operator
import sys
import threading
from collections.abc import Callable
from ctypes import c_char_p, c_void_p, py_object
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
_OrderKeeper: Any = importlib.import_module("dpctl.utils._seq_order_keeper")._OrderManager


def _from_c_api(module: str, name: str) -> int:
    capsule = importlib.import_module(module).__pyx_capi__[name]
    name_of = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    open_it = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)
    return int(open_it(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name_of(capsule)))


_shared_pointer_of = ctypes.PYFUNCTYPE(c_void_p, py_object)(
    _from_c_api("dpctl.memory._memory", "Memory_GetOpaquePointer")
)


def owner_count(memory: Any) -> ctypes.c_int:
    """A live view of how many share a new USM allocation, which is valid while `memory` lives.

    Copies of a memory object, and dpnp's kernels, hold no Python reference to it. They share its
    std::shared_ptr, whose second word points to a block that has the count in its second word.
    """
    counts = c_void_p.from_address(_shared_pointer_of(memory) + 8).value
    return ctypes.c_int.from_address((counts or 0) + 8)


def build_kernel(queue: dpctl.SyclQueue, spirv: bytes, options: str, entry: str) -> Any:
    """The dpctl kernel `entry` of a module, or None if the driver cannot build it."""
    name = "dpctl.compiler" if importlib.util.find_spec("dpctl.compiler") else "dpctl.program"
    compiler = importlib.import_module(name)
    if hasattr(compiler, "create_kernel_bundle_from_spirv"):
        build, failure = compiler.create_kernel_bundle_from_spirv, "SyclKernelBundle"
    else:
        build, failure = compiler.create_program_from_spirv, "SyclProgram"
    try:
        return build(queue, spirv, options).get_sycl_kernel(entry)
    except getattr(compiler, f"{failure}CompilationError"):
        return None


#: By queue, what dpnp asks for the `submitted_events` that its next kernel must follow.
order_managers: Any = dpctl.utils.SequentialOrderManager


def add_event(manager: Any, event: dpctl.SyclEvent) -> None:
    if hasattr(manager, "add_event"):
        manager.add_event(event)
    else:
        manager.add_event_pair(event, event)


def gemm(out: Any, a: Any, b: Any) -> None:
    """out = a @ b by oneMKL, for dpnp's matrices. `out` and `a` are dense, and `b` is dense or the
    transpose of a dense one.

    dpnp.matmul cannot keep the sums of float16 inputs in float32 without converting the inputs.
    """
    manager = order_managers[out.sycl_queue]
    holder, event, _ = imported("dpnp.backend.extensions.blas._blas_impl")._gemm(
        out.sycl_queue, *(x.get_array() for x in (a, b, out)), depends=manager.submitted_events
    )
    manager.add_event_pair(holder, event)


def wait_or_raise(event: dpctl.SyclEvent) -> None:
    """Wait for `event`. A driver's error is a RuntimeError.

    SyclEvent.wait swallows that error, and SyclQueue.wait aborts the process. Only the compiled
    class behind the order manager passes it on.
    """
    keeper = _OrderKeeper(1)
    keeper.add_to_submitted_events(event)
    keeper.wait()


def keeps_order_per_thread(queue: dpctl.SyclQueue) -> bool:
    """Whether each thread has an order manager of its own, as it has after dpctl 0.22."""
    theirs = []
    thread = threading.Thread(target=lambda: theirs.append(order_managers[queue]))
    thread.start()
    thread.join()
    return theirs[0] is not order_managers[queue]
