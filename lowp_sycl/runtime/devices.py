"""Finding devices, and the capability probe."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import dpctl
import dpnp

from lowp_sycl.errors import DeviceError, LowpTypeError, LowpValueError
from lowp_sycl.runtime import process

DeviceLike = Any
"""A filter string, part of a device's name, a dpctl.SyclDevice or SyclQueue, or None."""

NO_DEVICE = (
    "no SYCL device was found. For an Intel GPU, install its driver (intel-opencl-icd or "
    "libze-intel-gpu1) and join the group that owns /dev/dri/renderD*. For the CPU, run "
    "`pip install intel-opencl-rt` and import lowp_sycl before the first use of dpnp or dpctl. "
    "Check too that ONEAPI_DEVICE_SELECTOR hides nothing."
)


@dataclass(frozen=True)
class Capabilities:
    """What a device reports about itself."""

    name: str
    filter_string: str
    backend: str
    device_type: str
    vendor: str
    platform: str
    driver: str
    fp16: bool
    fp64: bool
    compute_units: int
    max_work_group_size: int
    sub_group_sizes: tuple[int, ...]
    local_memory_bytes: int
    global_memory_bytes: int
    max_allocation_bytes: int
    #: Whether kernels work on NumPy's memory in place.
    shares_host_memory: bool


@functools.cache
def probe(device: dpctl.SyclDevice) -> Capabilities:
    root, platform = device, device.sycl_platform
    while root.parent_device is not None:
        root = root.parent_device
    return Capabilities(
        name=device.name.strip(),
        filter_string=root.filter_string,
        backend=device.backend.name,
        device_type=device.device_type.name,
        vendor=device.vendor,
        platform=f"{platform.name} ({' '.join(platform.version.split()[:4])})",
        driver=device.driver_version,
        fp16=device.has_aspect_fp16,
        fp64=device.has_aspect_fp64,
        compute_units=device.max_compute_units,
        max_work_group_size=device.max_work_group_size,
        sub_group_sizes=tuple(device.sub_group_sizes),
        local_memory_bytes=device.local_mem_size,
        global_memory_bytes=device.global_mem_size,
        max_allocation_bytes=device.max_mem_alloc_size,
        shares_host_memory=device.is_cpu and device.has_aspect_usm_system_allocations,
    )


def preference(device: dpctl.SyclDevice) -> tuple[bool, bool, int]:
    """Larger is better: a GPU, then hardware fp16, then SYCL's own ranking."""
    return device.is_gpu, device.has_aspect_fp16, device.default_selector_score


@functools.cache
def _usable_devices() -> list[dpctl.SyclDevice]:
    usable = [
        device
        for device in dpctl.get_devices()
        if device.backend.name in ("opencl", "level_zero")
        and device.has_aspect_usm_device_allocations
    ]
    return sorted(usable, key=preference, reverse=True)


@functools.cache
def _find(wanted: str | None) -> dpctl.SyclDevice:
    usable = _usable_devices()
    if not usable:
        raise DeviceError(NO_DEVICE)
    if wanted is None:
        return usable[0]
    parts = wanted.lower().split(":")
    # A longer number is a model's, such as the 770 of "Arc A770".
    is_index = parts[0].isdigit() and len(parts[0]) < 3
    if is_index or parts[0] in ("opencl", "level_zero", "cpu", "gpu", "accelerator"):
        try:
            return dpctl.SyclDevice(wanted.lower())
        except dpctl.SyclDeviceCreationError:
            pass
    else:
        for field in ("name", "platform"):
            for device in usable:
                if wanted.lower() in getattr(probe(device), field).lower():
                    return device
    known = "; ".join(f"{device.filter_string} ({device.name.strip()})" for device in usable)
    raise LowpValueError(f"device: nothing matches {wanted!r}. The devices are: {known}")


@functools.cache
def _default_queue(device: dpctl.SyclDevice) -> dpctl.SyclQueue:
    # dpnp's own queue for the device, so that our arrays mix with those that dpnp makes.
    return dpnp.empty(0, dtype="u1", device=device).sycl_queue


def queue_for(device: DeviceLike) -> dpctl.SyclQueue:
    process.enter()
    queue = getattr(device, "sycl_queue", device)
    if isinstance(queue, dpctl.SyclQueue):
        return queue
    if isinstance(device, Capabilities):
        device = device.filter_string
    with process.first_use:
        if device is None or isinstance(device, str):
            device = _find(device)
        if not isinstance(device, dpctl.SyclDevice):
            raise LowpTypeError(
                "device must be a filter string, part of a device's name, a dpctl.SyclDevice or "
                f"a dpctl.SyclQueue, not {type(device).__name__}"
            )
        return _default_queue(device)


def devices() -> list[Capabilities]:
    """Every usable device, the default first."""
    process.enter()
    with process.first_use:
        return [probe(device) for device in _usable_devices()]


def if_present(filter_string: str) -> str | None:
    """`filter_string` if a device here has it, else None, which stands for the default device."""
    return filter_string if any(caps.filter_string == filter_string for caps in devices()) else None


def capabilities(device: DeviceLike = None) -> Capabilities:
    """What `device`, or the default device, can do."""
    return probe(queue_for(device).sycl_device)
