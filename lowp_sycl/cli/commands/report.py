"""lowp-sycl report."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

from lowp_sycl.check import cases, page, results, timing
from lowp_sycl.check.cases.case import Case
from lowp_sycl.check.runner import Runner
from lowp_sycl.cli import runner_options
from lowp_sycl.cli.long_job import stoppable
from lowp_sycl.cli.text import for_terminal
from lowp_sycl.models.output import check_output, whole_file
from lowp_sycl.runtime.context import context_for
from lowp_sycl.runtime.devices import devices


def register(commands: Any) -> None:
    description = "write the probe, the comparison and the timings as one HTML page"
    parser = commands.add_parser("report", help=description, description=description)
    parser.add_argument("file", type=Path, metavar="FILE.html")
    runner_options.add_selection(parser)
    runner_options.add_size(parser)
    parser.add_argument("--force", action="store_true", help="replace a file that is no report")
    parser.set_defaults(run=run)


def _holds_nothing_else(path: Path) -> bool:
    """Whether `path` is an earlier report, or empty."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(page.OPENING)) in (b"", page.OPENING.encode())


def _run_all(runner: Runner, selected: list[Case]) -> list[results.Result]:
    found: list[results.Result] = []
    for case in selected:
        if sys.stderr.isatty():
            progress = f"{runner.mode} {len(found) + 1}/{len(selected)} {case.op}"
            print(f"\x1b[K{progress}\r", end="", file=sys.stderr, flush=True)
        found.append(runner.run(case))
    if sys.stderr.isatty():
        print("\x1b[K", end="", file=sys.stderr, flush=True)
    print(results.summary(runner.mode, found), flush=True)
    return found


def run(arguments: argparse.Namespace) -> int:
    path, seed, elements = arguments.file, arguments.seed or 0, 1 << arguments.log2_elements
    replace = arguments.force or _holds_nothing_else(path)
    check_output(path, [], replace)
    standard, timed = cases.standard(), cases.timed(elements)
    chosen = {case.name for case in cases.select(standard + timed, arguments.ops, arguments.params)}
    context = context_for(arguments.device)
    size = [f"--log2-elements={arguments.log2_elements}"]
    # Opened first, so that a folder which cannot be written is known before the long part.
    with stoppable(), whole_file(path, [], replace) as file:
        tests = _run_all(Runner("test", context, seed), [c for c in standard if c.name in chosen])
        bandwidth = timing.copy_bandwidth(context, elements)
        timer = Runner("perf", context, seed, arguments=size)
        timings = _run_all(timer, [case for case in timed if case.name in chosen])
        head = results.heading("report", context, seed, copy_bytes_per_second=bandwidth)
        others = [f"{c.name} ({c.filter_string})" for c in devices() if c != context.caps]
        file.write(page.render(head, others, tests, timings).encode())
    print(f"Wrote {for_terminal(path)}")
    return results.exit_status("test", tests + timings)
