"""The probe: what a device claims. self_check.py finds out whether it can be believed."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import dpctl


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
