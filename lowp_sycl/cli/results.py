"""Printing the runner's results as they come: by case or by op, as CSV, or as JSON."""

from __future__ import annotations

import csv
import itertools
import json
import sys
from collections.abc import Iterable
from typing import Any

from lowp_sycl._text import for_csv, for_terminal
from lowp_sycl.check import text
from lowp_sycl.check.device_facts import self_check_in_words
from lowp_sycl.check.results import (
    FAIL,
    STORED_FIELDS,
    UNSUPPORTED,
    Result,
    document,
    inexact_notice,
    summary,
)


def _say(line: str) -> None:
    print(for_terminal(line), flush=True)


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


def _show(head: dict[str, Any], result: Result, label: str | None = None) -> None:
    for line in text.lines(head["mode"], result, head.get("copy_bytes_per_second"), label):
        _say(line)


def _conclude(head: dict[str, Any], results: list[Result], failed: list[Result]) -> None:
    if notice := inexact_notice(results):
        _say(notice)
    _say(summary(head["mode"], results))
    if failed:
        _say("Failed:")
        for result in failed:
            _say(f"  {result.key}")
    for result in results:
        if result.regression:
            _say(f"Since the baseline, {result.key}: {result.regression}")


def _console(head: dict[str, Any], coming: Iterable[Result]) -> list[Result]:
    _introduce(head)
    results = []
    for result in coming:
        results.append(result)
        backends = head["backends"]
        if len(backends) > 1 and result.backend == backends[0]:
            _say(f"  {result.name}")
        # With several backends, each has a line below the case's name.
        _show(head, result, f"  {result.backend:{max(map(len, backends))}}" * (len(backends) > 1))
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
    writer.writerow(["device", "driver", "mode", "seed", *STORED_FIELDS])
    common = [head["device"]["name"], head["device"]["driver"], head["mode"], head["seed"]]
    results = []
    for result in coming:
        results.append(result)
        cells = (*common, *result.stored.values())
        writer.writerow(for_csv(cell) if isinstance(cell, str) else cell for cell in cells)
    return results


def _json(head: dict[str, Any], coming: Iterable[Result]) -> list[Result]:
    results = list(coming)
    print(json.dumps(document(head, results), indent=1, allow_nan=False))
    return results


#: Each prints a run, and returns its results.
PRINTERS = {"console": _console, "ops": _by_op, "csv": _csv, "json": _json}
