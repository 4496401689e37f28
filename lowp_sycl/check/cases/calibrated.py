"""Cases for quantize with importance or a Hessian, and for weights in GPTQ's order of columns."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

import lowp_sycl as lp
from lowp_sycl.check import samples
from lowp_sycl.check.cases.case import Case, path_of
from lowp_sycl.check.cases.products import MulMat
from lowp_sycl.check.cases.stored import Stored
from lowp_sycl.check.guards import Guarded
from lowp_sycl.check.judge import Verdict
from lowp_sycl.check.request import Job, Outputs, Packed, Request
from lowp_sycl.check.rounding import Tensor, widen
from lowp_sycl.dtypes.formats import FLOAT32
from lowp_sycl.quant.formats import FORMATS
from lowp_sycl.runtime.context import Context

#: The most that each argument may leave of plain rounding's error in the products.
_SHARES = {"importance": 0.95, "hessian": 0.5}


class Calibrated(Case):
    """It is judged by what it is for: the error of the products, on correlated activations."""

    def __init__(self, name: str, argument: str, columns: int, **options: int) -> None:
        def hessian(random: samples.Random) -> Tensor:
            # Small integers, so that the sums are exact in any order.
            common = random.integers(-4, 5, (600, 8)) @ random.integers(-2, 3, (8, columns))
            x = (common + random.integers(-2, 3, (600, columns))) * random.integers(1, 5, columns)
            return np.asarray(x.T @ x, np.float32)

        self.stored, self.argument = Stored(FORMATS[name], options, (19, columns)), argument
        variables = {"type": FLOAT32, "format": name, "ne": (columns, 19), **options, argument: 1}
        super().__init__(
            "CALIBRATE", variables, [samples.gaussian((19, columns), FLOAT32), hessian]
        )

    def path(self, context: Context) -> str:
        return path_of(context, "quantize", FLOAT32, format=self.stored.stored_as.name)

    def operands(self, inputs: list[Tensor]) -> list[Tensor]:
        return []

    def prepare(self, guarded: Guarded, inputs: list[Tensor]) -> Job:
        x, hessian = guarded.put(inputs[0]), inputs[1]
        options: dict[str, Any] = {**self.stored.options}
        options[self.argument] = hessian if self.argument == "hessian" else hessian.diagonal()

        def call() -> Outputs:
            q = lp.quantize(x, self.stored.stored_as.name, **options)
            return {name: lp.asnumpy(array) for name, array in q._arrays.items()}

        return Job(call, call, x.nbytes, x.size)

    def judge(self, context: Context, inputs: list[Tensor], outputs: Outputs) -> Verdict:
        x, hessian = inputs[0], widen(inputs[1])
        hessian = hessian if self.argument == "hessian" else np.diag(hessian.diagonal())
        costs = []
        for arrays in outputs, self.stored.made(context, x)[1]:
            values, reference = self.stored.values(context, x, arrays)
            costs.append(float(np.sum((values - x) @ hessian * (values - x))))
        share, most = costs[0] / costs[1], _SHARES[self.argument]
        problem = f"the error is {share:.3g} of plain rounding's, over {most}" * (not share <= most)
        return Verdict(problem, None, costs[0] / float(np.sum(x @ hessian * x)), reference)


class Reordered(MulMat):
    """A product with weights whose columns are stored backwards."""

    def __init__(self) -> None:
        weights = FORMATS["uint4"], {"axis": 1, "block_size": 32}
        super().__init__(weights, FLOAT32, (17, 3, 96), reordered=1)

    def request(self, context: Context, inputs: list[Tensor]) -> Request:
        request = super().request(context, inputs)
        x, (layout, arrays) = request.arguments
        order = np.arange(x.shape[-1], dtype=np.int32)[::-1].copy()
        w = Packed(layout._replace(is_reordered=True), {**arrays, "order": order})
        return dataclasses.replace(request, arguments=(x[:, order].copy(), w))


def standard() -> Iterator[Case]:
    for argument in _SHARES:
        yield Calibrated("int4", argument, 150, axis=1, block_size=32)
        yield Calibrated("nvfp4", argument, 96)
    yield Calibrated("q4_k", "hessian", 256)
    yield Reordered()
