"""The result of `compare` as a table, CSV, JSON or a picture."""

from __future__ import annotations

import collections
import csv
import json
import math
import sys
import warnings
from pathlib import Path
from typing import Any, BinaryIO

from lowp_sycl._extras import require
from lowp_sycl.cli.long_job import count, fallback_lines, mebibytes, some_names
from lowp_sycl.cli.text import for_csv, for_terminal
from lowp_sycl.models.compare import Cost
from lowp_sycl.models.plan import Step
from lowp_sycl.models.roles import Roles
from lowp_sycl.quant import ErrorStats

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


def print_table(model: Path, device: str, roles: Roles, costs: list[Cost]) -> None:
    print(
        f"{for_terminal(model)}: {_weights(roles):,} weights; {count(len(roles.matrices))} to "
        f"quantize, {len(roles.kept):,} to keep; measured on {for_terminal(device)}"
    )
    if roles.left_out:
        print(f"left out, as no weights: {some_names(roles.left_out)}")
    width = max(len("format"), *(len(str(cost.candidate)) for cost in costs))
    head = f"{'format':{width}} {'size':>14} {'bits/weight':>12} {'SNR dB':>8}"
    print(f"\n{head}  worst tensors (SNR dB)")
    for cost in costs:
        row = (
            f"{cost.candidate!s:{width}} {mebibytes(cost.nbytes):>14} "
            f"{cost.bits_per_weight:12.2f} {cost.total.snr_db:8.2f}"
        )
        worst = [f"{e.snr_db:6.2f} {for_terminal(step.tensor.name)}" for step, e in _worst(cost)]
        for tensor in worst or ["none has an error"]:
            print(f"{row:{len(head)}}  {tensor}")
            row = ""
    if lines := [line for cost in costs for line in fallback_lines(cost.steps.values())]:
        print("", *lines, sep="\n")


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


def print_json(model: Path, device: str, roles: Roles, costs: list[Cost]) -> None:
    formats = []
    for cost in costs:
        tensors = [
            {
                "name": step.tensor.name,
                "shape": step.tensor.shape,
                "type": step.type,
                "bytes": cost.candidate.nbytes(step),
                "snr_db": _finite(stats.snr_db),
                "max_abs_error": stats.max_abs_error,
            }
            for step, stats in cost.worst_first()
        ]
        formats.append({**_figures(cost), "snr_db": _finite(cost.total.snr_db), "tensors": tensors})
    report = {
        "version": JSON_VERSION,
        "model": str(model),
        "device": device,
        "weights": _weights(roles),
        "kept": [tensor.name for tensor in roles.kept],
        "left_out": [tensor.name for tensor in roles.left_out],
        "formats": formats,
    }
    print(json.dumps(report, indent=1))


def draw(model: Path, costs: list[Cost], file: BinaryIO) -> None:
    """SNR against bits per weight, with a line down to each format's worst tensor."""
    figure = require("matplotlib.figure").Figure(figsize=(8, 5), dpi=150, layout="constrained")
    axes = figure.subplots()
    points, exact = collections.defaultdict(list), []
    for cost in costs:
        if worst := _worst(cost):
            point = cost.bits_per_weight, cost.total.snr_db, worst[0][1].snr_db
            points[point].append(str(cost.candidate))
        else:
            exact.append(str(cost.candidate))
    # Neighbours take turns for the side of their labels.
    for turn, ((bits, snr, lowest), names) in enumerate(sorted(points.items())):
        axes.plot([bits, bits], [snr, lowest], color="C0", linewidth=1)
        axes.plot(bits, snr, "o", color="C0", label=None if turn else "all quantized tensors")
        axes.plot(bits, lowest, "_", color="C3", label=None if turn else "worst tensor")
        offset, side = ((7, -3), "left") if turn % 2 else ((-7, 3), "right")
        axes.annotate(", ".join(names), (bits, snr), offset, textcoords="offset points", ha=side)
    if points:
        axes.legend(loc="lower right")
    remark = f"\nwithout error, so not drawn: {', '.join(exact)}" if exact else ""
    axes.set_title(for_terminal(model.absolute().name) + remark, parse_math=False)
    axes.set(xlabel="bits per weight", ylabel="signal-to-noise ratio (dB)")
    axes.margins(0.12)
    axes.grid(alpha=0.3)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format="png")
