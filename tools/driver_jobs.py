"""What gpu_driver.py and gpu_results.py launch: the self-check, the runner's cases, and a model.

    python tools/driver_jobs.py launch|judge|hash DEVICE LOG < NAMES

runs the named jobs, and adds a line of JSON to LOG for each. "launch" is for a driver that executes
nothing. The other modes are for the rig: "judge" compares each job's outputs with its reference,
and "hash" only notes their hash, which takes less time.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from ctypes import c_int64, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from half_tile_case import HalfTile
from model_case import ModelFile
from seed_case import SeedInMemory

from lowp_sycl.check import cases
from lowp_sycl.check.cases.case import Case
from lowp_sycl.check.guards import Guarded
from lowp_sycl.check.judge import digest
from lowp_sycl.check.request import NotApplicable
from lowp_sycl.quant.format import rising
from lowp_sycl.runtime import interop, self_check, settings, submission
from lowp_sycl.runtime.context import Context, context_for, overridden
from lowp_sycl.runtime.launch import Launch

SELF_CHECK = "self_check"
#: Before a module's name, this makes a job that only builds it.
BUILD = "build "
#: After a case's name, this runs it with LOWP_SYCL_FP16=emulated, which has modules of its own.
EMULATED = " emulated"


@dataclass
class Record:
    job: str
    modules: set[str]
    hash: str | None = None
    error: str | None = None


def _cases(exhaustive: bool) -> dict[str, Case]:
    listed = [*cases.standard(), ModelFile(), HalfTile(), SeedInMemory()]
    listed += cases.exhaustive() if exhaustive else []
    return {case.name: case for case in listed}


def names(exhaustive: bool = False) -> list[str]:
    plain = list(_cases(exhaustive))
    with_half = [name for name in plain if "=f16" in name or name.startswith("FUSE")]
    return [SELF_CHECK, *plain, *(name + EMULATED for name in with_half)]


def _self_check(mode: str, context: Context) -> None:
    if mode != "launch":
        assert context.self_check.status == self_check.PASSED, context.self_check
        return
    # A device that returns garbage never gets past the first kernel.
    memory = context.allocate(1 << 14)
    for name in "self_check_gpu", "self_check_half_gpu", "self_check_packed_gpu":
        arguments = [(c_void_p, interop.address_of(memory)), (c_int64, 0)]
        context.submit([Launch(context.kernel(name), 64, 64, arguments)], memory)
    assert self_check.outcome(context.queue, settings.Settings()).status == self_check.FAILED


def _case(mode: str, context: Context, case: Case, record: Record) -> None:
    try:
        case.path(context)
    except NotApplicable:
        if context.caps.fp16:
            raise
        return
    guarded, inputs = Guarded(context), case.inputs(0)
    job = case.prepare(guarded, inputs)
    job.call()
    outputs = job.read()
    if mode != "launch":
        record.hash = digest(outputs[name] for name in sorted(outputs))
        record.error = guarded.broken_guard()
    if mode == "judge":
        record.error = record.error or case.judge(context, inputs, outputs).problem


@contextlib.contextmanager
def _watched_in_python(launched: set[str]) -> Iterator[None]:
    """Notes the modules that are launched, and keeps garbage from steering any job: after each real
    copy to the host all its bits are set, which is how a kernel says that it found no fault."""
    submit, copy = Context.submit, submission.copy

    def noted(context: Context, launches: Sequence[Launch], *rest: Any) -> Any:
        launched.update(launch.kernel.name for launch in launches)
        return submit(context, launches, *rest)

    def overwritten(queue: Any, target: Any, source: Any, nbytes: int) -> None:
        copy(queue, target, source, nbytes)
        if isinstance(target, np.ndarray):
            target[:nbytes] = 0xFF

    with (
        mock.patch.object(Context, "submit", noted),
        mock.patch.object(submission, "copy", overwritten),
        # The levels of a format's codes are read from the device too.
        mock.patch("lowp_sycl.quant.ggml.format.rising", lambda x: rising(np.arange(len(x)))),
        np.errstate(all="ignore"),
    ):
        yield


@contextlib.contextmanager
def _watched_by_the_rig(launched: set[str]) -> Iterator[None]:
    """Notes the modules that the rig's driver has launched since the last job."""
    try:
        yield
    finally:
        listing = Path(os.environ["LOWP_RIG_LAUNCHES"])
        launched.update(listing.read_text().replace("__sycl_kernel_", "").split())
        listing.write_text("")


def _run(mode: str, device: str, log: Path, jobs: list[str]) -> None:
    os.environ["LOWP_RIG_LAUNCHES"] = f"{log}.launches"
    context, by_name = context_for(device), _cases(exhaustive=True)
    if device.startswith("level_zero"):
        assert "libze_validation_layer" in Path("/proc/self/maps").read_text()
    watched = _watched_in_python if mode == "launch" else _watched_by_the_rig
    for name in jobs:
        record = Record(name, set())
        try:
            with watched(record.modules):
                if name == SELF_CHECK:
                    _self_check(mode, context)
                elif name.startswith(BUILD):
                    context.kernel(name.removeprefix(BUILD))
                elif name.endswith(EMULATED):
                    case = by_name[name.removesuffix(EMULATED)]
                    with overridden(fp16="emulated"):
                        _case(mode, context_for(context.queue), case, record)
                else:
                    _case(mode, context, by_name[name], record)
        except Exception as cause:
            record.error = "".join(traceback.format_exception_only(cause)).strip()
        # If the device is lost, this ends the process.
        context.wait()
        with log.open("a") as file:
            print(json.dumps(vars(record), default=sorted), file=file)


if __name__ == "__main__":
    _run(sys.argv[1], sys.argv[2], Path(sys.argv[3]), sys.stdin.read().splitlines())
