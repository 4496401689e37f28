"""The whole `lowp-sycl quantize` command, start-up included, beside llama-quantize.

The model is a synthetic float16 llama with rows of 2048 and 5632; 2^29 weights are 1.07 GB.
--log2-elements sets its size, and --only chooses among the rows. llama-quantize takes minutes for
IQ2_XS, so that row is run once. Files go to the temporary folder, which TMPDIR chooses.
"""

from __future__ import annotations

import compileall
import filecmp
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gguf
import harness
import numpy as np

import lowp_sycl as lp

ROOT = Path(__file__).resolve().parent.parent
#: A row's FORMAT, whether it is a mixture with importance, and its least ratio to llama-quantize.
ROWS = {
    "Q4_K": ("Q4_K", False, 3.0),
    "Q8_0": ("Q8_0", False, 1.0),
    "Q4_K_M with importance": ("Q4_K_M", True, 5.0),
    "IQ2_XS with importance": ("IQ2_XS", True, 3.0),
}
WIDTH, HIDDEN = 2048, 5632
VOCABULARY = 49152
LAYER = {
    **dict.fromkeys(("attn_q", "attn_output"), (WIDTH, WIDTH)),
    **dict.fromkeys(("attn_k", "attn_v"), (WIDTH // 4, WIDTH)),
    **dict.fromkeys(("ffn_gate", "ffn_up"), (HIDDEN, WIDTH)),
    "ffn_down": (WIDTH, HIDDEN),
}


def write_model(path: Path, elements: int) -> None:
    """Layers until the model has `elements` weights; the last matrix is cut short."""
    pool = 0.02 * np.random.default_rng(0).standard_normal(min(elements + HIDDEN, HIDDEN * WIDTH))
    pool = pool.astype(np.float16)
    writer, layers = gguf.GGUFWriter(path, "llama"), 0
    while elements > 0:
        for norm in "attn_norm", "ffn_norm":
            writer.add_tensor(f"blk.{layers}.{norm}.weight", np.ones(WIDTH, np.float32))
        for name, (rows, columns) in LAYER.items():
            rows = min(rows, -(-elements // columns))
            if rows > 0:
                matrix = pool[: rows * columns].reshape(rows, columns)
                writer.add_tensor(f"blk.{layers}.{name}.weight", matrix)
                elements -= matrix.size
        layers += 1
    writer.add_block_count(layers)
    writer.add_context_length(2048)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(32)
    writer.add_head_count_kv(8)
    writer.add_layer_norm_rms_eps(1e-5)
    # Reading a vocabulary is part of the job.
    writer.add_token_list([f"token{k}" for k in range(VOCABULARY)])
    writer.add_token_merges([f"token {k}" for k in range(VOCABULARY)])
    save(writer)


def write_imatrix(path: Path, model: Path) -> None:
    writer, rng = gguf.GGUFWriter(path, "imatrix"), np.random.default_rng(1)
    writer.add_array("imatrix.datasets", ["synthetic"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 512)
    for name in lp.load_gguf(model):
        if shape := LAYER.get(name.split(".")[2]):
            sums = rng.lognormal(0, 1, (1, shape[1])).astype(np.float32)
            writer.add_tensor(f"{name}.in_sum2", sums)
            writer.add_tensor(f"{name}.counts", np.ones((1, 1), np.float32))
    save(writer)


def save(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def seconds(program: list[str | Path], source: Path, output: Path, *rest: str) -> float:
    output.unlink(missing_ok=True)
    start = time.perf_counter()
    command = [*program, source, output, *rest]
    subprocess.run(command, cwd=source.parent, check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    options = harness.options(__doc__, log2_elements=29)
    # As pip does when it installs.
    compileall.compile_dir(ROOT / "lowp_sycl", quiet=1)
    finder = [sys.executable, ROOT / "cmake" / "conda_env.py", "llama"]
    prefix = Path(subprocess.check_output(finder, text=True).strip())
    with tempfile.TemporaryDirectory() as folder:
        source, small, matrix, ours, theirs = (
            Path(folder, f"{name}.gguf") for name in ("in", "small", "imatrix", "ours", "theirs")
        )
        write_model(source, options.elements)
        write_model(small, 1 << 16)
        write_imatrix(matrix, source)
        for row in filter(options.wants, ROWS):
            name, weighted, target = ROWS[row]
            # llama-quantize writes the matrix's path into its file, and we write only its name.
            flags = ["--imatrix", matrix.name] if weighted else ["--pure"]
            command = [sys.executable, "-m", "lowp_sycl", "quantize", *flags]
            peer = [prefix / "bin" / "llama-quantize", *flags]
            # The first of these brings the libraries into the page cache.
            start_up = min(seconds(command, small, ours, name) for _ in range(2))
            times = [
                (
                    seconds(command, source, ours, name),
                    seconds(peer, source, theirs, name, str(harness.CORES)),
                )
                for _ in range(
                    1 if name == "IQ2_XS" else min(options.rounds, 7 if name == "Q8_0" else 3)
                )
            ]
            if not filecmp.cmp(ours, theirs, shallow=False):
                sys.exit(f"{row}: the two programs wrote different files")
            own, other = map(statistics.median, zip(*times, strict=True))
            harness.show(
                row,
                options.elements,
                own,
                harness.verdict(other / own, "llama-quantize", target),
                f"{source.stat().st_size / 1e6:,.0f} MB in {own:.2f} s; {start_up:.2f} s if tiny",
            )


if __name__ == "__main__":
    main()
