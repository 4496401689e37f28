"""Install conda-forge packages into the user's cache, with no conda on the machine.

    python cmake/conda_env.py NAME

prints the prefix of the named environment, installing it first if it is absent.
"""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import hashlib
import os
import sys
from pathlib import Path

#: The packages of each, and what the user is told about them.
ENVIRONMENTS = {
    "icpx": (
        ["dpcpp_impl_linux-64=2025.3.2"],
        "Intel's DPC++ compiler; Intel's End User License Agreement for Developer Tools applies",
    ),
    "pocl": (["pocl-cpu=7.1"], "PoCL, an OpenCL device without fp16"),
    "spirv": (["spirv-tools"], "the SPIR-V validator"),
    "llama": (["llama.cpp ==9222 cpu*"], "llama.cpp and ggml"),
    # The build with OpenBLAS, since the other brings a second MKL beside dpnp's.
    "oldest-torch": (
        ["pytorch 2.10.* cpu_generic*", "python=3.11"],
        "the oldest PyTorch that is supported",
    ),
    "level-zero": (["level-zero"], "the Level Zero loader and its validation layer"),
    "rig": (
        ["llvm-spirv-19", "llvm-tools=19", "opencl-headers>=2024.10"],
        "LLVM and the OpenCL headers, for running the GPU modules without an Intel GPU",
    ),
    "cuda": (
        ["cuda-cudart-dev_linux-64=12.4", "cuda-driver-dev_linux-64=12.4"],
        "CUDA's headers and link stub; NVIDIA's End User License Agreement applies",
    ),
}


def cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lowp_sycl"


def prefix_of(name: str) -> Path:
    """Where the environment lives. A new pin gets a new folder."""
    spec = " ".join(ENVIRONMENTS[name][0])
    return cache_dir() / f"{name}-{hashlib.sha256(spec.encode()).hexdigest()[:8]}"


async def _install(specs: list[str], prefix: Path) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, show_progress=False)


def _announce(notice: str) -> None:
    print(notice, file=sys.stderr)
    if not sys.stderr.isatty():
        # pip hides a build's output, and a licence is something that the user should see.
        with contextlib.suppress(OSError):
            Path("/dev/tty").write_text(f"\n{notice}\n")


def ensure(name: str) -> Path:
    specs, what = ENVIRONMENTS[name]
    prefix = prefix_of(name)
    prefix.mkdir(parents=True, exist_ok=True)
    done = prefix / ".complete"
    with open(prefix / ".lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists():
            _announce(f"lowp_sycl: fetching {', '.join(specs)} into {prefix} ({what})")
            asyncio.run(_install(specs, prefix))
            done.touch()
    return prefix


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in ENVIRONMENTS:
        sys.exit(f"usage: conda_env.py {' | '.join(ENVIRONMENTS)}")
    print(ensure(sys.argv[1]), flush=True)
    # rattler's worker threads can crash the interpreter while it finalizes.
    os._exit(0)
