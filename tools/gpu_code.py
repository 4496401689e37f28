"""Compile the modules that a GPU would load with Intel's offline compiler, and show their cost.

    python tools/gpu_code.py [REGEX] [--device tgllp|acm-g10|pvc|mtl|lnl|bmg]... [--in-turn]

Prints SIMD width, instruction count and spilled bytes for each. Exits with 1 if a module does not
compile or spills where it may not, and otherwise with 3 if a compiler could not be had.
"""

from __future__ import annotations

import argparse
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import current_ocloc
from unavailable import Unavailable, announce, exit_status

from lowp_sycl.runtime.modules import BUILD_OPTIONS, Module, manifest

#: ocloc's names for Iris Xe, Arc A and Max, which the installed ocloc compiles for.
INSTALLED = ("tgllp", "acm-g10", "pvc")
#: For Meteor Lake, Lunar Lake and Battlemage (Arc B), which need the current one.
CURRENT = ("mtl", "lnl", "bmg")
#: The GPUs on which one allocation may pass 4 GiB, so that the runtime asks for wide addresses.
LARGE_ALLOCATIONS = ("pvc", "lnl", "bmg")
#: The interpreter, the one-off table fills, and the searches of ggml's formats.
MAY_SPILL = re.compile(r"^fused|^table_|^ggml_search_")


@dataclass(frozen=True)
class Compiled:
    module: str
    device: str
    error: str = ""
    simd: int = 0
    instructions: int = 0
    spilled_bytes: int = 0

    @property
    def is_sound(self) -> bool:
        if self.error or self.simd < 8 or not self.instructions:
            return False
        # The current compiler changes from week to week, so its spills are shown but not judged.
        is_excused = self.device not in INSTALLED or bool(MAY_SPILL.search(self.module))
        return is_excused or not self.spilled_bytes

    def __str__(self) -> str:
        if self.error:
            return f"{self.device}: FAILED {self.error}"
        spills = f"{self.spilled_bytes:5d} spilled{'' if self.is_sound else '!'}"
        return f"{self.device}: SIMD{self.simd:<2} {self.instructions:6d} instr {spills}"


def gpu_modules(pattern: str = "") -> list[Module]:
    wanted = [m for m in manifest().values() if re.search(pattern, m.name)]
    return [module for module in wanted if not module.name.endswith("_cpu")]


@functools.cache
def ocloc_for(device: str) -> list[str]:
    if device not in INSTALLED:
        return current_ocloc.command()
    if not shutil.which("ocloc"):
        raise Unavailable("ocloc is not installed (Debian 12 has it in intel-opencl-icd)")
    return ["ocloc"]


def compile_for(module: Module, device: str) -> Compiled:
    exact_division, wide_addresses = BUILD_OPTIONS["opencl"]
    options = [exact_division] * module.exact_division
    options += [wide_addresses] * (device in LARGE_ALLOCATIONS)
    command = [*ocloc_for(device), "compile", "-spirv_input", "-file", str(module.path)]
    with tempfile.TemporaryDirectory() as scratch:
        done = subprocess.run(
            [*command, "-device", device, "-options", " ".join(options)],
            cwd=scratch,
            env={**os.environ, "IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": scratch},
            capture_output=True,
            text=True,
            check=False,
        )
        # The compiler may try several times; the last listing is the one that it kept.
        listings = sorted(Path(scratch).glob("*_entry_*.asm"), key=os.path.getmtime)
        if done.returncode != 0 or not listings:
            return Compiled(
                module.name, device, " ".join((done.stdout + done.stderr).split()[-30:])
            )
        text = listings[-1].read_text()

    def number(pattern: str, where: str) -> int:
        found = re.search(pattern, where)
        return int(found[1]) if found else 0

    spilled = number(r"//\.spill size (\d+)", text)
    return Compiled(
        module.name,
        device,
        simd=number(r"_simd(\d+)_", listings[-1].name),
        instructions=number(r"//\.instCount (\d+)", text),
        spilled_bytes=spilled,
    )


def compile_all(jobs: Iterable[tuple[Module, str]]) -> Iterator[Compiled]:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        yield from pool.map(lambda job: compile_for(*job), jobs)


def _available(devices: Iterable[str]) -> list[str]:
    found, failures = [], {}
    for device in devices:
        # One failure speaks for all GPUs of that compiler.
        compiler = device in INSTALLED
        try:
            if compiler not in failures:
                ocloc_for(device)
                found.append(device)
                continue
        except Unavailable as error:
            failures[compiler] = error
        announce(f"NO MODULE WAS COMPILED FOR {device}", failures[compiler])
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", metavar="REGEX")
    parser.add_argument("--device", action="append")
    parser.add_argument("--in-turn", action="store_true", help="each module for one GPU only")
    arguments = parser.parse_args()
    wanted, modules = arguments.device or INSTALLED + CURRENT, gpu_modules(arguments.pattern)
    if not modules:
        parser.error("no module matches")
    devices = _available(wanted)
    if not devices:
        return exit_status()
    targets = {
        module: [devices[k % len(devices)]] if arguments.in_turn else devices
        for k, module in enumerate(modules)
    }
    results = compile_all((module, device) for module in modules for device in targets[module])
    unsound = 0
    for module in modules:
        row = [next(results) for _ in targets[module]]
        unsound += not all(result.is_sound for result in row)
        print(f"{module.name:38}", " | ".join(map(str, row)), flush=True)
    print(f"{len(modules)} modules, of which {unsound} failed or spilled where they may not")
    return 1 if unsound else exit_status() if len(devices) < len(wanted) else 0


if __name__ == "__main__":
    sys.exit(main())
