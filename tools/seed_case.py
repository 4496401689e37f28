"""A case for the tools alone: lp.next_seed, and the kernels that read a seed from memory."""

from __future__ import annotations

import numpy as np

import lowp_sycl as lp
from lowp_sycl.check import quant_references
from lowp_sycl.check.cases.case import Case, path_of
from lowp_sycl.check.guards import Guarded
from lowp_sycl.check.judge import Verdict, judge_parts
from lowp_sycl.check.request import Job, Outputs
from lowp_sycl.check.rounding import Tensor
from lowp_sycl.dtypes.formats import FLOAT32
from lowp_sycl.runtime.context import Context

#: Adding 1 carries into the upper word.
_SEED, _FORMAT = 0x01234567FFFFFFFF, "float8_e4m3fn"


class SeedInMemory(Case):
    def __init__(self) -> None:
        super().__init__("SEED", {}, [lambda random: random.uniform(-9, 9, 300).astype("f4")])

    def path(self, context: Context) -> str:
        return path_of(context, "silu", FLOAT32)

    def prepare(self, guarded: Guarded, inputs: list[Tensor]) -> Job:
        def read() -> Outputs:
            x, seed = (
                lp.asarray(a, device=guarded.context.queue) for a in (*inputs, np.uint64(_SEED))
            )
            lp.next_seed(seed)
            cast = lp.cast(x, _FORMAT, rounding="stochastic", seed=seed)
            q = lp.quantize(x, _FORMAT, scale=1.0, rounding="stochastic", seed=seed)
            return {"cast": lp.asnumpy(cast), "quantize": lp.asnumpy(q.codes())}

        return Job(lambda: None, read, 0, 0)

    def judge(self, context: Context, inputs: list[Tensor], outputs: Outputs) -> Verdict:
        codes = quant_references.to_codes(inputs[0], _FORMAT, seed=_SEED + 1)
        return judge_parts(outputs, dict.fromkeys(outputs, codes), reference="numpy")
