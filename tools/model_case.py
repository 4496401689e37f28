"""A case for the tools alone: quantizing a model file, whose tensors are in the file's mapping."""

from __future__ import annotations

import contextlib
import io
import tempfile
from pathlib import Path

import gguf
import numpy as np

import lowp_sycl as lp
from lowp_sycl.check import samples
from lowp_sycl.check.cases.case import Case, path_of
from lowp_sycl.check.guards import Guarded
from lowp_sycl.check.judge import Verdict, judge_parts
from lowp_sycl.check.request import Job, Outputs
from lowp_sycl.check.rounding import Tensor
from lowp_sycl.cli.main import main
from lowp_sycl.dtypes.formats import FLOAT16
from lowp_sycl.runtime.context import Context

_NAMES = ("token_embd.weight", "blk.0.attn_q.weight", "blk.0.ffn_down.weight")
_FORMAT = gguf.GGMLQuantizationType.Q8_0


def _write(path: Path, tensors: list[Tensor]) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    for name, tensor in zip(_NAMES, tensors, strict=True):
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _round_trip(context: Context, tensors: list[Tensor]) -> Outputs:
    """The values that the model's file and its quantized copy give when they are loaded."""
    with tempfile.TemporaryDirectory() as scratch:
        whole, small = Path(scratch, "whole.gguf"), Path(scratch, "small.gguf")
        _write(whole, tensors)
        device = "-b", context.caps.filter_string
        output = io.StringIO()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            status = main(["quantize", str(whole), str(small), _FORMAT.name.lower(), *device])
        assert status == 0, output.getvalue()
        return {
            f"{path.stem} {name}": lp.asnumpy(
                lp.dequantize(x) if isinstance(x, lp.Quantized) else x
            )
            for path in (whole, small)
            for name, x in lp.load_gguf(path, device=context.queue).items()
        }


class ModelFile(Case):
    def __init__(self) -> None:
        sources = [samples.gaussian((32, 512), FLOAT16)] * len(_NAMES)
        super().__init__("MODEL", {"format": _FORMAT.name.lower()}, sources)

    def path(self, context: Context) -> str:
        return path_of(context, "quantize", FLOAT16)

    def prepare(self, guarded: Guarded, inputs: list[Tensor]) -> Job:
        return Job(lambda: None, lambda: _round_trip(guarded.context, inputs), 0, 0)

    def judge(self, context: Context, inputs: list[Tensor], outputs: Outputs) -> Verdict:
        expected: Outputs = {}
        for name, x in zip(_NAMES, inputs, strict=True):
            data = gguf.quantize(x.astype(np.float32), _FORMAT)
            expected |= {f"whole {name}": x, f"small {name}": gguf.dequantize(data, _FORMAT)}
        return judge_parts(outputs, expected, reference="gguf")
