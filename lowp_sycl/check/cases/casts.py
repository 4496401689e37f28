"""Cases for cast, under ggml's name CPY, and for bitcast."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from lowp_sycl.array.casts import bitcast
from lowp_sycl.array.creation import asnumpy
from lowp_sycl.check import samples
from lowp_sycl.check.cases.case import Case, Portable, Variables, path_of, shape_of
from lowp_sycl.check.cases.elementwise import FP8, WIDE
from lowp_sycl.check.guards import Guarded
from lowp_sycl.check.judge import Expectation, Verdict, bits_of, judge, same
from lowp_sycl.check.request import Blank, Job, Outputs, Request
from lowp_sycl.check.rounding import Tensor, round_once, spacing, widen
from lowp_sycl.check.samples import Random, Range, Source
from lowp_sycl.check.tensor_files import Part
from lowp_sycl.dtypes.formats import COMPUTING, DTYPES, FLOAT32, FLOAT64, DType
from lowp_sycl.dtypes.limits import limits
from lowp_sycl.ops.operand import Shape
from lowp_sycl.runtime.context import Context

_E8M0 = DTYPES["float8_e8m0fnu"]
_INTEGERS = [DTYPES[f"{u}int{width}"] for width in (8, 16, 32) for u in ("", "u")]
_ALL = [*COMPUTING, _E8M0, FLOAT64, *_INTEGERS]
_NARROW = [dtype for dtype in COMPUTING if dtype is not FLOAT32]
_RANGE = (-150, 150)
_NO_PERMUTATION = (0, 0, 0, 0)
_STOCHASTIC_SEED = 0x0123456789ABCDEF


def _converted(x: Tensor, target: DType, saturate: bool, toward_zero: bool) -> Tensor:
    values = widen(x)
    if not target.is_float:
        info = np.iinfo(target.numpy)
        return np.clip(np.nan_to_num(values), info.min, info.max).astype(target.numpy)
    if target is _E8M0:
        # Powers of two, ties up; code 255 is NaN. Before 0.7, ml_dtypes misrounds below 2^-126.
        with np.errstate(invalid="ignore"):
            fractions, exponents = np.frexp(values)
        codes = np.clip(exponents - (fractions < 0.75) + 127, 0, 255)
        codes = np.where(np.isfinite(values) & (values > 0), codes, 255)
        return codes.astype(np.uint8).view(target.numpy)
    with np.errstate(all="ignore"):
        by_ml_dtypes = values.astype(np.float32).astype(target.numpy)
    rounded = round_once(values, target.numpy, toward_zero=toward_zero, saturate=saturate)
    # In a format without NaN, the zero that ml_dtypes writes for one depends on its sign.
    return np.where(np.isnan(values), bits_of(by_ml_dtypes), bits_of(rounded)).view(target.numpy)


class Cast(Portable):
    function = "cast"

    def __init__(
        self,
        dtype: DType,
        target: DType,
        variables: Variables,
        source: Source,
        within: Range | None = None,
    ) -> None:
        """`saturate` and `rounding` are taken from `variables`."""
        super().__init__("CPY", {"type_src": dtype, "type_dst": target, **variables}, [source])
        self.dtype, self.target, self.within = dtype, target, within
        self.saturate: bool = variables.get("saturate", False)
        self.rounding: str = variables.get("rounding", "nearest_even")
        self.ggml_max_nmse = 0 if dtype is target else 1e-6

    def path(self, context: Context) -> str:
        return path_of(context, "cast", self.dtype, to=self.target)

    def request(self, context: Context, inputs: list[Tensor]) -> Request:
        options: dict[str, Any] = {"saturate": self.saturate, "rounding": self.rounding}
        if self.rounding == "stochastic":
            options["seed"] = _STOCHASTIC_SEED
        result = Blank(inputs[0].shape, self.target)
        return Request("cast", (inputs[0], self.target), options, {"output": result})

    def judge(self, context: Context, inputs: list[Tensor], outputs: Outputs) -> Verdict:
        x, actual = inputs[0], outputs["output"]
        if self.rounding == "stochastic":
            return self._judge_stochastic(x, actual)
        expected = _converted(x, self.target, self.saturate, self.rounding == "toward_zero")
        exact = widen(x) if self.target.computes else None
        return judge(
            actual, self.allowing(Expectation(expected, exact)), inputs, self.ordinary(inputs)
        )

    def _judge_stochastic(self, x: Tensor, actual: Tensor) -> Verdict:
        """Each result is one of two neighbours, and the farther one as often as it should be."""
        values = widen(x)
        nearest = _converted(x, self.target, True, False)
        with np.errstate(invalid="ignore"):
            ulps = spacing(values, self.target.numpy)
            offsets = (values - widen(nearest)) / ulps
            between = (np.abs(offsets) <= 0.5) & (np.abs(values) < limits(self.target).max)
            chances = np.where(between, np.abs(offsets), 0)
            other = np.copysign(widen(nearest) + np.sign(offsets) * ulps, values)
        farther = (chances > 0) & same(actual, round_once(other, self.target.numpy))
        wanted = Expectation(np.where(farther, actual, nearest), values)
        verdict = judge(actual, wanted, [x], self.ordinary([x]))
        count, mean = np.count_nonzero(farther), chances.sum()
        # The variance is below the mean, so chance passes 6 deviations once in 10^9 runs.
        if not verdict.problem and abs(count - mean) > 6 * np.sqrt(mean) + 6:
            problem = f"biased: {count} went to the farther neighbour, expected about {mean:.0f}"
            return dataclasses.replace(verdict, problem=problem)
        return verdict


class Bitcast(Case):
    """Of a strided slice that does not start at its allocation's start."""

    def __init__(self, dtype: DType, target: DType) -> None:
        ne = (5, 7, 11, 13)
        source = samples.viewed(samples.seeded(shape_of(ne), dtype, _RANGE), (1, 1, 2, 3))
        variables = {"type_src": dtype, "type_dst": target, "ne": ne, "v": 1}
        super().__init__("BITCAST", variables, [source])
        self.dtype, self.target = dtype, target

    def path(self, context: Context) -> str:
        return path_of(context, "bitcast", self.dtype, to=self.target)

    def operands(self, inputs: list[Tensor]) -> list[Tensor]:
        return [inputs[0][1:]]

    def prepare(self, guarded: Guarded, inputs: list[Tensor]) -> Job:
        x = guarded.put(inputs[0])[1:]

        def call() -> Any:
            return bitcast(x, self.target)

        return Job(call, lambda: {"output": asnumpy(call())}, 0, x.size)

    def judge(self, context: Context, inputs: list[Tensor], outputs: Outputs) -> Verdict:
        actual, operands = outputs["output"], self.operands(inputs)
        if actual.dtype != self.target.numpy:
            return Verdict(f"got {actual.dtype}, expected {self.target}")
        return judge(bits_of(actual), Expectation(bits_of(operands[0])), operands)


def with_ties(source: Source, target: DType) -> Source:
    """A quarter of the float32 values become midpoints of `target`, or their neighbours."""

    def make(random: Random) -> Tensor:
        x = source(random)
        count = x.size // 4
        grid = widen(samples.random_codes(random, count, target).view(target.numpy))
        with np.errstate(all="ignore"):
            ties = (grid + np.copysign(spacing(grid, target.numpy), grid) / 2).astype(x.dtype)
        nudges = random.integers(-1, 2, count).astype(bits_of(x).dtype)
        bits_of(x).flat[random.permutation(x.size)[:count]] = bits_of(ties) + nudges
        return x

    return make


def _layout(ne: Shape, permutation: Shape = _NO_PERMUTATION) -> Variables:
    return {
        **{"ne_src": ne, "permute_src": permutation},
        **{"permute_dst": _NO_PERMUTATION, "_src_transpose": False},
    }


def _seeded(
    dtype: DType, target: DType, permutation: Shape = _NO_PERMUTATION, **options: Any
) -> Case:
    ne = (256, 2, 3, 4) if any(permutation) else (256, 4, 4, 4)
    source = samples.seeded(shape_of(ne), dtype, _RANGE)
    if dtype in (FLOAT32, FLOAT64) and target in _NARROW:
        source = with_ties(source, target)
    if any(permutation):
        # ggml says where each axis goes, fastest first; NumPy says where each comes from.
        source = samples.transposed(source, tuple(3 - permutation.index(k) for k in (3, 2, 1, 0)))
    return Cast(dtype, target, {**_layout(ne, permutation), **options}, source, _RANGE)


def standard() -> Iterator[Case]:
    for dtype, target in itertools.product(_ALL, _ALL):
        yield _seeded(dtype, target)
        if dtype in WIDE and target in (*WIDE, FP8):
            yield _seeded(dtype, target, (0, 2, 1, 3))
            yield _seeded(dtype, target, (1, 0, 2, 3))
        if dtype in (*WIDE, FLOAT64) and target in _NARROW:
            yield _seeded(dtype, target, saturate=True)
            yield _seeded(dtype, target, rounding="toward_zero")
            yield _seeded(dtype, target, saturate=True, rounding="stochastic")
    yield _seeded(FLOAT32, FLOAT32, saturate=True)
    yield _seeded(DTYPES["int64"], FLOAT64)
    for dtype, target in itertools.permutations(_ALL, 2):
        if dtype.width == target.width and (dtype.itemsize > 1 or FP8 in (dtype, target)):
            yield Bitcast(dtype, target)


def exhaustive() -> Iterator[Case]:
    for dtype, target in itertools.product(_ALL, _ALL):
        if dtype.itemsize <= 2:
            (source,) = samples.exhaustive(dtype)
            more: list[Variables] = (
                [{"saturate": True}, {"rounding": "toward_zero"}] if target in _NARROW else []
            )
            for options in [{}, *more]:
                yield Cast(dtype, target, {**options, "exhaustive": None}, source)


def timed(ne: Shape) -> Iterator[Case]:
    narrow = (*WIDE[:2], FP8, DTYPES["float8_e5m2"], DTYPES["float4_e2m1fn"], DTYPES["int8"])
    for other in narrow:
        for dtype, target in ((FLOAT32, other), (other, FLOAT32)):
            yield Cast(dtype, target, _layout(ne), samples.gaussian(shape_of(ne), dtype))
    options = {**_layout(ne), "saturate": True, "rounding": "stochastic"}
    yield Cast(FLOAT32, FP8, options, samples.gaussian(shape_of(ne), FLOAT32))


def on_part(part: Part) -> Iterator[Case]:
    (dtype,) = part.own_type or (FLOAT32,)
    for target in COMPUTING:
        yield Cast(dtype, target, part.variables, part.source(dtype))
