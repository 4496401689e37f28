"""The report: one HTML page that needs no other file and runs no script."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import Any

from lowp_sycl.check.chart import Point, dot_plot
from lowp_sycl.check.device_facts import device_facts
from lowp_sycl.check.results import FAIL, OK, Result, counts, summary

#: Every report starts so.
OPENING = '<!doctype html>\n<html lang="en" class="lowp-sycl-report">'

_STYLE = """
:root { color-scheme: light dark; --line: #8884; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem; }
h2 { margin-top: 2.5rem; border-bottom: 1px solid var(--line); }
.table { overflow-x: auto; }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .15rem 1.2rem .15rem 0; border-bottom: 1px solid var(--line); }
td:first-child, pre, li { overflow-wrap: anywhere; }
pre { white-space: pre-wrap; background: #8882; padding: .5rem; }
summary { cursor: pointer; margin: .8rem 0; }
.verdict { padding: .6rem 1rem; border-left: 5px solid #009e73; background: #8882; }
.verdict.bad { border-color: #d55e00; }
svg { width: 100%; font-size: 12px; }
svg text { fill: currentColor; }
.grid { stroke: var(--line); }
.copy { stroke: currentColor; stroke-width: 1.5; stroke-dasharray: 5 3; }
"""


def _tag(name: str, text: object) -> str:
    return f"<{name}>{escape(str(text))}</{name}>"


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def cell(value: object) -> str:
        return _tag(
            "td", f"{value:.3g}" if isinstance(value, float) else "" if value is None else value
        )

    lines = ["".join(_tag("th", name) for name in header), *("".join(map(cell, r)) for r in rows)]
    body = "\n".join(f"<tr>{line}</tr>" for line in lines if line)
    return f'<div class="table"><table>{body}</table></div>'


def _folded(title: str, content: str) -> str:
    return f"<details>{_tag('summary', title)}{content}</details>"


def _failures(results: Sequence[Result]) -> Iterator[str]:
    items = [
        f"<li>{_tag('b', r.name)}<br>{escape(r.reason or '')}{_tag('pre', r.command)}</li>"
        for r in results
        if r.status == FAIL
    ]
    if items:
        yield f"<h2>Failures</h2><ol>{''.join(items[:10])}</ol>"
    if items[10:]:
        yield _folded(f"{len(items) - 10} more", f'<ol start="11">{"".join(items[10:])}</ol>')


def _variables(result: Result) -> dict[str, str]:
    return dict(re.findall(r"(\w+)=(\w+)", result.name))


def _comparison(tests: Sequence[Result]) -> Iterator[str]:
    by_op = collections.defaultdict(list)
    for result in tests:
        by_op[result.op].append(result)

    def worst(results: list[Result], *types: str) -> float | None:
        typed = [r for r in results if _variables(r).get("type") in types]
        return max((r.max_ulp for r in typed if r.max_ulp is not None), default=None)

    yield "<h2>Comparison</h2>"
    yield _tag(
        "p", "Errors are measured from the exact value, so correct rounding shows as 0.5 ulp."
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
    if "format" in named:
        return "Quantization, from and to f32", named["format"], result.op.lower()
    if result.op == "CPY":
        if named["type_src"] != "f32":
            return "Casts", named["type_src"], "to f32"
        return "Casts", named["type_dst"], named.get("rounding", "from f32")
    if "chain" in named:
        return "Fused chains", named["chain"], named["type"]
    return "Element-wise ops", result.op, named["type"]


def _timings(timed: Sequence[Result], copy_bandwidth: float) -> Iterator[str]:
    copy_rate = copy_bandwidth / 1e9
    rates = [(r, r.bytes_per_second / 1e9) for r in timed if r.bytes_per_second]
    if not rates:
        return
    charts = collections.defaultdict(list)
    for result, rate in rates:
        chart, row, series = _place(result)
        tooltip = f"{result.name}: {rate:.2f} GB/s, {rate / copy_rate:.0%} of copy"
        charts[chart].append(Point(row, series, rate, tooltip))
    yield "<h2>Timings</h2>"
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


def render(
    head: dict[str, Any], others: Sequence[str], tests: Sequence[Result], timed: Sequence[Result]
) -> str:
    """`head` is from results.heading, with the copy bandwidth. `others` names the other devices."""
    device, everything = head["device"], [*tests, *timed]
    facts = {
        "filter string": device["filter_string"],
        **device_facts(device),
        "copy bandwidth": f"{head['copy_bytes_per_second'] / 1e9:.1f} GB/s, read and written",
        "other devices": "; ".join(others) or "none",
        "packages": ", ".join(f"{name} {version}" for name, version in head["packages"].items()),
    }
    statuses = {result.status for result in everything}
    verdict = "verdict" if OK in statuses and FAIL not in statuses else "verdict bad"
    title = f"lowp_sycl on {device['name']}"
    parts = [
        OPENING,
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"{_tag('title', title)}<style>{_STYLE}</style>{_tag('h1', title)}",
        _tag("p", f"{head['date']}, seed {head['seed']}"),
        f'<p class="{verdict}">{summary("test", tests)}. {summary("perf", timed)}.</p>',
        *_failures(everything),
        f"<h2>Device</h2>{_table((), facts.items())}",
        *_timings(timed, head["copy_bytes_per_second"]),
        *_comparison(tests),
        "</html>\n",
    ]
    return "\n".join(parts)
