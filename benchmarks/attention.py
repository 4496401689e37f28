"""lp.attention beside PyTorch's scaled_dot_product_attention, and beside a copy of the cache."""

from __future__ import annotations

from functools import partial

import harness
import numpy as np
import torch

import lowp_sycl as lp

#: Heads of queries, heads of keys, queries, keys, and the target. A head has 128 values.
SHAPES = [(32, 8, 1, 8192, 1.5), (32, 32, 1, 8192, 1.5), (32, 8, 512, 512, None)]


def main() -> None:
    options, random = harness.options(__doc__), np.random.default_rng(0)
    torch.set_num_threads(harness.CORES)
    for heads, kv_heads, queries, keys, target in SHAPES:
        shapes = (1, heads, queries, 128), *[(1, kv_heads, keys, 128)] * 2
        values = [random.standard_normal(shape, np.float32) for shape in shapes]
        for cache in "float32", "float16", "bfloat16", "q8_0":
            name = f"{queries} x {keys}, {heads}/{kv_heads} heads, {cache}"
            if not options.wants(name):
                continue
            # PyTorch has no quantized cache, and gets float16.
            dtype = "float16" if cache == "q8_0" else cache
            q, k, v = (lp.asarray(x, dtype) for x in values)
            if cache == "q8_0":
                k, v = lp.quantize(k, cache), lp.quantize(v, cache)
            theirs = [torch.from_numpy(x).to(getattr(torch, dtype)) for x in values]
            attend = torch.nn.functional.scaled_dot_product_attention
            jobs = {
                "ours": harness.ours(lp.attention, q, k, v, causal=queries > 1),
                "PyTorch": partial(attend, *theirs, is_causal=queries > 1, enable_gqa=True),
                # It reads and writes, so it moves as many bytes as the keys and values have.
                "memcpy": harness.memcpy(k.nbytes),
            }
            ours, torch_seconds, copy = harness.race(jobs, options.rounds, repeat=2).values()
            verdicts = [harness.verdict(torch_seconds / ours, "PyTorch", target)]
            verdicts += [harness.verdict(copy / ours, "memcpy")] if queries == 1 else []
            harness.show(name, 2 * heads * queries * keys * 128, ours, *verdicts)


if __name__ == "__main__":
    main()
