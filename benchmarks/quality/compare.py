"""The KL divergence of calibrated models, beside llm-compressor's and llama.cpp's.

    python benchmarks/quality/compare.py MODEL CALIBRATION.txt JUDGED.txt [OTHER.txt ...]

MODEL is a SmolLM2 or a GPT-2 on the hub. Every program calibrates on the same tokens. The peers'
files are kept in --folder, and are not made again.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import time
from pathlib import Path

from f16_models import make_f16
from transformers import AutoTokenizer

from lowp_sycl.hf.evaluation import evaluate
from lowp_sycl.hf.hub import located
from lowp_sycl.runtime.devices import queue_for

HERE = Path(__file__).parent
QUANTIZE = sys.executable, "-m", "lowp_sycl", "quantize"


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
    parser.add_argument("--judged-chunks", type=int, default=8)
    parser.add_argument("--formats", nargs="*", default=["int4:64", "nvfp4"])
    parser.add_argument("--mixtures", nargs="*", default=["Q4_K_M", "Q3_K_M", "Q2_K"])
    parser.add_argument("--llmcompressor", metavar="PYTHON", help="an interpreter that has it")
    parser.add_argument("--folder", type=Path, default=Path("build/quality"))
    given = parser.parse_args()
    source, folder = located(Path(given.model)), given.folder / given.model.partition("/")[2]
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer, text = AutoTokenizer.from_pretrained(source), folder / "calibration.txt"
    ids = tokenizer(given.calibration.read_text())["input_ids"]
    text.write_text(tokenizer.decode(ids[: 512 * given.chunks + 8]))

    def judge(label: str, path: Path, seconds: float = 0) -> None:
        found = [
            evaluate(path, source, judged, given.judged_chunks, queue_for(None), lambda _: None)
            for judged in given.judged
        ]
        cells = "".join("  {:.4f} +- {:.4f}".format(*each.kl_divergence) for each in found)
        size = sum(
            p.stat().st_size for p in (path.glob("*.safetensors") if path.is_dir() else [path])
        )
        print(
            f"{label:34}{size / 1e6:8.2f} MB{cells}" + f"  {seconds:.0f} s" * bool(seconds),
            flush=True,
        )

    # The first run calibrates, and the others use its statistics.
    statistics = folder / "statistics.safetensors"
    calibration = ["--calibrate", text, "--save-statistics", statistics, "--force"]
    for name in given.formats:
        seconds = run(*QUANTIZE, source, folder / "ours", name, *calibration)
        judge(f"{name}, calibrated", folder / "ours", seconds)
        calibration = ["--statistics", statistics, "--force"]
        run(*QUANTIZE, source, folder / "ours", name, "--force")
        judge(f"{name}, plain", folder / "ours")
        if given.llmcompressor and name.startswith("int4:"):
            for label, chunks in ("GPTQ", given.chunks), ("plain", 0):
                theirs, seconds = folder / f"{label}-{name}", 0.0
                if not theirs.exists():
                    arguments = source, theirs, name.partition(":")[2], text, chunks
                    seconds = run(given.llmcompressor, HERE / "gptq.py", *arguments)
                judge(f"{name}, llm-compressor's {label}", theirs, seconds)

    command = [sys.executable, HERE.parents[1] / "cmake" / "conda_env.py", "llama"]
    llama = Path(subprocess.check_output(command, text=True).strip()) / "bin"
    f16, imatrix = folder / "f16.gguf", folder / "imatrix.gguf"
    if given.mixtures and not imatrix.exists():
        make_f16(f16, given.model)
        run(llama / "llama-imatrix", "-m", f16, "-f", text, "-o", imatrix, "--no-ppl")
    for name in given.mixtures:
        seconds = run(
            *QUANTIZE, f16, folder / "ours.gguf", name, "--original", source, *calibration
        )
        judge(f"{name}, calibrated", folder / "ours.gguf", seconds)
        calibration = ["--statistics", statistics, "--force"]
        if not (theirs := folder / f"{name}.gguf").exists():
            run(llama / "llama-quantize", "--imatrix", imatrix, f16, theirs, name)
        judge(f"{name}, llama-quantize's", theirs)


if __name__ == "__main__":
    main()
