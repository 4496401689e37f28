"""What a run found, and its JSON form, which docs/runner.md describes."""

from __future__ import annotations

import collections
import dataclasses
import datetime
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dpctl
import dpnp

import lowp_sycl
from lowp_sycl.runtime.context import Context

FORMAT = "lowp-sycl-run"
#: Raised only when a field goes or changes its meaning.
VERSION = 1
OK, FAIL, UNSUPPORTED = "ok", "fail", "not supported"


@dataclass
class Result:
    name: str
    op: str
    status: str = OK
    path: str | None = None
    #: Why it failed, or is not supported.
    reason: str | None = None
    reference: str | None = None
    max_ulp: float | None = None
    nmse: float | None = None
    note: str | None = None
    input_hash: str | None = None
    hash: str | None = None
    #: Of one call: the median of the samples, and the least.
    seconds: float | None = None
    best_seconds: float | None = None
    runs: int | None = None
    elements: int | None = None
    bytes: int | None = None
    #: For a failure, the command that runs this case alone.
    command: str | None = None
    #: What became worse since the baseline.
    regression: str | None = None

    @property
    def bytes_per_second(self) -> float | None:
        return self.bytes / self.seconds if self.bytes and self.seconds else None


def counts(results: Sequence[Result]) -> dict[str, int]:
    statuses = collections.Counter(result.status for result in results)
    return {
        "passed": statuses[OK],
        "failed": statuses[FAIL],
        "not_supported": statuses[UNSUPPORTED],
        "regressions": sum(result.regression is not None for result in results),
    }


def summary(mode: str, results: Sequence[Result]) -> str:
    n = counts(results)
    if mode == "support":
        return f"{n['passed']}/{len(results)} cases supported"
    done = "tests passed" if mode == "test" else "cases timed"
    return f"{n['passed']}/{n['passed'] + n['failed']} {done}, {n['not_supported']} not supported"


def exit_status(mode: str, results: Sequence[Result]) -> int:
    n = counts(results)
    if n["failed"] or n["regressions"]:
        return 1
    return 0 if n["passed"] or mode == "support" else 2


def describe_device(context: Context) -> dict[str, Any]:
    """The probe, with the choices that were made for the device."""
    return {
        **dataclasses.asdict(context.caps),
        "float16_path": context.half_path,
        "launch_shape": context.shape,
        "work_group_size": context.group_size,
    }


def heading(mode: str, context: Context, seed: int, **more: Any) -> dict[str, Any]:
    """The fields of the JSON that are known before any case runs."""
    return {
        "format": FORMAT,
        "version": VERSION,
        "mode": mode,
        "date": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "packages": {module.__name__: module.__version__ for module in (lowp_sycl, dpctl, dpnp)},
        "device": describe_device(context),
        "seed": seed,
        **more,
    }


def document(head: dict[str, Any], results: Sequence[Result]) -> dict[str, Any]:
    # JSON has no infinity.
    cases = [
        {name: "inf" if value == math.inf else value for name, value in vars(result).items()}
        for result in results
    ]
    return {**head, "summary": counts(results), "cases": cases}
