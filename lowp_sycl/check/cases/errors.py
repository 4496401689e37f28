"""Cases for lp.error."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from lowp_sycl.check import samples
from lowp_sycl.check.cases.case import Case, Variables, path_of, shape_of
from lowp_sycl.check.cases.elementwise import FP8, WIDE
from lowp_sycl.check.guards import Guarded
from lowp_sycl.check.judge import Expectation, Verdict, judge
from lowp_sycl.check.request import Job, Outputs
from lowp_sycl.check.rounding import Tensor, widen
from lowp_sycl.check.samples import Random, Source
from lowp_sycl.dtypes.formats import FLOAT32, DType
from lowp_sycl.quant.measure import error
from lowp_sycl.runtime.context import Context

#: The figures hold about six digits.
_RELATIVE_ERROR = 2e-6
_FIGURES = ("signal", "noise", "max_abs_error", "non_finite")


class Error(Case):
    """`axis` counts as NumPy does. With importance=1, the columns have weights."""

    # A device's sums depend on how it shares them out.
    is_reproducible = False

    def __init__(self, dtype: DType, variables: Variables) -> None:
        shape = shape_of(variables["ne"])

        def with_some_nan(random: Random) -> Tensor:
            x = samples.uniform(shape, dtype)(random)
            x.flat[::97] = np.nan
            return x

        def with_one_more(random: Random) -> Tensor:
            x = with_some_nan(random)
            x.flat[1] = np.nan
            return x

        # The NaN that only `x` has spoils one index. It would spoil every figure of the whole.
        sources: list[Source] = [
            with_some_nan,
            with_one_more if "axis" in variables else with_some_nan,
        ]
        if variables.get("importance"):
            sources.append(samples.uniform(shape[-1:], FLOAT32, (0.25, 4)))
        super().__init__("ERROR", {"type": dtype, **variables}, sources)
        self.dtype, self.axis = dtype, variables.get("axis")

    def path(self, context: Context) -> str:
        return path_of(context, "error", self.dtype)

    def prepare(self, guarded: Guarded, inputs: list[Tensor]) -> Job:
        reference, x = map(guarded.put, inputs[:2])

        def call() -> Outputs:
            found = error(reference, x, axis=self.axis, importance=next(iter(inputs[2:]), None))
            return {name: np.atleast_1d(widen(getattr(found, name))) for name in _FIGURES}

        return Job(call, call, 2 * x.nbytes, x.size)

    def judge(self, context: Context, inputs: list[Tensor], outputs: Outputs) -> Verdict:
        is_nan = [np.isnan(widen(values)) for values in inputs[:2]]
        reference, x = (np.where(is_nan[0], 0, widen(values)) for values in inputs[:2])
        weights: Any = widen(inputs[2]) if inputs[2:] else 1
        others = tuple(axis for axis in range(x.ndim) if axis != self.axis)
        exact = (
            (weights * reference**2 * ~is_nan[1]).sum(others),
            (weights * (x - reference) ** 2).sum(others),
            np.abs(x - reference).max(others),
            is_nan[1].sum(others),
        )
        for name, figure in zip(_FIGURES, exact, strict=True):
            values = np.atleast_1d(widen(figure))
            wanted = Expectation(values, ulps=1, slack=_RELATIVE_ERROR * values)
            if problem := judge(outputs[name], wanted).problem:
                return Verdict(f"{name}: {problem}")
        return Verdict()


def standard() -> Iterator[Case]:
    layouts: list[Variables] = [{}, {"axis": 0}, {"axis": 1}, {"importance": 1}]
    for dtype in (*WIDE, FP8):
        yield from (Error(dtype, {"ne": (250, 67), **layout}) for layout in layouts)
        yield Error(dtype, {"ne": (2, 4099), "axis": 0})
