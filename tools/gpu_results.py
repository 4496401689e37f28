"""Execute the GPU modules on the rig's emulator, and judge their results.

    python tools/gpu_results.py [REGEX] [--exhaustive] [--no-fp16]

All jobs of driver_jobs.py, or those whose names match, are compared with their references. Then
they run with the items in reverse order, and must give the same bits. Exits with 1 on any error,
and if all jobs together leave a module unlaunched.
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
    variables = {**variables, "LOWP_SYCL_SELF_CHECK": "1", "OMP_NUM_THREADS": "1"}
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


def unlaunched(launched: Launched, fp16: bool) -> list[str]:
    wanted = {module.name for module in gpu_modules() if fp16 or not module.half}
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

    def run(mode: str, reverse: bool) -> Launched:
        variables = build.switches(reverse, fp16)
        if not arguments.nvidia:
            variables |= build.variables("emulator")
        found = _on_all_cores(mode, variables, jobs, arguments.under)
        if jobs == names:
            found.errors += unlaunched(found, fp16)
        return found

    judged = report("judged", [run("judge", reverse=False)], start)
    if arguments.nvidia:
        return 1 if judged.errors else 0
    backwards = run("hash", reverse=True)
    backwards.errors += differences(judged, backwards)
    report("in reverse order", [backwards], start)
    return 1 if judged.errors or backwards.errors else 0


if __name__ == "__main__":
    sys.exit(main())
