"""Cases for rms_norm, layer_norm, softmax and rope, under the names of ggml's tests."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from lowp_sycl.check import row_references, samples
from lowp_sycl.check.cases.case import Case, Portable, Variables, path_of, shape_of
from lowp_sycl.check.judge import Expectation, Verdict, judge
from lowp_sycl.check.request import Blank, NotApplicable, Outputs, Request
from lowp_sycl.check.rounding import Tensor, round_once, widen
from lowp_sycl.check.samples import Random, Source, uniform
from lowp_sycl.dtypes.formats import BFLOAT16, FLOAT16, FLOAT32, DType
from lowp_sycl.ops.operand import Shape
from lowp_sycl.runtime.context import Context

FUNCTIONS = {"RMS_NORM": "rms_norm", "NORM": "layer_norm", "SOFT_MAX": "softmax", "ROPE": "rope"}
OPS = tuple(FUNCTIONS)
_TYPES = (FLOAT16, BFLOAT16, FLOAT32)
#: The promise for a row of float32.
_MAX_NMSE = 1e-12
#: ggml's `mode` for the two halves, and the context length of its tests.
_NEOX, _CONTEXT = 2, 512


class RowOp(Portable):
    """`sources` has `x` first, then the function's further arrays by name."""

    def __init__(
        self, op: str, variables: Variables, sources: dict[str, Source], **options: Any
    ) -> None:
        super().__init__(op, variables, list(sources.values()))
        self.function, self.names, self.options = FUNCTIONS[op], list(sources), options
        self.dtype: DType = variables["type"]
        self.mask_type: DType = variables.get("m_prec") or self.dtype
        self.in_place: bool = variables.get("inplace", False)
        # Each launch shape sums in its own order.
        self.is_reproducible = op == "ROPE"
        # ggml's float32 angles and squares fail on the cases that go past its own tests.
        is_beyond = "magnitude" in variables or variables.get("n_ctx", 0) > _CONTEXT
        is_beyond |= "by_sequence" in variables
        self.within = None if is_beyond else (-np.inf, np.inf)

    def path(self, context: Context) -> str:
        paths = {path_of(context, self.function, dtype) for dtype in (self.dtype, self.mask_type)}
        return "emulated" if "emulated" in paths else "native"

    def operands(self, inputs: list[Tensor]) -> list[Tensor]:
        return inputs[:1]

    def request(self, context: Context, inputs: list[Tensor]) -> Request:
        keywords = {**dict(zip(self.names, inputs, strict=True)), **self.options}
        arguments = tuple(keywords.pop(name) for name in ("x", "positions") if name in keywords)
        results = {"output": Blank(inputs[0].shape, self.dtype)}
        return Request(self.function, arguments, keywords, results, in_place=self.in_place)

    def judge(self, context: Context, inputs: list[Tensor], outputs: Outputs) -> Verdict:
        """Errors are in ulps of the row's largest result. float32 is held to its NMSE instead."""
        arrays, actual = dict(zip(self.names, inputs, strict=True)), outputs["output"]
        exact = getattr(row_references, self.function)(**arrays, **self.options)
        largest = np.broadcast_to(np.abs(exact).max(axis=-1, keepdims=True), exact.shape)
        ulps = 2.0**24 if self.dtype is FLOAT32 else 1
        wanted = Expectation(round_once(exact, self.dtype.numpy), exact, ulps, largest)
        verdict = judge(actual, self.allowing(wanted), inputs[:1])
        if verdict.problem or self.dtype is not FLOAT32 or self.max_ulp is not None:
            return verdict
        noise, signal = (np.square(x).sum(axis=-1) for x in (widen(actual) - exact, exact))
        if wrong := np.count_nonzero(noise > _MAX_NMSE * signal):
            problem = f"{wrong} of {noise.size} rows have an NMSE over {_MAX_NMSE:g}"
            return dataclasses.replace(verdict, problem=problem)
        return verdict

    def ggml_request(self, context: Context, inputs: list[Tensor]) -> Request:
        if not self.within:
            raise NotApplicable(f"ggml's {self.op} does not cover these inputs")
        return self.request(context, inputs)


def _norm(
    op: str, dtype: DType, ne: Shape, x: Source | None = None, eps: float = 1e-6, **more: Any
) -> Case:
    """Beyond ggml's variables, `weight` is the type of the weight and the bias, and `magnitude`
    is the inputs' power of ten."""
    layout = "inplace" if op == "RMS_NORM" else "noncontig_rows"
    variables = {"type": dtype, "ne": ne, "v": False, "eps": eps, layout: False, **more}
    size, shape = 10.0 ** more.get("magnitude", 0), shape_of(ne)
    if variables["v"]:
        x = samples.viewed(uniform(tuple(n // 2 for n in shape), dtype, (-10, 10)), (2, 2, 2, 2))
    elif variables.get("noncontig_rows"):
        swapped = uniform((*shape[:2], shape[3], shape[2]), dtype)
        x = samples.transposed(swapped, (0, 1, 3, 2))
    sources = {"x": x or uniform(shape, dtype, (-size, size))}
    for name in ("weight", "bias")[: 1 + (op == "NORM")] if "weight" in more else ():
        sources[name] = uniform(ne[:1], more["weight"])
    return RowOp(op, variables, sources, eps=eps)


def _norms(op: str, dtype: DType) -> Iterator[Case]:
    for length, v, eps in itertools.product((64, 1025), (False, True), (0.0, 1e-6, 0.1)):
        yield _norm(op, dtype, (length, 5, 4, 3), eps=eps, v=v)
    layout = "inplace" if op == "RMS_NORM" else "noncontig_rows"
    yield _norm(op, dtype, (64, 5, 4, 3), None, 1e-6, **{layout: True})
    for length, other in zip((3, 576, 20001), _TYPES, strict=True):
        # A float16 weight would make the path of the other types depend on the fp16 policy.
        yield _norm(op, dtype, (length, 7, 1, 1), weight=dtype if other is FLOAT16 else other)
    for magnitude in (-4, 4) if dtype is FLOAT16 else (-30, 30):
        yield _norm(op, dtype, (100, 5, 1, 1), eps=0.0, magnitude=magnitude)


def _softmax(
    dtype: DType,
    ne: Shape,
    mask_type: DType | None = None,
    nr23: Shape = (1, 1),
    scale: float = 1.0,
    inplace: bool = False,
    x: Source | None = None,
) -> Case:
    """The mask has the shape ne, and is repeated nr23 times along the last two of ggml's axes."""
    variables = {"type": dtype, "ne": ne, "mask": mask_type is not None, "sinks": False}
    variables |= {"m_prec": mask_type or FLOAT32, "nr23": nr23, "scale": scale}
    variables |= {"max_bias": 0.0, "inplace": inplace}
    sources = {"x": x or uniform((nr23[1], ne[3], nr23[0], ne[2], ne[1], ne[0]), dtype)}

    def mask(random: Random) -> Tensor:
        assert mask_type
        values = uniform((1, ne[3], 1, ne[2], ne[1], ne[0]), mask_type)(random)
        values[..., 1:][random.random(values[..., 1:].shape) < 0.2] = -np.inf
        return values

    if mask_type:
        sources["mask"] = mask
    return RowOp("SOFT_MAX", variables, sources, scale=scale)


def _softmaxes(dtype: DType) -> Iterator[Case]:
    for mask_type, scale in zip((None, *_TYPES), (1.0, 0.1, 1.0, 0.1), strict=True):
        for ne in (16, 16, 1, 1), (15, 15, 1, 1), (1024, 16, 1, 1), (1023, 15, 1, 1):
            yield _softmax(dtype, ne, mask_type, scale=scale)
    yield _softmax(dtype, (16, 16, 1, 3), FLOAT16, (3, 1))
    yield _softmax(dtype, (15, 15, 1, 1), FLOAT32, (2, 3))
    yield _softmax(dtype, (16, 2, 32, 1), FLOAT32, scale=0.1, inplace=True)
    yield _softmax(dtype, (200000, 1, 1, 1))
    yield _softmax(dtype, (40001, 2, 1, 1), FLOAT16, scale=0.1)


def _rope(
    dtype: DType, ne: Shape, dims: int, mode: int, x: Source | None = None, **more: Any
) -> Case:
    """Positions lie below `n_ctx`. With `ff`, there are frequency factors. `fs`, `ef` and `af`
    are freq_scale, ext_factor and attn_factor."""
    variables: Variables = {"type": dtype, "ne_a": ne, "n_dims": dims, "mode": mode}
    variables |= {"n_ctx": _CONTEXT, "fs": 1.0, "ef": 0.0, "af": 1.0, "ff": False, "v": 0}
    variables |= {"inplace": False, "n_offs": 0, **more}
    x, context_length = x or uniform(shape_of(ne), dtype), variables["n_ctx"]
    places = shape_of(ne[2:]) if "by_sequence" in more else ne[2]
    sources: dict[str, Source] = {
        "x": samples.viewed(x, (1, 3, 4, 2)) if variables["v"] else x,
        "positions": lambda random: random.integers(0, context_length, places, np.int32),
    }
    if variables["ff"]:
        sources["freq_factors"] = uniform((dims // 2,), FLOAT32, (0.9, 1.1))
    scaling = {"freq_scale": variables["fs"], "ext_factor": variables["ef"]}
    scaling |= {
        "attn_factor": variables["af"],
        **({"n_ctx_orig": _CONTEXT} if variables["ef"] else {}),
    }
    scaling |= {"dims": dims} if dims < ne[0] else {}
    return RowOp("ROPE", variables, sources, neox=mode == _NEOX, **scaling)


def _ropes(dtype: DType) -> Iterator[Case]:
    for mode, ff in itertools.product((0, _NEOX), (False, True)):
        for ne, dims in ((128, 32, 2, 1), 128), ((80, 32, 2, 1), 20), ((64, 71, 2, 1), 64):
            yield _rope(dtype, ne, dims, mode, ff=ff)
        yield _rope(dtype, (80, 32, 4, 1), 32, mode, ff=ff, v=1)
        yield _rope(dtype, (128, 8, 2, 3), 128, mode, ff=ff, inplace=True)
        yield _rope(dtype, (128, 2, 16, 1), 128, mode, ff=ff, n_ctx=1 << 20)
        yield _rope(dtype, (64, 3, 5, 3), 64, mode, ff=ff, by_sequence=True)
        for fs, ef, af in (0.25, 0.0, 1.0), (0.25, 1.0, 1.0), (1.4245, 0.7465, 1.4245):
            yield _rope(dtype, (128, 4, 2, 1), 128, mode, ff=ff, fs=fs, ef=ef, af=af)


def standard() -> Iterator[Case]:
    for op, dtype in itertools.product(("RMS_NORM", "NORM"), _TYPES):
        yield from _norms(op, dtype)
    for cases, dtype in itertools.product((_softmaxes, _ropes), _TYPES):
        yield from cases(dtype)


def timed(ne: Shape) -> Iterator[Case]:
    heads = (128, ne[0] // 128, *ne[1:3])
    for op, dtype in itertools.product(OPS, _TYPES):
        x = samples.gaussian(shape_of(heads if op == "ROPE" else ne), dtype)
        if op == "ROPE":
            yield _rope(dtype, heads, heads[0], 0, x)
        else:
            yield _softmax(dtype, ne, x=x) if op == "SOFT_MAX" else _norm(op, dtype, ne, x)
