"""Cases for Quantized.from_codes, which checks and packs codes, and for reading them back."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from lowp_sycl.array.creation import asnumpy
from lowp_sycl.check import quant_references
from lowp_sycl.check.cases.case import Case, path_of, shape_of
from lowp_sycl.check.guards import Guarded
from lowp_sycl.check.judge import Verdict, judge_parts
from lowp_sycl.check.request import Job, Outputs
from lowp_sycl.check.rounding import Tensor
from lowp_sycl.check.samples import Random
from lowp_sycl.dtypes.formats import DTYPES, DType
from lowp_sycl.errors import LowpValueError
from lowp_sycl.quant.quantized import Quantized
from lowp_sycl.runtime.context import Context

_NE = (70, 11)
_INT4 = DTYPES["int4"]
#: Where codes are out of range. The refusal must name the first.
_BAD_PLACES = ([4, 33], [4, 60], [9, 2])


class FromCodes(Case):
    """int4's codes, given in a wider type. With bad=1, some are too large."""

    def __init__(self, dtype: DType, has_bad: bool) -> None:
        def source(random: Random) -> Tensor:
            codes = random.integers(-8, 8, shape_of(_NE)).astype(dtype.numpy)
            for row, column in _BAD_PLACES if has_bad else ():
                codes[row, column] = 8
            return codes

        variables = {"type": dtype, "format": _INT4.name, "ne": _NE, "bad": has_bad}
        super().__init__("FROM_CODES", variables, [source])
        self.dtype, self.has_bad = dtype, has_bad

    def path(self, context: Context) -> str:
        return path_of(context, "cast", self.dtype, to=_INT4)

    def prepare(self, guarded: Guarded, inputs: list[Tensor]) -> Job:
        codes = guarded.put(inputs[0])

        def call() -> Outputs:
            try:
                q = Quantized.from_codes(codes, _INT4.name, np.float32(1))
            except LowpValueError as error:
                return {"refusal": np.frombuffer(str(error).encode(), np.uint8)}
            return {"data": asnumpy(q.data).ravel(), "codes": asnumpy(q.codes())}

        return Job(call, call, codes.nbytes, codes.size)

    def judge(self, context: Context, inputs: list[Tensor], outputs: Outputs) -> Verdict:
        refusal = bytes(outputs.get("refusal", b"")).decode()
        if self.has_bad:
            named = f"codes{_BAD_PLACES[0]}"
            return Verdict("" if named in refusal else f"{named} was not refused. {refusal}")
        if refusal:
            return Verdict(refusal)
        codes = inputs[0].astype(_INT4.numpy)
        return judge_parts(outputs, {"data": quant_references.pack(codes), "codes": codes})


def standard() -> Iterator[Case]:
    for width, has_bad in itertools.product((8, 16, 32, 64), (False, True)):
        yield FromCodes(DTYPES[f"int{width}"], has_bad)
