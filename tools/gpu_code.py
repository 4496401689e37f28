"""Compile the modules that a GPU would load with Intel's offline compiler, and show their cost.

    python tools/gpu_code.py [REGEX] [--device tgllp|acm-g10|pvc|mtl|lnl|bmg]... [--in-turn]

Prints SIMD width, instruction count and spilled bytes for each, and its instructions for a byte
moved. For a product it prints those for a weight: with one, two and four rows of x, or on the
matrix units with 32. For attention on those it prints the instructions for a query and a key.

Exits with 1 if a module does not compile, passes its bound in one of the files *_budget.py, or
spills where it may not, and otherwise with 3 if a compiler could not be had.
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
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import current_ocloc
import matrix_budget
import product_budget
from gpu_budget import JUDGED_DEVICES, bound_for, instructions_per_byte
from gpu_listing import Listing, parse
from unavailable import Unavailable, announce, exit_status

from lowp_sycl.products import table
from lowp_sycl.runtime.modules import Module, loadable, manifest

#: ocloc's names for Iris Xe, Arc A and Max, which the installed ocloc compiles for.
INSTALLED = ("tgllp", "acm-g10", "pvc")
#: For Meteor Lake, Lunar Lake and Battlemage (Arc B), which need the current one.
CURRENT = ("mtl", "lnl", "bmg")
#: The GPUs on which one allocation may pass 4 GiB, so that the runtime asks for wide addresses.
LARGE_ALLOCATIONS = ("pvc", "lnl", "bmg")
#: The width of the matrix units of those that have any.
MATRIX_WIDTHS = {"acm-g10": 8, "pvc": 16, "lnl": 16, "bmg": 16}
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
    per_byte: float | None = None
    bound: float | None = None
    per_weight: product_budget.InnerLoops | None = None
    is_for_matrix_units: bool = False
    #: For those: the instructions for a weight or for a pair.
    per_unit: float | None = None

    @property
    def spills_wrongly(self) -> bool:
        # The current compiler changes from week to week, so most of its spills are only shown.
        is_judged = self.device in INSTALLED or self._is_judged_product
        return bool(self.spilled_bytes) and is_judged and not MAY_SPILL.search(self.module)

    @property
    def _is_judged_product(self) -> bool:
        return self.device in JUDGED_DEVICES and (
            self.is_for_matrix_units or bool(product_budget.tag_of(self.module, table.PRODUCTS))
        )

    @property
    def passes_bound(self) -> bool:
        if self._is_judged_product and self.is_for_matrix_units:
            return not 0 < (self.per_unit or 0) <= matrix_budget.bound_for(self.module, self.device)
        if self._is_judged_product:
            return not product_budget.is_within_bounds(self.module, self.per_weight)
        return self.bound is not None and (self.per_byte is None or self.per_byte >= self.bound)

    @property
    def is_sound(self) -> bool:
        if self.error or self.simd < 8 or not self.instructions:
            return False
        return not self.spills_wrongly and not self.passes_bound

    def __str__(self) -> str:
        if self.error:
            return f"{self.device}: FAILED {self.error}"
        cost = "    - a byte" if self.per_byte is None else f"{self.per_byte:5.1f} a byte"
        if self.per_weight:
            cost = " ".join(f"{figure:4.1f}" for figure in self.per_weight) + " a weight"
        if self.per_unit:
            cost = f"{self.per_unit:5.2f} {matrix_budget.unit(self.module)}"
        cost += "!" if self.passes_bound else " "
        spills = f"{self.spilled_bytes:5d} spilled{'!' * self.spills_wrongly}"
        return f"{self.device}: SIMD{self.simd:<2} {self.instructions:6d} instr {cost}{spills}"


class CompileError(Exception):
    """Holds the end of the compiler's output."""


def gpu_modules(pattern: str = "", matrix_widths: Collection[int] = (8, 16)) -> list[Module]:
    """Of those for matrix units, only the ones of these widths."""
    wanted = [m for m in manifest().values() if re.search(pattern, m.name)]
    wanted = [m for m in wanted if not m.matrix_width or m.matrix_width in matrix_widths]
    return [module for module in wanted if not module.name.endswith("_cpu")]


@functools.cache
def ocloc_for(device: str) -> list[str]:
    if device not in INSTALLED:
        return current_ocloc.command()
    if not shutil.which("ocloc"):
        raise Unavailable("ocloc is not installed (Debian 12 has it in intel-opencl-icd)")
    return ["ocloc"]


def assembly(module: Module, device: str) -> tuple[str, int]:
    """The text of the module's listing, and its SIMD width."""
    spirv, options = loadable(module, "opencl", device in LARGE_ALLOCATIONS, device == "pvc")
    command = [*ocloc_for(device), "compile", "-spirv_input", "-file", module.path.name]
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, module.path.name).write_bytes(spirv)
        done = subprocess.run(
            [*command, "-device", device, "-options", options],
            cwd=scratch,
            env={**os.environ, "IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": scratch},
            capture_output=True,
            text=True,
            check=False,
        )
        # The compiler may try several times; the last listing is the one that it kept. A module
        # with constant data also gets an empty kernel for its symbols.
        listings = sorted(Path(scratch).glob("*_entry_*.asm"), key=os.path.getmtime)
        listings = [path for path in listings if f"_{module.name}" in path.read_text()[:200]]
        if done.returncode != 0 or not listings:
            raise CompileError(" ".join((done.stdout + done.stderr).split()[-30:]))
        simd = re.search(r"_simd(\d+)_", listings[-1].name)
        return listings[-1].read_text(), int(simd[1]) if simd else 0


def summary(module: Module, device: str, listing: Listing) -> Compiled:
    return Compiled(
        module.name,
        device,
        simd=listing.simd,
        instructions=sum(len(block.instructions) for block in listing.blocks.values()),
        spilled_bytes=listing.spilled_bytes,
        per_byte=instructions_per_byte(module.name, listing),
        bound=bound_for(module, device),
        per_weight=None
        if module.matrix_width
        else product_budget.inner_loops(module.name, listing),
        is_for_matrix_units=bool(module.matrix_width),
        per_unit=matrix_budget.figure(module.name, listing) if module.matrix_width else None,
    )


def compile_for(module: Module, device: str) -> Compiled:
    try:
        return summary(module, device, parse(*assembly(module, device)))
    except CompileError as error:
        return Compiled(module.name, device, str(error))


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
    parser.add_argument("--in-turn", action="store_true", help="each plain module for one GPU only")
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
    # These are few, and their compiler is all that can be tried of the hardware.
    for module in filter(lambda module: module.matrix_width, modules):
        targets[module] = [d for d in devices if MATRIX_WIDTHS.get(d) == module.matrix_width]
    modules = [module for module in modules if targets[module]]
    results = compile_all((module, device) for module in modules for device in targets[module])
    unsound = 0
    for module in modules:
        row = [next(results) for _ in targets[module]]
        unsound += not all(result.is_sound for result in row)
        print(f"{module.name:38}", " | ".join(map(str, row)), flush=True)
    print(f"{len(modules)} modules, of which {unsound} failed, or are marked with !")
    return 1 if unsound else exit_status() if len(devices) < len(wanted) else 0


if __name__ == "__main__":
    sys.exit(main())
