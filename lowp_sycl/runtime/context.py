"""A queue together with the choices made for its device. Every kernel is submitted here."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import mmap
from collections.abc import Iterator
from typing import Any

import dpctl
import dpctl.memory
import dpnp
from dpctl.utils import SequentialOrderManager

from lowp_sycl.dtypes.formats import BFLOAT16, FLOAT16, FLOAT32, DType
from lowp_sycl.errors import DeviceError, LowpMemoryError, UnsupportedError
from lowp_sycl.runtime import modules, pending, process, recycling, settings
from lowp_sycl.runtime.devices import DeviceLike, probe, queue_for

_HUGE_PAGE_BYTES = 1 << 21
_MEMORY = {
    "device": dpctl.memory.MemoryUSMDevice,
    "shared": dpctl.memory.MemoryUSMShared,
    "host": dpctl.memory.MemoryUSMHost,
}
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

#: A kernel, its arguments as dpctl takes them, and the global and the local range.
Launch = tuple[modules.Kernel, list[Any], list[int], list[int]]


class Context:
    def __init__(self, queue: dpctl.SyclQueue, chosen: settings.Settings) -> None:
        # dpnp's and dpctl's extensions set themselves up on first use, and deadlock with the GIL if
        # two threads get there at once. This is that first use, under `process.first_use`.
        dpnp.zeros(1, dtype="u1", sycl_queue=queue)
        self.queue = queue
        self.settings = chosen
        self.caps = caps = probe(queue.sycl_device)
        own_shape = "cpu" if caps.device_type == "cpu" else "gpu"
        #: "cpu" or "gpu", the last part of a kernel's name.
        self.shape = own_shape if chosen.shape == "auto" else chosen.shape
        #: A power of two.
        self.group_size = _power_of_two_in(min(chosen.max_work_group, caps.max_work_group_size))
        #: How ops on float16 run: "native", "emulated", or None if they are refused.
        self.half_path: str | None = "emulated"
        if chosen.fp16 != "emulated" and caps.fp16:
            self.half_path = "native"
        elif chosen.fp16 == "native":
            self.half_path = None
        #: For what is worth keeping on the device between calls, such as lookup tables.
        self.cache: dict[Any, Any] = {}
        #: The launches that array/shortcut.py repeats.
        self.prepared: dict[Any, Launch] = {}
        #: Host memory is passed to a kernel as an offset from this allocation.
        self.anchor = self.allocate(64)
        self.anchor_address: int = self.anchor._pointer
        self._reach_bytes = modules.reach_bytes(caps)
        self._kernels: dict[str, modules.Kernel] = {}

    def half_refusal(self) -> str:
        return (
            f"{self.caps.name} has no fp16 aspect and LOWP_SYCL_FP16=native forbids emulation; "
            "set it to auto to run float16 with integer code"
        )

    def element(self, dtype: DType) -> str:
        """The tag of the element type (element.hpp) for `dtype`.

        This applies the fp16 policy, so every op calls it for each float16 operand, whichever
        module it goes on to run.
        """
        if dtype is FLOAT16:
            if self.half_path is None:
                raise UnsupportedError(self.half_refusal())
            return "f16" if self.half_path == "native" else "soft16"
        return "f32" if dtype is FLOAT32 else "bf16" if dtype is BFLOAT16 else "byte"

    def allocate(self, nbytes: int, usm_type: str = "device") -> Any:
        """New USM memory, aligned to 64 bytes."""
        if nbytes in recycling.SIZES and self.caps.device_type == "cpu":
            pending.release()
            lease = recycling.Lease(
                (self.queue, usm_type, nbytes), lambda: self._allocate(nbytes, usm_type)
            )
            return _MEMORY[usm_type](lease)
        return self._allocate(nbytes, usm_type)

    def _allocate(self, nbytes: int, usm_type: str) -> Any:
        limit = self.caps.max_allocation_bytes
        if nbytes > limit:
            raise LowpMemoryError(
                f"{nbytes:,} bytes are more than the {limit:,} that {self.caps.name} allows in one "
                "allocation; work on the array in parts"
            )
        large = nbytes >= 2 * _HUGE_PAGE_BYTES
        for wait_above in (pending.LIMIT, 0):
            if large or wait_above == 0:
                pending.release(wait_above)
            with contextlib.suppress(dpctl.memory.USMAllocationError):
                memory = _MEMORY[usm_type](max(nbytes, 1), alignment=64, queue=self.queue)
                break
            recycling.clear()
        else:
            raise LowpMemoryError(
                f"{self.caps.name} has no room for {nbytes:,} more bytes; free some arrays"
            )
        if large and self.caps.device_type == "cpu":
            # Faulting fresh memory in by 4 KiB pages costs several times the kernel.
            start = -(-memory._pointer // mmap.PAGESIZE) * mmap.PAGESIZE
            _madvise(start, nbytes - mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
        return memory

    def kernel(self, name: str) -> modules.Kernel:
        found = self._kernels.get(name)
        if found is None:
            found = self._kernels[name] = modules.build(name, self.queue)
        return found

    def group_for(self, name: str) -> int:
        """The work-group size that `launch` gives this kernel: a power of two."""
        return _power_of_two_in(min(self.group_size, self.kernel(name).max_group))

    def prepare(self, name: str, items: int, *arguments: Any, group: int | None = None) -> Launch:
        """`items` is rounded up to whole work-groups, so the kernel checks its bounds. An argument
        for a buffer is anything with `memory` and `offset`, and becomes those two values."""
        kernel = self._kernels.get(name) or self.kernel(name)
        values: list[Any] = []
        for convert, argument in zip(kernel.converters, arguments, strict=True):
            if convert is None:
                values += argument.memory, ctypes.c_int64(argument.offset)
            else:
                values.append(convert(argument))
        if self._reach_bytes:
            self._check_reach(values, self._reach_bytes)
        if group is None:
            group = 1 if kernel.max_group == 1 else self.group_for(name)
        return kernel, values, [-(-items // group) * group], [group]

    def _check_reach(self, values: list[Any], limit: int) -> None:
        """Level Zero can grant dpnp more than the device's limit, where offsets would wrap."""
        for value in values:
            if getattr(value, "nbytes", 0) > limit:
                raise LowpMemoryError(
                    f"an array is part of an allocation of {value.nbytes:,} bytes, but kernels on "
                    f"{self.caps.name} address at most {limit:,}; work on copies of its parts"
                )

    def submit(self, launch: Launch, keep: object) -> None:
        """Run after all earlier work on the queue, dpnp's included. `keep` lives until then."""
        kernel, values, items, group = launch
        order = SequentialOrderManager[self.queue]
        try:
            event = self.queue.submit_async(
                kernel.sycl, values, items, group, order.submitted_events
            )
        except (dpctl.SyclKernelSubmitError, dpctl.SyclKernelInvalidRangeError) as error:
            raise DeviceError(
                f"{self.caps.name} refused {kernel.name} for {items[0]:,} items in groups of "
                f"{group[0]}; set DPCTL_VERBOSITY=error to see the driver's reason"
            ) from error
        pending.hold(event, keep)
        order.add_event_pair(event, event)

    def launch(self, name: str, items: int, *arguments: Any, group: int | None = None) -> None:
        """Prepare and submit, keeping the arguments alive while they are in use."""
        self.submit(self.prepare(name, items, *arguments, group=group), arguments)

    def copy_bytes(self, target: Any, source: Any, nbytes: int) -> None:
        """Copy between USM and a host buffer, complete on return. It waits for no earlier work."""
        try:
            self.queue.memcpy(target, source, nbytes)
        except RuntimeError as error:
            # A GPU's driver may find that it has no room only when memory is first used.
            raise DeviceError(
                f"{self.caps.name} could not copy {nbytes:,} bytes, and may be out of memory; free "
                "some arrays, or set DPCTL_VERBOSITY=error to see the driver's reason"
            ) from error

    def wait(self) -> None:
        """Return when everything on the queue has finished."""
        self.queue.wait()
        pending.release()


def _power_of_two_in(limit: int) -> int:
    return 1 << (limit.bit_length() - 1)


_contexts: dict[dpctl.SyclQueue, Context] = {}
_overrides: dict[str, Any] = {}


def context_of(queue: dpctl.SyclQueue) -> Context:
    found = _contexts.get(queue)
    if found is None or process.forked:
        process.enter()
        with process.first_use:
            if queue not in _contexts:
                chosen = dataclasses.replace(settings.from_environment(), **_overrides)
                _contexts[queue] = Context(queue, chosen)
            found = _contexts[queue]
    return found


def context_for(device: DeviceLike = None) -> Context:
    return context_of(queue_for(device))


@contextlib.contextmanager
def overridden(**changes: Any) -> Iterator[None]:
    """Run with these fields of Settings changed, in every thread. For tests."""
    global _contexts, _overrides
    saved = _contexts, _overrides
    _contexts, _overrides = {}, {**_overrides, **changes}
    try:
        yield
    finally:
        _contexts, _overrides = saved


def synchronize(device: DeviceLike = None) -> None:
    """Wait for the work on a queue, or on every queue of a device (the default one if None)."""
    context = context_for(device)
    context.wait()
    if not isinstance(getattr(device, "sycl_queue", device), dpctl.SyclQueue):
        for other in list(_contexts.values()):
            if other is not context and other.caps is context.caps:
                other.wait()
