"""lowp-sycl compare: its result as a table, CSV or JSON."""

from __future__ import annotations

import argparse
import csv
import json
import math
import sys

from lowp_sycl import jobs
from lowp_sycl._text import counted, for_csv, for_terminal, listed
from lowp_sycl.cli.long_job import keywords, mebibytes, notice, stoppable
from lowp_sycl.jobs import Comparison, FormatCost, TensorCost

WORST_SHOWN = 3


def _worst(cost: FormatCost) -> list[TensorCost]:
    return [tensor for tensor in cost.tensors[:WORST_SHOWN] if tensor.snr_db < math.inf]


def _print_table(found: Comparison) -> None:
    measured = {tensor.name for cost in found.formats for tensor in cost.tensors}
    print(
        f"{for_terminal(found.model)}: {found.weights:,} weights; {counted(len(measured))} to "
        f"quantize, {len(found.kept):,} to keep; measured on {for_terminal(found.device)}"
    )
    if found.imatrix:
        print(f"errors are weighted by the importance in {for_terminal(found.imatrix)}")
    if found.left_out:
        print(f"left out, as no weights: {for_terminal(listed(found.left_out, 1))}")
    width = max(len("format"), *(len(for_terminal(cost.format)) for cost in found.formats))
    head = f"{'format':{width}} {'size':>14} {'bits/weight':>12} {'SNR dB':>8}"
    print(f"\n{head}  worst tensors (SNR dB)")
    for cost in found.formats:
        row = (
            f"{for_terminal(cost.format):{width}} {mebibytes(cost.bytes):>14} "
            f"{cost.bits_per_weight:12.2f} {cost.snr_db:8.2f}"
        )
        worst = [f"{tensor.snr_db:6.2f} {for_terminal(tensor.name)}" for tensor in _worst(cost)]
        for tensor in worst or ["none has an error"]:
            print(f"{row:{len(head)}}  {tensor}")
            row = ""
    if notes := [for_terminal(note) for cost in found.formats for note in cost.fallback_notes]:
        print("", *notes, sep="\n")


def _print_tensors(tensors: list[TensorCost]) -> None:
    names = [for_terminal(tensor.name) for tensor in tensors]
    width = min(max(map(len, ["tensor", *names])), 64)
    print(f"\n{'tensor':{width}} {'type':10} {'size':>14} {'SNR dB':>8} {'largest error':>14}")
    for name, tensor in zip(names, tensors, strict=True):
        print(
            f"{name:{width}} {tensor.type:10} {mebibytes(tensor.bytes):>14} "
            f"{tensor.snr_db:8.2f} {tensor.max_abs_error:14.3g}"
        )


def _print_tensors_csv(costs: list[FormatCost]) -> None:
    columns = "type", "bytes", "snr_db", "max_abs_error"
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["format", "name", *columns])
    for cost in costs:
        for tensor in cost.tensors:
            figures = (getattr(tensor, column) for column in columns)
            writer.writerow([for_csv(cost.format), for_csv(tensor.name), *figures])


def _print_csv(costs: list[FormatCost]) -> None:
    columns = "format", "bytes", "bits_per_weight", "snr_db", "fallbacks"
    ranks = range(1, WORST_SHOWN + 1)
    worst_columns = [f"worst_{rank}_{part}" for rank in ranks for part in ("tensor", "snr_db")]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow([*columns, *worst_columns])
    for cost in costs:
        worst = [cell for tensor in _worst(cost) for cell in (for_csv(tensor.name), tensor.snr_db)]
        padding = [""] * (len(worst_columns) - len(worst))
        writer.writerow([*(getattr(cost, column) for column in columns), *worst, *padding])


def run(arguments: argparse.Namespace) -> int:
    with stoppable():
        found = jobs.compare(**keywords(arguments, "output"))
    for text in found.notices:
        notice(text)
    if arguments.output == "csv":
        (_print_tensors_csv if arguments.against else _print_csv)(found.formats)
    elif arguments.output == "json":
        print(json.dumps(found.as_json(), indent=1))
    else:
        _print_table(found)
        if arguments.against:
            _print_tensors(found.formats[0].tensors)
    return 0
