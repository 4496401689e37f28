"""The scaled, MX and nvfp4 formats beside PyTorch and torchao, from float32, with `out=`."""

from __future__ import annotations

import dpnp
import numpy as np
import torch
from harness import CORES, Job, memcpy, options, ours, race, show, verdict
from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

import lowp_sycl as lp

COLUMNS = 4096
MX_ELEMENTS = {
    "mxfp8_e4m3": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
    "mxfp6_e2m3": "fp6_e2m3",
    "mxfp6_e3m2": "fp6_e3m2",
    "mxfp4": torch.float4_e2m1fn_x2,
}


def per_row(x: torch.Tensor, dtype: torch.dtype, largest: float) -> Job:
    """The same steps in PyTorch, which also gets its memory beforehand."""
    work, codes = torch.empty_like(x), torch.empty_like(x, dtype=dtype)

    def job() -> None:
        scale = torch.abs(x, out=work).amax(dim=1, keepdim=True) / largest
        torch.div(x, torch.where(scale == 0, 1.0, scale), out=work)
        if not dtype.is_floating_point:
            work.round_()
        codes.copy_(work.clamp_(-largest, largest))

    return job


def nvfp4(x: torch.Tensor) -> object:
    return nvfp4_tensor.nvfp4_quantize(x, 16, nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max()))


def main() -> None:
    args = options(__doc__)
    torch.set_num_threads(CORES)
    host = np.random.default_rng(0).standard_normal(args.elements, np.float32).reshape(-1, COLUMNS)
    x, values, theirs = dpnp.asarray(host), dpnp.asarray(host), torch.from_numpy(host)
    copy = memcpy(host.nbytes)

    # (row, format, options, peer): a peer is its name, its job and our target against it.
    cases = [
        ("per row", "int8", {"axis": 0}, ("PyTorch", per_row(theirs, torch.int8, 127), 3)),
        (
            *("per row", "float8_e4m3fn", {"axis": 0}),
            ("PyTorch", per_row(theirs, torch.float8_e4m3fn, 448), 3),
        ),
        ("per tensor", "int8", {}, None),
        ("per column", "int8", {"axis": 1}, None),
        ("given scale", "int8", {"scale": 0.05}, None),
        ("blocks of 128", "uint4", {"axis": 1, "block_size": 128, "symmetric": False}, None),
        *(
            ("", name, {}, ("torchao", lambda e=element: mx_tensor.to_mx(theirs, e, 32), 5))
            for name, element in MX_ELEMENTS.items()
        ),
        ("", "mxint8", {}, None),
        ("along axis 0", "mxfp8_e4m3", {"axis": 0}, None),
        ("", "nvfp4", {}, ("torchao", lambda: nvfp4(theirs), None)),
    ]

    def run(name: str, job: Job, peer: tuple[str, Job, float | None] | None = None) -> None:
        if not args.wants(name):
            return
        seconds = race(
            {"ours": job, "copy": copy} | ({"peer": peer[1]} if peer else {}), args.rounds
        )
        verdicts = [verdict(seconds["copy"] / seconds["ours"], "float32 memcpy")]
        if peer:
            verdicts.append(verdict(seconds["peer"] / seconds["ours"], peer[0], peer[2]))
        show(name, args.elements, seconds["ours"], *verdicts)

    for label, format, keywords, peer in cases:
        q = lp.quantize(x, format, **keywords)
        run(f"quantize {format} {label}", ours(lp.quantize, x, format, **keywords), peer)
        run(f"dequantize {format} {label}", ours(lp.dequantize, q, out=values))

    q = lp.quantize(x, "int8", axis=0)
    run("error overall", ours(lp.error, x, values))
    run("error per row", ours(lp.error, x, values, axis=0))
    run("error of a Quantized", ours(lp.error, x, q))


if __name__ == "__main__":
    main()
