"""The result of `compare` as a table, CSV or JSON."""

from __future__ import annotations

import csv
import json
import math
import sys
from collections.abc import Iterator
from typing import Any

from lowp_sycl.cli.long_job import count, fallback_lines, mebibytes, some_names
from lowp_sycl.cli.text import for_csv, for_terminal
from lowp_sycl.models.compare import Cost
from lowp_sycl.models.plan import Step, TypePlanner
from lowp_sycl.models.roles import Roles
from lowp_sycl.quant.measure import ErrorStats

JSON_VERSION = 1
WORST_SHOWN = 3


def _weights(roles: Roles) -> int:
    return sum(tensor.size for tensor in (*roles.matrices, *roles.kept))


def _worst(cost: Cost) -> list[tuple[Step, ErrorStats]]:
    return [(step, stats) for step, stats in cost.worst_first()[:WORST_SHOWN] if stats.noise]


def _figures(cost: Cost) -> dict[str, Any]:
    return {
        "format": str(cost.candidate),
        "bytes": cost.nbytes,
        "bits_per_weight": cost.bits_per_weight,
        "snr_db": cost.total.snr_db,
        "fallbacks": sum(step.falls_back for step in cost.steps.values()),
    }


def print_table(planner: TypePlanner, device: str, costs: list[Cost]) -> None:
    model, roles = planner.model.path, planner.roles
    print(
        f"{for_terminal(model)}: {_weights(roles):,} weights; {count(len(roles.matrices))} to "
        f"quantize, {len(roles.kept):,} to keep; measured on {for_terminal(device)}"
    )
    if planner.imatrix.entries:
        print(f"errors are weighted by the importance in {for_terminal(planner.imatrix.path)}")
    if roles.left_out:
        print(f"left out, as no weights: {some_names(roles.left_out)}")
    width = max(len("format"), *(len(for_terminal(cost.candidate)) for cost in costs))
    head = f"{'format':{width}} {'size':>14} {'bits/weight':>12} {'SNR dB':>8}"
    print(f"\n{head}  worst tensors (SNR dB)")
    for cost in costs:
        row = (
            f"{for_terminal(cost.candidate):{width}} {mebibytes(cost.nbytes):>14} "
            f"{cost.bits_per_weight:12.2f} {cost.total.snr_db:8.2f}"
        )
        worst = [f"{e.snr_db:6.2f} {for_terminal(step.tensor.name)}" for step, e in _worst(cost)]
        for tensor in worst or ["none has an error"]:
            print(f"{row:{len(head)}}  {tensor}")
            row = ""
    lines = [
        line + ("" if cost.candidate.mixture.uniform else f" in {cost.candidate}")
        for cost in costs
        for line in fallback_lines(cost.steps.values())
    ]
    if lines:
        print("", *lines, sep="\n")


def _tensor_figures(cost: Cost) -> Iterator[dict[str, Any]]:
    for step, stats in cost.worst_first():
        yield {
            "name": step.tensor.name,
            "shape": step.tensor.shape,
            "type": step.type,
            "bytes": cost.candidate.nbytes(step),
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
            writer.writerow([for_csv(cost.candidate), *(row[column] for column in columns)])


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


def print_json(planner: TypePlanner, device: str, costs: list[Cost]) -> None:
    model, roles, formats = planner.model.path, planner.roles, []
    for cost in costs:
        tensors = [{**row, "snr_db": _finite(row["snr_db"])} for row in _tensor_figures(cost)]
        formats.append({**_figures(cost), "snr_db": _finite(cost.total.snr_db), "tensors": tensors})
    report = {
        "version": JSON_VERSION,
        "model": str(model),
        "device": device,
        "imatrix": planner.imatrix.path or None,
        "weights": _weights(roles),
        "kept": [tensor.name for tensor in roles.kept],
        "left_out": [tensor.name for tensor in roles.left_out],
        "formats": formats,
    }
    print(json.dumps(report, indent=1))
