"""Printing the runner's results as they come: by case or by op, as CSV, or as JSON."""

from __future__ import annotations

import csv
import dataclasses
import itertools
import json
import sys
from collections.abc import Iterable
from typing import Any

from lowp_sycl.check.device_facts import self_check_in_words
from lowp_sycl.check.results import FAIL, UNSUPPORTED, Result, document, inexact_notice, summary
from lowp_sycl.cli.text import for_csv, for_terminal


def _say(line: str) -> None:
    print(for_terminal(line), flush=True)


def _figures(result: Result, copy_bandwidth: float | None) -> list[str]:
    figures = [result.path] if result.path else []
    if result.max_ulp is not None:
        figures.append(f"max ulp {result.max_ulp:.3g}")
    if result.nmse is not None:
        figures.append(f"NMSE {result.nmse:.2g}")
    if result.reference not in (None, "numpy"):
        figures.append(f"against {result.reference}")
    if result.seconds and result.elements:
        figures += [f"{result.runs} runs", f"{result.seconds * 1e6:.1f} us/run"]
        figures.append(f"{result.elements / result.seconds / 1e9:.3f} G elements/s")
    if result.bytes_per_second and copy_bandwidth:
        figures.append(f"{result.bytes_per_second / 1e9:.2f} GB/s")
        figures.append(f"{result.bytes_per_second / copy_bandwidth:.0%} of copy")
    return figures


def _introduce(head: dict[str, Any]) -> None:
    device, bandwidth = head["device"], head.get("copy_bytes_per_second")
    _say(f"Device: {device['name']} ({device['filter_string']}), driver {device['driver']}")
    _say(
        f"  float16 {device['float16_path'] or 'not supported'}, {device['launch_shape']} launch "
        f"shape, seed {head['seed']}" + (f", copy {bandwidth / 1e9:.2f} GB/s" if bandwidth else "")
    )
    if device["self_check_fault"]:
        _say(f"  self-check {self_check_in_words(device)}")
    if head.get("against"):
        _say(f"Against: {head['against']}")


def _show(head: dict[str, Any], result: Result) -> None:
    if result.status == UNSUPPORTED:
        _say(f"  {result.name}: not supported [{result.reason}]")
        return
    word = "FAIL" if result.status == FAIL else "SUPPORTED" if head["mode"] == "support" else "OK"
    figures = ", ".join(_figures(result, head.get("copy_bytes_per_second")))
    _say(f"  {result.name}: {word}" + (f" [{figures}]" if figures else ""))
    for detail in result.reason, result.note, result.command and f"repeat: {result.command}":
        if detail:
            _say(f"      {detail}")


def _conclude(head: dict[str, Any], results: list[Result], failed: list[Result]) -> None:
    if notice := inexact_notice(results):
        _say(notice)
    _say(summary(head["mode"], results))
    if failed:
        _say("Failed:")
        for result in failed:
            _say(f"  {result.name}")
    for result in results:
        if result.regression:
            _say(f"Since the baseline, {result.name}: {result.regression}")


def _console(head: dict[str, Any], coming: Iterable[Result]) -> list[Result]:
    _introduce(head)
    results = []
    for result in coming:
        results.append(result)
        _show(head, result)
    _conclude(head, results, [result for result in results if result.status == FAIL])
    return results


def _by_op(head: dict[str, Any], coming: Iterable[Result]) -> list[Result]:
    """An op's cases must come together. Its first failure, and first refusal, are shown."""
    _introduce(head)
    results = []
    for op, group in itertools.groupby(coming, lambda result: result.op):
        own = list(group)
        results += own
        _say(f"{op:16}{summary(head['mode'], own)}")
        for status in FAIL, UNSUPPORTED:
            for result in [result for result in own if result.status == status][:1]:
                _show(head, result)
    _conclude(head, results, [])
    return results


def _csv(head: dict[str, Any], coming: Iterable[Result]) -> list[Result]:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(
        ["device", "driver", "mode", "seed", *(f.name for f in dataclasses.fields(Result))]
    )
    common = [head["device"]["name"], head["device"]["driver"], head["mode"], head["seed"]]
    results = []
    for result in coming:
        results.append(result)
        cells = (*common, *vars(result).values())
        writer.writerow(for_csv(cell) if isinstance(cell, str) else cell for cell in cells)
    return results


def _json(head: dict[str, Any], coming: Iterable[Result]) -> list[Result]:
    results = list(coming)
    print(json.dumps(document(head, results), indent=1, allow_nan=False))
    return results


#: Each prints a run, and returns its results.
PRINTERS = {"console": _console, "ops": _by_op, "csv": _csv, "json": _json}
