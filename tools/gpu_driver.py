"""Launch the kernels through Intel's GPU driver, with no GPU (see capture.py).

    python tools/gpu_driver.py [REGEX]

All jobs of driver_jobs.py, or those whose names match, run as an Arc on Level Zero with its
validation layer. Then a job for each kernel family, and for each module for the matrix units, runs
as Iris Xe, on both backends, and as Max. This shows that the driver accepts the launches. It says
nothing of their results or speed.

Exits with 1 on any error, and with 3 if the driver could not be had.
"""

from __future__ import annotations

import argparse
import re
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import capture
import driver_jobs
from gpu_code import gpu_modules
from job_processes import CORES, Launched, in_process, report, shares
from unavailable import Unavailable, announce, exit_status

SAMPLED = (("xe", "level_zero"), ("xe", "opencl"), ("max", "level_zero"))


def launch(gpu: str, backend: str, jobs: Sequence[str]) -> Launched:
    variables = {**capture.variables(gpu, backend == "level_zero"), "LOWP_SYCL_SELF_CHECK": "0"}
    return in_process("launch", f"{backend}:gpu", variables, jobs)


def _one_for_each_family(launched: Launched) -> list[str]:
    """A family is the modules of one source file, or one module for the matrix units. Jobs with few
    modules are preferred."""
    families = {m.name: m.name if m.matrix_width else m.path.parent.name for m in gpu_modules()}
    chosen: dict[str, str] = {}
    for job, modules in sorted(launched.modules.items(), key=lambda item: len(item[1])):
        for name in modules:
            chosen.setdefault(families[name], job)
    return list(dict.fromkeys(chosen.values()))


def run(pattern: str) -> int:
    start = time.monotonic()
    jobs = [name for name in driver_jobs.names() if re.search(pattern, name)]
    if not jobs:
        sys.exit("no job matches")
    with ThreadPoolExecutor(CORES) as pool:
        parts = list(pool.map(lambda share: launch("arc", "level_zero", share), shares(jobs)))
        arc = report("arc on level_zero", parts, start)
        sample = _one_for_each_family(arc)
        others = {
            f"{gpu} on {backend}": pool.submit(launch, gpu, backend, sample)
            for gpu, backend in SAMPLED
        }
        wanted = {module.name for module in gpu_modules(matrix_widths=[8])}
        missed = [] if pattern else sorted(wanted - arc.all_modules())
        if missed:
            print(f"NOT LAUNCHED by any job, so only built: {', '.join(missed)}")
            builds = [driver_jobs.BUILD + name for name in missed]
            others["arc, builds alone"] = pool.submit(launch, "arc", "level_zero", builds)
        found = [report(title, [future.result()], start) for title, future in others.items()]
    on_units = {module.name for module in gpu_modules() if module.matrix_width}
    if not pattern and (left := on_units.difference(*(x.all_modules() for x in (arc, *found)))):
        print(f"  ERROR no job launched these on the matrix units: {', '.join(sorted(left))}")
        return 1
    return 1 if any(launched.errors for launched in (arc, *found)) else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", metavar="REGEX")
    pattern = parser.parse_args().pattern
    try:
        capture.variables("arc")
    except Unavailable as error:
        announce("NO KERNEL WAS LAUNCHED THROUGH A GPU'S DRIVER", error)
        return exit_status()
    return run(pattern)


if __name__ == "__main__":
    sys.exit(main())
