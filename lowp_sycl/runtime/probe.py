"""The probe: what a device claims. self_check.py finds out whether it can be believed."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import dpctl
import dpctl.utils

from lowp_sycl.runtime import interop

#: The PCI device ids of the GPUs whose matrix units are 8 wide: Arc A and Flex, and Arrow Lake H.
_WITH_NARROW_MATRIX_UNITS = {*range(0x4F80, 0x4F90), *range(0x5690, 0x56D0), 0x7D51, 0x7DD1}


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
    #: The lanes of its matrix units (XMX): 8 or 16, or 0 if it has none.
    matrix_width: int
    #: The width of a CPU's vector registers, and 0 for another device.
    vector_bits: int


def _matrix_width(device: dpctl.SyclDevice) -> int:
    """Matrix units are as wide as the device's smallest sub-group."""
    width: int = min(device.sub_group_sizes, default=0)
    if not device.is_gpu or width not in (8, 16):
        return 0
    if device.backend.name == "opencl":
        return width * interop.has_extension(device, "cl_intel_subgroup_matrix_multiply_accumulate")
    # SYCL does not pass Level Zero's answer on, and its own list of GPUs lags behind their release.
    # Intel's GPUs with no sub-groups of 8 have the units, from Max and Lunar Lake on.
    device_id = dpctl.utils.intel_device_info(device).get("device_id")
    return width * (
        "Intel" in device.vendor and (width == 16 or device_id in _WITH_NARROW_MATRIX_UNITS)
    )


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
        matrix_width=_matrix_width(device),
        vector_bits=32 * device.native_vector_width_float * device.is_cpu,
    )
