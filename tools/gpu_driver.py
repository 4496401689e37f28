"""Launch the kernels through Intel's GPU driver, with no GPU (see capture.py).

    python tools/gpu_driver.py [REGEX]

All jobs of driver_jobs.py, or those whose names match, run as an Arc on Level Zero with its
validation layer. Then a job for each kernel family runs as Iris Xe, on both backends, and as Max.
This shows that the driver accepts the launches. It says nothing of their results or speed.

Exits with 1 on any error, and with 3 if the driver could not be had.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import capture
import driver_jobs
from gpu_code import gpu_modules
from unavailable import Unavailable, announce, exit_status

SAMPLED = (("xe", "level_zero"), ("xe", "opencl"), ("max", "level_zero"))
#: For one process. A driver that hangs is an error too.
_TIMEOUT_SECONDS = 1200
_CORES = len(os.sched_getaffinity(0))


@dataclass
class Launched:
    #: The modules that each job launched.
    modules: dict[str, list[str]] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)


def launch(gpu: str, backend: str, jobs: Sequence[str]) -> Launched:
    """Run these jobs in a process of their own."""
    environment = {**os.environ, **capture.variables(gpu, backend == "level_zero")}
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "log")
        log.touch()
        try:
            done = subprocess.run(
                [sys.executable, driver_jobs.__file__, f"{backend}:gpu", str(log)],
                input="\n".join(jobs),
                env={**environment, "LOWP_SYCL_SELF_CHECK": "0"},
                cwd=scratch,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_TIMEOUT_SECONDS,
                check=False,
            )
            ending = done.returncode and f"the process ended with status {done.returncode}"
            complaints = done.stderr.strip()
        except subprocess.TimeoutExpired:
            ending, complaints = f"the process hung for {_TIMEOUT_SECONDS} s", ""
        records = [json.loads(line) for line in log.read_text().splitlines()]
    found = Launched({record["job"]: record["modules"] for record in records})
    found.errors += [f"{record['job']}: {record['error']}" for record in records if record["error"]]
    if ending or len(records) < len(jobs):
        unfinished = next(iter(jobs[len(records) :]), "its exit")
        found.errors.append(f"{ending or 'the process stopped'}, in {unfinished}")
    if complaints:
        found.errors.append(f"on standard error: {complaints[-2000:]}")
    return found


def _report(title: str, parts: Sequence[Launched], start: float) -> Launched:
    whole = Launched()
    for part in parts:
        whole.modules |= part.modules
        whole.errors += part.errors
    modules = {name for names in whole.modules.values() for name in names}
    for error in whole.errors:
        print(f"  ERROR {error}")
    print(
        f"{title}: {len(whole.modules):,} jobs launched {len(modules)} modules with "
        f"{len(whole.errors)} errors, after {time.monotonic() - start:.0f} s",
        flush=True,
    )
    return whole


def _shares(jobs: Sequence[str]) -> list[list[str]]:
    """One for each core. The jobs of an op, or of a format, stay together, and build once."""
    shares: list[list[str]] = [[] for _ in range(_CORES)]
    groups: dict[str, int] = {}
    for job in jobs:
        named = re.search(r"format=(\w+)", job)
        group = groups.setdefault(named[1] if named else job.partition("(")[0], len(groups))
        shares[group % _CORES].append(job)
    return [share for share in shares if share]


def _one_for_each_family(launched: Launched) -> list[str]:
    """A family is the modules of one source file. Jobs with few modules are preferred."""
    families = {module.name: module.path.parent.name for module in gpu_modules()}
    chosen: dict[str, str] = {}
    for job, modules in sorted(launched.modules.items(), key=lambda item: len(item[1])):
        for name in modules:
            chosen.setdefault(families[name], job)
    return list(dict.fromkeys(chosen.values()))


def run(pattern: str) -> int:
    start = time.monotonic()
    jobs = [name for name in driver_jobs.by_name() if re.search(pattern, name)]
    if not jobs:
        sys.exit("no job matches")
    with ThreadPoolExecutor(_CORES) as pool:
        parts = list(pool.map(lambda share: launch("arc", "level_zero", share), _shares(jobs)))
        arc = _report("arc on level_zero", parts, start)
        sample = _one_for_each_family(arc)
        others = {
            f"{gpu} on {backend}": pool.submit(launch, gpu, backend, sample)
            for gpu, backend in SAMPLED
        }
        seen = {name for names in arc.modules.values() for name in names}
        missed = [] if pattern else sorted({module.name for module in gpu_modules()} - seen)
        if missed:
            print(f"NOT LAUNCHED by any job, so only built: {', '.join(missed)}")
            builds = [driver_jobs.BUILD + name for name in missed]
            others["arc, builds alone"] = pool.submit(launch, "arc", "level_zero", builds)
        found = [_report(title, [future.result()], start) for title, future in others.items()]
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
