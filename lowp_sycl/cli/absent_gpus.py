"""Why an Intel GPU that the machine has is not among the devices."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from lowp_sycl.runtime.probe import Capabilities

PCI_DEVICES = Path("/sys/bus/pci/devices")
RENDER_NODES = Path("/dev/dri")
OPENCL_VENDORS = Path("/etc/OpenCL/vendors")

_INTEL, _DISPLAY_CLASS = "0x8086", "0x03"
_SELECTORS = ("ONEAPI_DEVICE_SELECTOR", "ZE_AFFINITY_MASK")


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def _node_fault(gpu: Path) -> str | None:
    """What keeps this process from the GPU's render node."""
    names = sorted(path.name for path in gpu.glob("drm/renderD*"))
    if not names:
        return "no kernel driver (i915 or xe) gives it a render node; a new GPU needs a new kernel"
    node = RENDER_NODES / names[0]
    if not node.exists():
        return f"{node} is missing; start a container with `--device {RENDER_NODES}`"
    if os.access(node, os.R_OK | os.W_OK):
        return None
    if group := node.stat().st_gid:
        remedy = f"run `sudo usermod -aG {group} $USER`, which takes the group's number,"
    else:
        remedy = "give it to the group `render`, join that group,"
    return f"you have no permission to open {node}; {remedy} and log in again"


def _software_fault() -> str:
    """The likeliest cause, for a GPU whose render node can be opened."""
    for variable in _SELECTORS:
        if os.environ.get(variable):
            return f"{variable}={os.environ[variable]} may hide it"
    has_opencl = any("igdrcl" in _read(path) for path in OPENCL_VENDORS.glob("*.icd"))
    has_level_zero = _loads("libze_intel_gpu.so.1")
    if not (has_opencl or has_level_zero):
        return (
            "no compute driver is installed; install intel-opencl-icd, and for Level Zero "
            "libze-intel-gpu1 and libze1"
        )
    if has_level_zero and not _loads("libze_loader.so.1"):
        return "there is no Level Zero loader; install libze1"
    return "the installed compute driver does not take it, and may be older than the GPU"


def reasons(listed: Sequence[Capabilities]) -> Iterator[str]:
    """A sentence for each thing that keeps an Intel GPU, or its Level Zero device, off the list."""
    gpus = [
        path
        for path in sorted(PCI_DEVICES.glob("*"))
        if _read(path / "vendor") == _INTEL and _read(path / "class").startswith(_DISPLAY_CLASS)
    ]
    names = {gpu: f"{gpu.name} [{_read(gpu / 'device')}]" for gpu in gpus}
    backends = [c.backend for c in listed if c.device_type == "gpu" and "Intel" in c.vendor]
    # Each backend lists the same GPUs again.
    absent = len(gpus) - max(map(backends.count, backends), default=0)
    faults = {gpu: fault for gpu in gpus if absent > 0 and (fault := _node_fault(gpu))}
    for gpu, fault in faults.items():
        yield f"the Intel GPU at {names[gpu]} is not listed: {fault}"
    if absent > len(faults):
        others = " or ".join(names[gpu] for gpu in gpus if gpu not in faults)
        yield f"the Intel GPU at {others} is not listed: {_software_fault()}"
    elif backends and "level_zero" not in backends and not _loads("libze_loader.so.1"):
        yield "only OpenCL lists the Intel GPU: there is no Level Zero loader; install libze1"
