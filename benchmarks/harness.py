"""Timing for the benchmarks. Rivals take turns in one run, and only ratios are judged."""

from __future__ import annotations

import argparse
import ctypes
import os
import re
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import lowp_sycl as lp

CORES = len(os.sched_getaffinity(0))
POOL = ThreadPoolExecutor(CORES)
#: Idle workers of TBB and OpenMP spin for a while, which would be charged to the next rival.
SETTLE_SECONDS = 0.02

Job = Callable[[], object]


def options(
    description: str | None, log2_elements: int = 25, rounds: int = 9
) -> argparse.Namespace:
    """The common flags. The result has `elements`, `rounds` and `wants(name)`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--log2-elements", type=int, default=log2_elements)
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--only", default="", help="a regular expression on the rows' names")
    parsed = parser.parse_args()
    parsed.elements = 1 << parsed.log2_elements
    parsed.wants = re.compile(parsed.only).search
    caps = lp.capabilities()
    print(f"{caps.name}, driver {caps.driver}, {CORES} cores, 2^{parsed.log2_elements} elements")
    return parsed


def ours(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Job:
    """A call of lowp_sycl together with its wait."""

    def job() -> None:
        function(*arguments, **keywords)
        lp.synchronize()

    return job


def memcpy(nbytes: int) -> Job:
    """The C library's copy of `nbytes`, shared among all cores."""
    source, target = np.ones(nbytes, np.uint8), np.ones(nbytes, np.uint8)
    share = nbytes // CORES

    def part(k: int) -> None:
        ctypes.memmove(target.ctypes.data + k * share, source.ctypes.data + k * share, share)

    return lambda: list(POOL.map(part, range(CORES)))


def race(jobs: Mapping[str, Job], rounds: int, repeat: int = 1) -> dict[str, float]:
    """The median seconds of each job, over interleaved rounds that follow a warm-up. After the
    pause, a short job runs once more before it is timed, which wakes its threads."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            time.sleep(SETTLE_SECONDS)
            if times[name] and times[name][-1] < SETTLE_SECONDS:
                job()
            start = time.perf_counter()
            for _ in range(repeat):
                job()
            times[name].append((time.perf_counter() - start) / repeat)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def verdict(ratio: float, peer: str, target: float | None = None) -> str:
    """`ratio` is our speed over the peer's."""
    text = f"{ratio:6.2f}x {peer}"
    if target is None:
        return text
    return f"{text} ({'meets' if ratio >= target else 'MISSES'} {target:g})"


def show(name: str, elements: int, seconds: float, *verdicts: str) -> None:
    print(f"{name:36} {elements / seconds / 1e9:7.3f} G/s  {'  '.join(verdicts)}", flush=True)
