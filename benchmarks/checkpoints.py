"""`jobs.quantize` on a folder, beside copying that folder.

The model is a synthetic bfloat16 llama with rows of 2048 and 5632. 2^28 weights are 537 MB. Files
go to the temporary folder, which TMPDIR chooses, and neither side waits for the disk.
"""

from __future__ import annotations

import functools
import itertools
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import harness
import ml_dtypes
import numpy as np

import lowp_sycl as lp
from lowp_sycl import jobs

FORMATS = "float8_e4m3fn", "float8_e4m3fn:128x128", "int8", "int4:128", "nvfp4", "mxfp4"
#: The least ratio to the copy.
TARGET = 0.5
WIDTH, HIDDEN = 2048, 5632
LAYER = {
    **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (WIDTH, WIDTH)),
    **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (WIDTH // 4, WIDTH)),
    **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (HIDDEN, WIDTH)),
    "mlp.down_proj": (WIDTH, HIDDEN),
}


def write_model(folder: Path, elements: int) -> None:
    """Layers until the model has `elements` weights; the last matrix is cut short."""
    pool = np.random.default_rng(0).normal(0, 0.02, min(elements + HIDDEN, HIDDEN * WIDTH))
    pool, tensors = pool.astype(ml_dtypes.bfloat16), {}
    for layer, (name, (rows, columns)) in enumerate(itertools.cycle(LAYER.items())):
        rows = min(rows, -(-elements // columns))
        if rows <= 0:
            break
        matrix = pool[: rows * columns].reshape(rows, columns)
        tensors[f"model.layers.{layer // len(LAYER)}.{name}.weight"] = matrix
        elements -= matrix.size
    folder.mkdir()
    lp.save_safetensors(folder / "model.safetensors", tensors)
    # transformers lacks this architecture, so the fixed cost of asking it is not timed.
    (folder / "config.json").write_text('{"model_type": "synthetic", "dtype": "bfloat16"}')


def convert(name: str, source: Path, output: Path) -> None:
    jobs.quantize(source, output, name)


def seconds_of(job: Callable[[Path, Path], object], source: Path, output: Path) -> float:
    """Deleting the output is not counted."""
    start = time.perf_counter()
    job(source, output)
    seconds = time.perf_counter() - start
    shutil.rmtree(output)
    return seconds


def main() -> None:
    options = harness.options(__doc__, log2_elements=28)
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in"), Path(folder, "out")
        write_model(source, options.elements)
        for name in filter(options.wants, FORMATS):
            jobs = functools.partial(convert, name), shutil.copytree
            # The first round builds the kernels.
            _, *rounds = (
                [seconds_of(job, source, output) for job in jobs]
                for _ in range(1 + min(options.rounds, 5))
            )
            ours, copy = map(statistics.median, zip(*rounds, strict=True))
            verdict = harness.verdict(copy / ours, "copying the input", TARGET)
            harness.show(f"{name} in {ours:.2f} s", options.elements, ours, verdict)


if __name__ == "__main__":
    main()
