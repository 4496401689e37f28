"""The manifest of the SPIR-V modules, and building each one for a device when first needed."""

from __future__ import annotations

import ctypes
import functools
import json
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dpctl
import dpctl.program

from lowp_sycl._files import built_dir
from lowp_sycl.errors import DeviceError, UnsupportedError
from lowp_sycl.runtime import process
from lowp_sycl.runtime.devices import Capabilities, probe

_SCALARS = {"b": None, "i": ctypes.c_uint32, "l": ctypes.c_uint64, "f": ctypes.c_float}
#: For each backend, how to ask for exact division, and for addressing past 4 GiB.
BUILD_OPTIONS = {
    "opencl": (
        "-cl-fp32-correctly-rounded-divide-sqrt",
        "-cl-intel-greater-than-4GB-buffer-required",
    ),
    "level_zero": (
        "-ze-fp32-correctly-rounded-divide-sqrt",
        "-ze-opt-greater-than-4GB-buffer-required",
    ),
}


@dataclass(frozen=True)
class Module:
    """One kernel's entry in the manifest; cmake/spirv_facts.py explains the fields."""

    name: str
    path: Path
    arguments: str
    half: bool
    exact_division: bool
    group: int | None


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


def build_options(module: Module, caps: Capabilities) -> str:
    exact_division, wide_addresses = BUILD_OPTIONS[caps.backend]
    options = [exact_division] if module.exact_division else []
    if _is_intel_gpu(caps) and reach_bytes(caps) is None:
        options.append(wide_addresses)
    return " ".join(options)


def warn_if_options_may_be_lost(caps: Capabilities, devices_in_context: int) -> None:
    """dpctl builds for one device. SYCL then finds the context's others without a binary, and on
    OpenCL builds again for all of them, with no options."""
    if caps.backend == "opencl" and caps.device_type == "gpu" and devices_in_context > 1:
        warnings.warn(
            f"{caps.name} shares its OpenCL context with other devices, so division may be "
            "inexact and arrays past 4 GiB misread; use Level Zero, or show the process one GPU "
            "with ONEAPI_DEVICE_SELECTOR",
            RuntimeWarning,
            stacklevel=1,
        )


class Kernel:
    """A built module. `converters` has a ctypes type for each argument, or None for a buffer."""

    def __init__(self, module: Module, queue: dpctl.SyclQueue) -> None:
        caps = probe(queue.sycl_device)
        if module.half and not caps.fp16:
            raise UnsupportedError(f"{module.name} uses hardware half, which {caps.name} lacks")
        if caps.backend not in BUILD_OPTIONS:
            raise UnsupportedError(f"the {caps.backend} backend of {caps.name} takes no SPIR-V")
        options = build_options(module, caps)
        if options:
            warn_if_options_may_be_lost(caps, queue.sycl_context.device_count)
        try:
            self.program = dpctl.program.create_program_from_spirv(
                queue, module.path.read_bytes(), options
            )
        except dpctl.program.SyclProgramCompilationError as error:
            raise DeviceError(
                f"the driver of {caps.name} ({caps.driver}) could not build {module.name}; "
                "try a newer driver, or set DPCTL_VERBOSITY=error to see its error code"
            ) from error
        self.name = module.name
        self.sycl = self.program.get_sycl_kernel(f"__sycl_kernel_{module.name}")
        self.converters: list[Any] = [_SCALARS[letter] for letter in module.arguments]
        # A missing argument would silently keep its value from the launch before.
        if self.sycl.num_args != len(module.arguments) + module.arguments.count("b"):
            raise DeviceError(f"{module.name} does not match its manifest; reinstall lowp_sycl")
        self.max_group: int = module.group or self.sycl.work_group_size


_built: dict[tuple[dpctl.SyclContext, dpctl.SyclDevice, str], Kernel] = {}


def build(name: str, queue: dpctl.SyclQueue) -> Kernel:
    key = queue.sycl_context, queue.sycl_device, name
    with process.first_use:
        if key not in _built:
            _built[key] = Kernel(manifest()[name], queue)
        return _built[key]


def built_for(device: dpctl.SyclDevice) -> list[Module]:
    """The modules that this process has built for `device`."""
    return [manifest()[name] for _, built_on, name in list(_built) if built_on == device]
