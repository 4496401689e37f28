"""lowp-sycl quantize: each tensor's step, and a summary."""

from __future__ import annotations

import argparse
import collections
import contextlib
import sys

from lowp_sycl import jobs
from lowp_sycl._text import counted, for_terminal, listed
from lowp_sycl.cli.long_job import keywords, mebibytes, notice, stoppable


def _print_steps(output: jobs.Output) -> None:
    names = [for_terminal(step.tensor.name) for step in output.steps]
    width = min(max(map(len, names)), 64)
    for name, step in zip(names, output.steps, strict=True):
        shape = " x ".join(map(str, step.tensor.shape))
        change = f"{step.tensor.type} -> {step.type}" if step.target else f"{step.type} stays"
        remark = f"  (fallback from {step.wanted})" if step.falls_back else ""
        print(f"{name:{width}} {shape:>18}  {change:22} {mebibytes(step.nbytes):>13}{remark}")


def _print_summary(output: jobs.Output) -> None:
    is_split = output.path in output.files
    names = listed(map(str, output.files), 1) if is_split else output.path
    for label, path, size, bits in (
        ("input", output.input, output.input_bytes, output.input_bits_per_weight),
        ("output", names, output.bytes, output.bits_per_weight),
    ):
        print(f"{label:6} {mebibytes(size):>14} {bits:6.2f} bits per weight  {for_terminal(path)}")
    groups = collections.defaultdict(list)
    for step in output.steps:
        groups[step.type, step.target is not None].append(step.nbytes)
    for (name, converts), sizes in sorted(groups.items(), key=lambda item: -sum(item[1])):
        unchanged = "" if converts else ", unchanged"
        print(f"{mebibytes(sum(sizes)):>21} in {counted(len(sizes))} of {name}{unchanged}")
    for note in output.fallback_notes:
        print(for_terminal(note))


def run(arguments: argparse.Namespace) -> int:
    if arguments.calibrate == []:
        arguments.calibrate = True
    with stoppable():
        output = jobs.quantize(**keywords(arguments))
    for text in output.notices:
        notice(text)
    if output.rules:
        print(*output.rules, sep="\n", flush=True)
    # The rules have standard output to themselves, so that they can be sent to a file.
    with contextlib.redirect_stdout(sys.stdout if arguments.format else sys.stderr):
        if arguments.dry_run:
            _print_steps(output)
        _print_summary(output)
        if arguments.dry_run:
            print("dry run: nothing was written")
    return 0
