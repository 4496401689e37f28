"""How much slower awkward layouts are than rows of 1,024, for the same float16 values.

Set LOWP_SYCL_SHAPE=gpu to time the GPU shape's kernels.
"""

from __future__ import annotations

import tracemalloc
from collections.abc import Callable
from typing import Any

import dpnp
import numpy as np
from harness import Job, options, ours, race

import lowp_sycl as lp


def quantizing(name: str, **keywords: Any) -> Callable[[Any], Job]:
    return lambda x: ours(lp.quantize, x, name, **keywords)


def dequantizing(x: Any) -> Job:
    out = dpnp.empty(x.shape, dtype=x.dtype)
    return ours(lp.dequantize, lp.quantize(x, "int8", axis=0), x.dtype, out=out)


CALLS: dict[str, Callable[[Any], Job]] = {
    "silu": lambda x: ours(lp.silu, x, out=dpnp.empty(x.shape, dtype=x.dtype)),
    "int8 per row": quantizing("int8", axis=0),
    "int8 per column": quantizing("int8", axis=1),
    "mxfp4": quantizing("mxfp4"),
    "dequantize int8 per row": dequantizing,
    "error per row": lambda x: ours(lp.error, x, x, axis=0),
}


def main() -> None:
    chosen = options(__doc__, log2_elements=22, rounds=7)
    flat = dpnp.asarray(np.random.default_rng(0).standard_normal(3 * chosen.elements).astype("f2"))
    layouts = {
        "rows of 1024": flat.reshape(-1, 1024),
        "transposed": flat.reshape(1024, -1).T,
        "rows of 3": flat.reshape(-1, 3),
        "rows of 1": flat.reshape(-1, 1),
    }
    print("The targets: at most 4 times as slow transposed, and 10 times to quantize rows of 3.")
    for name in filter(chosen.wants, CALLS):
        seconds = race({layout: CALLS[name](x) for layout, x in layouts.items()}, chosen.rounds)
        dense = seconds.pop("rows of 1024")
        cells = "  ".join(f"{layout} {own / dense:5.1f}x" for layout, own in seconds.items())
        print(f"{name:24} {flat.size / dense / 1e9:6.2f} G/s  {cells}", flush=True)
    if chosen.wants("error's memory"):
        tracemalloc.start()
        lp.error(flat, flat, axis=0)
        peak = tracemalloc.get_traced_memory()[1] / flat.size
        print(f"error's memory: {peak:.1f} bytes for each index, of which its result takes 32")


if __name__ == "__main__":
    main()
