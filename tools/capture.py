"""Intel's GPU driver in its capture mode, which needs no GPU.

Devices, limits, allocation, compilation and submission are real. Kernels and copies do not execute,
so whatever is read back is garbage. It is tested with Debian 12's driver, 22.43.
"""

from __future__ import annotations

import functools
import os
import subprocess
import sys
from pathlib import Path

from unavailable import Unavailable

ROOT = Path(__file__).resolve().parent.parent

GPUS = {
    "xe": {"ProductFamilyOverride": "tgllp"},
    "arc": {
        "ProductFamilyOverride": "dg2",
        "HardwareInfoOverride": "8x4x16",
        "ForceDeviceId": "0x56a0",
    },
    # On Level Zero only: as Max, its OpenCL side never finishes a kernel.
    "max": {
        "ProductFamilyOverride": "pvc",
        "HardwareInfoOverride": "8x8x8",
        "UR_L0_USE_IMMEDIATE_COMMANDLISTS": "0",
    },
}
_CAPTURE = {
    "NEOReadDebugKeys": "1",
    "SetCommandStreamReceiver": "1",
    "AUBDumpCaptureFileName": os.devnull,
    # dpctl then prints the errors that it swallows.
    "DPCTL_VERBOSITY": "error",
}
_VALIDATION = {"ZE_ENABLE_VALIDATION_LAYER": "1", "ZE_ENABLE_PARAMETER_VALIDATION": "1"}


@functools.cache
def _loader_folder() -> str:
    """Debian 12's own Level Zero loader is too old for SYCL's runtime, and crashes."""
    command = [sys.executable, str(ROOT / "cmake" / "conda_env.py"), "level-zero"]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        raise Unavailable("the Level Zero loader could not be fetched from conda-forge")
    return f"{done.stdout.strip()}/lib"


def variables(gpu: str, level_zero: bool = True) -> dict[str, str]:
    """What a new process needs in its environment to find that GPU on OpenCL, and on Level Zero."""
    vendors = Path("/etc/OpenCL/vendors").glob("*.icd")
    if not any("igdrcl" in path.read_text() for path in vendors):
        raise Unavailable("Intel's GPU driver is not installed (Debian 12: intel-opencl-icd)")
    found = {**_CAPTURE, **GPUS[gpu], "PYTHONPATH": str(ROOT)}
    return {**found, **_VALIDATION, "LD_LIBRARY_PATH": _loader_folder()} if level_zero else found
