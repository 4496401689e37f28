"""An SVG dot plot of rates, with the copy bandwidth as a line to read them against."""

from __future__ import annotations

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

_WIDTH, _LEFT, _RIGHT, _TOP, _ROW = 900, 170, 30, 66, 20
#: Okabe and Ito's colours, each with a shape of its own.
_MARKS = (
    ("#0072b2", "m-5 0a5 5 0 1 0 10 0a5 5 0 1 0-10 0"),
    ("#e69f00", "m0-6 6 10h-12z"),
    ("#009e73", "m-4-4h8v8h-8z"),
    ("#cc79a7", "m0-6 6 6-6 6-6-6z"),
)


class Point(NamedTuple):
    row: str
    series: str
    gigabytes_per_second: float
    tooltip: str


def _tick_step(span: float) -> float:
    decade = 10.0 ** math.floor(math.log10(span / 8))
    return next(k * decade for k in (1, 2, 5, 10) if span / (k * decade) <= 8)


def _mark(series: int, x: float, y: float, tooltip: str) -> str:
    colour, outline = _MARKS[series % len(_MARKS)]
    title = f"<title>{escape(tooltip)}</title>"
    return f'<path d="M{x:.1f} {y}{outline}" fill="{colour}" opacity=".85">{title}</path>'


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'


def dot_plot(title: str, points: Sequence[Point], copy_rate: float, top_rate: float) -> str:
    """Rates are in GB/s. The axis runs from 0 to just past `top_rate`."""
    rows = list(dict.fromkeys(point.row for point in points))
    series = list(dict.fromkeys(point.series for point in points))
    span, bottom = 1.05 * top_rate, _TOP + _ROW * len(rows)

    def x_of(rate: float) -> float:
        return _LEFT + (_WIDTH - _LEFT - _RIGHT) * rate / span

    def y_of(row: str) -> int:
        return _TOP + _ROW * rows.index(row) + _ROW // 2

    parts = [_text(_LEFT - 16, y, "GB/s", "end") for y in (_TOP - 6, bottom + 16)]
    for k, name in enumerate(series):
        x = _LEFT + 130.0 * k
        parts += _mark(k, x + 6, 12, name), _text(x + 18, 16, name, "start")
    step = _tick_step(span)
    for rate in (step * k for k in range(int(span / step) + 1)):
        parts.append(f'<path class="grid" d="M{x_of(rate):.1f} {_TOP}V{bottom}"/>')
        parts += (_text(x_of(rate), y, f"{rate:g}") for y in (_TOP - 6, bottom + 16))
    for row in rows:
        parts.append(f'<path class="grid" d="M{_LEFT} {y_of(row)}H{_WIDTH - _RIGHT}"/>')
        parts.append(_text(_LEFT - 16, y_of(row) + 4, row, "end"))
    copy_line = f"M{x_of(copy_rate):.1f} {_TOP - 36}v16m0 20V{bottom}"
    parts.append(f'<path class="copy" d="{copy_line}"/>')
    parts.append(_text(x_of(copy_rate) - 6, _TOP - 24, f"copy, {copy_rate:.1f} GB/s", "end"))
    for point in points:
        x = x_of(point.gigabytes_per_second)
        parts.append(_mark(series.index(point.series), x, y_of(point.row), point.tooltip))
    return (
        f'<svg viewBox="0 0 {_WIDTH} {bottom + 24}" role="img" aria-label="{escape(title)}">'
        f"{''.join(parts)}</svg>"
    )
