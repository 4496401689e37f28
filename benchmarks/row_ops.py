"""The norms, softmax, rope, top_k and argmax beside PyTorch and memcpy, on Gaussian data.

Both sides make a new result in each call, since PyTorch's norms have no out=.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from harness import CORES, Job, memcpy, options, ours, race, show, verdict
from torch.nn import functional

import lowp_sycl as lp

OPTIONS = options(__doc__, log2_elements=24, rounds=5)
ROW, HEAD = 4096, 128
VALUES = np.random.default_rng(0).standard_normal(max(OPTIONS.elements, ROW), np.float32)


def pair(values: np.ndarray, dtype: str) -> tuple[lp.Array, torch.Tensor]:
    """The same values for us and for PyTorch."""
    return lp.asarray(values, dtype), torch.from_numpy(values).to(getattr(torch, dtype), copy=True)


def torch_rope(x: torch.Tensor) -> Job:
    """As transformers does it, with the cosines and sines made beforehand."""
    angles = torch.arange(len(x))[:, None, None] * 1e4 ** (-torch.arange(0, HEAD, 2) / HEAD)
    cos, sin = (f(angles).tile(2).to(x.dtype) for f in (torch.cos, torch.sin))
    return lambda: x * cos + torch.cat((-x[..., HEAD // 2 :], x[..., : HEAD // 2]), -1) * sin


def jobs(rows: int, length: int, dtype: str) -> Iterator[tuple[str, Job, Job]]:
    """Each op's name, our job and PyTorch's."""
    x, tx = pair(VALUES[: rows * length].reshape(rows, length), dtype)
    (w, tw), (b, tb) = pair(VALUES[:length], dtype), pair(VALUES[-length:], dtype)
    yield "rms_norm", ours(lp.rms_norm, x, w), partial(functional.rms_norm, tx, (length,), tw, 1e-6)
    theirs = partial(functional.layer_norm, tx, (length,), tw, tb)
    yield "layer_norm", ours(lp.layer_norm, x, w, b), theirs
    yield "softmax", ours(lp.softmax, x), partial(torch.softmax, tx, -1)
    yield "argmax", ours(lp.argmax, x), partial(torch.argmax, tx, -1)
    k = min(40, length)
    yield f"top_k, {k}", ours(lp.top_k, x, k), partial(torch.topk, tx, k)
    if length == ROW:
        masked = ours(lp.softmax, x, scale=0.1, mask=b)
        yield "softmax, masked", masked, lambda: torch.softmax(torch.add(tb, tx, alpha=0.1), -1)
        turned = ours(lp.rope, x.reshape(rows, -1, HEAD), range(rows), neox=True)
        yield "rope", turned, torch_rope(tx.view(rows, -1, HEAD))


def compare(elements: int, length: int, dtype: str, target: float | None = None) -> None:
    rows = max(elements // length, 1)
    copy = memcpy(rows * length * (4 if dtype == "float32" else 2))
    for op, job, theirs in jobs(rows, length, dtype):
        if OPTIONS.wants(name := f"{op} {dtype} {rows}x{length}"):
            times = race({"ours": job, "PyTorch": theirs, "memcpy": copy}, OPTIONS.rounds)
            goal = None if op.startswith("top_k") else target
            over_torch = verdict(times["PyTorch"] / times["ours"], "PyTorch", goal)
            over_copy = verdict(times["memcpy"] / times["ours"], "memcpy")
            show(f"{name:40}", rows * length, times["ours"], over_torch, over_copy)


def main() -> None:
    torch.set_num_threads(CORES)
    for dtype in "float16", "bfloat16":
        compare(len(VALUES), ROW, dtype, 1.5)
    compare(len(VALUES), ROW, "float32")
    # A size that stays in the cache, and then the shortest and the longest rows.
    for length in ROW, 1, 3, 16, 100, min(1 << 20, len(VALUES)):
        compare(len(VALUES) // 8, length, "bfloat16")


if __name__ == "__main__":
    main()
