"""SVG plots: rates beside the copy bandwidth, and errors against the input."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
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


def _svg(label: str, height: int, parts: Sequence[str]) -> str:
    opening = f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{escape(label)}">'
    return f"{opening}{''.join(parts)}</svg>"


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
    return _svg(title, bottom + 24, parts)


def error_plot(title: str, curves: Mapping[str, Sequence[float]], backends: Sequence[str]) -> str:
    """A curve has the error for each top byte of a float16 input, and -1 where there was none. Both
    axes are logarithmic: the input's on each side of zero, and the error's from 1/4 to 1024."""
    left, top, bottom, finite = 60, 30, 150, 0x7C

    def x_of(byte: int) -> float:
        return (
            left
            + (_WIDTH - left - _RIGHT) * (1 + math.copysign(byte & 127, 127 - byte) / finite) / 2
        )

    def y_of(ulps: float) -> int:
        return round(bottom - (bottom - top) * (math.log2(min(max(ulps, 0.25), 1024)) + 2) / 12)

    parts = []
    for ulps, label in (0.5, "0.5"), (4, "4"), (64, "64"), (1024, "1024+"):
        parts.append(f'<path class="grid" d="M{left} {y_of(ulps)}H{_WIDTH - _RIGHT}"/>')
        parts.append(_text(left - 8, y_of(ulps) + 4, label, "end"))
    for byte, label in (0x1C, "1/256"), (0x3C, "1"), (0x4C, "16"), (0x5C, "256"), (0x78, "32768"):
        parts += (
            _text(x_of(byte | bit), bottom + 18, sign + label)
            for bit, sign in ((0, ""), (128, "-"))
        )
    for name, curve in curves.items():
        series = backends.index(name)
        parts += (
            _mark(series, left + 6 + 160 * series, 12, name),
            _text(left + 18 + 160 * series, 16, name, "start"),
        )
        dots = "".join(
            f"M{x_of(byte):.0f} {y_of(ulps)}h0"
            for byte, ulps in enumerate(curve)
            if ulps >= 0 and byte & 127 < finite
        )
        colour = _MARKS[series % len(_MARKS)][0]
        parts.append(f'<path d="{dots}" stroke="{colour}" class="dots"/>')
    return _svg(f"{title}: error", bottom + 26, parts)
