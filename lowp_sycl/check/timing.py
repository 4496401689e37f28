"""Timing a job, and the copy bandwidth that its rate is set against."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lowp_sycl.ops import staging
from lowp_sycl.ops.operand import upload
from lowp_sycl.ops.plan import run
from lowp_sycl.runtime.context import Context

#: Calls are batched until a sample takes this long, so that the wait is a small part of it.
_SAMPLE_SECONDS = 0.005
_TOTAL_SECONDS = 0.1
_MIN_SAMPLES = 3


class Timing(NamedTuple):
    seconds: float
    best_seconds: float
    runs: int


def measure(wait: Callable[[], None], call: Callable[[], object]) -> Timing:
    def sample(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        return (time.perf_counter() - start) / calls

    sample(1)  # Builds the modules and fills the tables.
    batch = max(round(_SAMPLE_SECONDS / sample(1)), 1)
    samples: list[float] = []
    while len(samples) < _MIN_SAMPLES or sum(samples) * batch < _TOTAL_SECONDS:
        samples.append(sample(batch))
    return Timing(statistics.median(samples), min(samples), len(samples) * batch)


def copy_bandwidth(context: Context, elements: int) -> float:
    """Bytes read and written in a second by the faster of the driver's copy and our own kernel's,
    on as many float32 elements."""
    # Random, since a GPU may compress constant memory.
    words = np.random.default_rng(0).integers(1 << 32, size=elements, dtype=np.uint32)
    source, target = upload(context, words), upload(context, words)
    copies: list[Callable[[], object]] = [
        lambda: context.queue.memcpy(target.memory, source.memory, words.nbytes),
        lambda: run(context, staging.plan_copy, out=target, x=source),
    ]
    return 2 * words.nbytes / min(measure(context.wait, copy).seconds for copy in copies)
