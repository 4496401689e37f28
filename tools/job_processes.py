"""Running the jobs of driver_jobs.py in processes of their own, which may crash or hang."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

CORES = len(os.sched_getaffinity(0))
#: For one process. A driver that hangs is an error too.
_TIMEOUT_SECONDS = 1200
_SCRIPT = Path(__file__).resolve().with_name("driver_jobs.py")


@dataclass
class Launched:
    #: The modules that each job launched.
    modules: dict[str, list[str]] = field(default_factory=dict)
    #: Of the outputs of each job that has any.
    hashes: dict[str, str] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)

    def all_modules(self) -> set[str]:
        return {name for names in self.modules.values() for name in names}


def in_process(
    mode: str,
    device: str,
    variables: dict[str, str],
    jobs: Sequence[str],
    under: Sequence[str] = (),
) -> Launched:
    """`under` is a command that runs the process, such as a sanitizer."""
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "log")
        log.touch()
        try:
            done = subprocess.run(
                [*under, sys.executable, str(_SCRIPT), mode, device, str(log)],
                input="\n".join(jobs),
                env={**os.environ, **variables},
                cwd=scratch,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_TIMEOUT_SECONDS,
                check=False,
            )
            ending = done.returncode and f"the process ended with status {done.returncode}"
            complaints = (done.stdout * bool(ending) + done.stderr).strip()
        except subprocess.TimeoutExpired:
            ending, complaints = f"the process hung for {_TIMEOUT_SECONDS} s", ""
        records = [json.loads(line) for line in log.read_text().splitlines()]
    found = Launched({record["job"]: record["modules"] for record in records})
    found.hashes = {record["job"]: record["hash"] for record in records if record["hash"]}
    found.errors += [f"{record['job']}: {record['error']}" for record in records if record["error"]]
    if ending or len(records) < len(jobs):
        unfinished = next(iter(jobs[len(records) :]), "its exit")
        found.errors.append(f"{ending or 'the process stopped'}, in {unfinished}")
    if complaints:
        found.errors.append(f"the process wrote: {complaints[-2000:]}")
    return found


def merged(parts: Iterable[Launched]) -> Launched:
    whole = Launched()
    for part in parts:
        whole.modules |= part.modules
        whole.hashes |= part.hashes
        whole.errors += part.errors
    return whole


def report(title: str, parts: Iterable[Launched], start: float) -> Launched:
    whole = merged(parts)
    for error in whole.errors:
        print(f"  ERROR {error}")
    print(
        f"{title}: {len(whole.modules):,} jobs launched {len(whole.all_modules())} modules with "
        f"{len(whole.errors)} errors, after {time.monotonic() - start:.0f} s",
        flush=True,
    )
    return whole


def shares(jobs: Sequence[str]) -> list[list[str]]:
    """One for each core. The jobs of an op, or of a format, stay together, and build once."""
    found: list[list[str]] = [[] for _ in range(CORES)]
    groups: dict[str, int] = {}
    for job in jobs:
        named = re.search(r"format=(\w+)", job)
        group = groups.setdefault(named[1] if named else job.partition("(")[0], len(groups))
        found[group % CORES].append(job)
    return [share for share in found if share]
