"""Execute the GPU modules on the rig's emulator, and judge their results.

    python tools/gpu_results.py [REGEX] [--exhaustive] [--no-fp16]

All jobs of driver_jobs.py, or those whose names match, are compared with their references. Then
they run with the items in reverse order, and must give the same bits. The products and attention
do both again with matrix units of each width, and are also judged with units that truncate. Exits
with 1 on any error, and if all jobs together leave a module unlaunched.
"""

from __future__ import annotations

import argparse
import re
import shlex
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import driver_jobs
from gpu_code import gpu_modules
from job_processes import CORES, Launched, in_process, merged, report, shares
from rig import build

#: The rig's platform, whatever other devices there are.
_DEVICE = "lowp_sycl rig"
_MAX_PROCESSES_FOR_A_SHARE = 10
#: The jobs that matrix units may change, and the modules that only they launch.
_MATRIX_JOBS = re.compile(rf"^(MUL_MAT|FLASH_ATTN_EXT)(?!.*{driver_jobs.EMULATED}$)")
_FOR_MATRIX_UNITS = re.compile("_xmx|^product_terms|^attention_pack")


def _to_the_end(
    mode: str, variables: dict[str, str], jobs: Sequence[str], under: Sequence[str]
) -> Launched:
    """A bad access ends a process on CUDA. The next goes on after the job that made it."""
    parts: list[Launched] = []
    while jobs and len(parts) < _MAX_PROCESSES_FOR_A_SHARE:
        parts.append(in_process(mode, _DEVICE, variables, jobs, under))
        jobs = jobs[len(parts[-1].modules) + 1 :]
    if jobs:
        parts.append(Launched(errors=[f"{len(jobs)} jobs were left out, after so many crashes"]))
    return merged(parts)


def _on_all_cores(
    mode: str, variables: dict[str, str], jobs: Sequence[str], under: Sequence[str]
) -> Launched:
    variables = {"LOWP_SYCL_SELF_CHECK": "1", **variables, "OMP_NUM_THREADS": "1"}
    with ThreadPoolExecutor(CORES) as pool:
        return merged(
            pool.map(lambda part: _to_the_end(mode, variables, part, under), shares(jobs))
        )


def differences(forwards: Launched, backwards: Launched) -> list[str]:
    return [
        f"{job}: the other order gave other bits, so a race or unwritten memory reaches them"
        for job, value in backwards.hashes.items()
        if forwards.hashes.get(job, value) != value
    ]


def unlaunched(launched: Launched, fp16: bool, has_matrix_units: bool) -> list[str]:
    wanted = {module.name for module in gpu_modules() if fp16 or not module.half}
    if not has_matrix_units:
        wanted = {name for name in wanted if not _FOR_MATRIX_UNITS.search(name)}
    missed = sorted(wanted - launched.all_modules())
    return [f"no job launched {name}; give it a case in lowp_sycl/check/cases" for name in missed]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("pattern", nargs="?", default="", metavar="REGEX")
    add("--exhaustive", action="store_true", help="add the runner's exhaustive cases")
    add("--no-fp16", action="store_true", help="as a GPU without the fp16 aspect")
    add("--every", type=int, default=1, metavar="N", help="take only every N-th job")
    add("--under", type=shlex.split, default=[], metavar="COMMAND", help="such as a sanitizer")
    add("--nvidia", action="store_true", help="run once, on the card; see tools/rig/nvidia.mk")
    return parser.parse_args()


def main() -> int:
    arguments, start = _arguments(), time.monotonic()
    fp16, names = not arguments.no_fp16, driver_jobs.names(arguments.exhaustive)
    if not fp16:
        names = [name for name in names if not name.endswith(driver_jobs.EMULATED)]
    jobs = [name for name in names if re.search(arguments.pattern, name)][:: arguments.every]
    if not jobs:
        sys.exit("no job matches")

    def run(
        title: str,
        mode: str,
        some: list[str],
        width: int = 0,
        truncating: bool = False,
        reverse: bool = False,
    ) -> Launched:
        variables = build.switches(reverse, fp16, width, truncating)
        if width and not truncating:
            # The trials of these modules take long here, and the pass that truncates has made them.
            variables["LOWP_SYCL_SELF_CHECK"] = "0"
        if not arguments.nvidia:
            variables |= build.variables("emulator")
        found = _on_all_cores(mode, variables, some, arguments.under)
        if reverse:
            found.errors += differences(passes[-1], found)
        return report(title, [found], start)

    passes = [run("judged", "judge", jobs)]
    if not arguments.nvidia:
        passes.append(run("in reverse order", "hash", jobs, reverse=True))
    has_units = fp16 and not arguments.nvidia
    on_units = list(filter(_MATRIX_JOBS.search, jobs)) if has_units else []
    for width in (8, 16) if on_units else ():
        title = f"with matrix units of {width} lanes"
        passes.append(run(f"{title} that truncate", "judge", on_units, width, truncating=True))
        passes.append(run(title, "judge", on_units, width))
        passes.append(run(f"{title}, in reverse order", "hash", on_units, width, reverse=True))
    whole = merged(passes)
    whole.modules = {"all": [name for each in passes for name in each.all_modules()]}
    missed = unlaunched(whole, fp16, has_units) if jobs == names else []
    print(*(f"  ERROR {error}\n" for error in missed), sep="", end="")
    return 1 if whole.errors or missed else 0


if __name__ == "__main__":
    sys.exit(main())
