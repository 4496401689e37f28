"""lp.linear beside ggml's mul_mat on the same cores, and beside dequantizing and multiplying.

ggml must be compiled for this processor, as `pip install ggml-python` does. LOWP_SYCL_GGML may name
another build's folder.
"""

from __future__ import annotations

import math
from typing import Any

import dpnp
import harness
import numpy as np

import lowp_sycl as lp
from lowp_sycl.check.libggml import TYPE_IDS, Blocks, Ggml, Graph
from lowp_sycl.dtypes.formats import DTYPES
from lowp_sycl.quant.formats import FORMATS

M, K = 4096, 14336
HOT = ("q4_0", "q8_0", "q4_k", "q5_k", "q6_k", "float16", "bfloat16")
SCALED = {
    "int8": {"axis": 0},
    "float8_e4m3fn": {"axis": 0},
    "int4:128": {},
    "mxfp4": {},
    "nvfp4": {},
}
#: The rows of x for q4_k, with the target if there is one.
BATCHES = {2: None, 4: None, 8: 0.8, 9: None, 32: None, 128: None, 255: None, 256: None, 512: 1.3}
RANDOM = np.random.default_rng(0)


def ggml_weights(name: str) -> tuple[Any, Blocks]:
    """Ours and ggml's. 16 rows are repeated, since the IQ formats take long to write."""
    rows = RANDOM.standard_normal((16, K), np.float32)
    if name not in FORMATS:
        data = np.tile(rows.astype(name), (M // 16, 1))
        return lp.asarray(data), Blocks(data, TYPE_IDS[DTYPES[name]], (M, K))
    data = np.tile(lp.quantize(rows, name, importance=np.ones(K, "f4")).data, (M // 16, 1))
    ours = lp.Quantized.from_bytes(lp.asarray(data), name, (M, K))
    return ours, Blocks(data, FORMATS[name].ggml_type, (M, K))


def beside_ggml(ggml: Ggml, name: str, n: int, target: float | None, rounds: int) -> float:
    (w, blocks), x = ggml_weights(name), RANDOM.standard_normal((n, K), np.float32)
    out, compute = lp.empty((n, M), "float32"), Graph(ggml, "mul_mat", [blocks, x])
    jobs = {"ours": harness.ours(lp.linear, lp.asarray(x), w, out=out), "ggml": compute}
    seconds = harness.race(jobs, rounds if n < 64 else 3, repeat=max(8 // n, 1))
    ratio = seconds["ggml"] / seconds["ours"]
    harness.show(
        f"{name}, n={n}", M * K * n, seconds["ours"], harness.verdict(ratio, "ggml", target)
    )
    return ratio


def beside_dequantizing(name: str, rounds: int) -> None:
    w = lp.quantize(dpnp.asarray(RANDOM.standard_normal((M, K), np.float32)), name, **SCALED[name])
    x, values = dpnp.asarray(RANDOM.standard_normal(K, np.float32)), dpnp.empty((M, K), dtype="f4")
    jobs = {
        "ours": harness.ours(lp.linear, x, w),
        "plain": harness.ours(lambda: dpnp.matmul(lp.dequantize(w, out=values), x)),
    }
    seconds = harness.race(jobs, rounds, repeat=2)
    verdict = harness.verdict(seconds["plain"] / seconds["ours"], "dequantize and matmul", 5)
    harness.show(f"{name}, n=1", M * K, seconds["ours"], verdict)


def main() -> None:
    options, ggml = harness.options(__doc__), Ggml()
    print(f"m={M}, k={K}; rates are multiplications a second; ggml is {ggml.path.name}")
    hot = [beside_ggml(ggml, name, 1, 0.75, options.rounds) for name in HOT if options.wants(name)]
    if len(hot) == len(HOT):
        print("geometric mean:", harness.verdict(math.prod(hot) ** (1 / len(hot)), "ggml", 1))
    for name, fmt in FORMATS.items():
        if fmt.ggml_type and name not in HOT and options.wants(name):
            if ggml.has_type(fmt.ggml_type):
                beside_ggml(ggml, name, 1, 0.5, options.rounds)
            else:
                print(f"{name}: this ggml lacks it")
    for n, target in BATCHES.items() if options.wants("batches") else ():
        beside_ggml(ggml, "q4_k", n, target, options.rounds)
    for name in filter(options.wants, SCALED):
        beside_dequantizing(name, options.rounds)


if __name__ == "__main__":
    main()
