"""The report: one HTML page that needs no other file and runs no script."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import Any, NamedTuple

import numpy as np

from lowp_sycl.check.cases import rows as row_cases
from lowp_sycl.check.chart import Point, dot_plot, error_plot
from lowp_sycl.check.device_facts import device_facts, self_check_in_words
from lowp_sycl.check.results import (
    FAIL,
    OWN,
    UNSUPPORTED,
    Result,
    by_backend,
    counts,
    exit_status,
    inexact_notice,
    summary,
)
from lowp_sycl.ops.table import OPS

#: Every report starts so.
OPENING = '<!doctype html>\n<html lang="en" class="lowp-sycl-report">'

_NOTHING = "\N{EN DASH}"

#: The ops that need an approximation.
_PLOTTED = [name for name, op in OPS.items() if op.family == "tabled"]

_STYLE = """
:root { color-scheme: light dark; --line: #8884; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem; }
h2 { margin-top: 2.5rem; border-bottom: 1px solid var(--line); }
.table { overflow-x: auto; }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .15rem 1.2rem .15rem 0; border-bottom: 1px solid var(--line); }
td:first-child { min-width: 8rem; }
td:first-child, pre, li { overflow-wrap: anywhere; }
pre { white-space: pre-wrap; background: #8882; padding: .5rem; }
summary { cursor: pointer; margin: .8rem 0; }
.verdict { padding: .6rem 1rem; border-left: 5px solid #009e73; background: #8882; }
.verdict p { margin: .2rem 0; }
.verdict.partial { border-color: #e69f00; }
.verdict.bad { border-color: #d55e00; }
svg { width: 100%; font-size: 12px; }
svg text { fill: currentColor; }
.dots { stroke-width: 4; stroke-linecap: round; opacity: .7; }
.grid { stroke: var(--line); }
.copy { stroke: currentColor; stroke-width: 1.5; stroke-dasharray: 5 3; }
"""


class Evidence(NamedTuple):
    #: From results.heading, with the copy bandwidth if it could be measured.
    head: dict[str, Any]
    command: str
    #: The other devices, from results.describe_device.
    others: Sequence[dict[str, Any]]
    #: For "test" and for "perf": the results, and how many cases there are without filters.
    results: dict[str, list[Result]]
    totals: dict[str, int]
    #: A sentence for each baseline.
    conclusions: Sequence[str]
    #: The time of each kernel variant, for each case to which it applies.
    variants: Sequence[Result] = ()


def _tag(name: str, text: object) -> str:
    """Control characters are written as escapes, as for a terminal."""
    shown = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text))
    return f"<{name}>{escape(shown)}</{name}>"


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def cell(value: object) -> str:
        if value is None:
            return _tag("td", _NOTHING)
        return _tag("td", f"{value:.3g}" if isinstance(value, float) else value)

    lines = ["".join(_tag("th", name) for name in header), *("".join(map(cell, r)) for r in rows)]
    body = "\n".join(f"<tr>{line}</tr>" for line in lines if line)
    return f'<div class="table"><table>{body}</table></div>'


def _folded(title: str, content: str) -> str:
    return f"<details>{_tag('summary', title)}{content}</details>"


def _failures(results: Sequence[Result]) -> Iterator[str]:
    items = [
        f"<li>{_tag('b', r.key)}<br>{escape(r.reason or '')}{_tag('pre', r.command)}</li>"
        for r in results
        if r.status == FAIL
    ]
    if items:
        yield f"<h2>Failures</h2><ol>{''.join(items[:10])}</ol>"
    if items[10:]:
        yield _folded(f"{len(items) - 10} more", f'<ol start="11">{"".join(items[10:])}</ol>')


def _regressions(results: Sequence[Result]) -> Iterator[str]:
    if rows := [(result.key, result.regression) for result in results if result.regression]:
        yield f"<h2>Worse than the baseline</h2>{_table(('Case', 'Change'), rows[:10])}"
    if rows[10:]:
        yield _folded(f"{len(rows) - 10} more", _table((), rows[10:]))


def _variables(result: Result) -> dict[str, str]:
    return dict(re.findall(r"(\w+)=(\w+)", result.name))


def _result_type(result: Result) -> str | None:
    named = _variables(result)
    return None if result.op == "QUANTIZE" else named.get("type_dst", named.get("type"))


def _comparison(tests: Sequence[Result], whose: str) -> Iterator[str]:
    if not tests:
        return
    by_op = collections.defaultdict(list)
    for result in tests:
        by_op[result.op].append(result)

    def worst(results: list[Result], *types: str) -> float | None:
        typed = [r for r in results if _result_type(r) in types]
        return max((r.max_ulp for r in typed if r.max_ulp is not None), default=None)

    yield _tag("h2", f"Comparison{whose}")
    yield _tag(
        "p",
        "Errors are measured from the exact value, so correct rounding shows as 0.5 ulp, and a "
        "cast toward zero or at random as 1. A dash "
        f"({_NOTHING}) is no failure. It means that there is no such figure: no case with results "
        "of that type ran, or the case is judged by other means, such as its bytes or their hash.",
    )
    yield _table(
        ("Op", "Passed", "Failed", "Not supported", "Emulated", "Max ulp, 16-bit", "Max ulp, f32"),
        (
            (
                *(op, *list(counts(results).values())[:3]),
                sum(r.path == "emulated" for r in results),
                *(worst(results, "f16", "bf16"), worst(results, "f32")),
            )
            for op, results in by_op.items()
        ),
    )
    yield _folded(
        f"All {len(tests)} cases",
        _table(
            ("Case", "Status", "Path", "Max ulp", "NMSE", "Reference or reason"),
            ((r.name, r.status, r.path, r.max_ulp, r.nmse, r.reason or r.reference) for r in tests),
        ),
    )


def _place(result: Result) -> tuple[str, str, str]:
    """The chart, the row and the series of a timed case."""
    named = _variables(result)
    if result.op == "FLASH_ATTN_EXT":
        queries = f"{named['nb']} {named['type_q']} queries"
        return "Attention", f"{named['nh']} heads, {queries}", named["type_K"]
    if result.op.startswith("MUL_MAT") and named["type_b"] != "f32":
        row = f"n={named['n']}" + ", experts" * (result.op == "MUL_MAT_ID")
        return "Products with 16-bit activations", row, named["type_a"]
    if result.op == "MUL_MAT_ID":
        return "Products with experts", named["type_a"], f"n={named['n']}"
    if "format" in named:
        return "Quantization, from and to f32", named["format"], result.op.lower()
    if result.op == "CPY":
        if named["type_src"] != "f32":
            return "Casts", named["type_src"], "to f32"
        return "Casts", named["type_dst"], named.get("rounding", "from f32")
    if result.op in row_cases.OPS:
        return "Row ops", result.op, named["type"]
    if result.op == "MUL_MAT":
        layout = ":" + named["block_size"] if "block_size" in named else ""
        return "Products", named["type_a"] + layout, f"n={named['n']}"
    if result.op == "GET_ROWS":
        return "Row look-ups", named["type"], "to f32"
    if "chain" in named:
        return "Fused chains", named["chain"], named["type"]
    return "Element-wise ops", result.op, named["type"]


def _timings(timed: Sequence[Result], copy_bandwidth: float, whose: str) -> Iterator[str]:
    copy_rate = copy_bandwidth / 1e9
    rates = [(r, r.bytes_per_second / 1e9) for r in timed if r.bytes_per_second]
    if not rates:
        return
    charts = collections.defaultdict(list)
    for result, rate in rates:
        chart, row, series = _place(result)
        tooltip = f"{result.name}: {rate:.2f} GB/s, {rate / copy_rate:.0%} of copy"
        charts[chart].append(Point(row, series, rate, tooltip))
    yield _tag("h2", f"Timings{whose}")
    yield _tag(
        "p",
        f"Bytes read and written in a second, on {rates[0][0].elements:,} elements. The dashed "
        "line is the device's own copy of as many float32 values: a kernel near it is limited by "
        "memory, and one beyond it has its data in a cache.",
    )
    top_rate = max(copy_rate, *(rate for _, rate in rates))
    for title, points in charts.items():
        yield _tag("h3", title) + dot_plot(title, points, copy_rate, top_rate)
    yield _folded(
        f"All {len(rates)} timings",
        _table(
            ("Case", "Path", "ms a call", "GB/s", "Of copy"),
            (
                (r.name, r.path, (r.seconds or 0) * 1e3, rate, f"{rate / copy_rate:.0%}")
                for r, rate in rates
            ),
        ),
    )


def _side_by_side(timed: Sequence[Result], backends: Sequence[str]) -> Iterator[str]:
    def cell(result: Result) -> str:
        if not result.seconds:
            return result.status
        if result.max_ulp is not None:
            error = f"{result.max_ulp:.3g} ulp"
        elif result.nmse is not None:
            error = f"NMSE {result.nmse:.2g}"
        else:
            error = "other bytes" if result.note else "the right bytes"
        return f"{result.seconds * 1e3:.3g} ms, {error}"

    if timed and len(backends) > 1:
        by_case = itertools.groupby(timed, lambda result: result.name)
        yield "<h2>Speed beside error</h2>"
        yield _table(("Case", *backends), ((name, *map(cell, own)) for name, own in by_case))


def _variants(timed: Sequence[Result], variants: Sequence[Result]) -> Iterator[str]:
    by_case: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for result in variants:
        if result.seconds:
            by_case[result.name][result.backend.partition(":")[2]] = result.seconds * 1e3
    taken = {r.name: r.seconds * 1e3 for r in timed if r.backend == OWN and r.seconds}
    names = sorted({name for own in by_case.values() for name in own})
    if rows := [
        (case, taken.get(case), *map(own.get, names), min(own, key=own.__getitem__))
        for case, own in by_case.items()
        if len(own) > 1
    ]:
        yield "<h2>Kernel variants</h2>"
        yield _tag(
            "p",
            "Milliseconds for a call with the variant that the library chose, and with each that "
            "can run it. Where one is clearly faster than the choice, please pass this page on.",
        )
        yield _table(("Case", "As chosen", *names, "Fastest"), rows)


def _error_plots(tests: Sequence[Result], backends: Sequence[str]) -> Iterator[str]:
    curves: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for result in tests:
        if result.curve is not None and result.op.lower() in _PLOTTED:
            own = curves[result.op]
            own[result.backend] = np.maximum(own.get(result.backend, -1), result.curve)
    if curves:
        yield "<h2>Error against the input</h2>"
        yield _tag(
            "p",
            "The largest error in ulps, for each range of float16 inputs that the cases reached. "
            "With --exhaustive they reach every input. Correct rounding stays at or below 0.5.",
        )
    for op, own in curves.items():
        yield _tag("h3", op) + error_plot(op, own, backends)


def _verdict(evidence: Evidence) -> str:
    """Green only if every case ran, was judged exactly, and passed."""
    device, tests = evidence.head["device"], evidence.results["test"]
    everything = [*tests, *evidence.results["perf"], *evidence.variants]
    lines, is_whole = [], True
    for mode, found in evidence.results.items():
        ran, total = sum(r.status != UNSUPPORTED for r in found), evidence.totals[mode]
        # Rounded down, so that 100% means all.
        share = f"{1000 * ran // total / 10:g}%"
        lines.append(f"{summary(mode, found)}. {ran:,} of all {total:,} cases ran ({share}).")
        is_whole &= ran == total
    if notice := inexact_notice(tests):
        lines.append(f"{notice}.")
    lines += [f"Self-check: {self_check_in_words(device)}.", *evidence.conclusions]
    if device["self_check_fault"] or exit_status("test", everything):
        style, headline = "bad", "Faults were found"
        if exit_status("test", everything) == 2 and not device["self_check_fault"]:
            headline = "Nothing ran"
    elif is_whole and not notice:
        style, headline = "whole", "Every case ran and passed"
    else:
        style, headline = "partial", "A partial check: what ran has passed"
    text = "".join(_tag("p", line) for line in lines)
    return f'<div class="verdict {style}">{_tag("b", headline)}{text}</div>'


def render(evidence: Evidence) -> str:
    head, tests, timed = evidence.head, evidence.results["test"], evidence.results["perf"]
    device, bandwidth = head["device"], head.get("copy_bytes_per_second")
    others = [
        f"{other['name']} ({other['filter_string']}), self-check {self_check_in_words(other)}"
        for other in evidence.others
    ]
    facts = {
        "filter string": device["filter_string"],
        **device_facts(device),
        "copy bandwidth": bandwidth and f"{bandwidth / 1e9:.1f} GB/s, read and written",
        "other devices": "; ".join(others) or "none",
        "compared with": head["against"] or "the built-in references",
        "system": head["system"],
        "Python": head["python"],
        "packages": ", ".join(f"{name} {version}" for name, version in head["packages"].items()),
    }
    title = f"lowp_sycl on {device['name']}"
    parts = [
        OPENING,
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"{_tag('title', title)}<style>{_STYLE}</style>{_tag('h1', title)}",
        _tag("p", f"{head['date']}, seed {head['seed']}"),
        _tag("pre", evidence.command),
        _verdict(evidence),
        *_failures([*tests, *timed, *evidence.variants]),
        *_regressions([*tests, *timed]),
        f"<h2>Device and software</h2>{_table((), facts.items())}",
        *_side_by_side(timed, backends := head["backends"]),
        *_variants(timed, evidence.variants),
    ]
    for name in backends:
        whose = "" if backends == [OWN] else f": {name}"
        parts += _timings(by_backend(timed)[name], bandwidth, whose) if bandwidth else ()
        parts += _comparison(by_backend(tests)[name], whose)
    return "\n".join([*parts, *_error_plots(tests, backends), "</html>\n"])
