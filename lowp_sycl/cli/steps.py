"""What `quantize` prints: each tensor's step, and a summary."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from lowp_sycl.cli.long_job import count, fallback_lines, mebibytes
from lowp_sycl.cli.text import for_terminal
from lowp_sycl.models.mapped import Model
from lowp_sycl.models.recipe import FileStep, nbytes


def print_steps(steps: Sequence[FileStep]) -> None:
    names = [for_terminal(step.tensor.name) for step in steps]
    width = min(max(map(len, names)), 64)
    for name, step in zip(names, steps, strict=True):
        shape = " x ".join(map(str, step.tensor.shape))
        change = f"{step.tensor.type} -> {step.type}" if step.target else f"{step.type} stays"
        remark = f"  (fallback from {step.wanted})" if step.falls_back else ""
        print(f"{name:{width}} {shape:>18}  {change:22} {mebibytes(nbytes(step)):>13}{remark}")


def print_summary(model: Model, output: object, file_bytes: int, steps: Sequence[FileStep]) -> None:
    weights = sum(step.tensor.size for step in steps)
    before = sum(path.stat().st_size for path in model.files)
    for label, path, size, tensor_bytes in (
        ("input", model.path, before, sum(step.tensor.nbytes for step in steps)),
        ("output", output, file_bytes, sum(nbytes(step) for step in steps)),
    ):
        bits = 8 * tensor_bytes / weights
        print(f"{label:6} {mebibytes(size):>14} {bits:6.2f} bits per weight  {for_terminal(path)}")
    groups = collections.defaultdict(list)
    for step in steps:
        groups[step.type, step.target is not None].append(nbytes(step))
    for (name, converts), sizes in sorted(groups.items(), key=lambda item: -sum(item[1])):
        unchanged = "" if converts else ", unchanged"
        print(f"{mebibytes(sum(sizes)):>21} in {count(len(sizes))} of {name}{unchanged}")
    for line in fallback_lines(steps):
        print(line)
