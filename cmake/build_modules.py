"""Turn one source file into a SPIR-V module for each of its kernels, and their manifest.

python cmake/build_modules.py ICPX SOURCE OUTPUT_DIR
"""

from __future__ import annotations

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from spirv_edits import finish
from spirv_facts import describe

ENTRY_PREFIX = "__sycl_kernel_"
INCLUDE_DIR = Path(__file__).resolve().parent.parent / "sycl_src" / "include"

FLAGS = [
    *("-fsycl", "-fsycl-device-only", "-std=c++20", "-O3", "-Wall", "-Wextra"),
    # icpx defaults to fast math and to fusing a * b + c. Both change results.
    *("-fp-model=precise", "-ffp-contract=off", "-Wno-overriding-option"),
    # Kernels read the same bytes as codes, words and lanes.
    "-fno-strict-aliasing",
    # The profiling hooks need a library that dpctl does not link.
    "-fno-sycl-instrument-device-code",
    # Otherwise unused arguments vanish from a kernel's signature.
    "-fno-sycl-dead-args-optimization",
    # Intel's GPU compiler crashes on some of what this pass writes.
    *("-mllvm", "-disable-vector-combine"),
]


def run(*command: object) -> None:
    done = subprocess.run(list(map(str, command)), stderr=subprocess.PIPE, text=True, check=False)
    # A GPU's driver defines the built-ins of the matrix units.
    sys.stderr.write(re.sub(r"warning: Undefined function \w+_matrix_mad_.*\n", "", done.stderr))
    if done.returncode != 0:
        sys.exit(f"failed: {' '.join(map(str, command))}")


def parameter_names(text: str) -> dict[str, list[str]]:
    """Of each function that returns nothing, kernels among them. A module keeps no names, so they
    are read from the preprocessed source. A buffer's pointer and offset have one name."""
    text = re.sub(r"(\w+)_base\s*,[^,()]*\b\1_offset", r"\1", text)
    return {
        name: re.findall(r"(\w+)\s*(?:,|$)", parameters)
        for name, parameters in re.findall(r"\bvoid\s+(\w+)\s*\(([^()]*)\)\s*\{", text)
    }


def request_of(name: str, text: str) -> dict[str, int | None]:
    """The manifest's entries for what the kernel's LOWP_KERNEL_ASKING says, if it has one."""
    found = re.search(rf"lowp_request_{name}\[\] = {{(\d+), (\d+), ([01])}}", text)
    sub_group, registers, only_on_max = map(int, found.groups()) if found else (None, None, 0)
    return {"sub_group": sub_group, "registers": registers, "only_on_max": bool(only_on_max)}


def build(icpx: Path, source: Path, output: Path) -> None:
    tools = icpx.resolve().parent / "compiler"
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir(parents=True)
    manifest_path = output / "manifest.json"
    manifest = {}
    with tempfile.TemporaryDirectory() as scratch:
        bitcode, table = Path(scratch, "kernels.bc"), Path(scratch, "kernels.table")
        depfile = ["-MD", "-MF", f"{output}.d", "-MT", manifest_path]
        run(icpx, *FLAGS, f"-I{INCLUDE_DIR}", *depfile, source, "-o", bitcode)
        preprocess = [str(icpx), *FLAGS, f"-I{INCLUDE_DIR}", "-E", "-P", str(source)]
        text = subprocess.check_output(preprocess, text=True)
        names = parameter_names(text)
        split = ["-split=kernel", "-symbols", "-emit-only-kernels-as-entry-points"]
        run(tools / "sycl-post-link", *split, bitcode, "-o", table)
        for symbols in sorted(Path(scratch).glob("*.sym")):
            (entry,) = (s for s in symbols.read_text().split() if s.startswith(ENTRY_PREFIX))
            name = entry.removeprefix(ENTRY_PREFIX)
            module = output / f"{name}.spv"
            request = request_of(name, text)
            # Only a module that fixes its sub-group size may use Intel's sub-group instructions.
            sub_group = None if request["only_on_max"] else request["sub_group"]
            extensions = "-all,+SPV_INTEL_subgroups" if sub_group else "-all"
            portable = ["--spirv-max-version=1.2", f"--spirv-ext={extensions}"]
            if name.endswith("_cpu"):
                # It stays a call to an imported function, which drivers know by its name.
                portable.append("--spirv-allow-unknown-intrinsics=llvm.prefetch")
            run(tools / "llvm-spirv", *portable, symbols.with_suffix(".bc"), "-o", module)
            module.write_bytes(finish(entry, module.read_bytes(), sub_group))
            manifest[name] = describe(name, module.read_bytes()) | request | {"names": names[name]}
    manifest_path.write_text(json.dumps(manifest, sort_keys=True))


if __name__ == "__main__":
    build(*map(Path, sys.argv[1:]))
