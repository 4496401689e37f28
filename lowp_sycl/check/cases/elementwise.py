"""Cases for the one-input ops, the predicates, arithmetic and the gated ops."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lowp_sycl.check import references, samples
from lowp_sycl.check.cases.case import Case, Portable, Variables, path_of, shape_of
from lowp_sycl.check.judge import Expectation, Verdict, judge
from lowp_sycl.check.request import Blank, Outputs, Request
from lowp_sycl.check.rounding import Tensor, round_once, widen
from lowp_sycl.check.samples import Range, Source
from lowp_sycl.check.tensor_files import Part
from lowp_sycl.dtypes.formats import BFLOAT16, BOOL, COMPUTING, DTYPES, FLOAT16, FLOAT32, DType
from lowp_sycl.ops.operand import Shape
from lowp_sycl.ops.table import OPS, PREDICATES
from lowp_sycl.runtime.context import Context

#: The types with kernels of their own. The one-byte formats share theirs.
WIDE = (FLOAT16, BFLOAT16, FLOAT32)
FP8 = DTYPES["float8_e4m3fn"]
FUNCTIONS = (*OPS, *PREDICATES)

_UNARY_SHAPES = ((128, 2, 2, 2), (5, 7, 11, 13))
#: The parameters of ggml's tests, where a case does not choose others.
_PARAMETERS: dict[str, dict[str, float]] = {
    "leaky_relu": {"negative_slope": 0.1},
    "scale": {"scale": 2.0, "bias": 1.0},
    "clip": {"min": -0.5, "max": 0.5},
    "xielu": {"alpha_n": 4.0, "alpha_p": 20.0, "beta": 0.5, "eps": 1e-7},
    "swiglu_oai": {"alpha": 1.702, "limit": 7.0},
}
#: The ops that ggml tests apart from its unary family, with their first shape and their range.
_OWN_TESTS: dict[str, tuple[Shape, Range]] = {
    "sqr": ((10, 5, 4, 3), (-1, 1)),
    "sqrt": ((10, 3, 3, 2), (50, 100)),
    "log": ((10, 5, 4, 3), (0.9, 1.1)),
    "sin": ((10, 2, 2, 2), (-6.5, 6.5)),
    "cos": ((10, 2, 2, 2), (-6.5, 6.5)),
    "clip": ((10, 5, 4, 3), (-1, 1)),
    "leaky_relu": ((10, 5, 4, 3), (-1, 1)),
    "xielu": ((10, 5, 4, 3), (-1, 1)),
    "scale": ((10, 10, 10, 10), (-1, 1)),
    **dict.fromkeys(("floor", "ceil", "round", "trunc"), ((10, 2, 2, 2), (-10, 10))),
}
#: ne and nr: the second input has shape ne, and is repeated nr times along each axis.
_BROADCASTS = (
    ((10, 5, 4, 3), (2, 2, 2, 2)),
    ((1280, 1, 1, 1), (1, 1, 1, 1)),
    ((1, 1, 8, 1), (1, 1, 1, 1)),
    ((1, 1, 1, 1), (32, 1, 1, 1)),
    ((10, 5, 4, 3), (1, 1, 1, 1)),
    ((10, 5, 4, 3), (2, 1, 1, 1)),
    ((10, 5, 4, 3), (1, 2, 1, 1)),
    ((10, 5, 4, 3), (1, 1, 2, 2)),
    ((1280, 1, 1, 1), (1, 16, 16, 1)),
    ((1, 1, 640, 1), (32, 32, 1, 1)),
)


def op_name(function: str) -> str:
    return "CLAMP" if function == "clip" else function.upper()


def family(function: str) -> str:
    return OPS[function].family if function in OPS else "predicate"


def input_count(function: str) -> int:
    return OPS[function].inputs if function in OPS else 1


def expectation(function: str, operands: Sequence[Tensor], parameters: list[float]) -> Expectation:
    """The reference, with the error that the op's promise allows."""
    dtype, kind = operands[0].dtype, family(function)
    expected = references.expected(function, *operands, *parameters)
    if kind == "predicate":
        return Expectation(expected)
    parameters = references.float32_parameters(function, dtype, tuple(parameters))
    exact = references.exact(function, *operands, *parameters)
    ulps = 4 if dtype == np.float32 else 1
    x = widen(operands[0])
    with np.errstate(all="ignore"):
        if function == "xielu":
            largest = np.abs([exact, *references.xielu_terms(x, *parameters)]).max(axis=0)
            return Expectation(expected, exact, ulps, ulp_at=largest)
        if kind == "gated" and function != "reglu":
            if function == "swiglu_oai":
                activation = references.oai_activation(x, *parameters)
                factor = np.abs(np.clip(widen(operands[1]), -parameters[1], parameters[1]) + 1)
            else:
                activation = references.exact(references.ACTIVATIONS[function], x)
                factor = np.abs(widen(operands[1]))
            # An activation below float32's normal range has no bound but that range itself.
            tiny = float(np.finfo(np.float32).smallest_normal)
            slack = np.where((np.abs(activation) < tiny) & ~np.isnan(factor), tiny * factor, 0)
            return Expectation(expected, exact, ulps, slack=slack)
    return Expectation(expected, exact, 4 if kind == "tabled" and dtype == np.float32 else 0)


class Elementwise(Portable):
    """`function` of one or two arrays of the same type, which broadcast."""

    def __init__(
        self,
        function: str,
        dtype: DType,
        variables: Variables,
        sources: Sequence[Source],
        within: Range | None = None,
    ) -> None:
        """The op's parameters, `swapped` and `inplace` are taken from `variables`."""
        super().__init__(op_name(function), {"type": dtype, **variables}, sources)
        self.function, self.dtype, self.within = function, dtype, within
        self.parameters = {
            name: variables.get(name, default)
            for name, default in _PARAMETERS.get(function, {}).items()
        }
        #: None unless a gated op takes both its inputs from one array.
        self.swapped: bool | None = variables.get("swapped")
        self.in_place: bool = variables.get("inplace", False)

    def path(self, context: Context) -> str:
        return path_of(context, self.function, self.dtype)

    def operands(self, inputs: list[Tensor]) -> list[Tensor]:
        if self.swapped is None:
            return inputs
        return np.split(inputs[0], 2, axis=-1)[:: -1 if self.swapped else 1]

    def request(self, context: Context, inputs: list[Tensor]) -> Request:
        shape = np.broadcast_shapes(*(x.shape for x in self.operands(inputs)))
        result = Blank(shape, BOOL if self.function in PREDICATES else self.dtype)
        keywords = {**self.parameters, **({"swapped": True} if self.swapped else {})}
        return Request(
            self.function, tuple(inputs), keywords, {"output": result}, in_place=self.in_place
        )

    def judge(self, context: Context, inputs: list[Tensor], outputs: Outputs) -> Verdict:
        operands = self.operands(inputs)
        wanted = expectation(self.function, operands, list(self.parameters.values()))
        wanted = self.allowing(wanted, self.dtype.itemsize <= 2)
        return judge(outputs["output"], wanted, operands, self.ordinary(operands))


class Mixed(Portable):
    """Arithmetic between a narrow array and a float32 array, or an array and a Python scalar."""

    def __init__(self, function: str, dtype: DType, other: DType | float) -> None:
        ne, self.within = _UNARY_SHAPES[1], range_of(function, dtype)
        self.scalars = [] if isinstance(other, DType) else [other]
        dtypes = (dtype, other) if isinstance(other, DType) else (dtype,)
        sources = [samples.seeded(shape_of(ne), t, self.within) for t in dtypes]
        variables = {"type": dtype, "ne": ne, "scalar" if self.scalars else "type_b": other}
        super().__init__(op_name(function), variables, sources)
        self.function, self.dtype = function, dtype
        self.narrowest = min(dtypes, key=lambda t: t.width)
        self.result = dtype if self.scalars else FLOAT32

    def path(self, context: Context) -> str:
        return path_of(context, self.function, self.narrowest)

    def request(self, context: Context, inputs: list[Tensor]) -> Request:
        result = Blank(inputs[0].shape, self.result)
        return Request(self.function, (*inputs, *self.scalars), {}, {"output": result})

    def judge(self, context: Context, inputs: list[Tensor], outputs: Outputs) -> Verdict:
        operands: list[Any] = [round_once(widen(x), np.float32) for x in (*inputs, *self.scalars)]
        value = widen(references.expected(self.function, *operands))
        wanted = Expectation(round_once(value, self.result.numpy), value)
        wanted = self.allowing(wanted, self.result.itemsize <= 2)
        return judge(outputs["output"], wanted, inputs, self.ordinary(inputs))


def range_of(function: str, dtype: DType) -> Range:
    if family(function) == "arithmetic":
        return (0.9, 1.1) if function in ("mul", "div") else (-1, 1)
    return (-10, 10) if function in ("exp", "expm1") and dtype is FLOAT16 else (-150, 150)


def _seeded(
    function: str,
    dtype: DType,
    variables: Variables,
    within: Range,
    inputs: int = 1,
    view_factors: Shape = (1, 1, 1, 3),
) -> Case:
    source = samples.seeded(shape_of(variables.get("ne_a") or variables["ne"]), dtype, within)
    if variables.get("v"):
        source = samples.viewed(source, view_factors)
    return Elementwise(function, dtype, variables, [source] * inputs, within)


def _layouts(dtype: DType) -> list[Variables]:
    """A one-byte format gets one dense and one strided layout of ggml's four."""
    every = [{"ne_a": ne, "v": v} for v in (0, 1) for ne in _UNARY_SHAPES]
    return every if dtype in WIDE else every[::3]


def _own_variables(function: str, ne: Shape, **changes: Any) -> Variables:
    """ggml's names for the shape and the parameters; it does not print those of xielu."""
    shown: Variables = {} if function == "xielu" else dict(_PARAMETERS.get(function, {}))
    if function == "scale":
        shown["inplace"] = False
    return {"ne_a" if function == "leaky_relu" else "ne": ne, **shown, **changes}


def _one_input_cases(function: str, dtype: DType) -> Iterator[Case]:
    if function not in _OWN_TESTS or function in ("floor", "ceil", "round", "trunc"):
        for layout in _layouts(dtype):
            yield _seeded(function, dtype, layout, range_of(function, dtype), 1, (4, 5, 2, 3))
    if function not in _OWN_TESTS:
        return
    ne, within = _OWN_TESTS[function]
    if function == "scale":
        for changes in ({"bias": 0.0}, {}, {"inplace": True}, {"scale": 0.1, "bias": -0.3}):
            yield _seeded(function, dtype, _own_variables(function, ne, **changes), within)
        return
    for shape in (ne, (7, 1, 5, 3), (512, 16, 1, 1))[0 if dtype in WIDE else 2 :]:
        yield _seeded(function, dtype, _own_variables(function, shape), within)


def _gated_cases(function: str, dtype: DType) -> Iterator[Case]:
    within = range_of(function, dtype)
    for layout in _layouts(dtype):
        if function != "swiglu_oai":
            yield _seeded(function, dtype, {**layout, "split": None}, within, 2)
        elif layout["ne_a"] == _UNARY_SHAPES[0]:
            for alpha, limit in itertools.product((0.5, 1.702), (2.0, 7.0)):
                variables = {**layout, "alpha": alpha, "limit": limit}
                yield _seeded(function, dtype, variables, within, 2)
        # ggml drops the last column of an odd row, which is an error here.
        columns, *rest = layout["ne_a"]
        even = {**layout, "ne_a": (columns * (1 + columns % 2), *rest)}
        for swapped in (False, True):
            yield _seeded(function, dtype, {**even, "swapped": swapped}, within)


def _repeat_variables(ne: Shape, nr: Shape) -> Variables:
    return {"ne": ne, "nr": nr, "nf": 1, "perm1": 0, "src_overlap": 0}


def _arithmetic_cases(function: str, dtype: DType) -> Iterator[Case]:
    within = range_of(function, dtype)
    for ne, nr in _BROADCASTS[: None if dtype in WIDE else 2]:
        # ggml's repetition is broadcasting once each axis is split into (repeats, size).
        sizes, repeats = shape_of(ne), shape_of(nr)
        sources = [
            samples.seeded(sum(zip(counts, sizes, strict=True), ()), dtype, within)
            for counts in (repeats, (1, 1, 1, 1))
        ]
        yield Elementwise(function, dtype, _repeat_variables(ne, nr), sources, within)
    yield Mixed(function, dtype, 0.1)
    if dtype is not FLOAT32:
        yield Mixed(function, dtype, FLOAT32)
        yield Mixed(function, FLOAT32, dtype)


def standard() -> Iterator[Case]:
    makers = {"gated": _gated_cases, "arithmetic": _arithmetic_cases}
    for function, dtype in itertools.product(FUNCTIONS, COMPUTING):
        yield from makers.get(family(function), _one_input_cases)(function, dtype)


def exhaustive() -> Iterator[Case]:
    for function, dtype in itertools.product(FUNCTIONS, COMPUTING):
        if dtype is not FLOAT32:
            sources = samples.exhaustive(dtype, input_count(function))
            yield Elementwise(function, dtype, {"exhaustive": None}, sources)


def timed(ne: Shape) -> Iterator[Case]:
    for function, dtype in itertools.product(FUNCTIONS, (*WIDE, FP8)):
        variables: Variables = {"ne_a": ne, "v": 0}
        if family(function) == "arithmetic":
            variables = _repeat_variables(ne, (1, 1, 1, 1))
        elif family(function) == "gated":
            variables.update(_PARAMETERS.get(function, {"split": None}))
        elif function in _OWN_TESTS:
            variables = _own_variables(function, ne)
        source = samples.gaussian(shape_of(ne), dtype, positive=function in ("sqrt", "log"))
        yield Elementwise(function, dtype, variables, [source] * input_count(function))


def on_part(part: Part) -> Iterator[Case]:
    """A second input is the same tensor, shuffled."""
    for function, dtype in itertools.product(FUNCTIONS, dict.fromkeys((*WIDE, *part.own_type))):
        first = part.source(dtype)
        sources = [first, samples.shuffled(first)][: input_count(function)]
        yield Elementwise(function, dtype, part.variables, sources)
