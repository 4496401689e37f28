"""The picture of `compare`: each format's error against its size."""

from __future__ import annotations

import collections
import itertools
import math
import warnings
from pathlib import Path
from typing import Any, BinaryIO

from lowp_sycl._extras import require
from lowp_sycl._text import for_terminal
from lowp_sycl.models.sinks.measure import Cost

#: Where a label is tried, nearest first: its distance from its point, in points, and a direction.
_PLACES = list(itertools.product(range(7, 400, 11), (0, 180, 45, 135, -45, -135, 90, -90, 20, 160)))
_LONGEST_NAME = 40


def _label(cost: Cost) -> str:
    name = for_terminal(cost.name)[:_LONGEST_NAME]
    return f"{name} ({cost.fallback_share:.0%} fallback)" if cost.fallback_share > 0.5 else name


def _place_labels(figure: Any, axes: Any, labels: list[tuple[tuple[float, float], str]]) -> None:
    """Each label takes the nearest place inside the axes that is clear of points and labels."""
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    box_at, pixels = require("matplotlib.transforms").Bbox.from_bounds, figure.dpi / 72
    marks = [line.get_window_extent() for line in axes.lines if line.get_marker() != "None"]
    for point, text in labels:
        label = axes.annotate(
            text, point, (0, 0), textcoords="offset pixels", fontsize=8, parse_math=False
        )
        label.set(ha="center", va="center", bbox={"fc": "white", "lw": 0, "alpha": 0.8, "pad": 0})
        width, height = label.get_window_extent().size
        origin = axes.transData.transform(point)
        for distance, degrees in _PLACES:
            x, y = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
            near = distance * pixels * x, distance * pixels * y
            offset = near[0] + round(x) * width / 2, near[1] + round(y) * height / 2
            box = box_at(*(origin + offset - (width / 2, height / 2)), width, height).padded(2)
            if axes.bbox.count_contains(box.corners()) == 4 and not box.count_overlaps(marks):
                break
        label.set_position(offset)
        marks.append(box)
        if distance > _PLACES[0][0]:
            line = {"arrowstyle": "-", "color": "0.6", "lw": 0.6, "shrinkA": 0, "shrinkB": 3}
            axes.annotate("", point, near, textcoords="offset pixels", arrowprops=line, zorder=1)


def figure_of(model: Path, costs: list[Cost], weighted: bool) -> Any:
    """SNR against bits per weight, with a line down to each format's worst tensor."""
    scale = max(1, math.sqrt(len(costs) / 20))
    figure = require("matplotlib.figure").Figure((8 * scale, 5 * scale), 150, layout="constrained")
    require("matplotlib.backends.backend_agg").FigureCanvasAgg(figure)
    axes = figure.subplots()
    points, exact, legend = collections.defaultdict(list), [], {}
    for cost in costs:
        if cost.total.noise:
            points[cost.bits_per_weight, cost.total.snr_db].append(cost)
        else:
            exact.append(_label(cost))
    for (bits, snr), (cost, *_) in points.items():
        lowest = cost.worst_first()[0][1].snr_db
        axes.plot([bits, bits], [snr, lowest], color="C0", linewidth=1)
        name, face = "all quantized tensors", "C0"
        if cost.fallback_share > 0.5:
            name, face = "mostly a fallback type", "white"
        (legend[name],) = axes.plot(bits, snr, "o", color="C0", markerfacecolor=face, zorder=3)
        (legend["worst tensor"],) = axes.plot(bits, lowest, "_", color="C3")
    if legend:
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=3, frameon=False)
    remark = f"\nwithout error, so not drawn: {', '.join(exact)}" if exact else ""
    axes.set_title(for_terminal(model.absolute().name) + remark, parse_math=False)
    ratio = "importance-weighted SNR" if weighted else "signal-to-noise ratio"
    axes.set(xlabel="bits per weight", ylabel=f"{ratio} (dB)")
    axes.margins(0.12)
    axes.grid(alpha=0.3)
    labels = [(point, "\n".join(map(_label, same))) for point, same in points.items()]
    _place_labels(figure, axes, sorted(labels))
    return figure


def draw(model: Path, costs: list[Cost], weighted: bool, file: BinaryIO) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure_of(model, costs, weighted).savefig(file, format="png")
