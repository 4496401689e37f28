"""The manifest of the SPIR-V modules, and building each one for a device when first needed."""

from __future__ import annotations

import ctypes
import functools
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import dpctl
import dpctl.program

from lowp_sycl._files import built_dir
from lowp_sycl.errors import DeviceError, UnsupportedError
from lowp_sycl.runtime import max_gpu, process
from lowp_sycl.runtime.probe import Capabilities, probe

#: The ctypes type for each letter of a manifest's `arguments`; None for a buffer. A kernel gets
#: only the bits, so signed types serve for unsigned ones too.
SCALARS = {"b": None, "i": ctypes.c_int32, "l": ctypes.c_int64, "f": ctypes.c_float}
#: What was built or computed for a SYCL context is kept for this many of them. Most processes have
#: one for each platform.
MAX_SYCL_CONTEXTS = 16
#: What the compiler puts before the name of a free-function kernel.
PREFIX = "__sycl_kernel_"


class Options(NamedTuple):
    """A backend's build options."""

    exact_division: str
    #: For addressing past 4 GiB.
    wide_addresses: str
    #: For 256 registers in a thread, and for those only where the compiler finds a need.
    many_registers: str
    registers_as_needed: str


BUILD_OPTIONS = {
    "opencl": Options(
        "-cl-fp32-correctly-rounded-divide-sqrt",
        "-cl-intel-greater-than-4GB-buffer-required",
        "-cl-intel-256-GRF-per-thread",
        "-cl-intel-enable-auto-large-GRF-mode",
    ),
    "level_zero": Options(
        "-ze-fp32-correctly-rounded-divide-sqrt",
        "-ze-opt-greater-than-4GB-buffer-required",
        "-ze-intel-256-GRF-per-thread",
        "-ze-intel-enable-auto-large-GRF-mode",
    ),
}


@dataclass(frozen=True)
class Module:
    """One kernel's entry in the manifest; cmake/spirv_facts.py explains the fields."""

    name: str
    path: Path
    arguments: str
    #: Those of the arguments, as the kernel's source has them.
    names: list[str] = field(hash=False)
    half: bool
    exact_division: bool
    group: int | None
    #: What its LOWP_KERNEL_ASKING asks of Intel's GPU compiler; kernel.hpp explains the three.
    sub_group: int | None
    registers: int | None
    only_on_max: bool

    @property
    def matrix_width(self) -> int | None:
        """That of the matrix units which it needs, if it does."""
        return None if self.only_on_max else self.sub_group

    @property
    def converters(self) -> dict[str, Any]:
        return {n: SCALARS[letter] for n, letter in zip(self.names, self.arguments, strict=True)}

    @property
    def spirv(self) -> bytes:
        return self.path.read_bytes()

    @property
    def entry_point(self) -> str:
        return PREFIX + self.name

    @property
    def parameter_count(self) -> int:
        return len(self.arguments) + self.arguments.count("b")


@dataclass(frozen=True)
class UserModule:
    """The kernel of an lp.Kernel. It is built as a Module that divides, and asks for nothing."""

    name: str
    spirv: bytes
    entry_point: str
    parameter_count: int
    half: bool
    exact_division = True
    group = sub_group = registers = None
    only_on_max = False


@functools.cache
def manifest() -> dict[str, Module]:
    return {
        name: Module(name, path.with_name(f"{name}.spv"), **facts)
        for path in sorted(built_dir().glob("spirv/*/manifest.json"))
        for name, facts in json.loads(path.read_bytes()).items()
    }


def _is_intel_gpu(caps: Capabilities) -> bool:
    return caps.device_type == "gpu" and "Intel" in caps.vendor


def reach_bytes(caps: Capabilities) -> int | None:
    """The largest allocation that this device's modules can address, if there is such a limit.

    Unless asked, Intel's GPU compiler addresses a buffer with 32-bit offsets, in less code.
    """
    return 1 << 32 if _is_intel_gpu(caps) and caps.max_allocation_bytes <= 1 << 32 else None


def loadable(
    module: Module | UserModule, backend: str, is_wide: bool, is_max: bool
) -> tuple[bytes, str]:
    """The code to give a driver, and the options to build it with. `is_wide` asks for addresses
    past 4 GiB, and `is_max` tells that the device is Intel's Data Center GPU Max."""
    spirv, known = module.spirv, BUILD_OPTIONS[backend]
    options = [known.exact_division] * module.exact_division + [known.wide_addresses] * is_wide
    if module.registers == 256 and (is_max or not module.only_on_max):
        options.append(known.many_registers)
    elif is_max:
        options.append(known.registers_as_needed)
    if is_max and module.only_on_max and module.sub_group:
        spirv = max_gpu.with_sub_group(spirv, module.sub_group)
    return spirv, " ".join(options)


def context_refusal(queue: dpctl.SyclQueue) -> str | None:
    """Why modules would give wrong results in the queue's SYCL context, if they would.

    dpctl builds for one device. SYCL then finds the context's others without a binary, and on
    OpenCL builds again for all of them, with no options.
    """
    caps = probe(queue.sycl_device)
    if caps.backend != "opencl" or caps.device_type != "gpu":
        return None
    if queue.sycl_context.device_count == 1:
        return None
    return (
        f"this queue on {caps.name} shares its OpenCL context with another device, where the "
        "driver loses exact division and addresses past 4 GiB. Use Level Zero, or make dpnp's "
        f"arrays with device=lp.empty(0, 'uint8', device='{caps.filter_string}').device, whose "
        "context has one GPU"
    )


class Kernel:
    """A built module. `converters` has each argument's ctypes type, or None for a buffer."""

    def __init__(self, module: Module | UserModule, queue: dpctl.SyclQueue) -> None:
        caps = probe(queue.sycl_device)
        if module.half and not caps.fp16:
            raise UnsupportedError(f"{module.name} uses hardware half, which {caps.name} lacks")
        if caps.backend not in BUILD_OPTIONS:
            raise UnsupportedError(f"the {caps.backend} backend of {caps.name} takes no SPIR-V")
        self.name = module.name
        is_wide = _is_intel_gpu(caps) and reach_bytes(caps) is None
        spirv, options = loadable(module, caps.backend, is_wide, max_gpu.is_max(caps))
        try:
            program = dpctl.program.create_program_from_spirv(queue, spirv, options)
        except dpctl.program.SyclProgramCompilationError:
            raise DeviceError(
                f"the driver of {caps.name} ({caps.driver}) could not build {module.name}; "
                "try a newer driver, or set DPCTL_VERBOSITY=error to see its error code"
            ) from None
        self.sycl = program.get_sycl_kernel(module.entry_point)
        self.converters = module.converters if isinstance(module, Module) else {}
        # A missing argument would silently keep its value from the launch before.
        if self.sycl.num_args != module.parameter_count:
            raise DeviceError(f"{module.name} does not match its manifest; reinstall lowp_sycl")
        self.max_group: int = module.group or self.sycl.work_group_size


@functools.lru_cache(maxsize=MAX_SYCL_CONTEXTS)
def built(sycl_context: dpctl.SyclContext, device: dpctl.SyclDevice) -> dict[str, Kernel]:
    """The kernels that this process has built for a device, by name."""
    return {}


def build(name: str, queue: dpctl.SyclQueue) -> Kernel:
    kernels = built(queue.sycl_context, queue.sycl_device)
    if name not in kernels:
        with process.first_use:
            process.enter()
            if name not in kernels:
                kernels[name] = Kernel(manifest()[name], queue)
    return kernels[name]


def build_own(module: UserModule, queue: dpctl.SyclQueue) -> Kernel:
    with process.first_use:
        process.enter()
        return Kernel(module, queue)
