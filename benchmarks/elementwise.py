"""Element-wise ops, casts and fusion beside PyTorch, ggml, dpnp and memcpy, on Gaussian data.

ggml must be compiled for this processor, as `pip install ggml-python` does. LOWP_SYCL_GGML may name
another build's folder.
"""

from __future__ import annotations

import itertools
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import dpnp
import numpy as np
import torch
from harness import CORES, memcpy, options, ours, race, show, verdict

import lowp_sycl as lp
from lowp_sycl.check.libggml import Ggml, Graph

OPTIONS = options(__doc__)
N = OPTIONS.elements
VALUES = np.random.default_rng(0).standard_normal(N, np.float32)
HALVES = ("float16", "bfloat16")
aten = torch.ops.aten

ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "silu": aten.silu.out,
    "gelu": partial(aten.gelu.out, approximate="tanh"),
    "gelu_erf": aten.gelu.out,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "exp": torch.exp,
}
SIMPLE: dict[str, Callable[..., Any]] = {
    "relu": lp.relu,
    "abs": lp.abs,
    "neg": lp.neg,
    "clip": partial(lp.clip, min=-1.0, max=1.0),
}


def pair(dtype: str) -> tuple[lp.Array, torch.Tensor]:
    """The same values for us and for PyTorch."""
    return lp.asarray(VALUES, dtype), torch.from_numpy(VALUES).to(getattr(torch, dtype), copy=True)


def against(name: str, job: Callable[[], object], **peers: tuple[Any, float | None]) -> list[float]:
    """Races `job` with each peer's (job, target), prints a row, and returns the ratios."""
    if not OPTIONS.wants(name):
        return []
    times = race({"ours": job, **{peer: run for peer, (run, _) in peers.items()}}, OPTIONS.rounds)
    ratios = [times[peer] / times["ours"] for peer in peers]
    rows = zip(ratios, peers.items(), strict=True)
    show(name, N, times["ours"], *(verdict(r, peer, target) for r, (peer, (_, target)) in rows))
    return ratios


def unary() -> None:
    for dtype in (*HALVES, "float32"):
        (x, tx), (y, ty) = pair(dtype), pair(dtype)
        copy, over_torch = memcpy(x.nbytes), []
        for op, theirs in ACTIVATIONS.items():
            if not OPTIONS.wants(f"{op} {dtype}"):
                continue
            peers = {
                "PyTorch": (partial(theirs, tx, out=ty), 1.5 if dtype in HALVES else 1),
                "memcpy": (copy, 0.5 if dtype in HALVES else None),
            }
            # ggml has no such ops in bfloat16, and shares out whole rows among its threads.
            if dtype != "bfloat16":
                rows = VALUES.astype(dtype).reshape(-1, 1024)
                peers["ggml"] = Graph(Ggml(), op, [rows]), None
            over_torch += against(f"{op} {dtype}", ours(getattr(lp, op), x, out=y), **peers)[:1]
        if over_torch and dtype in HALVES:
            mean = verdict(statistics.geometric_mean(over_torch), "PyTorch", 3)
            print(f"{'geometric mean, ' + dtype:49} {mean}")
        for op, function in SIMPLE.items():
            against(f"{op} {dtype}", ours(function, x, out=y), memcpy=(copy, 0.8))


def allocation() -> None:
    for op, dtype in (("silu", "float16"), ("relu", "float16"), ("silu", "float32")):
        function, host = getattr(lp, op), VALUES.astype(dtype)
        x, y, host_out = dpnp.asarray(host), dpnp.asarray(host), host.copy()
        given = ours(function, x, out=y), 0.9
        against(f"{op} {dtype}, no out", ours(function, x), out_given=given)
        against(f"{op} {dtype}, NumPy", partial(function, host, out=host_out), out_given=given)
        against(f"{op} {dtype}, NumPy, no out", partial(function, host), out_given=given)
        tensor = torch.from_numpy(host)
        against(
            f"{op} {dtype}, PyTorch, no out", partial(function, tensor), out_given=(given[0], None)
        )


def casts() -> None:
    types = "float32", *HALVES, "float8_e4m3fn", "float8_e5m2"
    for source, target in itertools.permutations(types, 2):
        if OPTIONS.wants(name := f"cast {source} to {target}"):
            (x, tx), (y, ty) = pair(source), pair(target)
            against(name, ours(lp.cast, x, target, out=y), PyTorch=(partial(ty.copy_, tx), 1))


def chain(x: Any, **out: Any) -> Any:
    return lp.tanh(lp.add(lp.silu(lp.mul(x, 1.5, **out), **out), 0.25, **out), **out)


def combined() -> None:
    for dtype in HALVES:
        (a, ta), (b, tb), (y, ty) = pair(dtype), pair(dtype), pair(dtype)

        def silu_and_multiply(ta: Any = ta, tb: Any = tb, ty: Any = ty) -> None:
            aten.silu.out(ta, out=ty).mul_(tb)

        against(f"swiglu {dtype}", ours(lp.swiglu, a, b, out=y), PyTorch=(silu_and_multiply, 1.5))
        add = partial(torch.add, ta, tb, out=ty)
        against(f"add {dtype}", ours(lp.add, a, b, out=y), PyTorch=(add, None))
        fused = ours(lp.fuse(chain), a, out=y)
        against(f"fused chain {dtype}", fused, separate=(ours(chain, a, out=y), 2))

        def two_inputs(a: Any, b: Any, **out: Any) -> Any:
            return lp.add(lp.mul(lp.silu(lp.mul(a, 1.5, **out), **out), b, **out), a, **out)

        fused = ours(lp.fuse(two_inputs), a, b, out=y)
        against(
            f"fused, two inputs, {dtype}", fused, separate=(ours(two_inputs, a, b, out=y), None)
        )


def small_calls() -> None:
    x, y = dpnp.asarray(VALUES[:256], dtype="f2"), dpnp.empty(256, dtype="f2")
    wait = x.sycl_queue.wait
    for name, out in (("256 elements, out given", {"out": y}), ("256 elements, no out", {})):
        if OPTIONS.wants(name):
            jobs = {m.__name__: lambda m=m, out=out: (m.tanh(x, **out), wait()) for m in (lp, dpnp)}
            mine, theirs = race(jobs, 3 * OPTIONS.rounds, repeat=300).values()
            print(f"{name:36} {mine * 1e6:7.1f} us   {verdict(theirs / mine, 'dpnp.tanh', 1)}")


def queued_calls() -> None:
    """300 calls back to back with no `out`, and then one wait: plain, and as a replay."""
    x = dpnp.asarray(VALUES[:512], dtype="f2")
    q = lp.quantize(x, "q8_0")
    calls = {
        "silu": lambda: lp.silu(x),
        "add": lambda: lp.add(x, x),
        "swiglu": lambda: lp.swiglu(x, x),
        "cast": lambda: lp.cast(x, "float32"),
        "dequantize": lambda: lp.dequantize(q),
    }

    def queued(call: Callable[[], object]) -> None:
        for _ in range(300):
            call()

    for op, call in calls.items():
        if OPTIONS.wants(name := f"512 elements queued, {op}"):
            with lp.record() as replay:
                queued(call)
            jobs = {"plain": ours(queued, call), "replayed": ours(replay)}
            jobs["dpnp"] = ours(queued, lambda: dpnp.add(x, x))
            plain, replayed, theirs = race(jobs, 5 * OPTIONS.rounds).values()
            ratios = (
                verdict(theirs / plain, "dpnp.add", 1),
                verdict(theirs / replayed, "replayed", 4),
            )
            print(f"{name:36} {plain / 300 * 1e6:7.1f} us  ", *ratios)


def first_calls() -> None:
    script = """if True:
        import sys, time, ml_dtypes, numpy, lowp_sycl as lp
        x = numpy.ones(256, sys.argv[2])
        start = time.perf_counter()
        getattr(lp, sys.argv[1])(x)
        print(time.perf_counter() - start)
    """
    for op, dtype in (("relu", "float16"), ("gelu_erf", "float16"), ("geglu", "bfloat16")):
        if OPTIONS.wants(name := f"first call, {op} {dtype}"):
            seconds = float(subprocess.check_output([sys.executable, "-c", script, op, dtype]))
            print(f"{name:36} {seconds:7.2f} s    {verdict(1 / seconds, 'one second', 1)}")


if __name__ == "__main__":
    torch.set_num_threads(CORES)
    for part in (unary, allocation, casts, combined, small_calls, queued_calls, first_calls):
        part()
