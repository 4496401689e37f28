"""Cases for filling an array and for copying a view, under ggml's names FILL and CONT."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lowp_sycl.array.creation import asnumpy, full
from lowp_sycl.check import samples
from lowp_sycl.check.cases.case import Case, path_of, shape_of
from lowp_sycl.check.guards import Guarded
from lowp_sycl.check.judge import Expectation, Verdict, bits_of, judge
from lowp_sycl.check.request import Job, Outputs
from lowp_sycl.check.rounding import Tensor
from lowp_sycl.dtypes.formats import DTYPES, DType
from lowp_sycl.runtime.context import Context

#: One of each width, since these kernels move bits.
_TYPES = [DTYPES[name] for name in ("uint8", "float16", "float32", "int64")]
_NE = (70, 20, 5)
_FILL_VALUE = 107
#: Each takes NumPy's arrays and ours.
_VIEWS: dict[str, Callable[[Any], Any]] = {
    "transposed": lambda x: x.T,
    "transposed_matrix": lambda x: x[1].T,
    "rows": lambda x: x[:, ::2, 1:],
    "reversed": lambda x: x[::-1, 0, ::3],
}


class Fill(Case):
    def __init__(self, dtype: DType) -> None:
        super().__init__("FILL", {"type": dtype, "ne": _NE, "c": _FILL_VALUE}, [])
        self.dtype = dtype

    def path(self, context: Context) -> str:
        return path_of(context, "full", self.dtype)

    def prepare(self, guarded: Guarded, inputs: list[Tensor]) -> Job:
        def call() -> Any:
            return full(shape_of(_NE), _FILL_VALUE, self.dtype, device=guarded.context.queue)

        size = int(np.prod(_NE))
        return Job(call, lambda: {"output": asnumpy(call())}, size * self.dtype.itemsize, size)

    def judge(self, context: Context, inputs: list[Tensor], outputs: Outputs) -> Verdict:
        expected = np.full(shape_of(_NE), _FILL_VALUE, self.dtype.numpy)
        return judge(outputs["output"], Expectation(expected))


class Copy(Case):
    def __init__(self, dtype: DType, view: str) -> None:
        source = samples.seeded(shape_of(_NE), dtype, (-150, 150))
        super().__init__("CONT", {"type": dtype, "ne": _NE, "view": view}, [source])
        self.dtype, self.view = dtype, _VIEWS[view]

    def path(self, context: Context) -> str:
        return path_of(context, "asarray", self.dtype)

    def operands(self, inputs: list[Tensor]) -> list[Tensor]:
        return [self.view(inputs[0])]

    def prepare(self, guarded: Guarded, inputs: list[Tensor]) -> Job:
        x = self.view(guarded.put(inputs[0]))
        return Job(x.copy, lambda: {"output": asnumpy(x.copy())}, 2 * x.nbytes, x.size)

    def judge(self, context: Context, inputs: list[Tensor], outputs: Outputs) -> Verdict:
        operands = self.operands(inputs)
        return judge(bits_of(outputs["output"]), Expectation(bits_of(operands[0])), operands)


def standard() -> Iterator[Case]:
    yield from map(Fill, _TYPES)
    yield from (Copy(dtype, view) for dtype in _TYPES for view in _VIEWS)
