"""A device's probe in words, for the terminal and the report."""

from __future__ import annotations

from typing import Any

from lowp_sycl.runtime.self_check import FAILED, SKIPPED


def _size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 3)
    return f"{nbytes / 1024**power:.4g} {('bytes', 'KiB', 'MiB', 'GiB')[power]}"


def self_check_in_words(device: dict[str, Any]) -> str:
    status, fault = device["self_check"], device["self_check_fault"]
    if status == SKIPPED:
        return "skipped (LOWP_SYCL_SELF_CHECK=0)"
    return f"{status.upper()}: {fault}" if fault else str(status)


def _route(variants: dict[str, int]) -> str:
    return ", ".join(name + f" from {rows} rows" * (rows > 1) for name, rows in variants.items())


def device_facts(device: dict[str, Any]) -> dict[str, str]:
    """`device` is from results.describe_device."""
    sizes = device["sub_group_sizes"]
    # PoCL lists thousands.
    listed = f"{len(sizes)}, from {min(sizes)} to {max(sizes)}" if len(sizes) > 8 else None
    float16 = device["float16_path"] or "not supported (LOWP_SYCL_FP16=native)"
    return {
        "platform": device["platform"],
        "driver": device["driver"],
        "self-check": self_check_in_words(device),
        "fp16 aspect": "yes" if device["fp16"] else "no",
        "fp64 aspect": "yes" if device["fp64"] else "no",
        "float16 ops": "none; it is not used" if device["self_check"] == FAILED else float16,
        "launch shape": device["launch_shape"],
        "matrix units": device["matrix_units_unused"] or f"{device['matrix_width']} lanes wide",
        "linear, q4_k": _route(device["routes"]["linear"]),
        "attention": _route(device["routes"]["attention"]),
        "compute units": str(device["compute_units"]),
        "work-group size": f"up to {device['max_work_group_size']}",
        "sub-group sizes": listed or ", ".join(map(str, sizes)),
        "memory": (
            f"{_size(device['global_memory_bytes'])}, {_size(device['max_allocation_bytes'])} in "
            f"one allocation, {_size(device['local_memory_bytes'])} local"
        ),
    }
