"""ggml's formats from and to float32, beside libggml on all cores. Both reuse their output."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dpnp
import numpy as np
from harness import CORES, POOL, Job, options, ours, race, show, verdict

import lowp_sycl as lp

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
import libggml

ROW = 4096
QUANTIZE_TARGETS = {
    **dict.fromkeys(["q4_k", "q5_k"], 6.0),
    **dict.fromkeys(["q2_k", "q3_k", "q6_k", "iq4_nl", "iq4_xs"], 3.0),
    **dict.fromkeys(["q4_0", "q8_0"], 2.5),
}
#: libggml's searches take seconds for the whole array, so both sides get this part of it.
SEARCHED_PART = 8


def threaded(function: Callable[..., Any], source: Any, name: str, out: Any) -> Job:
    """A function of libggml, with the rows shared among all cores. ctypes releases the GIL."""
    parts = list(zip(np.array_split(source, CORES), np.array_split(out, CORES), strict=True))
    return lambda: list(POOL.map(lambda part: function(part[0], name, part[1]), parts))


def time_quantize(name: str, host: Any, rounds: int) -> None:
    if name.endswith("_k") or name.startswith("iq4"):
        host = host[: max(len(host) // SEARCHED_PART, CORES)]
    x = dpnp.asarray(host)
    q = lp.quantize(x, name)
    data = np.empty(q.data.shape, np.uint8)
    jobs = {
        "": ours(lp.quantize, x, name, out=q),
        ", check=False": ours(lp.quantize, x, name, out=q, check=False),
        "libggml": threaded(libggml.quantize, host, name, data),
    }
    seconds = race(jobs, rounds)
    if not np.array_equal(lp.asnumpy(q.data), data):
        sys.exit(f"{name}: the bytes differ from libggml's")
    peer = seconds.pop("libggml")
    for variant, own in seconds.items():
        judged = verdict(peer / own, "libggml", QUANTIZE_TARGETS.get(name))
        show(f"quantize {name}{variant}", host.size, own, judged)


def blocks_of(name: str, host: Any) -> Any:
    if name in libggml.WRITABLE:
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
    chosen = options(__doc__)
    rows = max(chosen.elements // ROW, CORES)
    host = 0.05 * np.random.default_rng(0).standard_normal((rows, ROW), np.float32)
    for name in libggml.WRITABLE:
        if chosen.wants(f"quantize {name}"):
            time_quantize(name, host, chosen.rounds)
    for name in libggml.WRITABLE + libggml.READ_ONLY:
        if chosen.wants(f"dequantize {name}"):
            time_dequantize(name, host, chosen.rounds)


if __name__ == "__main__":
    main()
