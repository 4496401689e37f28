"""The whole `lowp-sycl quantize` command, start-up included, beside `llama-quantize --pure`.

The model is a synthetic float16 llama with rows of 2048 and 5632, at its size and at twice that.
2^28 weights are 537 MB. Files go to the temporary folder, which TMPDIR chooses.
"""

from __future__ import annotations

import filecmp
import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import harness
import numpy as np

ROOT = Path(__file__).resolve().parent.parent
#: The least ratio to llama-quantize, where there is one.
TARGETS = {"Q4_K": 3.0, "Q8_0": None}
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
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert(program: list[str | Path], source: Path, output: Path, *rest: str) -> None:
    output.unlink(missing_ok=True)
    subprocess.run([*program, source, output, *rest], cwd=ROOT, check=True, capture_output=True)


def main() -> None:
    options = harness.options(__doc__, log2_elements=28)
    finder = [sys.executable, ROOT / "cmake" / "conda_env.py", "llama"]
    prefix = Path(subprocess.check_output(finder, text=True).strip())
    peer = [prefix / "bin" / "llama-quantize", "--pure"]
    command = [sys.executable, "-m", "lowp_sycl", "quantize"]
    # A run takes seconds, so a few rounds settle it.
    rounds = min(options.rounds, 3)
    seconds: dict[str, list[float]] = {name: [] for name in TARGETS if options.wants(name)}
    with tempfile.TemporaryDirectory() as folder:
        source, ours, theirs = (Path(folder, f"{name}.gguf") for name in ("in", "ours", "theirs"))
        for elements in options.elements, 2 * options.elements:
            write_model(source, elements)
            for name in seconds:
                threads = str(harness.CORES)
                jobs = {
                    "ours": functools.partial(convert, command, source, ours, name),
                    "peer": functools.partial(convert, peer, source, theirs, name, threads),
                }
                times = harness.race(jobs, rounds)
                if not filecmp.cmp(ours, theirs, shallow=False):
                    sys.exit(f"{name}: the two programs wrote different files")
                seconds[name].append(times["ours"])
                harness.show(
                    f"{name} {source.stat().st_size / 1e6:,.0f} MB in {times['ours']:.2f} s",
                    elements,
                    times["ours"],
                    harness.verdict(times["peer"] / times["ours"], "llama-quantize", TARGETS[name]),
                )
    for name, (once, twice) in seconds.items():
        print(
            f"{name}: twice the size takes {twice / once:.2f} times as long, which is "
            f"{2 * once - twice:.2f} s to start and {twice - once:.2f} s for each "
            f"{2 * options.elements / 1e6:,.0f} MB"
        )


if __name__ == "__main__":
    main()
