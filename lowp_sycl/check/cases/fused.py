"""Cases for lp.fuse. A chain's reference takes the same steps, each rounded to float32."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowp_sycl.array.casts import bitcast, cast
from lowp_sycl.array.functions import clip, silu, sqr
from lowp_sycl.array.fuse import fuse
from lowp_sycl.check import references, samples
from lowp_sycl.check.cases.case import Case, Variables, job_into, path_of, shape_of
from lowp_sycl.check.cases.elementwise import FP8, WIDE
from lowp_sycl.check.guards import Guarded
from lowp_sycl.check.judge import Expectation, Verdict, judge
from lowp_sycl.check.request import Job, Outputs
from lowp_sycl.check.rounding import Tensor, Values, round_once, widen
from lowp_sycl.check.samples import Range, Source
from lowp_sycl.dtypes.formats import BFLOAT16, DTYPES, FLOAT16, FLOAT32, DType
from lowp_sycl.ops.operand import Shape
from lowp_sycl.runtime.context import Context

_E5M2 = DTYPES["float8_e5m2"]


@dataclass(frozen=True)
class _Chain:
    name: str
    inputs: int
    traced: Callable[..., Any]
    #: From float32 arrays to the value that is rounded to the result's type.
    reference: Callable[..., Tensor | Values]
    #: Whether the last step is a function that float32 only approximates.
    approximate: bool = False
    dtypes: Sequence[DType] = (*WIDE, FP8)
    result: DType | None = None


def _through(x: Tensor, dtype: DType, read_as: DType, saturate: bool = False) -> Tensor:
    narrow = round_once(widen(x), dtype.numpy, saturate=saturate)
    return narrow.view(read_as.numpy).astype(np.float32)


_CHAINS = (
    _Chain(
        "mul_add_clamp_sqr",
        1,
        lambda x: sqr(clip(x * 0.3 + 1.0, -2.0, 6.0)),
        lambda x: np.square(np.clip(x * np.float32(0.3) + 1, -2, 6)),
    ),
    _Chain(
        "add_silu",
        2,
        lambda a, b: silu(a + b),
        lambda a, b: references.exact("silu", a + b),
        approximate=True,
    ),
    _Chain(
        "sub_div_mul_add",
        4,
        lambda x, mean, deviation, bias: (x - mean) / deviation * 1.5 + bias,
        lambda x, mean, deviation, bias: (x - mean) / deviation * 1.5 + bias,
    ),
    *(
        _Chain(
            "mul_cast_cast_div",
            1,
            lambda x: cast(cast(x * 3.0, FP8, saturate=True), FLOAT32) / 3.0,
            # A cast starts from the product as the unfused call would have stored it.
            lambda x, t=dtype: _through(_through(x * 3, t, t), FP8, FP8, saturate=True) / 3,
            dtypes=(dtype,),
            result=FLOAT32,
        )
        for dtype in WIDE
    ),
    *(
        _Chain(
            "mul_cast",
            1,
            lambda x, target=target: cast(x * 2.0, target),
            lambda x, t=dtype: _through(x * 2, t, t),
            dtypes=(dtype,),
            result=target,
        )
        for dtype, target in ((FLOAT16, FP8), (BFLOAT16, FP8), (FP8, FLOAT32), (_E5M2, BFLOAT16))
    ),
    _Chain(
        "add_bitcast_add",
        1,
        lambda x: bitcast(x + 1.0, BFLOAT16) + 3.0,
        lambda x: _through(x + 1, FLOAT16, BFLOAT16) + 3,
        dtypes=(FLOAT16,),
        result=BFLOAT16,
    ),
)


class Fused(Case):
    def __init__(
        self,
        chain: _Chain,
        dtype: DType,
        variables: Variables,
        source: Source,
        within: Range | None = None,
    ) -> None:
        named = {"chain": chain.name, "type": dtype, **variables}
        super().__init__("FUSE", named, [source] * chain.inputs)
        self.chain, self.dtype, self.within = chain, dtype, within
        self.result = chain.result or dtype

    def path(self, context: Context) -> str:
        return path_of(context, "fuse", self.dtype)

    def prepare(self, guarded: Guarded, inputs: list[Tensor]) -> Job:
        arrays, out = [guarded.put(x) for x in inputs], guarded.output(inputs[0].shape, self.result)
        fused = fuse(self.chain.traced)
        return job_into(guarded, out, lambda: fused(*arrays, out=out), *arrays)

    def judge(self, context: Context, inputs: list[Tensor], outputs: Outputs) -> Verdict:
        with np.errstate(all="ignore"):
            exact = widen(self.chain.reference(*(x.astype(np.float32) for x in inputs)))
        ulps = self.chain.approximate * (4 if self.result is FLOAT32 else 1)
        wanted = Expectation(round_once(exact, self.result.numpy), exact, ulps)
        return judge(outputs["output"], wanted, inputs, self.ordinary(inputs))


def _chains() -> list[tuple[_Chain, DType]]:
    return [(chain, dtype) for chain in _CHAINS for dtype in chain.dtypes]


def standard() -> Iterator[Case]:
    within = (-10, 10)
    for chain, dtype in _chains():
        for v, ne in enumerate([(128, 2, 2, 2), (5, 7, 11, 13)]):
            source = samples.viewed(samples.seeded(shape_of(ne), dtype, within), (1, 1, 1, 1 + v))
            yield Fused(chain, dtype, {"ne_a": ne, "v": v}, source, within)


def exhaustive() -> Iterator[Case]:
    for chain, dtype in _chains():
        if chain.inputs == 1 and dtype is not FLOAT32:
            yield Fused(chain, dtype, {"exhaustive": None}, samples.exhaustive(dtype)[0])


def timed(ne: Shape) -> Iterator[Case]:
    for chain, dtype in _chains():
        if dtype in (FLOAT16, FLOAT32):
            yield Fused(chain, dtype, {"ne_a": ne, "v": 0}, samples.gaussian(shape_of(ne), dtype))
