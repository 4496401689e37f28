"""A large and a tiny nn.Linear on one token beside PyTorch's own layer, and what tensors cost."""

from __future__ import annotations

from functools import partial

import torch
from harness import CORES, options, race, show, verdict

import lowp_sycl as lp
from lowp_sycl import nn

#: At the default size, the layer is 4096 by 14336.
COLUMNS, ROWS_PER_ELEMENT = 14336, 2**-14
MAX_EXTRA_MICROSECONDS = 20


def layer(rows: int, rounds: int) -> None:
    theirs = torch.nn.Linear(COLUMNS, rows, bias=False, dtype=torch.bfloat16)
    q, x = lp.quantize(theirs.weight, "q4_k", device="cpu"), torch.randn(1, COLUMNS).bfloat16()
    decoded = torch.empty_like(theirs.weight)
    jobs = {
        "ours": partial(nn.Linear(q), x),
        "torch": partial(theirs, x),
        "decoding": lambda: torch.nn.functional.linear(x, lp.dequantize(q, x.dtype, out=decoded)),
    }
    seconds = race(jobs, rounds, repeat=10)
    show(
        f"nn.Linear q4_k, {rows} by {COLUMNS}",
        q.size,
        seconds["ours"],
        verdict(seconds["torch"] / seconds["ours"], "PyTorch's bfloat16", 2),
        verdict(seconds["decoding"] / seconds["ours"], "dequantizing on each pass", 10),
    )


def tiny_layers(rounds: int) -> None:
    """Under some size, PyTorch leaves oneDNN for a loop of its own."""
    for size, dtype in (64, torch.bfloat16), (128, torch.bfloat16), (128, torch.float32):
        theirs, x = torch.nn.Linear(size, size, dtype=dtype), torch.randn(1, size).to(dtype)
        ours = nn.Linear(lp.quantize(theirs.weight, "q4_0", device="cpu"), theirs.bias)
        own, other = race(
            {"ours": partial(ours, x), "torch": partial(theirs, x)}, rounds, 500
        ).values()
        name = f"nn.Linear, {size} by {size}, {str(dtype).removeprefix('torch.')}"
        print(f"{name:36} {own * 1e6:6.1f} us", verdict(other / own, "PyTorch", 0.5))


def calls(rounds: int) -> None:
    x, y = torch.randn(2, 576).bfloat16()
    cases = {
        "silu(x)": lambda x, y: lp.silu(x),
        "add(x, x)": lambda x, y: lp.add(x, x),
        "add(x, x, out=y)": lambda x, y: lp.add(x, x, out=y),
    }
    for name, case in cases.items():
        jobs = {"tensor": partial(case, x, y), "numpy": partial(case, *map(lp.asnumpy, (x, y)))}
        tensor, numpy = (1e6 * time for time in race(jobs, rounds, repeat=500).values())
        word = "meets" if tensor - numpy <= MAX_EXTRA_MICROSECONDS else "MISSES"
        print(
            f"{name:36} {tensor:6.1f} us with tensors, {numpy:6.1f} with NumPy: "
            f"{tensor - numpy:+.1f} ({word} {MAX_EXTRA_MICROSECONDS})"
        )


if __name__ == "__main__":
    chosen = options(__doc__, log2_elements=26)
    torch.set_num_threads(CORES)
    with torch.no_grad():
        if chosen.wants("nn.Linear"):
            layer(max(int(chosen.elements * ROWS_PER_ELEMENT), 1), chosen.rounds)
        if chosen.wants("tiny"):
            tiny_layers(3 * chosen.rounds)
        if chosen.wants("calls"):
            calls(chosen.rounds)
