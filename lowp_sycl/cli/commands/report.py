"""lowp-sycl report."""

from __future__ import annotations

import argparse
import functools
from pathlib import Path

from lowp_sycl._text import for_terminal
from lowp_sycl.check import cases, page, results, timing
from lowp_sycl.check.backends.base import OneVariant
from lowp_sycl.check.baseline import Baseline
from lowp_sycl.check.cases.case import Case
from lowp_sycl.check.runner import Runner, command_line, run_all
from lowp_sycl.cli import runner_options
from lowp_sycl.cli.long_job import notice, stoppable
from lowp_sycl.errors import DeviceError, LowpMemoryError, LowpValueError
from lowp_sycl.jobs.progress import reporting
from lowp_sycl.models.output import check_output, whole_file
from lowp_sycl.runtime.devices import devices


def _holds_nothing_else(path: Path) -> bool:
    """Whether `path` is an earlier report, or empty."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(page.OPENING)) in (b"", page.OPENING.encode())


def _run_all(runners: list[Runner], selected: list[Case]) -> list[results.Result]:
    found: list[results.Result] = []
    with reporting(True) as report:
        for number, case in enumerate(selected):
            report(f"{runners[0].mode} {case.op}", number / len(selected))
            found += run_all(runners, [case])
    if found or not isinstance(runners[0].backend, OneVariant):
        print(for_terminal(results.summary(runners[0].mode, found)), flush=True)
    return found


def _baselines(arguments: argparse.Namespace, selected: list[Case]) -> dict[str, Baseline]:
    """By mode."""
    found: dict[str, Baseline] = {}
    for path in arguments.baseline:
        old = runner_options.read_baseline(path, ["test", "perf"], arguments.slowdown, selected)
        if found.setdefault(old.mode, old) is not old:
            raise LowpValueError(
                f"--baseline: two runs are from `{old.mode}`; give at most one of test and one of "
                "perf"
            )
    return found


def run(arguments: argparse.Namespace) -> int:
    path, elements = arguments.file, 1 << arguments.log2_elements
    replace = arguments.force or _holds_nothing_else(path)
    check_output(path, arguments.baseline, replace)
    listed = {"test": cases.standard(), "perf": cases.timed(elements)}
    by_name_only: list[Case] = []
    (listed["test"] if arguments.exhaustive else by_name_only).extend(cases.exhaustive())
    everything = listed["test"] + listed["perf"]
    selected = cases.select(everything, arguments.ops, arguments.params, by_name_only)
    chosen = {case.name for case in selected}
    listed["test"] += [case for case in by_name_only if case.name in chosen]
    picked = {mode: [c for c in own if c.name in chosen] for mode, own in listed.items()}
    baselines = _baselines(arguments, selected)
    seeds = [arguments.seed, *(baselines[mode].seed for mode in listed if mode in baselines), 0]
    seed = next(seed for seed in seeds if seed is not None)
    # The file is opened first, so that a folder which cannot be written is known before the long
    # part.
    with (
        runner_options.contestants(arguments) as contest,
        stoppable(),
        whole_file(path, arguments.baseline, replace) as file,
    ):
        context, rival = contest.context, contest.rival.reference
        runner = functools.partial(Runner, seed=seed, is_public=True)
        testers = [
            runner("test", backend, against=rival, baseline=baselines.get("test"), arguments=flags)
            for backend, flags in contest.backends.items()
        ]
        found = {"test": _run_all(testers, picked["test"])}
        head = results.heading("report", context, seed, **contest.heading)
        try:
            head["copy_bytes_per_second"] = timing.copy_bandwidth(context, elements)
        except (DeviceError, LowpMemoryError) as error:
            notice(f"nothing was timed: {error}")
            picked["perf"] = []
        size = [f"--log2-elements={arguments.log2_elements}"]
        twins = contest.twins(elements)
        timers = [
            runner(
                "perf",
                backend,
                baseline=baselines.get("perf"),
                arguments=size + flags * (not rival),
                twins=twins,
            )
            for backend, flags in contest.backends.items()
        ]
        found["perf"] = _run_all(timers, picked["perf"])
        variants: list[results.Result] = []
        if results.OWN in head["backends"]:
            timers = [
                runner("perf", v, arguments=[*size, f"--backend={v.name}"])
                for v in OneVariant.all_on(context)
            ]
            variants = _run_all(timers, picked["perf"])
        conclusions = [for_terminal(old.conclusion(found[m])) for m, old in baselines.items()]
        evidence = page.Evidence(
            head,
            command_line(arguments.words, is_public=True),
            [results.describe_listed(caps) for caps in devices() if caps != context.caps],
            found,
            {mode: len(own) * len(testers) for mode, own in listed.items()},
            conclusions,
            variants,
        )
        file.write(page.render(evidence).encode(errors="backslashreplace"))
    print(*conclusions, f"Wrote {for_terminal(path)}", sep="\n")
    return results.exit_status("test", found["test"] + found["perf"] + variants)
