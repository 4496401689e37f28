"""lp.linear beside ggml's mul_mat on the same cores, and beside dequantizing and multiplying.

ggml must be compiled for this processor, as `pip install ggml-python` does. LOWP_SYCL_GGML may name
another build's folder. The rows of the output are "batches", each format's name, "shapes", "kinds"
and "backward". The targets are for a processor with AVX-512.
"""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import dpnp
import harness
import numpy as np
import torch

import lowp_sycl as lp
from lowp_sycl.check.libggml import TYPE_IDS, Blocks, Ggml, Graph
from lowp_sycl.dtypes.formats import DTYPES
from lowp_sycl.quant.formats import FORMATS

OPTIONS, GGML = harness.options(__doc__, rounds=5), Ggml()
SHAPE = 4096, 14336
HOT = "q4_0", "q8_0", "q4_k", "q6_k"
#: The rows of x, with the target for the geometric mean of the HOT formats.
BATCHES = {1: 1.25, 2: 1, 3: 1, 4: 1, 8: 1, 9: None, 16: 1.5, 100: 2.2, 384: 3, 1024: 3}
#: Matrices of SmolLM2, Qwen2.5, Gemma and Llama 3.
MODEL_SHAPES = [(576, 576), (2560, 960), (2048, 2048), (8960, 1536), (2304, 9216), (28672, 8192)]
SCALED = {
    "int8": {"axis": 0},
    "float8_e4m3fn": {"axis": 0},
    "int4:128": {},
    "mxfp4": {},
    "nvfp4": {},
}
KINDS: dict[str, Callable[[Any], Any]] = {
    "NumPy": np.array,
    "dpnp": dpnp.asarray,
    "PyTorch": torch.tensor,
}
RANDOM = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return RANDOM.standard_normal(shape, np.float32)


@functools.lru_cache(maxsize=len(HOT))
def ggml_weights(name: str, m: int, k: int) -> tuple[Any, Blocks]:
    """Ours and ggml's. Some rows are repeated, since the IQ formats take long to write."""
    rows, repeated = normal(61, k), np.arange(m) % 61
    if name not in FORMATS:
        data = rows.astype(name)[repeated]
        return lp.asarray(data), Blocks(data, TYPE_IDS[DTYPES[name]], (m, k))
    data = lp.quantize(rows, name, importance=np.ones(k, "f4")).data[repeated]
    ours = lp.Quantized.from_bytes(lp.asarray(data), name, (m, k))
    return ours, Blocks(data, FORMATS[name].ggml_type, (m, k))


def race(ours: harness.Job, peer: harness.Job, products: int) -> tuple[float, float]:
    """Our billions of multiplications a second, and our ratio to the peer."""
    repeat = min(max((1 << 29) // products, 1), 100)
    rounds = OPTIONS.rounds if products < 1 << 33 else 2
    own, theirs = harness.race({"ours": ours, "peer": peer}, rounds, repeat).values()
    return products / own / 1e9, theirs / own


def beside_ggml(
    name: str, shape: tuple[int, int], n: int, kind: Any = lp.asarray, has_out: bool = True
) -> tuple[float, float]:
    (w, blocks), x = ggml_weights(name, *shape), normal(n, shape[1])
    out = kind(np.zeros((n, shape[0]), "f4")) if has_out else None
    ours = harness.ours(lp.linear, kind(x), w, out=out)
    return race(ours, Graph(GGML, "mul_mat", [blocks, x]), n * shape[0] * shape[1])


def show(label: str, cells: dict[Any, tuple[float, float]], *more: str) -> None:
    figures = (f"{key}: {rate:3.0f} G/s {ratio:5.2f}x" for key, (rate, ratio) in cells.items())
    print(f"{label:26}", *figures, *more, sep=" | ", flush=True)


def by_rows(name: str, shape: tuple[int, int], batches: Sequence[int]) -> None:
    cells = {f"n={n}": beside_ggml(name, shape, n) for n in batches}
    worst = harness.verdict(min(ratio for _, ratio in cells.values()), "at worst", 0.8)
    show(f"{name}, {shape[0]} x {shape[1]}", cells, worst)


def batches() -> None:
    for n, target in BATCHES.items():
        cells = {name: beside_ggml(name, SHAPE, n) for name in HOT}
        mean = statistics.geometric_mean(ratio for _, ratio in cells.values())
        show(f"n={n}", cells, harness.verdict(mean, "ggml", target))


def shapes() -> None:
    """Those of models, and some that are new in each run."""
    fresh = np.random.default_rng()
    drawn = [(int(fresh.integers(576, 9000)), int(fresh.integers(3, 33)) * 256) for _ in range(4)]
    for m, k in *MODEL_SHAPES, *drawn:
        for name in "q4_0", "q6_k" if k % 256 == 0 else "q8_0":
            by_rows(name, (m, k), (1, 3, 7, 13, 77, 201))


def kinds() -> None:
    for kind, make in KINDS.items():
        for has_out in True, False:
            cells = {
                f"n={n}": beside_ggml("q4_k", SHAPE, n, make, has_out) for n in (1, 5, 33, 385)
            }
            show(f"q4_k, {kind}{'' if has_out else ', no out'}", cells)


def backward() -> None:
    """The product by the transposed weights, beside PyTorch's with float32 weights."""
    w = ggml_weights("q4_k", 4096, 4096)[0]
    floats, cells = torch.from_numpy(lp.asnumpy(lp.dequantize(w))), {}
    for n in 1, 16, 512:
        gradient = torch.from_numpy(normal(n, 4096))
        ours = functools.partial(lp.matmul, gradient, w)
        cells[f"n={n}"] = race(ours, functools.partial(torch.matmul, gradient, floats), n << 24)
    show("backward, to PyTorch", cells)


def beside_dequantizing(name: str) -> None:
    w = lp.quantize(dpnp.asarray(normal(*SHAPE)), name, **SCALED[name])
    values, cells = dpnp.empty(SHAPE, dtype="f4"), {}
    for n in 1, 16, 100:
        x = dpnp.asarray(normal(n, SHAPE[1]))
        plain = harness.ours(lambda x=x: dpnp.matmul(x, lp.dequantize(w, out=values).T))
        cells[f"n={n}"] = race(harness.ours(lp.linear, x, w), plain, n * values.size)
    show(f"{name}, to dequantize and matmul", cells)


def main() -> None:
    torch.set_num_threads(harness.CORES)
    print(f"Weights of {SHAPE} by default; G/s counts multiplications; ggml is {GGML.path.name}")
    for part in batches, shapes, kinds, backward:
        if OPTIONS.wants(part.__name__):
            part()
    known = [name for name, f in FORMATS.items() if f.ggml_type and GGML.has_type(f.ggml_type)]
    for name in filter(OPTIONS.wants, [*known, "float16", "bfloat16", "float32"]):
        by_rows(name, SHAPE, (1, 2, 3, 8, 9, 33))
    for name in filter(OPTIONS.wants, SCALED):
        beside_dequantizing(name)


if __name__ == "__main__":
    main()
