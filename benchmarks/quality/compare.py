"""The KL divergence of calibrated models, beside auto-round's and llama.cpp's.

    python benchmarks/quality/compare.py MODEL CALIBRATION.txt JUDGED.txt [OTHER.txt ...]

MODEL is a SmolLM2 or a GPT-2 on the hub. Every program calibrates on the same tokens. The peers'
files are kept in --folder, and are not made again. A row has each text's figure, and their
geometric mean.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

from f16_models import make_f16
from transformers import AutoTokenizer

from lowp_sycl import jobs

HERE = Path(__file__).parent


def run(*command: object) -> float:
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("calibration", type=Path)
    parser.add_argument("judged", type=Path, nargs="+")
    parser.add_argument("--chunks", type=int, default=24, help="to calibrate on")
    parser.add_argument("--judged-chunks", type=int, default=32)
    parser.add_argument("--formats", nargs="*", default=["int4:64", "nvfp4"])
    parser.add_argument("--mixtures", nargs="*", default=["Q4_K_M", "Q2_K"])
    parser.add_argument("--folder", type=Path, default=Path("build/quality"))
    given = parser.parse_args()
    model, folder = given.model, given.folder / given.model.partition("/")[2]
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer, text = AutoTokenizer.from_pretrained(model), folder / "calibration.txt"
    ids = tokenizer(given.calibration.read_text())["input_ids"]
    text.write_text(tokenizer.decode(ids[: 512 * given.chunks + 8]))

    def judge(label: str, path: Path, seconds: float = 0) -> None:
        found = [
            jobs.evaluate(path, against=model, text=own, chunks=given.judged_chunks).kl_divergence
            for own in given.judged
        ]
        cells = "".join(f"{x:8.4f}" for x in (*found, statistics.geometric_mean(found)))
        print(f"{label:28}{cells}" + f"  {seconds:.0f} s" * bool(seconds), flush=True)

    def judge_ours(source: str | Path, output: Path, name: str) -> None:
        for label, data in ("with data", text), ("no data", True):
            start = time.perf_counter()
            jobs.quantize(source, output, name, calibrate=data, force=True)
            judge(f"{name}, {label}", output, time.perf_counter() - start)

    for name in given.formats:
        judge_ours(model, folder / "ours", name)
        if name.startswith("int4:"):
            theirs, seconds = folder / f"auto-round-{name}", 0.0
            if not theirs.exists():
                arguments = model, theirs, name.partition(":")[2], text, given.chunks
                seconds = run(sys.executable, HERE / "autoround.py", *arguments)
            judge(f"{name}, auto-round", next(theirs.iterdir()), seconds)

    command = [sys.executable, HERE.parents[1] / "cmake" / "conda_env.py", "llama"]
    llama = Path(subprocess.check_output(command, text=True).strip()) / "bin"
    f16, imatrix = folder / "f16.gguf", folder / "imatrix.gguf"
    if given.mixtures and not imatrix.exists():
        make_f16(f16, model)
        run(llama / "llama-imatrix", "-m", f16, "-f", text, "-o", imatrix, "--no-ppl")
    for name in given.mixtures:
        judge_ours(f16, folder / "ours.gguf", name)
        if not (theirs := folder / f"{name}.gguf").exists():
            run(llama / "llama-quantize", "--imatrix", imatrix, f16, theirs, name)
        judge(f"{name}, llama-quantize", theirs)


if __name__ == "__main__":
    main()
