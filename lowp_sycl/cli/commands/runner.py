"""lowp-sycl test, perf and support."""

from __future__ import annotations

import argparse
import sys

from lowp_sycl._text import for_terminal
from lowp_sycl.check import cases, results, tensor_files, timing
from lowp_sycl.check.backends.base import Own
from lowp_sycl.check.cases.case import Case
from lowp_sycl.check.runner import Runner, run_all
from lowp_sycl.cli import runner_options
from lowp_sycl.cli.results import PRINTERS


def _notice(text: str) -> None:
    print(f"lowp-sycl: {for_terminal(text)}", file=sys.stderr)


def _selected(arguments: argparse.Namespace) -> list[Case]:
    others: list[Case] = []
    if arguments.input:
        parts, left_out = tensor_files.read_parts(arguments.input)
        if left_out:
            _notice(f"left out, as they hold no floating-point values: {', '.join(left_out)}")
        listed = cases.on_parts(parts)
    elif arguments.command == "perf":
        listed, others = cases.timed(1 << arguments.log2_elements), cases.standard()
    else:
        listed = cases.standard()
    (listed if arguments.exhaustive else others).extend(cases.exhaustive())
    return cases.select(listed, arguments.ops, arguments.params, others)


def run(arguments: argparse.Namespace) -> int:
    if arguments.list_ops:
        print("\n".join(cases.op_names()))
        return 0
    mode, selected = arguments.command, _selected(arguments)
    if arguments.output == "ops":
        ops = list(dict.fromkeys(case.op for case in selected))
        selected.sort(key=lambda case: ops.index(case.op))
    baseline = None
    if arguments.baseline:
        baseline = runner_options.read_baseline(
            arguments.baseline, [mode], arguments.slowdown, selected
        )
    seed = arguments.seed if arguments.seed is not None else baseline.seed if baseline else 0
    with runner_options.contestants(arguments, arguments.variants) as contest:
        context, rival, twins = contest.context, contest.rival.reference, None
        if isinstance(rival, Own) and rival.context is context:
            _notice(f"--against names the device under test, {context.caps.filter_string}")
        flags = [
            f"--{flag.replace('_', '-')}={value}"
            for flag in ("input", "require", "log2_elements")
            if (value := getattr(arguments, flag, None))
        ]
        head = results.heading(mode, context, seed, **contest.heading)
        if mode == "perf":
            elements = 1 << arguments.log2_elements
            head["copy_bytes_per_second"] = timing.copy_bandwidth(context, elements)
            twins = contest.twins(elements)
        native = arguments.require is not None
        runners = [
            Runner(
                mode,
                backend,
                seed,
                against=rival,
                require_native=native,
                baseline=baseline,
                arguments=own + flags,
                twins=twins,
            )
            for backend, own in contest.backends.items()
        ]
        coming = run_all(runners, selected)
        found = PRINTERS[arguments.output](head, coming)
    if baseline:
        stream = sys.stderr if arguments.output in ("csv", "json") else sys.stdout
        print(for_terminal(baseline.conclusion(found)), file=stream)
    status = results.exit_status(mode, found)
    if status == 2:
        _notice("nothing ran: none of the chosen cases is supported")
    return status
