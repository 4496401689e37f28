"""A case for the tools alone: the launches before and after oneMKL's float16 GEMM.

oneMKL does not run on the rig, so the case gives the sums that the GEMM would.
"""

from __future__ import annotations

import numpy as np

from lowp_sycl.check.cases.case import Case, path_of
from lowp_sycl.check.guards import Guarded
from lowp_sycl.check.judge import Verdict, judge_parts, nmse
from lowp_sycl.check.request import Job, Outputs
from lowp_sycl.check.rounding import Tensor, widen
from lowp_sycl.check.samples import Random
from lowp_sycl.dtypes.formats import BFLOAT16, FLOAT16, FLOAT32
from lowp_sycl.ops import staging
from lowp_sycl.ops.operand import download, upload
from lowp_sycl.ops.plan import Plan, run
from lowp_sycl.products import onemkl
from lowp_sycl.runtime.context import Context

_COLUMNS = 1203


def _activations(random: Random) -> Tensor:
    """One row has an outlier that leaves nothing of its other values in float16."""
    x = random.standard_normal((5, _COLUMNS))
    x[2, 0] = 1e20
    return x.astype(BFLOAT16.numpy)


def _weights(random: Random) -> Tensor:
    """Rows of every size. Their first weight is zero."""
    w = random.standard_normal((21, _COLUMNS)) * np.logspace(-30, 30, 21)[:, None]
    return np.where(np.arange(_COLUMNS) == 0, 0, w).astype(BFLOAT16.numpy)


def _halves(x: Tensor) -> Tensor:
    exponents = np.frexp(np.abs(widen(x)).max(axis=1, keepdims=True))[1] - 15
    return np.asarray(np.ldexp(widen(x), -exponents), np.float16)


def _plan(plan: Plan) -> None:
    x, w = (onemkl.half_tile(plan, plan.input(name), name) for name in "xw")
    for name, tile in ("x_halves", x), ("w_halves", w):
        staging.copy(plan, plan.output(name, tile.halves.shape, FLOAT16), tile.halves)
    sums = plan.input("sums")
    onemkl.finish_halves(plan, plan.output("out", sums.shape, FLOAT32), sums, x, w, None)


class HalfTile(Case):
    def __init__(self) -> None:
        super().__init__("HALF_TILE", {}, [_activations, _weights])

    def path(self, context: Context) -> str:
        return path_of(context, "linear", FLOAT16)

    def prepare(self, guarded: Guarded, inputs: list[Tensor]) -> Job:
        context, (x, w) = guarded.context, inputs
        given = {"x": x, "w": w, "sums": (widen(_halves(x)) @ widen(_halves(w)).T).astype("f4")}

        def read() -> Outputs:
            operands = {name: upload(context, array) for name, array in given.items()}
            _, found = run(context, _plan, numbers=(), **operands)
            return {n: download(context, found[n]) for n in ("x_halves", "w_halves", "out")}

        return Job(lambda: None, read, 0, 0)

    def judge(self, context: Context, inputs: list[Tensor], outputs: Outputs) -> Verdict:
        x, w = inputs
        sizes = np.abs(widen(w)).max(axis=1)
        error = nmse(outputs["out"] / sizes, widen(x) @ widen(w).T / sizes)
        if error is None or not error < 1e-12:
            return Verdict(f"the results have an NMSE of {error}")
        halves = {"x_halves": _halves(x), "w_halves": _halves(w)}
        return judge_parts({name: outputs[name] for name in halves}, halves, reference="numpy")
