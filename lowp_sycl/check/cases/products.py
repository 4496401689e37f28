"""Cases for linear, matmul and get_rows, under the names of ggml's tests."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from lowp_sycl.check import samples
from lowp_sycl.check.cases.case import Case, Portable, Variables, path_of, shape_of
from lowp_sycl.check.cases.stored import Stored, WeightType, type_name
from lowp_sycl.check.judge import Expectation, Verdict, judge, nmse
from lowp_sycl.check.request import Blank, Outputs, Request
from lowp_sycl.check.rounding import Tensor, round_once, widen
from lowp_sycl.check.samples import Source
from lowp_sycl.dtypes.formats import BFLOAT16, DTYPES, FLOAT16, FLOAT32, VALUE_TYPES, DType
from lowp_sycl.ops.operand import Shape
from lowp_sycl.quant.format import Format
from lowp_sycl.quant.formats import FORMATS
from lowp_sycl.runtime.context import Context

OPS = ("MUL_MAT", "MUL_MAT_ID", "GET_ROWS")
#: Our promise for a float32 result, and the bound of ggml's own test.
_MAX_NMSE, _GGML_MAX_NMSE = 1e-8, 5e-4
#: Larger weights repeat this many rows, so that they are quick to make.
_DISTINCT_ROWS = 32

_FLOATS = (*VALUE_TYPES, DTYPES["float8_e4m3fn"], DTYPES["float8_e3m4"])


def _weight_types() -> Iterator[WeightType]:
    yield from ((dtype, {}) for dtype in _FLOATS)
    for fmt in FORMATS.values():
        yield fmt, {} if fmt.block_size else {"axis": 0}
    yield FORMATS["int4"], {"axis": 1, "block_size": 128}
    yield FORMATS["int8"], {"axis": 1}


class _OnWeights(Portable):
    """The first input is the weights' values."""

    def __init__(
        self,
        op: str,
        variables: Variables,
        weights: WeightType,
        shape: Shape,
        dtype: DType,
        *others: Source,
    ) -> None:
        self.weights, self.stored_as = Stored(*weights, shape), weights[0]
        self.shape, self.dtype = shape, dtype
        sources = [self.weights.source(_DISTINCT_ROWS), *others]
        super().__init__(op, {**variables, **weights[1]}, sources)

    def path(self, context: Context) -> str:
        return path_of(
            context,
            self.function.replace("matmul", "linear"),
            self.dtype,
            format=self.stored_as.name,
        )

    def _result_type(self) -> tuple[DType, dict[str, DType]]:
        """That of a product, and the keywords that ask for it. Ours is judged before its rounding.
        Another library's gives the type of `x`."""
        dtype = self.dtype if self.is_foreign else FLOAT32
        return dtype, {} if dtype is self.dtype else {"dtype": dtype}

    def beside_ggml(self, inputs: list[Tensor], ours: Outputs, theirs: Outputs) -> Verdict:
        return _nmse_verdict(ours["output"], theirs["output"], _GGML_MAX_NMSE, "ggml")


def _nmse_verdict(actual: Tensor, wanted: Tensor, bound: float, reference: str) -> Verdict:
    error = nmse(actual, wanted) if np.isfinite(widen(actual)).all() else math.inf
    passes = error is not None and error <= bound
    return Verdict("" if passes else f"the NMSE is not within {bound:g}", None, error, reference)


def sums_verdict(
    case: Portable, actual: Tensor, exact: Tensor, bound: float, reference: str
) -> Verdict:
    """`bound` is for the NMSE before the result is rounded to its type."""
    if not case.is_foreign:
        return _nmse_verdict(actual, exact, bound, reference)
    largest = np.broadcast_to(np.abs(exact).max(axis=-1, keepdims=True), exact.shape)
    wanted = Expectation(round_once(exact, actual.dtype), exact, 2.0**30, largest)
    verdict = judge(actual, case.allowing(wanted), reference=reference)
    if case.max_ulp is not None:
        return verdict
    bound += float(ml_dtypes.finfo(actual.dtype).eps) ** 2 / 4 * (actual.dtype != np.float32)
    problem = _nmse_verdict(actual, exact, bound, reference).problem
    return dataclasses.replace(
        verdict, problem=problem and f"{problem}; the worst is {verdict.worst}"
    )


class MulMat(_OnWeights):
    """With batches, or with weights that are `transposed`, it is lp.matmul; otherwise lp.linear."""

    is_reproducible = False

    def __init__(
        self,
        weights: WeightType,
        dtype: DType,
        sizes: tuple[int, int, int],
        batches: tuple[int, int] = (1, 1),
        repeats: int = 1,
        transposed: bool = False,
        outliers: bool = False,
        **more: Any,
    ) -> None:
        """`repeats` matrices of activations share each matrix of weights. With `outliers`, some
        activations are huge and meet weights of zero, so rounding must not drown the others."""
        m, n, k = sizes
        variables = {
            **{"type_a": type_name(weights[0]), "type_b": dtype, "m": m, "n": n, "k": k},
            **{
                "bs": batches,
                "nr": (repeats, 1),
                "per": (1, 0, 2, 3) if transposed else (0, 1, 2, 3),
            },
            **{"k_v": 0, "o": 1},
            **({"outliers": 1} if outliers else {}),
            **more,
        }
        outer = () if (*batches, repeats) == (1, 1, 1) else shape_of(batches)
        shape = (*outer, 1, m, k) if outer else (m, k)
        x = samples.uniform((*outer, repeats, n, k) if outer else (n, k), dtype)
        super().__init__("MUL_MAT", variables, weights, shape, dtype, x)
        self.transposed, self.outliers = transposed, outliers
        self.function = "matmul" if transposed or outer else "linear"

    def inputs(self, seed: int) -> list[Tensor]:
        values, x = super().inputs(seed)
        if self.outliers:
            values[..., 7::256], x[..., 7::256] = 0, 3e6
        return [values, x]

    def request(self, context: Context, inputs: list[Tensor]) -> Request:
        (values, x), (dtype, keywords) = inputs, self._result_type()
        w, stored = self.weights.made(context, values)
        if isinstance(w, np.ndarray) and self.function == "matmul":
            w = w.swapaxes(-1, -2).copy() if self.transposed else w.swapaxes(-1, -2)
        result = Blank((*x.shape[:-1], self.shape[-2]), dtype)
        elements = math.prod(result.shape) * self.shape[-1]
        return Request(
            self.function, (x, w), keywords, {"output": result}, stored=stored, elements=elements
        )

    def judge(self, context: Context, inputs: list[Tensor], outputs: Outputs) -> Verdict:
        values, reference = self.weights.values(context, inputs[0], outputs)
        exact = widen(inputs[1]) @ values.swapaxes(-1, -2)
        return sums_verdict(self, outputs["output"], exact, _MAX_NMSE, reference)


class MulMatId(_OnWeights):
    """As in ggml: `n` tokens each use `n_used` of `n_mats` matrices, with one row of x if `b`."""

    function = "linear"
    is_reproducible = False

    def __init__(
        self,
        weights: WeightType,
        n_mats: int,
        n_used: int,
        b: bool,
        sizes: tuple[int, int, int],
        dtype: DType = FLOAT32,
    ) -> None:
        m, n, k = sizes
        variables = {"type_a": type_name(weights[0]), "type_b": dtype, "n_mats": n_mats}
        variables |= {"n_used": n_used, "b": b, "m": m, "n": n, "k": k}
        x = samples.uniform((n, 1 if b else n_used, k), dtype)

        def experts(random: samples.Random) -> Tensor:
            return random.integers(n_mats, size=(n, n_used), dtype="i4")

        super().__init__("MUL_MAT_ID", variables, weights, (n_mats, m, k), dtype, x, experts)

    def operands(self, inputs: list[Tensor]) -> list[Tensor]:
        return []

    def request(self, context: Context, inputs: list[Tensor]) -> Request:
        (w, stored), (x, experts) = self.weights.made(context, inputs[0]), inputs[1:]
        dtype, keywords = self._result_type()
        result, size = Blank((*experts.shape, self.shape[1]), dtype), experts.size * self.shape[1]
        nbytes = x.nbytes + w.nbytes * np.unique(experts).size // self.shape[0] + 4 * size
        return Request(
            "linear",
            (x, w),
            {"experts": experts, **keywords},
            {"output": result},
            stored=stored,
            elements=size * self.shape[-1],
            nbytes=nbytes,
        )

    def judge(self, context: Context, inputs: list[Tensor], outputs: Outputs) -> Verdict:
        values, reference = self.weights.values(context, inputs[0], outputs)
        exact = (values[inputs[2]] @ widen(inputs[1])[..., None])[..., 0]
        return sums_verdict(self, outputs["output"], exact, _MAX_NMSE, reference)


class GetRows(_OnWeights):
    function = "get_rows"

    def __init__(self, weights: WeightType, dtype: DType, n: int, m: int, r: int) -> None:
        """As in ggml: `r` of `m` rows, each of `n` weights."""
        variables = {"type": type_name(weights[0]), "n": n, "m": m, "r": r, "be1": 1, "be2": 1}
        variables |= {"v": 0} if dtype is FLOAT32 else {"v": 0, "type_dst": dtype}
        super().__init__(
            "GET_ROWS",
            variables,
            weights,
            (m, n),
            dtype,
            lambda g: g.integers(m, size=r, dtype="i4"),
        )

    def operands(self, inputs: list[Tensor]) -> list[Tensor]:
        return []

    def request(self, context: Context, inputs: list[Tensor]) -> Request:
        (w, stored), indices = self.weights.made(context, inputs[0]), inputs[1]
        result = Blank((indices.size, self.shape[1]), self.dtype)
        nbytes = indices.size * (w.nbytes // self.shape[0] + self.shape[1] * self.dtype.itemsize)
        return Request(
            "get_rows",
            (w, indices, self.dtype),
            {},
            {"output": result},
            stored=stored,
            nbytes=nbytes,
        )

    def _beside(self, outputs: Outputs, values: Tensor, reference: str) -> Verdict:
        wanted = Expectation(round_once(values, self.dtype.numpy), values)
        return judge(outputs["output"], self.allowing(wanted), reference=reference)

    def judge(self, context: Context, inputs: list[Tensor], outputs: Outputs) -> Verdict:
        values, reference = self.weights.values(context, inputs[0], outputs)
        return self._beside(outputs, values[inputs[1]], reference)

    def beside_ggml(self, inputs: list[Tensor], ours: Outputs, theirs: Outputs) -> Verdict:
        return self._beside(ours, widen(theirs["output"]), "ggml")


def _batches() -> Iterator[Case]:
    """From 9 rows of x on, a GPU may take its matrix units."""
    in_runs: list[WeightType] = [
        (FORMATS[name], {"axis": 1, "block_size": size})
        for name in ("int8", "int4", "float4_e2m1fn")
        for size in (16, 32)
    ]
    for weights in *_weight_types(), *in_runs:
        yield MulMat(weights, FLOAT16, (19, 35, 512))
    some: list[DType | Format] = [FLOAT16, BFLOAT16, FORMATS["q4_k"], FORMATS["q6_k"]]
    for stored_as, dtype in itertools.product(some, (BFLOAT16, FLOAT32)):
        # ggml rounds x to the type of float16 weights, which cannot hold the outliers.
        yield MulMat((stored_as, {}), dtype, (19, 35, 4352), outliers=stored_as is not FLOAT16)
    for stored_as in FLOAT16, BFLOAT16:
        yield MulMat((stored_as, {}), stored_as, (19, 35, 77), (3, 2), transposed=True)
    for stored_as in some:
        yield MulMatId((stored_as, {}), 8, 2, True, (19, 150, 256), FLOAT16)


def standard() -> Iterator[Case]:
    for weights in _weight_types():
        for sizes in (16, 1, 256), (16, 8, 256), (17, 3, 4352):
            yield MulMat(weights, FLOAT32, sizes)
    # The scaled formats have kernels of their own for short runs, and one for any other layout.
    for name in "int8", "int4", "float8_e4m3fn", "float4_e2m1fn":
        yield MulMat((FORMATS[name], {"axis": 1, "block_size": 16}), FLOAT32, (17, 3, 1056))
    yield MulMat((FORMATS["float8_e4m3fn"], {"axis": 1}), FLOAT32, (17, 3, 1056))
    for name in "q8_0", "q4_0", "q6_k", "mxfp4":
        yield MulMat((FORMATS[name], {}), FLOAT32, (17, 2, 1024), outliers=True)
    # On a GPU, a few long rows are cut into sections.
    yield MulMat((FORMATS["q4_k"], {}), FLOAT32, (5, 2, 16640))
    yield from (MulMat((FLOAT16, {}), FLOAT32, (5, 2, 16500), transposed=t) for t in (False, True))
    some: list[DType | Format] = [*VALUE_TYPES, FORMATS["q4_0"], FORMATS["q4_k"]]
    for stored_as, dtype in itertools.product(some, (FLOAT16, BFLOAT16)):
        yield from (MulMat((stored_as, {}), dtype, (16, n, 256)) for n in (1, 9))
    for stored_as in FLOAT16, FORMATS["q4_k"]:
        yield MulMat((stored_as, {}), FLOAT32, (256, 260, 256))
    for dtype, transposed in itertools.product(_FLOATS, (False, True)):
        yield MulMat((dtype, {}), FLOAT32, (19, 5, 77), transposed=transposed)
        yield MulMat((dtype, {}), FLOAT32, (16, 1, 256), (3, 2), 2, transposed)
    stacks: list[WeightType] = [(stored_as, {}) for stored_as in (*some, FORMATS["mxfp4"])]
    stacks += [(FORMATS["int4"], {"axis": 2, "block_size": 32}), (FORMATS["int8"], {"axis": 0})]
    # With more tokens, they are sorted by expert.
    for weights, b, n in itertools.product(stacks, (False, True), (1, 17)):
        yield MulMatId(weights, 8, 2, b, (19, n, 256))
    yield MulMatId((FORMATS["q4_k"], {}), 4, 2, True, (5, 1, 16640))
    yield from _batches()
    for weights in _weight_types():
        yield from (GetRows(weights, dtype, 256, 5, 4) for dtype in (FLOAT32, BFLOAT16))


def timed(ne: Shape) -> Iterator[Case]:
    """Products have the shapes of ggml's own timings, whatever the size of the other cases."""
    for weights in _weight_types():
        if weights[1] != {"axis": 1}:
            yield MulMat(weights, FLOAT32, (4096, 1, 14336))
    some: list[DType | Format] = [FLOAT16, FORMATS["q4_0"], FORMATS["q4_k"]]
    for stored_as, n in itertools.product(some, (8, 512)):
        yield MulMat((stored_as, {}), FLOAT32, (4096, n, 14336))
    for stored_as, n in itertools.product(some, (1, 128)):
        yield MulMatId((stored_as, {}), 32, 4, True, (768, n, 2048))
    # These lie around the sizes at which a GPU changes its variant.
    for stored_as, n in itertools.product(some[::2], (4, 9, 32, 64, 128, 256)):
        yield MulMat((stored_as, {}), FLOAT16, (4096, n, 4096))
    for n in 16, 128:
        yield MulMatId((FORMATS["q4_k"], {}), 32, 4, True, (768, n, 2048), FLOAT16)
    for stored_as in some:
        yield GetRows((stored_as, {}), FLOAT32, ne[0], ne[1], ne[1])
