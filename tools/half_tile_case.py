"""A case for the tools alone: rounding a tile of weights to float16.

A product does that only on its way to oneMKL, which does not run on the rig.
"""

from __future__ import annotations

import numpy as np

from lowp_sycl.check.cases.case import Case, path_of
from lowp_sycl.check.guards import Guarded
from lowp_sycl.check.judge import Verdict, judge_parts
from lowp_sycl.check.request import Job, Outputs
from lowp_sycl.check.rounding import Tensor
from lowp_sycl.check.samples import Random
from lowp_sycl.dtypes.formats import FLOAT16
from lowp_sycl.ops import staging
from lowp_sycl.ops.operand import download, upload
from lowp_sycl.ops.plan import Plan, run
from lowp_sycl.products import steps
from lowp_sycl.runtime.context import Context


def _rows_of_every_size(random: Random) -> Tensor:
    return (random.standard_normal((21, 1203)) * np.logspace(-30, 30, 21)[:, None]).astype("f4")


def _plan(plan: Plan) -> None:
    for name, x in zip(("halves", "factors"), steps.half_tile(plan, plan.input("w")), strict=True):
        staging.copy(plan, plan.output(name, x.shape, x.dtype), x)


class HalfTile(Case):
    def __init__(self) -> None:
        super().__init__("HALF_TILE", {}, [_rows_of_every_size])

    def path(self, context: Context) -> str:
        return path_of(context, "linear", FLOAT16)

    def prepare(self, guarded: Guarded, inputs: list[Tensor]) -> Job:
        context = guarded.context

        def read() -> Outputs:
            _, operands = run(context, _plan, w=upload(context, inputs[0]))
            return {name: download(context, operands[name]) for name in ("halves", "factors")}

        return Job(lambda: None, read, 0, 0)

    def judge(self, context: Context, inputs: list[Tensor], outputs: Outputs) -> Verdict:
        exponents = np.frexp(np.abs(inputs[0]).max(axis=1))[1] - 15
        halves = np.ldexp(inputs[0], -exponents[:, None]).astype(np.float16)
        factors = np.ldexp(np.float32(1), exponents)
        return judge_parts(outputs, {"halves": halves, "factors": factors}, reference="numpy")
