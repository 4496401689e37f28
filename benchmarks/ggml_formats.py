"""ggml's formats from and to float32, beside libggml on all cores. Both reuse their output.

A row "quantize NAME, importance" has a log-normal weight for each column. Dequantizing takes three
times the rounds.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dpnp
import numpy as np
from harness import CORES, POOL, Job, options, ours, race, show, verdict

import lowp_sycl as lp

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests" / "support"))
import libggml

ROW = 4096
QUANTIZE_TARGETS = {
    **dict.fromkeys(["q4_k", "q5_k"], 6.0),
    **dict.fromkeys(["q2_k", "iq4_nl", "iq4_xs"], 3.0),
    **{"q3_k": 6.0, "q6_k": 8.0, "q4_0": 4.0, "q8_0": 2.5},
}
IMPORTANCE_TARGETS = {
    **dict.fromkeys(["q4_k", "q5_k"], 6.0),
    **dict.fromkeys(["q2_k", "q3_k", "q6_k", "iq4_nl", "iq4_xs"], 4.0),
    **dict.fromkeys(libggml.GRIDDED, 3.0),
}
#: libggml's searches take many seconds for the whole array, so both sides get this part of it.
SEARCHED_PART, GRIDDED_PART = 4, 16
#: libggml has no q2_0 in this build.
NAMES = [name for name in libggml.NAMES if name != "q2_0"]


def threaded(function: Callable[..., Any], source: Any, name: str, out: Any, **more: Any) -> Job:
    """A function of libggml, with the rows shared among all cores. ctypes releases the GIL."""
    parts = list(zip(np.array_split(source, CORES), np.array_split(out, CORES), strict=True))
    return lambda: list(POOL.map(lambda part: function(part[0], name, part[1], **more), parts))


def time_quantize(row: str, name: str, host: Any, importance: Any, rounds: int) -> None:
    """The warm-up round keeps both sides' tables of neighbours out of the times."""
    searches = importance is not None or name.endswith("_k") or name.startswith("iq")
    if searches:
        part = GRIDDED_PART if name in libggml.GRIDDED else SEARCHED_PART
        host = host[: max(len(host) // part, CORES)]
    x = dpnp.asarray(host)
    q = lp.quantize(x, name, importance=importance)
    data = np.empty(q.data.shape, np.uint8)
    jobs = {"": ours(lp.quantize, x, name, importance=importance)}
    if not searches:
        jobs[", check=False"] = ours(lp.quantize, x, name, out=q, check=False)
    jobs["libggml"] = threaded(libggml.quantize, host, name, data, importance=importance)
    seconds = race(jobs, rounds)
    if not np.array_equal(lp.asnumpy(q.data), data):
        sys.exit(f"{name}: the bytes differ from libggml's")
    peer = seconds.pop("libggml")
    targets = QUANTIZE_TARGETS if importance is None else IMPORTANCE_TARGETS
    for variant, own in seconds.items():
        show(row + variant, host.size, own, verdict(peer / own, "libggml", targets.get(name)))


def blocks_of(name: str, host: Any) -> Any:
    if name in libggml.GRIDLESS:
        return lp.quantize(host, name).data
    size, nbytes = libggml.sizes(name)
    return np.random.default_rng(0).integers(0, 256, (len(host), ROW // size * nbytes), np.uint8)


def time_dequantize(name: str, host: Any, rounds: int) -> None:
    data = blocks_of(name, host)
    q = lp.Quantized.from_bytes(dpnp.asarray(data), name, host.shape)
    out, values = lp.dequantize(q), np.empty_like(host)
    jobs = {
        "ours": ours(lp.dequantize, q, out=out),
        "libggml": threaded(libggml.dequantize, data, name, values),
    }
    seconds = race(jobs, rounds)
    if not np.array_equal(lp.asnumpy(out), values, equal_nan=True):
        sys.exit(f"{name}: the values differ from libggml's")
    judged = verdict(seconds["libggml"] / seconds["ours"], "libggml", 1.0)
    show(f"dequantize {name}", host.size, seconds["ours"], judged)


def main() -> None:
    chosen = options(__doc__, log2_elements=24, rounds=3)
    rows = max(chosen.elements // ROW, CORES)
    host = 0.05 * np.random.default_rng(0).standard_normal((rows, ROW), np.float32)
    importance = np.exp(np.random.default_rng(1).standard_normal(ROW, np.float32))
    runs = [
        (f"quantize {name}", name, None) for name in NAMES if name not in libggml.NEEDS_IMPORTANCE
    ]
    runs += [(f"quantize {name}, importance", name, importance) for name in libggml.USES_IMPORTANCE]
    for row, name, weights in runs:
        if chosen.wants(row):
            time_quantize(row, name, host, weights, chosen.rounds)
    for name in NAMES:
        if chosen.wants(f"dequantize {name}"):
            time_dequantize(name, host, 3 * chosen.rounds)


if __name__ == "__main__":
    main()
