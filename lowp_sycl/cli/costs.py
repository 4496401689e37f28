"""The result of `compare` as a table, CSV or JSON."""

from __future__ import annotations

import csv
import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lowp_sycl.cli.long_job import count, fallback_lines, mebibytes, some_names
from lowp_sycl.cli.text import for_csv, for_terminal
from lowp_sycl.models.gguf.imatrix import Imatrix
from lowp_sycl.models.mapped import FileTensor
from lowp_sycl.models.recipe import FileStep, Recipe, Role, nbytes
from lowp_sycl.models.sinks.measure import Cost
from lowp_sycl.quant.measure import ErrorStats

JSON_VERSION = 1
WORST_SHOWN = 3


class Subject(NamedTuple):
    """What was measured, and where."""

    model: Path
    recipe: Recipe[FileTensor]
    imatrix: Imatrix
    device: str

    @property
    def weights(self) -> int:
        return sum(tensor.size for tensor in self.recipe.weights)

    @property
    def left_out(self) -> list[FileTensor]:
        return [tensor for tensor, role in self.recipe.roles.items() if role is Role.BUFFER]

    def kept(self, costs: list[Cost]) -> list[FileTensor]:
        """The weights that no format was to quantize."""
        measured = {step.tensor.name for cost in costs for step in cost.errors}
        return [tensor for tensor in self.recipe.weights if tensor.name not in measured]


def _worst(cost: Cost) -> list[tuple[FileStep, ErrorStats]]:
    return [(step, stats) for step, stats in cost.worst_first()[:WORST_SHOWN] if stats.noise]


def _figures(cost: Cost) -> dict[str, Any]:
    return {
        "format": cost.name,
        "bytes": cost.nbytes,
        "bits_per_weight": cost.bits_per_weight,
        "snr_db": cost.total.snr_db,
        "fallbacks": sum(step.falls_back for step in cost.steps),
    }


def print_table(subject: Subject, costs: list[Cost]) -> None:
    kept = len(subject.kept(costs))
    print(
        f"{for_terminal(subject.model)}: {subject.weights:,} weights; "
        f"{count(len(subject.recipe.weights) - kept)} to quantize, {kept:,} to keep; measured on "
        f"{for_terminal(subject.device)}"
    )
    if subject.imatrix.entries:
        print(f"errors are weighted by the importance in {for_terminal(subject.imatrix.path)}")
    if subject.left_out:
        print(f"left out, as no weights: {some_names(subject.left_out)}")
    width = max(len("format"), *(len(for_terminal(cost.name)) for cost in costs))
    head = f"{'format':{width}} {'size':>14} {'bits/weight':>12} {'SNR dB':>8}"
    print(f"\n{head}  worst tensors (SNR dB)")
    for cost in costs:
        row = (
            f"{for_terminal(cost.name):{width}} {mebibytes(cost.nbytes):>14} "
            f"{cost.bits_per_weight:12.2f} {cost.total.snr_db:8.2f}"
        )
        worst = [f"{e.snr_db:6.2f} {for_terminal(step.tensor.name)}" for step, e in _worst(cost)]
        for tensor in worst or ["none has an error"]:
            print(f"{row:{len(head)}}  {tensor}")
            row = ""
    lines = [
        line + (f" in {cost.name}" if cost.is_mixture else "")
        for cost in costs
        for line in fallback_lines(cost.steps)
    ]
    if lines:
        print("", *lines, sep="\n")


def _tensor_figures(cost: Cost) -> Iterator[dict[str, Any]]:
    for step, stats in cost.worst_first():
        yield {
            "name": step.tensor.name,
            "shape": step.tensor.shape,
            "type": step.type,
            "bytes": nbytes(step),
            "snr_db": stats.snr_db,
            "max_abs_error": stats.max_abs_error,
        }


def print_tensors(cost: Cost) -> None:
    names = [for_terminal(step.tensor.name) for step, _ in cost.worst_first()]
    width = min(max(map(len, ["tensor", *names])), 64)
    print(f"\n{'tensor':{width}} {'type':10} {'size':>14} {'SNR dB':>8} {'largest error':>14}")
    for name, row in zip(names, _tensor_figures(cost), strict=True):
        print(
            f"{name:{width}} {row['type']:10} {mebibytes(row['bytes']):>14} "
            f"{row['snr_db']:8.2f} {row['max_abs_error']:14.3g}"
        )


def print_tensors_csv(costs: list[Cost]) -> None:
    columns = "name", "type", "bytes", "snr_db", "max_abs_error"
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["format", *columns])
    for cost in costs:
        for row in _tensor_figures(cost):
            row["name"] = for_csv(row["name"])
            writer.writerow([for_csv(cost.name), *(row[column] for column in columns)])


def print_csv(costs: list[Cost]) -> None:
    ranks = range(1, WORST_SHOWN + 1)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    worst_columns = [f"worst_{rank}_{part}" for rank in ranks for part in ("tensor", "snr_db")]
    writer.writerow([*_figures(costs[0]), *worst_columns])
    for cost in costs:
        worst = [cell for step, e in _worst(cost) for cell in (for_csv(step.tensor.name), e.snr_db)]
        padding = [""] * (len(worst_columns) - len(worst))
        writer.writerow([*_figures(cost).values(), *worst, *padding])


def _finite(number: float) -> float | None:
    """JSON has no infinity."""
    return number if math.isfinite(number) else None


def print_json(subject: Subject, costs: list[Cost]) -> None:
    formats = []
    for cost in costs:
        tensors = [{**row, "snr_db": _finite(row["snr_db"])} for row in _tensor_figures(cost)]
        formats.append({**_figures(cost), "snr_db": _finite(cost.total.snr_db), "tensors": tensors})
    report = {
        "version": JSON_VERSION,
        "model": str(subject.model),
        "device": subject.device,
        "imatrix": subject.imatrix.path or None,
        "weights": subject.weights,
        "kept": [tensor.name for tensor in subject.kept(costs)],
        "left_out": [tensor.name for tensor in subject.left_out],
        "formats": formats,
    }
    print(json.dumps(report, indent=1))
