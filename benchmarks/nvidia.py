"""Kernel times on an NVIDIA GPU, from CUDA's profiler, beside a copy and PyTorch.

A row has the microseconds of all a call's kernels, the bytes that it must move as a share of a
copy's rate, and its speed over PyTorch's. The cache is emptied before each call. It runs in the
folder that `make nvidia-pack` packs, and elsewhere does nothing.
"""

from __future__ import annotations

import argparse
import collections
import functools
import re
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from harness import Job, race
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile

import lowp_sycl as lp

GGML = (
    *("q4_0", "q5_0", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs"),
    *("iq3_s", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_s", "iq1_m", "tq2_0", "ggml_mxfp4"),
)
SCALED = {
    "int8": {"axis": 0},
    "float8_e4m3fn": {"axis": 0},
    "int4": {"axis": 1, "block_size": 128},
    "mxfp4": {},
    "mxfp8_e4m3": {},
    "nvfp4": {},
}
ACTIVATIONS = {
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "gelu_erf": functional.gelu,
    "tanh": torch.tanh,
    "exp": torch.exp,
}
#: In the profile: the kernel that empties the cache, and the copies of small arguments.
NOT_TIMED = re.compile("reduce_kernel.*short|^Mem(set|cpy [DH]to[DH] .*Pageable)")
RUNS = 3

Wants = Callable[[str], object]


class Row(NamedTuple):
    name: str
    nbytes: int
    call: Job
    pytorch: Job | None = None


@functools.cache
def larger_than_the_cache() -> torch.Tensor:
    return torch.zeros(1 << 27, dtype=torch.int16, device="cuda")


def kernel_times(call: Job) -> collections.Counter[str]:
    """Microseconds for one call, by kernel."""
    filler = larger_than_the_cache()
    call()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as seen:
        for _ in range(RUNS):
            filler.max()
            torch.cuda.synchronize()
            call()
            torch.cuda.synchronize()
    times: collections.Counter[str] = collections.Counter()
    for event in seen.key_averages():
        if not NOT_TIMED.search(event.key):
            times[event.key.removeprefix("__sycl_kernel_")] += event.self_device_time_total / RUNS
    return +times


def gaussian(shape: tuple[int, ...], dtype: str) -> tuple[lp.Array, torch.Tensor]:
    """An Array, and PyTorch's view of it."""
    x = lp.empty(shape, dtype)
    address = x.bits.get_array()._pointer
    interface = {"shape": (x.nbytes,), "typestr": "|u1", "version": 2, "data": (address, False)}
    holder = SimpleNamespace(__cuda_array_interface__=interface, owner=x)
    view = torch.as_tensor(holder, device="cuda").view(getattr(torch, dtype)).view(shape)
    view.normal_()
    return x, view


def elementwise(dtype: str) -> Iterator[Row]:
    (x, tx), (y, ty), (out, _) = (gaussian((1 << 14, 1 << 13), dtype) for _ in range(3))
    for op, peer in ACTIVATIONS.items():
        call = partial(getattr(lp, op), x, out=out)
        yield Row(f"{op} {dtype}", 2 * x.nbytes, call, partial(peer, tx))
    for op, function, peer in (
        ("add", lp.add, lambda: tx + ty),
        ("swiglu", lp.swiglu, lambda: functional.silu(tx) * ty),
        ("fused", lp.fuse(lambda a, b: lp.silu(a + b) * b), lambda: functional.silu(tx + ty) * ty),
    ):
        yield Row(f"{op} {dtype}", 3 * x.nbytes, partial(function, x, y, out=out), peer)
    for target in sorted({"float16", "float32", "float8_e4m3fn"} - {dtype}):
        cast = lp.empty(x.shape, target)
        calls = partial(lp.cast, x, target, out=cast), partial(tx.to, getattr(torch, target))
        yield Row(f"cast {dtype} {target}", x.nbytes + cast.nbytes, *calls)
    call = partial(lp.relu, x.T, out=out.reshape(x.T.shape))
    yield Row(f"transposed relu {dtype}", 2 * x.nbytes, call, lambda: tx.T.relu().contiguous())


def row_ops(dtype: str, rows: int, columns: int) -> Iterator[Row]:
    (x, tx), (w, tw) = gaussian((rows, columns), dtype), gaussian((columns,), dtype)
    out = lp.empty(x.shape, dtype)
    for op, weights, peer in (
        ("rms_norm", [w], partial(functional.rms_norm, tx, (columns,), tw)),
        ("layer_norm", [w, w], partial(functional.layer_norm, tx, (columns,), tw, tw)),
        ("softmax", [], partial(tx.softmax, -1)),
    ):
        call = partial(getattr(lp, op), x, *weights, out=out)
        yield Row(f"{op} {dtype} {rows}x{columns}", 2 * x.nbytes, call, peer)


def rope() -> Iterator[Row]:
    x, _ = gaussian((1 << 15, 32, 128), "bfloat16")
    yield Row("rope bfloat16", 2 * x.nbytes, partial(lp.rope, x, range(len(x)), out=x))


def quantized(w: lp.Array, name: str, **more: Any) -> lp.Quantized:
    if name.startswith(("iq1", "iq2")):
        more["importance"] = np.ones(w.shape[1], np.float32)
    return lp.quantize(w, name, **SCALED.get(name, {}), **more)


def formats(wants: Wants) -> Iterator[Row]:
    (w, _), (out, _) = (gaussian((1 << 14, 8192), "float16") for _ in range(2))
    for name in (*SCALED, *GGML):
        if wants(f"quantize {name}") or wants(f"dequantize {name}"):
            q = quantized(w, name)
            nbytes = w.nbytes + q.nbytes
            yield Row(f"quantize {name}", nbytes, partial(quantized, w, name, out=q, check=False))
            yield Row(f"dequantize {name}", nbytes, partial(lp.dequantize, q, "float16", out=out))


def int4_product(m: int, k: int, x: torch.Tensor) -> Job:
    """PyTorch's, with groups of 128."""
    codes = torch.randint(0, 255, (m, k // 2), dtype=torch.uint8, device="cuda")
    packed = torch._convert_weight_to_int4pack(codes, 8)
    scales = torch.rand(k // 128, m, 2, dtype=torch.bfloat16, device="cuda")
    return partial(torch._weight_int4pack_mm, x.bfloat16(), packed, 128, scales)


def products(wants: Wants, m: int, k: int, *names: str) -> Iterator[Row]:
    w, tw = gaussian((m, k), "float16")
    for name in "float16", *names:
        batches = (1, 2, 4, 8, 32, 512) if name in ("float16", "q4_k") else (1,)
        labels = {n: label for n in batches if wants(label := f"linear {name} {m}x{k} n={n}")}
        q = quantized(w, name) if labels and name != "float16" else w
        for n, label in labels.items():
            (x, tx), out = gaussian((n, k), "float16"), lp.empty((n, m), "float16")
            has_int4_peer = name in ("int4", "q4_0", "q4_k") and n <= 8
            peer = int4_product(m, k, tx) if has_int4_peer else partial(functional.linear, tx, tw)
            yield Row(label, q.nbytes, partial(lp.linear, x, q, out=out), peer)


def attention(n: int, seen: int) -> Iterator[Row]:
    """As two products and a softmax, for 32 heads over 8 of keys, with 128 values each."""
    q, tq = gaussian((8, 4, n, 128), "float16")
    (k, tk), (v, tv) = (gaussian((8, 1, seen, 128), "float16") for _ in range(2))
    keys = lp.Array(k.bits.transpose(0, 1, 3, 2), k.dtype)
    scores, out = lp.empty((8, 4, n, seen), "float16"), lp.empty(q.shape, "float16")

    def call() -> None:
        lp.matmul(lp.softmax(lp.matmul(q, keys, out=scores), out=scores), v, out=out)

    heads = tq.view(1, 32, n, 128), tk.view(1, 8, seen, 128), tv.view(1, 8, seen, 128)
    peer = partial(functional.scaled_dot_product_attention, *heads, enable_gqa=True)
    yield Row(f"attention n={n} keys={seen}", 2 * k.nbytes, call, peer)


def rows(wants: Wants) -> Iterator[Row]:
    for dtype in "float16", "bfloat16", "float32":
        yield from elementwise(dtype)
    yield from row_ops("bfloat16", 1 << 15, 4096)
    yield from row_ops("float32", 1 << 15, 4096)
    yield from row_ops("bfloat16", 1 << 20, 128)
    yield from row_ops("float32", 1, 128256)
    yield from rope()
    yield from products(wants, 28672, 8192, *SCALED, *GGML)
    yield from products(wants, 4096, 14336, "int4", "q4_k", "q8_0")
    yield from attention(1, 16384)
    yield from attention(1024, 1024)
    yield from formats(wants)


def show_host_times() -> None:
    (x, tx), (w, _) = gaussian((1, 512), "float16"), gaussian((512, 512), "float16")
    out = lp.empty(x.shape, "float16")
    calls = {
        "silu": partial(lp.silu, x, out=out),
        "linear": partial(lp.linear, x, lp.quantize(w, "q4_k"), out=out),
        "rms_norm": partial(lp.rms_norm, x, out=out),
        "PyTorch's silu": partial(functional.silu, tx),
    }
    for name, seconds in race(calls, rounds=3, repeat=1000).items():
        print(f"calls: {name} takes the host {seconds * 1e6:.1f} us")


def copy_bytes_per_microsecond() -> float:
    source = torch.empty(1 << 28, device="cuda")
    return 2 * source.nbytes / kernel_times(source.neg).total()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression on the rows' names")
    wants = re.compile(parser.parse_args().only).search
    if "NVIDIA" not in lp.capabilities().vendor:
        print("nvidia.py: not run, as the default device is not an NVIDIA GPU")
        return
    copy_rate = copy_bytes_per_microsecond()
    print(f"{lp.capabilities().name}: a copy moves {copy_rate / 1e3:.0f} GB/s")
    if wants("calls"):
        show_host_times()
    for row in rows(wants):
        if wants(row.name):
            times = kernel_times(row.call)
            us = times.total()
            peer = f"{kernel_times(row.pytorch).total() / us:6.2f}x" if row.pytorch else ""
            share = row.nbytes / us / copy_rate
            print(f"{row.name:34} {us:9.1f} us {share:5.0%} {peer:7} {'+'.join(times)[:48]}")


if __name__ == "__main__":
    main()
