"""lowp-sycl test, perf and support."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

from lowp_sycl.check import cases, results, tensor_files, timing
from lowp_sycl.check.baseline import Baseline
from lowp_sycl.check.cases.case import Case
from lowp_sycl.check.libggml import VARIABLE, Ggml
from lowp_sycl.check.runner import Runner
from lowp_sycl.cli import runner_options
from lowp_sycl.cli.results import PRINTERS
from lowp_sycl.cli.text import for_terminal
from lowp_sycl.errors import LowpValueError
from lowp_sycl.runtime.context import Context, context_for

_MODES = {
    "test": "compare the kernels' results with a reference",
    "perf": "time the kernels",
    "support": "show which cases a device runs, and by which path",
}


def _ratio(text: str) -> float:
    if not float(text) > 1:
        raise argparse.ArgumentTypeError(f"{text} is not a ratio above 1")
    return float(text)


def register(commands: Any) -> None:
    for mode, description in _MODES.items():
        parser = commands.add_parser(mode, help=description, description=description)
        parser.set_defaults(
            run=run, exhaustive=False, against=None, ggml_library=None, slowdown=1.5
        )
        runner_options.add_selection(parser)
        add = parser.add_argument
        add("--list-ops", action="store_true", help="print the op names and stop")
        add("--output", choices=PRINTERS, default="console")
        add("--input", type=Path, metavar="FILE", help="use the tensors of a .npy or .safetensors")
        add("--baseline", type=Path, metavar="OLD.json", help="compare with an earlier run")
        add("--require", choices=["native"], help="fail where float16 is emulated or refused")
        if mode == "perf":
            runner_options.add_size(parser)
            add(
                "--slowdown",
                type=_ratio,
                metavar="RATIO",
                help="a case this many times slower than its baseline fails (default: 1.5)",
            )
        else:
            add("--exhaustive", action="store_true", help="add every input of 16 bits or fewer")
        if mode == "test":
            add("--against", metavar="DEVICE|ggml", help="compare with another device, or ggml")
            add("--ggml-library", metavar="PATH", help=f"libggml's folder (default: ${VARIABLE})")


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


def _rival(arguments: argparse.Namespace) -> tuple[Context | Ggml | None, str | None, list[str]]:
    """What --against names, a description of it, and the flags that name it again."""
    if (arguments.against or "").lower() == "ggml":
        ggml = Ggml(arguments.ggml_library)
        return ggml, f"ggml, {ggml.path}", ["--against", "ggml", "--ggml-library", str(ggml.path)]
    if arguments.ggml_library:
        raise LowpValueError("--ggml-library is for --against ggml; pass both or neither")
    if arguments.against is None:
        return None, None, []
    other = context_for(arguments.against)
    caps = other.caps
    description = f"{caps.name} ({caps.filter_string}), driver {caps.driver}"
    return other, description, ["--against", caps.filter_string]


def _baseline(arguments: argparse.Namespace, selected: list[Case]) -> Baseline | None:
    if arguments.baseline is None:
        return None
    baseline = Baseline(arguments.baseline, arguments.command, arguments.slowdown)
    if not any(case.name in baseline.cases for case in selected):
        raise LowpValueError(
            f"--baseline: {baseline.path} has none of these cases; pass the flags of that run"
        )
    return baseline


def _conclude_baseline(baseline: Baseline, found: list[results.Result]) -> str:
    shared = [result for result in found if result.name in baseline.cases]
    text = (
        f"{results.counts(found)['regressions']} regressions in the {len(shared)} cases shared "
        f"with {baseline.path} ({baseline.device})"
    )
    hashed = [result for result in shared if result.hash and baseline.cases[result.name].hash]
    if unlike := sum(not baseline.same_inputs(result) for result in hashed):
        text += f"; {unlike} had other inputs, so their outputs were not compared"
    return text


def run(arguments: argparse.Namespace) -> int:
    if arguments.list_ops:
        print("\n".join(cases.op_names()))
        return 0
    mode, selected = arguments.command, _selected(arguments)
    baseline = _baseline(arguments, selected)
    seed = arguments.seed if arguments.seed is not None else baseline.seed if baseline else 0
    context = context_for(arguments.device)
    rival, against, flags = _rival(arguments)
    if rival is context:
        _notice(f"--against names the device under test, {context.caps.filter_string}")
    for flag in ("input", "require", "log2_elements"):
        if value := getattr(arguments, flag, None):
            flags.append(f"--{flag.replace('_', '-')}={value}")
    head = results.heading(mode, context, seed, against=against)
    if mode == "perf":
        head["copy_bytes_per_second"] = timing.copy_bandwidth(context, 1 << arguments.log2_elements)
    runner = Runner(mode, context, seed, rival, arguments.require is not None, baseline, flags)
    found = PRINTERS[arguments.output](head, map(runner.run, selected))
    if baseline:
        stream = sys.stdout if arguments.output == "console" else sys.stderr
        print(for_terminal(_conclude_baseline(baseline, found)), file=stream)
    status = results.exit_status(mode, found)
    if status == 2:
        _notice("nothing ran: none of the chosen cases is supported")
    return status
