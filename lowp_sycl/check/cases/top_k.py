"""Cases for top_k and argmax, under the names of ggml's tests."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from lowp_sycl.check import row_references, samples
from lowp_sycl.check.cases.case import Case, Portable, Variables, path_of, shape_of
from lowp_sycl.check.judge import Verdict, judge_parts
from lowp_sycl.check.request import Blank, NotApplicable, Outputs, Request
from lowp_sycl.check.rounding import Tensor, widen
from lowp_sycl.check.samples import Source
from lowp_sycl.dtypes.formats import DTYPES, FLOAT32, VALUE_TYPES, DType
from lowp_sycl.ops.operand import Shape
from lowp_sycl.runtime.context import Context


class TopK(Portable):
    """Without `k` it is argmax. A row's values are distinct, unless there are `ties`: then they are
    seeded as for an element-wise op, with both zeros, infinities and NaNs."""

    def __init__(
        self,
        dtype: DType,
        ne: Shape,
        k: int | None = None,
        ties: bool = False,
        x: Source | None = None,
    ) -> None:
        self.dtype, self.k, self.function = dtype, k, "argmax" if k is None else "top_k"
        variables: Variables = {"type": dtype, "ne": ne}
        variables |= ({} if k is None else {"k": k}) | {"ties": ties}
        shape = shape_of(ne)
        x = x or (samples.seeded(shape, dtype, (-1, 1)) if ties else _distinct(shape, dtype))
        super().__init__(self.function.upper(), variables, [x])

    def path(self, context: Context) -> str:
        return path_of(context, self.function, self.dtype)

    def operands(self, inputs: list[Tensor]) -> list[Tensor]:
        return []

    def request(self, context: Context, inputs: list[Tensor]) -> Request:
        (x,), index = inputs, DTYPES["int32"]
        if self.k is None:
            return Request(
                "argmax", (x,), {}, {"output": Blank(x.shape[:-1], index)}, elements=x.size
            )
        shape = *x.shape[:-1], self.k
        results = {"values": Blank(shape, self.dtype), "indices": Blank(shape, index)}
        return Request("top_k", (x, self.k), {}, results, elements=x.size)

    def ggml_request(self, context: Context, inputs: list[Tensor]) -> Request:
        raise NotApplicable(
            f"ggml's {self.op} is judged only as a backend, with --backend ggml:CPU"
        )

    def judge(self, context: Context, inputs: list[Tensor], outputs: Outputs) -> Verdict:
        """Another library may choose among equal elements as it likes."""
        (x,), given = inputs, outputs.get("indices")
        indices = outputs["output"][..., None] if given is None else given
        wanted = row_references.top_k(x, indices.shape[-1])
        if self.is_foreign and _choose_alike(x, indices, wanted):
            wanted = indices
        expected = {"output": wanted[..., 0]}
        if self.k is not None:
            expected = {"indices": wanted, "values": np.take_along_axis(x, wanted, -1)}
        return judge_parts(outputs, expected)


def _distinct(shape: Shape, dtype: DType) -> Source:
    """Each row is a shuffle of neighbouring codes, with random signs."""

    def make(random: samples.Random) -> Tensor:
        sizes = random.permuted(np.broadcast_to(np.arange(shape[-1]), shape), axis=-1)
        codes = sizes + (1 << dtype.width - 3) + (random.integers(2, size=shape) << dtype.width - 1)
        values: Tensor = codes.astype(dtype.bits).view(dtype.numpy)
        return values

    return make


def _choose_alike(x: Tensor, indices: Tensor, wanted: Tensor) -> bool:
    """Whether `indices` name distinct elements that equal the wanted ones."""
    if not ((indices >= 0) & (indices < x.shape[-1])).all():
        return False
    found, right = (widen(np.take_along_axis(x, each, -1)) for each in (indices, wanted))
    return bool(np.diff(np.sort(indices)).all()) and np.array_equal(found, right, equal_nan=True)


def standard() -> Iterator[Case]:
    for dtype in VALUE_TYPES:
        for ne, k in (
            ((1, 1, 1, 1), 1),
            ((60, 10, 3, 2), 4),
            ((256, 33, 1, 1), 8),
            ((5000, 2, 1, 1), 40),
        ):
            for ties in False, True:
                yield TopK(dtype, ne, k, ties)
                yield TopK(dtype, ne, None, ties)
        yield TopK(dtype, (50257, 1, 1, 1), 1000, ties=True)
        yield TopK(dtype, (4100, 2, 1, 1), 4100, ties=True)
    yield from (TopK(FLOAT32, (600000, 1, 1, 1), k) for k in (None, 64))


def timed(ne: Shape) -> Iterator[Case]:
    """A router's and a vocabulary's shapes, whatever the size of the other cases."""
    router, vocabulary = (128, 4096, 1, 1), (151936, 1, 1, 1)
    for dtype in VALUE_TYPES:
        yield TopK(dtype, router, 8, True, samples.gaussian(shape_of(router), dtype))
        for k in None, 40, 1000:
            yield TopK(dtype, vocabulary, k, True, samples.gaussian(shape_of(vocabulary), dtype))
