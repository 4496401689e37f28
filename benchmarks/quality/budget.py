"""The KL divergence of budgets, beside that of the best named mixture that fits each.

    python benchmarks/quality/budget.py MODEL FOLDER JUDGED.txt

FOLDER is the model's own under compare.py's --folder, which has its GGUF and its importance matrix.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from lowp_sycl import LowpValueError, jobs

MIXTURES = "IQ2_XS IQ2_M Q2_K IQ3_XXS IQ3_M Q3_K_M IQ4_XS Q4_K_S Q4_K_M Q5_K_M Q6_K"
BITS = "2.5 3 3.5 4 4.5 4.8 5.5 6.2 7 8"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("judged", type=Path)
    parser.add_argument("--judged-chunks", type=int, default=4)
    parser.add_argument("--mixtures", nargs="*", default=MIXTURES.split())
    parser.add_argument("--bits", nargs="*", default=BITS.split())
    given = parser.parse_args()
    f16, out, imatrix = (given.folder / f"{name}.gguf" for name in ("f16", "budget", "imatrix"))

    def measured(**choice: str) -> tuple[int, float] | None:
        """The file's size and its divergence, unless the budget is too small."""
        try:
            size = jobs.quantize(f16, out, **choice, imatrix=imatrix, force=True).bytes
        except LowpValueError:
            return None
        found = jobs.evaluate(
            out, against=given.model, text=given.judged, chunks=given.judged_chunks
        )
        return size, found.kl_divergence

    named = {name: found for name in given.mixtures if (found := measured(format=name))}
    for name, (size, divergence) in named.items():
        print(f"{name:12}{size / 1e6:8.2f} MB  {divergence:.4f}", flush=True)
    for bits in given.bits:
        if found := measured(bits=bits):
            fitting = [(own, name) for name, (size, own) in named.items() if size <= found[0]]
            best = "  {:.4f} with {}".format(*min(fitting)) if fitting else ""
            print(f"--bits {bits:5}{found[0] / 1e6:8.2f} MB  {found[1]:.4f}{best}", flush=True)


if __name__ == "__main__":
    main()
