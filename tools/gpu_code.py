"""Compile the modules that a GPU would load with Intel's offline compiler, and show their cost.

    python tools/gpu_code.py [REGEX] [--device tgllp|acm-g10|pvc]...

Prints SIMD width, instruction count and spilled bytes for each. Exits with 1 if a module does not
compile or spills where it may not, and with 2 if there is no ocloc.
"""

from __future__ import annotations

import argparse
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

from lowp_sycl.runtime.modules import BUILD_OPTIONS, Module, manifest

#: ocloc's names for Iris Xe, Arc and Max.
DEVICES = ("tgllp", "acm-g10", "pvc")
#: The interpreter, the one-off table fills, and the searches of the K-quants and iq4.
MAY_SPILL = re.compile(r"^fused|^table_|^ggml_quantize_(q\d_k|iq4)")
NO_OCLOC = "ocloc is not installed (Debian 12 has it in intel-opencl-icd)"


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
        return not self.error and (not self.spilled_bytes or bool(MAY_SPILL.search(self.module)))

    def __str__(self) -> str:
        if self.error:
            return f"{self.device}: FAILED {self.error}"
        spills = f"{self.spilled_bytes:5d} spilled{'' if self.is_sound else '!'}"
        return f"{self.device}: SIMD{self.simd:<2} {self.instructions:6d} instr {spills}"


def gpu_modules(pattern: str = "") -> list[Module]:
    wanted = [m for m in manifest().values() if re.search(pattern, m.name)]
    return [module for module in wanted if not module.name.endswith("_cpu")]


def compile_for(module: Module, device: str) -> Compiled:
    exact_division, wide_addresses = BUILD_OPTIONS["opencl"]
    # As the runtime would: of the three, only Max allows one allocation to pass 4 GiB.
    options = [exact_division] * module.exact_division + [wide_addresses] * (device == "pvc")
    command = ["ocloc", "compile", "-spirv_input", "-file", str(module.path), "-device", device]
    with tempfile.TemporaryDirectory() as scratch:
        done = subprocess.run(
            [*command, "-options", " ".join(options)],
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", metavar="REGEX")
    parser.add_argument("--device", action="append")
    arguments = parser.parse_args()
    devices, modules = arguments.device or DEVICES, gpu_modules(arguments.pattern)
    if not shutil.which("ocloc") or not modules:
        print(NO_OCLOC if modules else "no module matches", file=sys.stderr)
        return 2
    results = compile_all((module, device) for module in modules for device in devices)
    unsound = 0
    for module in modules:
        row = [next(results) for _ in devices]
        unsound += not all(result.is_sound for result in row)
        print(f"{module.name:38}", " | ".join(map(str, row)), flush=True)
    print(f"{len(modules)} modules, of which {unsound} failed or spilled where they may not")
    return 1 if unsound else 0


if __name__ == "__main__":
    sys.exit(main())
