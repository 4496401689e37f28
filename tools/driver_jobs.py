"""What gpu_driver.py launches: the runner's cases, and the calls that have no case.

    python tools/driver_jobs.py DEVICE LOG < NAMES

runs the named jobs, and adds a line of JSON to LOG for each.
"""

from __future__ import annotations

import contextlib
import functools
import io
import json
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import gguf
import numpy as np

import lowp_sycl as lp
from lowp_sycl.check import cases
from lowp_sycl.check.cases.case import Case
from lowp_sycl.check.guards import Guarded
from lowp_sycl.cli.main import main
from lowp_sycl.dtypes.formats import resolve
from lowp_sycl.ops.operand import new_operand
from lowp_sycl.quant import faults
from lowp_sycl.runtime import modules, self_check, settings, submission
from lowp_sycl.runtime.context import Context, context_for, overridden

Job = Callable[[Context], object]

#: Before a module's name, this makes a job that only builds it.
BUILD = "build "


def _case(case: Case, context: Context) -> None:
    case.path(context)
    job = case.prepare(Guarded(context), case.inputs(0))
    job.call()
    job.read()


def _emulated(job: Job, context: Context) -> None:
    with overridden(fp16="emulated"):
        job(context_for(context.queue))


def _self_check(context: Context) -> None:
    """Its kernels, which a device that returns garbage never gets as far as."""
    memory = context.allocate(1 << 12)
    for name in "self_check_gpu", "self_check_half_gpu":
        context.submit(context.kernel(name), [memory, self_check.NO_OFFSET], 64, 64, memory, 0)
    assert self_check.outcome(context.queue, settings.Settings()).status == self_check.FAILED


def _arrays(context: Context) -> None:
    """Filling and strided copying, in each width."""
    for dtype in "uint8", "float16", "float32", "int64":
        x = lp.zeros((5, 20, 70), dtype, device=context.queue)
        for view in x.T, x[:, ::2, 1:], x[::-1, 0, ::3], x[0].T:
            lp.asnumpy(view.copy())


def _errors(context: Context) -> None:
    for dtype in "float32", "float16", "bfloat16", "float8_e4m3fn":
        x = lp.zeros((64, 256), dtype, device=context.queue)
        for axis in None, 0, 1:
            lp.error(x, x, axis=axis)
        lp.error(x.reshape(-1, 2), x.reshape(-1, 2), axis=0)
        lp.error(x, x, importance=np.ones(256, np.float32))


def _codes(context: Context) -> None:
    for name in "int4", "int8":
        codes = lp.zeros((8, 64), name, device=context.queue)
        lp.Quantized.from_codes(codes, name, np.float32(1)).codes  # noqa: B018
    for dtype in "uint8", "int64":
        faults.first_outside(context, new_operand(context, (64,), resolve(dtype)), (-1, 0, 1))


def _mixed_types(context: Context) -> None:
    """Pairs of types that the cases have only one way round, or not at all."""
    wide = lp.zeros((8, 256), "float32", device=context.queue)
    lp.cast(wide, "float32", saturate=True)
    lp.cast(lp.zeros(8, "int64", device=context.queue), "float64")
    for dtype in "float16", "bfloat16", "float8_e4m3fn":
        narrow = lp.zeros((8, 256), dtype, device=context.queue)
        lp.add(wide, narrow)
        lp.div(wide, narrow)
        for target in "float32", "bfloat16", "float8_e5m2":
            lp.fuse(lambda x, target=target: lp.cast(x * 2, target))(narrow)
        for name in ("int8", "float8_e4m3fn") if narrow.dtype.itemsize == 2 else ():
            lp.quantize(narrow, name, axis=1, block_size=32)


def _model(context: Context) -> None:
    """Its tensors are in a file's mapping."""
    writer = gguf.GGUFWriter("model.gguf", "llama")
    for name in "token_embd", "blk.0.attn_q", "blk.0.ffn_down":
        writer.add_tensor(f"{name}.weight", np.ones((32, 512), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    device = "-b", context.caps.filter_string
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        status = main(["quantize", "model.gguf", "small.gguf", "q4_k", *device])
    assert status == 0, output.getvalue()
    for path in "model.gguf", "small.gguf":
        for tensor in lp.load_gguf(path, device=context.queue).values():
            lp.asnumpy(lp.dequantize(tensor) if isinstance(tensor, lp.Quantized) else tensor)


def by_name() -> dict[str, Job]:
    jobs: dict[str, Job] = {case.name: functools.partial(_case, case) for case in cases.standard()}
    for job in _self_check, _arrays, _errors, _codes, _mixed_types, _model:
        jobs[job.__name__.lstrip("_")] = job
    # LOWP_SYCL_FP16=emulated has modules of its own.
    for name, other in list(jobs.items()):
        if "=f16" in name or other in (_arrays, _errors, _mixed_types) or name.startswith("FUSE"):
            jobs[f"{name} emulated"] = functools.partial(_emulated, other)
    return jobs


@contextlib.contextmanager
def _watched(launched: set[str]) -> Iterator[None]:
    """Notes the modules that are launched, and keeps garbage from steering any job: after each real
    copy to the host all its bits are set, which is how a kernel says that it found no fault."""
    submit, copy = Context.submit, submission.copy

    def noted(context: Context, kernel: modules.Kernel, *rest: Any) -> Any:
        launched.add(kernel.name)
        return submit(context, kernel, *rest)

    def overwritten(queue: Any, target: Any, source: Any, nbytes: int) -> None:
        copy(queue, target, source, nbytes)
        if isinstance(target, np.ndarray):
            target[:nbytes] = 0xFF

    with (
        mock.patch.object(Context, "submit", noted),
        mock.patch.object(submission, "copy", overwritten),
        np.errstate(all="ignore"),
    ):
        yield


def _run(device: str, log: Path, names: list[str]) -> None:
    context, jobs = context_for(device), by_name()
    if device.startswith("level_zero"):
        assert "libze_validation_layer" in Path("/proc/self/maps").read_text()
    for name in names:
        launched: set[str] = set()
        error = None
        try:
            with _watched(launched):
                if name.startswith(BUILD):
                    context.kernel(name.removeprefix(BUILD))
                else:
                    jobs[name](context)
                context.wait()
        except Exception as cause:
            error = "".join(traceback.format_exception_only(cause)).strip()
        with log.open("a") as file:
            print(json.dumps({"job": name, "modules": sorted(launched), "error": error}), file=file)


if __name__ == "__main__":
    _run(sys.argv[1], Path(sys.argv[2]), sys.stdin.read().splitlines())
