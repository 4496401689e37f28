"""Context: a queue, together with the choices that were made for its device."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import dpctl
import dpctl.memory
import numpy as np

from lowp_sycl._constants import CONSTANTS
from lowp_sycl.dtypes.formats import BFLOAT16, FLOAT16, FLOAT32, DType
from lowp_sycl.errors import DeviceError, LowpError, LowpMemoryError, UnsupportedError, warn
from lowp_sycl.runtime import (
    accesses,
    interop,
    modules,
    process,
    recycling,
    self_check,
    settings,
    submission,
)
from lowp_sycl.runtime.devices import DeviceLike, names_queue, queue_for
from lowp_sycl.runtime.interop import dpnp
from lowp_sycl.runtime.launch import Launch
from lowp_sycl.runtime.probe import probe

_MAX_CONTEXTS = 64
#: Larger temporaries are freed after their call.
_MAX_SCRATCH_BYTES = 1 << 27
_MEMORY = {
    "device": dpctl.memory.MemoryUSMDevice,
    "shared": dpctl.memory.MemoryUSMShared,
    "host": dpctl.memory.MemoryUSMHost,
}


@dataclasses.dataclass(eq=False)
class Shared:
    """What all queues on one device share, if they are in one SYCL context."""

    #: Tables and codebooks in device memory. Each is complete before it is put here.
    tables: dict[Any, Any] = dataclasses.field(default_factory=dict)
    #: The planned calls of ops/plan.py.
    plans: dict[Any, Any] = dataclasses.field(default_factory=dict)
    #: A small allocation. Host memory is passed to a kernel as an offset from it.
    anchor: Any = None
    has_dpnp: bool = False
    #: Whether the user has been told of any fault that the self-check found.
    warned: bool = False


@functools.lru_cache(maxsize=modules.MAX_SYCL_CONTEXTS)
def _shared_by(
    sycl_context: dpctl.SyclContext, device: dpctl.SyclDevice, chosen: settings.Settings
) -> Shared:
    return Shared()


class _Deferred(threading.local):
    def __init__(self) -> None:
        #: The Reports (ops/reports.py) that this thread's next wait checks, with their findings.
        self.checks: dict[Any, list[LowpError]] = {}


deferred = _Deferred()


class Context:
    """It is cheap to make and to forget. Get one from `context_of` or `context_for`."""

    def __init__(self, queue: dpctl.SyclQueue, chosen: settings.Settings) -> None:
        self.queue = queue
        self.settings = chosen
        self.caps = caps = probe(queue.sycl_device)
        #: "cpu" or "gpu", the last part of a kernel's name.
        self.launch_shape = chosen.shape_on(caps.device_type)
        #: A power of two.
        self.group_size = _power_of_two_in(min(chosen.max_work_group, caps.max_work_group_size))
        self.self_check = self_check.outcome(queue, chosen)
        #: Whether the device has hardware half that has not been found wrong.
        self.has_half = caps.fp16 and not self.self_check.wrong_half
        #: Whether the GPU shape's products may multiply four bytes at a time.
        self.has_packed_products = not self.self_check.wrong_packing
        #: Whether the CPU shape takes the ways that suit vector registers of 512 bits.
        self.has_512_bits = min(caps.vector_bits, chosen.max_vector_bits) >= 512
        #: How ops on float16 run: "native", "emulated", or None if they are refused.
        self.half_path: str | None = "emulated"
        if chosen.fp16 != "emulated" and self.has_half:
            self.half_path = "native"
        elif chosen.fp16 == "native":
            self.half_path = None
        is_cpu = caps.device_type == self.launch_shape == "cpu"
        #: Whether a call that waits may run on `in_order`, which a CPU's driver has done sooner. A
        #: queue that is in order itself may hold earlier work of which nobody has told us.
        self._may_go_beside = is_cpu and not queue.is_in_order
        self.scratch = recycling.Scratch(_MAX_SCRATCH_BYTES)
        self.reach_bytes = modules.reach_bytes(caps)
        self.shared = shared = _shared_by(queue.sycl_context, queue.sycl_device, chosen)
        if shared.anchor is None:
            # The first use of dpctl's extension, under the lock for the reason in `start_dpnp`.
            interop.wait_or_raise(dpctl.SyclEvent())
            shared.anchor = self.allocate(64)
        if interop.may_have_dpnp_arrays():
            self.start_dpnp()

    @functools.cached_property
    def in_order(self) -> dpctl.SyclQueue:
        """A queue beside its own. One for each replay would leak 10 KiB, once it had been used."""
        return dpctl.SyclQueue(self.queue.sycl_context, self.queue.sycl_device, property="in_order")

    def start_dpnp(self) -> None:
        """dpnp's extensions set themselves up on first use, and deadlock with the GIL if two
        threads get there at once. This is that first use, under a lock."""
        # A device that failed may never finish it, and dpnp would wait for it at exit.
        if not self.shared.has_dpnp and self.self_check.status != self_check.FAILED:
            with process.first_use, submission.unrecorded():
                dpnp.zeros(1, dtype="u1", sycl_queue=self.queue)
                self.shared.has_dpnp = True

    def lack_of_half(self) -> str:
        """Why `has_half` is false."""
        if self.caps.fp16:
            return f"{self.caps.name} has wrong hardware half ({self.self_check.wrong_half})"
        return f"{self.caps.name} has no fp16 aspect"

    def lack_of_matrix_units(self) -> str | None:
        """Why no kernel runs on matrix units, if none does."""
        if not self.caps.matrix_width:
            return "none"
        if not self.settings.matrix_units:
            return "turned off by LOWP_SYCL_MATRIX_UNITS=0"
        if self.launch_shape != "gpu":
            return "not used in the CPU launch shape"
        if self.half_path != "native":
            return "not used, since float16 is not native"
        if self.group_size < (items := CONSTANTS["XmxSplits"] * self.caps.matrix_width):
            return f"not used, since they need work-groups of {items} items"
        return None

    def half_refusal(self) -> str:
        return (
            f"{self.lack_of_half()} and LOWP_SYCL_FP16=native forbids emulation; "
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
        """Uninitialized USM memory. Drivers align it to 64 bytes at least."""
        limit = self.caps.max_allocation_bytes
        if nbytes > limit:
            raise LowpMemoryError(
                f"{nbytes:,} bytes are more than the {limit:,} that {self.caps.name} allows in one "
                "allocation; work on the array in parts"
            )
        for is_last_try in False, True:
            try:
                memory = _MEMORY[usm_type](max(nbytes, 1), queue=self.queue)
                break
            except dpctl.memory.USMAllocationError:
                if is_last_try:
                    raise LowpMemoryError(
                        f"{self.caps.name} has no room for {nbytes:,} more bytes; free some arrays"
                    ) from None
                release_memory()
        if self.caps.device_type == "cpu":
            recycling.ask_for_huge_pages(interop.address_of(memory), nbytes)
        if accesses.open_logs:
            accesses.forget(memory)
        return memory

    def allocate_result(self, nbytes: int, usm_type: str) -> Any:
        """As `allocate`, but it may be the memory of an earlier result that has been dropped."""
        is_plain = self.caps.device_type == "cpu" and usm_type == "device"
        if not is_plain or nbytes not in recycling.DEVICE_SIZES:
            return self.allocate(nbytes, usm_type)
        # Launches that have ended let go of their operands.
        submission.release()
        memory = recycling.device_result(self.queue, nbytes, self.allocate)
        if accesses.open_logs:
            accesses.forget(memory)
        return memory

    def check_half(self, module: modules.Module | modules.UserModule) -> None:
        if self.self_check.wrong_half and module.half and not self.settings.despite_faults:
            raise UnsupportedError(f"{module.name} uses hardware half, and {self.lack_of_half()}")

    def kernel(self, name: str) -> modules.Kernel:
        self.check_half(modules.manifest()[name])
        return modules.build(name, self.queue)

    def group_for(self, name: str) -> int:
        """The largest work-group that this kernel is launched with: a power of two."""
        return _power_of_two_in(min(self.group_size, self.kernel(name).max_group))

    def check_reach(self, memory: Any) -> None:
        """Level Zero can grant dpnp more than the device's limit, where offsets would wrap."""
        if self.reach_bytes and memory.nbytes > self.reach_bytes:
            raise LowpMemoryError(
                f"an array is part of an allocation of {memory.nbytes:,} bytes, but kernels on "
                f"{self.caps.name} address at most {self.reach_bytes:,}; work on copies of parts"
            )

    def submit(
        self, launches: Sequence[Launch], keep: object, nbytes: int = 0, waits: bool = False
    ) -> None:
        """After all earlier work on the queue. `keep`, of `nbytes`, lives until they end."""
        goes_beside = waits and self._may_go_beside and submission.is_idle(self.queue)
        submission.submit(
            self.in_order if goes_beside else self.queue, launches, keep, nbytes, waits
        )

    def replay(self, launches: Sequence[Launch], keep: object) -> None:
        """As `submit`, and quicker for many launches."""
        if len(launches) <= 3:
            return self.submit(launches, keep)
        submission.submit(self.queue, launches, keep, 0, in_order=self.in_order)

    def copy_bytes(self, target: Any, source: Any, nbytes: int) -> None:
        """Copy between USM and a dense NumPy array of bytes, complete on return. It waits for no
        earlier work."""
        if self.caps.device_type == "gpu":
            # Max's driver crashes on a copy to or from a file's mapping.
            if _may_be_mapped(source):
                source = source.copy()
            elif _may_be_mapped(target):
                staged = np.empty(nbytes, np.uint8)
                submission.copy(self.queue, staged, source, nbytes)
                target[:nbytes] = staged
                return
        submission.copy(self.queue, target, source, nbytes)

    def wait(self) -> None:
        """Return when everything that is on the queue now has finished."""
        submission.wait_for_queue(self.queue)
        self.settle()

    def settle(self) -> None:
        """What follows a wait: memory is let go, and the errors of replays are raised."""
        if submission.in_flight:
            submission.release()
        for reports in list(deferred.checks):
            if reports.context.queue == self.queue:
                reports.raise_found()


def _may_be_mapped(memory: Any) -> bool:
    """Whether this is a NumPy array on memory that NumPy did not allocate. Other libraries hide
    their mappings, so all of that counts."""
    if not isinstance(memory, np.ndarray):
        return False
    while isinstance(memory.base, np.ndarray):
        memory = memory.base
    return not memory.flags.owndata


def _power_of_two_in(limit: int) -> int:
    return 1 << (limit.bit_length() - 1)


_contexts: dict[dpctl.SyclQueue, Context] = {}
_overrides: dict[str, Any] = {}


def _chosen() -> settings.Settings:
    return dataclasses.replace(settings.from_environment(), **_overrides)


def self_check_of(queue: dpctl.SyclQueue) -> self_check.Outcome:
    return self_check.outcome(queue, _chosen())


def refusal_of(queue: dpctl.SyclQueue) -> str | None:
    """Why nothing runs on this queue, if that is so."""
    process.enter()
    if queue in _contexts:
        return None
    if refusal := modules.context_refusal(queue):
        return refusal
    outcome = self_check_of(queue)
    if outcome.status == self_check.FAILED and not _chosen().despite_faults:
        return outcome.explained(probe(queue.sycl_device))
    return None


def _new_context(queue: dpctl.SyclQueue) -> Context:
    if refusal := refusal_of(queue):
        raise DeviceError(refusal)
    with process.first_use:
        if len(_contexts) >= _MAX_CONTEXTS:
            _contexts.clear()
        context = _contexts.setdefault(queue, Context(queue, _chosen()))
        is_news = context.self_check.fault and not context.shared.warned
        context.shared.warned = True
    # A warning can run users' code, so it waits until the lock is free.
    if is_news and not context.settings.despite_faults:
        warn(context.self_check.explained(context.caps), RuntimeWarning)
    return context


def context_of(queue: dpctl.SyclQueue) -> Context:
    """Raises DeviceError if the device fails its self-check."""
    process.enter()
    return _contexts.get(queue) or _new_context(queue)


def context_for(device: DeviceLike = None) -> Context:
    return context_of(queue_for(device))


@contextlib.contextmanager
def overridden(**changes: Any) -> Iterator[None]:
    """Run with these fields of Settings changed, in every thread. For tests and the runner."""
    global _contexts, _overrides
    saved = _contexts, _overrides
    _contexts, _overrides = {}, {**_overrides, **changes}
    try:
        yield
    finally:
        _contexts, _overrides = saved


@contextlib.contextmanager
def despite_faults(*queues: dpctl.SyclQueue) -> Iterator[None]:
    """Lets these queues be used whatever their self-check found."""
    has_fault = any(self_check_of(queue).fault for queue in queues)
    with overridden(despite_faults=True) if has_fault else contextlib.nullcontext():
        yield


def synchronize(device: DeviceLike = None) -> None:
    """Wait for the work on a queue, or on every queue of a device (the default one if None)."""
    submission.refuse_if_recording(
        "lp.synchronize",
        "call it after the block, and launch your own kernels with lp.Kernel, which needs no wait",
    )
    context = context_for(device)
    if not names_queue(device):
        for queue in {*_contexts.copy(), *submission.busy_queues()} - {context.queue}:
            if queue.sycl_device == context.queue.sycl_device:
                context_of(queue).wait()
    context.wait()


def release_memory() -> None:
    """Wait for the kernels in flight, then free the memory that is kept for later calls."""
    process.enter()
    submission.release(wait=True)
    recycling.idle_blocks.clear()
    recycling.device_blocks.clear()
    for context in _contexts.copy().values():
        context.scratch.spare.clear()
