"""What a run found, and its JSON form, which docs/runner.md describes."""

from __future__ import annotations

import collections
import dataclasses
import datetime
import math
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dpctl
import dpnp

import lowp_sycl
from lowp_sycl.products import trials
from lowp_sycl.products.routes import routes
from lowp_sycl.runtime.context import Context, context_of, despite_faults
from lowp_sycl.runtime.devices import queue_for
from lowp_sycl.runtime.probe import Capabilities

FORMAT = "lowp-sycl-run"
#: Raised only when a field goes or changes its meaning.
VERSION = 1
OK, FAIL, UNSUPPORTED = "ok", "fail", "not supported"
#: The backend of our own kernels, which is that of every result that names none.
OWN = "lowp_sycl"
#: How the `reference` of a result begins if no exact one was at hand.
ROUND_TRIP = "round trip"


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
    backend: str = OWN
    #: How many results are not the correctly rounded one, and the element with the largest error.
    misrounded: int | None = None
    worst: str | None = None
    #: A Verdict's, for the report's plots. It is not stored.
    curve: Any = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def key(self) -> str:
        """Tells it from every other result of a run."""
        return self.name if self.backend == OWN else f"{self.name} on {self.backend}"

    @property
    def stored(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in STORED_FIELDS}

    @property
    def bytes_per_second(self) -> float | None:
        return self.bytes / self.seconds if self.bytes and self.seconds else None


STORED_FIELDS = [field.name for field in dataclasses.fields(Result) if field.repr]


def by_backend(results: Sequence[Result]) -> dict[str, list[Result]]:
    groups = collections.defaultdict(list)
    for result in results:
        groups[result.backend].append(result)
    return groups


def counts(results: Sequence[Result]) -> dict[str, int]:
    statuses = collections.Counter(result.status for result in results)
    return {
        "passed": statuses[OK],
        "failed": statuses[FAIL],
        "not_supported": statuses[UNSUPPORTED],
        "regressions": sum(result.regression is not None for result in results),
    }


def summary(mode: str, results: Sequence[Result]) -> str:
    if len(groups := by_backend(results)) > 1:
        return "; ".join(f"{name}: {summary(mode, own)}" for name, own in groups.items())
    n = counts(results)
    if mode == "support":
        return f"{n['passed']}/{len(results)} cases supported"
    done = "tests passed" if mode == "test" else "cases timed"
    return f"{n['passed']}/{n['passed'] + n['failed']} {done}, {n['not_supported']} not supported"


def inexact_notice(results: Sequence[Result]) -> str | None:
    """Names what passed without a comparison of its bytes, if anything did."""
    loose = [r for r in results if r.status == OK and (r.reference or "").startswith(ROUND_TRIP)]
    if not loose:
        return None
    formats = dict.fromkeys(re.findall(r"format=(\w+)", " ".join(r.name for r in loose)))
    return (
        f"{len(loose)} of these cases were judged by a round trip, not byte for byte "
        f"({', '.join(formats)}); the built-in cases with seed 0 are exact, as is --against ggml"
    )


def exit_status(mode: str, results: Sequence[Result]) -> int:
    n = counts(results)
    if n["failed"] or n["regressions"]:
        return 1
    return 0 if n["passed"] or mode == "support" else 2


def describe_device(context: Context) -> dict[str, Any]:
    """The probe, with the choices that were made for the device."""
    taken = routes(context)
    faults = "; ".join(f"{stem}: {fault}" for stem, fault in trials.faults(context).items())
    checked = context.self_check._replace(wrong_matrix_units=faults)
    return {
        **dataclasses.asdict(context.caps),
        "float16_path": context.half_path,
        "launch_shape": context.launch_shape,
        "work_group_size": context.group_size,
        "self_check": checked.status,
        "self_check_fault": checked.fault,
        "matrix_units_unused": context.lack_of_matrix_units(),
        "routes": taken,
    }


def describe_listed(caps: Capabilities) -> dict[str, Any]:
    """`describe_device` for any listed device, whatever its self-check finds."""
    queue = queue_for(caps)
    with despite_faults(queue):
        return describe_device(context_of(queue))


def _system() -> str:
    kernel = f"{platform.system()} {platform.release()} {platform.machine()}"
    try:
        return f"{platform.freedesktop_os_release()['PRETTY_NAME']}, {kernel}"
    except OSError:
        return kernel


def heading(mode: str, context: Context, seed: int, **more: Any) -> dict[str, Any]:
    """The fields of the JSON that are known before any case runs."""
    return {
        "format": FORMAT,
        "version": VERSION,
        "mode": mode,
        "date": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "packages": {module.__name__: module.__version__ for module in (lowp_sycl, dpctl, dpnp)},
        "system": _system(),
        "python": f"{platform.python_implementation()} {platform.python_version()}",
        "device": describe_device(context),
        "seed": seed,
        **more,
    }


def document(head: dict[str, Any], results: Sequence[Result]) -> dict[str, Any]:
    # JSON has no infinity.
    cases = [
        {name: "inf" if value == math.inf else value for name, value in result.stored.items()}
        for result in results
    ]
    return {**head, "summary": counts(results), "cases": cases}
