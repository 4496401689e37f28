"""Pack the product and the rig for a machine that has an NVIDIA GPU and no network.

    python tools/nvidia_pack.py ARCHIVE.tar.xz [--python 3.12] [--wide]

The archive holds one folder, whose Makefile is tools/rig/nvidia.mk. If ptxas is on PATH, every
module must assemble for an H100 first.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu_code import gpu_modules
from job_processes import CORES
from rig import build, translate
from rig.llvm import Llvm

from lowp_sycl._files import built_dir

_PACKAGES = ("dpctl", "dpnp", "gguf")
#: The SYCL runtime and what it loads, by the names under which they are looked for.
_RUNTIME = (
    *("libsycl.so.?", "libur_loader.so.?", "libur_adapter_opencl.so.?", "libumf.so.?"),
    *("libOpenCL.so.?", "libintlc.so.?", "libimf.so", "libsvml.so", "libirng.so"),
)


def _output(*command: object) -> str:
    return subprocess.check_output([str(word) for word in command], text=True)


def _add_product(folder: Path) -> None:
    without = shutil.ignore_patterns("__pycache__", "_built")
    for name in "lowp_sycl", "tools", "benchmarks", "examples":
        shutil.copytree(build.ROOT / name, folder / name, ignore=without)
    without = shutil.ignore_patterns("*_cpu.spv", "*.d")
    shutil.copytree(built_dir(), folder / "lowp_sycl" / "_built", ignore=without)
    shutil.copy(build.HERE / "nvidia.mk", folder / "Makefile")


def _add_ptx(folder: Path, target: str) -> None:
    tools, cache = Llvm(build.conda_prefix("rig")), build.translations(target)
    ptxas = shutil.which("ptxas")

    def add(module: Path) -> None:
        ptx = translate.translated(target, tools, cache, module.read_bytes())
        shutil.copy(ptx, folder)
        if ptxas:
            _output(ptxas, "-arch", "sm_90", ptx, "-o", "/dev/null")

    folder.mkdir()
    with ThreadPoolExecutor(CORES) as pool:
        count = len(list(pool.map(add, (module.path for module in gpu_modules(matrix_widths=())))))
    print(f"{count} modules translated, and {'assembled' if ptxas else 'NOT assembled: no ptxas'}")


def _add_packages(folder: Path, python: str) -> None:
    """The versions that are installed here, so that they fit the SYCL runtime."""
    pins = [f"{name}=={importlib.metadata.version(name)}" for name in _PACKAGES]
    wanted = "--python-version", python, "--platform", "manylinux_2_28_x86_64"
    with tempfile.TemporaryDirectory() as wheels:
        download = sys.executable, "-m", "pip", "download", "--quiet", "--dest", wheels
        _output(*download, "--no-deps", "--only-binary=:all:", *wanted, *pins)
        for wheel in Path(wheels).iterdir():
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder)


def _add_libraries(folder: Path, packages: Path) -> None:
    # pip puts them in the lib folder above site-packages.
    installed = Path(str(importlib.metadata.distribution("dpctl").locate_file(""))).parents[1]
    folder.mkdir()
    for library in build.driver("cuda"), *(f for name in _RUNTIME for f in installed.glob(name)):
        shutil.copy(library, folder)
    # dpnp links oneMKL, which is far too large to carry, and is for Intel's devices. These
    # libraries have the names that dpnp needs, and stop the process if one is called.
    users = list(packages.glob("dpnp/**/*.so"))
    names = set(re.findall(r"\[(libmkl[\w.]+)\]", _output("readelf", "-d", *users)))
    offered = _output("nm", "-Dj", "--defined-only", *(installed / name for name in names))
    needed = set(_output("nm", "-Duj", *users).split()) & set(offered.split())
    source = "".join(f"void {name}(void) {{ __builtin_trap(); }}\n" for name in sorted(needed))
    for name in names:
        command = ["gcc", "-w", "-shared", "-fPIC", "-xc", "-", f"-Wl,-soname,{name}"]
        subprocess.run([*command, "-o", str(folder / name)], input=source, text=True, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("archive", type=Path, metavar="ARCHIVE.tar.xz")
    add("--python", default="3.12", metavar="VERSION", help="that of the machine with the card")
    add("--wide", action="store_true", help="move four words at once wherever they are aligned")
    arguments = parser.parse_args()
    arguments.archive.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "lowp_sycl_nvidia")
        _add_product(folder)
        _add_ptx(folder / "ptx", "wide-ptx" if arguments.wide else "ptx")
        _add_packages(folder / "site", arguments.python)
        _add_libraries(folder / "lib", folder / "site")
        _output("tar", "-I", "xz -1 -T0", "-cf", arguments.archive, "-C", scratch, folder.name)
    print(f"{arguments.archive}: {arguments.archive.stat().st_size / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
