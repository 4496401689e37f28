"""A device's probe in words, for the terminal and the report."""

from __future__ import annotations

from typing import Any


def _size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 3)
    return f"{nbytes / 1024**power:.4g} {('bytes', 'KiB', 'MiB', 'GiB')[power]}"


def device_facts(device: dict[str, Any]) -> dict[str, str]:
    """`device` is from results.describe_device."""
    sizes = device["sub_group_sizes"]
    # PoCL lists thousands.
    listed = f"{len(sizes)}, from {min(sizes)} to {max(sizes)}" if len(sizes) > 8 else None
    return {
        "platform": device["platform"],
        "driver": device["driver"],
        "fp16 aspect": "yes" if device["fp16"] else "no",
        "fp64 aspect": "yes" if device["fp64"] else "no",
        "float16 ops": device["float16_path"] or "not supported (LOWP_SYCL_FP16=native)",
        "launch shape": device["launch_shape"],
        "compute units": str(device["compute_units"]),
        "work-group size": f"up to {device['max_work_group_size']}",
        "sub-group sizes": listed or ", ".join(map(str, sizes)),
        "memory": (
            f"{_size(device['global_memory_bytes'])}, {_size(device['max_allocation_bytes'])} in "
            f"one allocation, {_size(device['local_memory_bytes'])} local"
        ),
    }
