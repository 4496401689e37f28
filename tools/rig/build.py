"""Compiling the rig's driver into the user's cache, and the variables that select it."""

from __future__ import annotations

import fcntl
import functools
import hashlib
import shlex
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent

#: The files of each backend, in backends/.
_BACKENDS = {
    "emulator": (
        *("emulator.cpp", "emulator_items.cpp", "emulator_sub_groups.cpp", "emulator_matrix.cpp"),
        "on_host.cpp",
    ),
    "idle": ("idle.cpp", "on_host.cpp"),
    "cuda": ("cuda.cpp",),
}
_FLAGS = (
    *("-std=c++17", "-O2", "-Wall", "-Wextra", "-shared", "-fPIC", "-fvisibility=hidden"),
    "-Wl,--no-undefined",
    # The emulator's switch between stacks would break a shadow stack.
    "-fcf-protection=none",
)


@functools.cache
def conda_prefix(name: str) -> Path:
    command = [sys.executable, str(ROOT / "cmake" / "conda_env.py"), name]
    return Path(subprocess.check_output(command, text=True).strip())


def _cached(name: str, sources: Iterable[Path]) -> Path:
    """A place in the cache, which changes with the sources and with LLVM's pin."""
    tools = conda_prefix("rig")
    state = hashlib.sha256(tools.name.encode())
    for source in sorted(sources):
        state.update(source.read_bytes())
    return tools.parent / "rig" / f"{name}-{state.hexdigest()[:12]}"


def translations(target: str) -> Path:
    """The folder for the modules that translate.py makes for this target."""
    code = "llvm.py", "built_ins.py", "packed_products.py", "sub_groups.py", "translate.py"
    for_host = "to_host.py", "host.ll", "host_sub_groups.ll"
    own = for_host if target == "host" else ("to_ptx.py", "ptx.ll")
    return _cached(target, (HERE / name for name in (*code, *own)))


def driver(backend: str) -> Path:
    """The OpenCL driver over this backend, compiled if need be."""
    sources = [*HERE.glob("opencl/*.cpp"), *(HERE / "backends" / f for f in _BACKENDS[backend])]
    folder = _cached(backend, [*sources, *HERE.rglob("*.hpp"), Path(__file__)])
    folder.mkdir(parents=True, exist_ok=True)
    library, partial = folder / f"librig_{backend}.so", folder / "partial.so"
    flags = [*_FLAGS, f"-isystem{conda_prefix('rig')}/include", "-ldl"]
    if backend == "cuda":
        cuda = conda_prefix("cuda") / "targets" / "x86_64-linux"
        flags += [f"-isystem{cuda}/include", f"-L{cuda}/lib/stubs", "-lcuda"]
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            subprocess.run(["g++", *map(str, sources), *flags, "-o", str(partial)], check=True)
            partial.rename(library)
    return library


def variables(backend: str) -> dict[str, str]:
    """What a new process needs in its environment to have "emulator" or "idle" as its GPU."""
    library = driver(backend)
    found = {
        "OCL_ICD_FILENAMES": str(library),
        # A folder without .icd files hides the machine's own OpenCL drivers.
        "OCL_ICD_VENDORS": str(library.parent),
    }
    if backend == "idle":
        return {**found, "LOWP_SYCL_SELF_CHECK": "0"}
    folder = translations("host")
    # -S halves the time that Python takes to start.
    translator = [sys.executable, "-S", "-m", "rig.translate", "host", conda_prefix("rig"), folder]
    command = shlex.join(map(str, ["env", f"PYTHONPATH={HERE.parent}", *translator]))
    return {**found, "LOWP_RIG_MODULES": str(folder), "LOWP_RIG_TRANSLATE": command}


def switches(
    reverse: bool, fp16: bool, matrix_units: int = 0, truncating: bool = False
) -> dict[str, str]:
    """The variables for running items from the last down, for hiding the fp16 aspect, for matrix
    units of width 8 or 16, and for making those round toward zero."""
    wanted = {
        "LOWP_RIG_REVERSED": reverse,
        "LOWP_RIG_NO_FP16": not fp16,
        "LOWP_RIG_MATRIX_UNITS": matrix_units,
        "LOWP_RIG_TRUNCATING": truncating,
    }
    return {name: str(int(value)) for name, value in wanted.items() if value}
