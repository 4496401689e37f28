"""Cases for quantize and dequantize, in every format."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import importlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import lowp_sycl as lp
from lowp_sycl.check import ggml_hashes, quant_references, samples
from lowp_sycl.check.cases.case import Case, Portable, Variables, path_of, shape_of
from lowp_sycl.check.cases.elementwise import WIDE
from lowp_sycl.check.guards import Guarded
from lowp_sycl.check.judge import Expectation, Verdict, judge, judge_parts, nmse
from lowp_sycl.check.request import Blank, Job, NotApplicable, Outputs, Packed, Request
from lowp_sycl.check.results import ROUND_TRIP
from lowp_sycl.check.rounding import Tensor, round_once, widen
from lowp_sycl.check.samples import Random, Source
from lowp_sycl.check.tensor_files import Part
from lowp_sycl.dtypes.formats import BY_NUMPY, FLOAT32, DType
from lowp_sycl.errors import LowpValueError
from lowp_sycl.ops.operand import Shape
from lowp_sycl.quant.format import Format, Options
from lowp_sycl.quant.formats import FORMATS
from lowp_sycl.runtime.context import Context

_OPTIONS = (
    "axis",
    "block_size",
    "symmetric",
    "scale",
    "scale_mode",
    "scale_dtype",
    "rounding",
    "seed",
)
#: Nine blocks of 256 to a row, and a shape with no multiple of a block or of a vector.
WHOLE_BLOCKS, _RAGGED = (2304, 4, 2, 1), (77, 11, 3, 1)


def _by_gguf(direction: str, x: Tensor, fmt: Format) -> Tensor | None:
    """The gguf package's "quantize" or "dequantize", if it is installed and has this format."""
    with contextlib.suppress(ImportError, NotImplementedError), np.errstate(all="ignore"):
        gguf = importlib.import_module("gguf")
        kind = gguf.GGMLQuantizationType(fmt.ggml_type)
        return np.asarray(getattr(gguf.quants, direction)(np.ascontiguousarray(x), kind))
    return None


def _where_ggml_is_defined(x: Tensor, fmt: Format) -> Tensor:
    """`x` in float32, with zeros for the blocks whose exponent would wrap in ggml_mxfp4."""
    values = x.astype(np.float32, order="C")
    if fmt.name == "ggml_mxfp4":
        blocks = values.reshape(-1, fmt.block_size or 1)
        blocks[np.abs(blocks).max(axis=1) < 2.0**-125] = 0
    return values


def _round_trip(x: Tensor, back: Tensor, fmt: Format, way: str) -> Verdict:
    """Each block's RMS error is within 0.6 of an even step between its extremes. Rounding to such
    steps errs by 0.5 at most, and by 0.29 on average."""
    digit = next(int(c) for c in fmt.name if c.isdigit())
    # ggml_mxfp4's widest step is a quarter of its range.
    steps = 2 if fmt.name.startswith("tq") else 4 if "fp4" in fmt.name else 2**digit - 1
    # iq3 has a point for one pattern of levels in 8 or 16, which costs it about two steps.
    steps -= 2 * fmt.name.startswith("iq3")
    blocks, decoded = (widen(a).reshape(-1, fmt.block_size or 1) for a in (x, back))
    errors = np.sqrt(np.square(decoded - blocks).mean(axis=1))
    # The last term covers a float16 scale that is subnormal.
    bounds = 0.6 * 2 * np.abs(blocks).max(axis=1) / steps + 2.0**-13
    worst = int(np.argmax(errors / bounds))
    problem = ""
    if not errors[worst] <= bounds[worst]:
        problem = f"block {worst} has an RMS error of {errors[worst]:.3g}, over {bounds[worst]:.3g}"
    note = "not judged byte for byte: no hash of libggml's is for these inputs"
    return Verdict(problem, None, nmse(back, x), f"{ROUND_TRIP} {way}", note)


def _importance(columns: int) -> Tensor:
    """Weights from 1/4 to 4, in a pattern that no block's size divides."""
    return ((np.arange(columns) * 11 % 61 + 4) / 16).astype(np.float32)


class Coding(Portable):
    #: The output that a ggml format has.
    output: str

    def __init__(self, fmt: Format, dtype: DType, variables: Variables, source: Source) -> None:
        """The options of lp.quantize are taken from `variables`."""
        named = {"type": dtype, "format": fmt.name, **variables}
        super().__init__(self.function.upper(), named, [source])
        self.fmt, self.dtype = fmt, dtype
        self.options = {name: variables[name] for name in _OPTIONS if name in variables}
        self.blocking = self.options.get("axis"), self.options.get("block_size")

    def path(self, context: Context) -> str:
        return path_of(context, self.function, self.dtype, format=self.fmt.name)

    def beside_ggml(self, inputs: list[Tensor], ours: Outputs, theirs: Outputs) -> Verdict:
        return judge_parts(ours, {self.output: theirs[self.output]}, reference="ggml")

    @abc.abstractmethod
    def _exactly(self, inputs: list[Tensor], outputs: Outputs) -> Verdict | None:
        """The comparison with NumPy or the gguf package, if either can compute the output."""

    @abc.abstractmethod
    def _loosely(self, context: Context, inputs: list[Tensor], outputs: Outputs) -> Verdict: ...

    def judge(self, context: Context, inputs: list[Tensor], outputs: Outputs) -> Verdict:
        verdict = self._exactly(inputs, outputs)
        problem = ggml_hashes.problem(self.name, inputs, outputs[self.output])
        if problem is None:
            return verdict or self._loosely(context, inputs, outputs)
        if verdict and verdict.problem:
            # Unlike a hash, it shows the worst element.
            return verdict
        figures = verdict or Verdict()
        return dataclasses.replace(figures, problem=problem, reference=ggml_hashes.REFERENCE)


class Quantize(Coding):
    """With the variable importance=1, the columns have the weights of `_importance`."""

    function, output = "quantize", "data"

    def __init__(self, fmt: Format, dtype: DType, variables: Variables, source: Source) -> None:
        self.is_weighted = fmt.needs_importance or bool(variables.get("importance"))
        super().__init__(
            fmt, dtype, {**variables, "importance": 1} if self.is_weighted else variables, source
        )

    def _weights_for(self, x: Tensor) -> Tensor | None:
        return _importance(x.shape[-1]) if self.is_weighted else None

    def request(self, context: Context, inputs: list[Tensor]) -> Request:
        (x,) = inputs
        if not np.isfinite(x).all():
            raise NotApplicable("the tensor holds NaN or infinity, which have no scale")
        options = {**self.options, "importance": self._weights_for(x)}
        if np.abs(x).max() > 65504:
            # A user's tensor may be past what the format's scales hold. Ours are not.
            try:
                lp.quantize(x, self.fmt.name, **options, device=context.queue)
            except LowpValueError as error:
                raise NotApplicable(str(error)) from error
        layout = self.fmt.layout(x.shape, *self.blocking).with_scale_dtype(
            options.get("scale_dtype")
        )
        is_asymmetric = self.fmt.computes_zero_point(Options(self.options.get("symmetric", True)))
        arrays = self.fmt.arrays(layout, is_asymmetric and "scale" not in options)
        results = {name: Blank(*array) for name, array in arrays.items()}
        return Request("quantize", (x, self.fmt.name), options, results, layout, elements=x.size)

    def prepare(self, guarded: Guarded, inputs: list[Tensor]) -> Job:
        """The job skips the check for bad values, which would wait. So it is made once here."""
        request = self.request(guarded.context, inputs)
        lp.quantize(guarded.put(inputs[0]), self.fmt.name, **request.keywords)
        return guarded.job(request)

    def ggml_request(self, context: Context, inputs: list[Tensor]) -> Request:
        request = self.request(context, [_where_ggml_is_defined(inputs[0], self.fmt)])
        return dataclasses.replace(request, function="quantize_rightly")

    def _exactly(self, inputs: list[Tensor], outputs: Outputs) -> Verdict | None:
        x, data, fmt = inputs[0], outputs["data"], self.fmt
        if fmt.element is not None:
            codes = quant_references.unpack(data, x.shape, fmt.element.numpy)
            expected = quant_references.quantize(x, fmt.name, **self.options)
            return judge_parts({**outputs, "codes": codes}, expected, inputs)
        if fmt.name in quant_references.FEW_BITS:
            return judge_parts(outputs, {"data": quant_references.quantize_few_bits(x, fmt.name)})
        # The gguf package takes no importance.
        defined = _where_ggml_is_defined(x, fmt)
        if not self.is_weighted and (theirs := _by_gguf("quantize", defined, fmt)) is not None:
            return judge_parts(outputs, {"data": theirs}, reference="gguf")
        return None

    def _loosely(self, context: Context, inputs: list[Tensor], outputs: Outputs) -> Verdict:
        x, data, fmt = inputs[0], outputs["data"], self.fmt
        if (back := _by_gguf("dequantize", data, fmt)) is not None:
            return _round_trip(x, back, fmt, "through gguf")
        q = lp.Quantized.from_bytes(data, fmt.name, x.shape, device=context.queue)
        return _round_trip(x, lp.dequantize(q), fmt, "on the device")


class Dequantize(Coding):
    """Its source gives the bytes of a ggml format, or values for the reference to quantize."""

    function, output = "dequantize", "output"

    def inputs(self, seed: int) -> list[Tensor]:
        (x,) = super().inputs(seed)
        if self.fmt.element is None:
            return [x]
        fields = quant_references.quantize(x, self.fmt.name, **self.options)
        return [fields[name] for name in sorted(fields)]

    def _fields(self, inputs: list[Tensor]) -> dict[str, Tensor]:
        third = "tensor_scale" if "tensor_scale" in self.fmt.takes else "zero_point"
        return dict(zip(("codes", "scale", third), inputs, strict=False))

    def request(self, context: Context, inputs: list[Tensor]) -> Request:
        *outer, columns = inputs[0].shape
        if self.fmt.element is None:
            size = self.fmt.block_size or 1
            layout = self.fmt.layout((*outer, 8 * columns // self.fmt.data_bits(size) * size))
            fields = {"data": inputs[0]}
        else:
            fields = self._fields(inputs)
            layout = self.fmt.layout(inputs[0].shape, *self.blocking)
            layout = layout.keeping(BY_NUMPY[fields["scale"].dtype])
            data = quant_references.pack(fields.pop("codes")).reshape(layout.data_shape)
            fields = {"data": data, **fields}
        arguments = Packed(layout, fields), self.dtype
        return Request("dequantize", arguments, {}, {"output": Blank(layout.shape, self.dtype)})

    def ggml_request(self, context: Context, inputs: list[Tensor]) -> Request:
        """ggml decodes to float32."""
        request = self.request(context, inputs)
        result = request.results["output"]._replace(dtype=FLOAT32)
        return Request("dequantize", (request.arguments[0], FLOAT32), {}, {"output": result})

    def beside_ggml(self, inputs: list[Tensor], ours: Outputs, theirs: Outputs) -> Verdict:
        return self._beside(ours, theirs["output"], "ggml")

    def _beside(self, outputs: Outputs, values: Tensor, reference: str) -> Verdict:
        wanted = Expectation(round_once(widen(values), self.dtype.numpy), widen(values))
        return judge(outputs["output"], self.allowing(wanted), reference=reference)

    def _exactly(self, inputs: list[Tensor], outputs: Outputs) -> Verdict | None:
        fmt = self.fmt
        if fmt.element is not None:
            values = quant_references.dequantize(self._fields(inputs), fmt.name, *self.blocking)
            return self._beside(outputs, values, "numpy")
        if fmt.name in quant_references.FEW_BITS:
            values = quant_references.dequantize_few_bits(inputs[0], fmt.name)
            return self._beside(outputs, values, "numpy")
        if (theirs := _by_gguf("dequantize", inputs[0], fmt)) is not None:
            return self._beside(outputs, theirs, "gguf")
        return None

    def _loosely(self, context: Context, inputs: list[Tensor], outputs: Outputs) -> Verdict:
        raise NotApplicable("with this seed, its reference is the gguf package: pip install gguf")


def weights(ne: Shape, dtype: DType, fmt: Format) -> Source:
    """Rows of different kinds in turn: ggml's uniform, Gaussian, heavy-tailed, full of ties,
    small, zero, constant, and of one sign."""

    def make(generator: Random) -> Tensor:
        n, random = ne[0], generator if fmt.ggml_type is None else samples.Portable(generator)
        kinds: list[Callable[[], Any]] = [
            lambda: random.uniform(-150, 150, n),
            lambda: random.standard_normal(n),
            lambda: np.clip(random.standard_t(2, n), -200, 200),
            lambda: random.integers(-16, 17, n) / 2,
            lambda: random.standard_normal(n) * 0.02,
            lambda: np.zeros(n),
            lambda: np.full(n, random.standard_normal()),
            lambda: random.uniform(1, 3, n),
        ]
        rows = [kinds[k % len(kinds)]() for k in range(math.prod(ne[1:]))]
        return samples.stored(np.reshape(rows, shape_of(ne)), dtype)

    return make


def any_bytes(ne: Shape, fmt: Format) -> Source:
    shape = fmt.layout(shape_of(ne)).data_shape
    return lambda random: samples.Portable(random).bytes(math.prod(shape)).reshape(shape)


def _plain_bytes(ne: Shape, fmt: Format) -> Source:
    """They make no scale NaN, infinite or so small that products are subnormal."""
    shape = fmt.layout(shape_of(ne)).data_shape
    return lambda random: random.integers(0x40, 0x7C, size=shape, dtype=np.uint8)


def _variants(fmt: Format, dtype: DType) -> Iterator[Variables]:
    """Every type gets the usual layouts, and float32 the other options too."""
    usual: Variables = {"ne": WHOLE_BLOCKS, "v": 0}
    ragged: Variables = {"ne": _RAGGED, "v": 1}
    yield {**usual, "axis": 2} if "scale" in fmt.takes else usual
    if dtype is not FLOAT32:
        if fmt.name in ("int8", "float8_e4m3fn"):
            yield {**usual, "axis": 3, "block_size": 32}
        return
    if fmt.name in ("int4", "float8_e4m3fn", "mxfp4", "nvfp4"):
        yield {**ragged, "rounding": "stochastic", "seed": 7}
    if fmt.name in ("int4", "float8_e4m3fn"):
        yield {**ragged, "block_size": (4, 32), "scale_dtype": "bfloat16"}
        yield {**usual, "axis": 3, "block_size": 128, "scale_dtype": "float16"}
    if fmt.element is None:
        yield {"ne": (3 * (fmt.block_size or 1), 11, 1, 1), "v": 1}
    elif "scale" in fmt.takes:
        yield from (usual, {**usual, "scale": 0.7}, {**usual, "axis": 3, "block_size": 32})
        yield from ({**ragged, "axis": 3}, {**ragged, "axis": 2, "block_size": 4})
        if fmt.element is not None and not fmt.element.is_float:
            yield {**usual, "axis": 3, "block_size": 128, "symmetric": False}
    else:
        yield from (ragged, {**ragged, "axis": 2})
        if "scale_mode" in fmt.takes:
            yield from ({**usual, "scale_mode": mode} for mode in ("ceil", "even", "rceil"))


def standard() -> Iterator[Coding]:
    for fmt, dtype in itertools.product(FORMATS.values(), WIDE):
        for variables in _variants(fmt, dtype):
            source = weights(variables["ne"], dtype, fmt)
            viewed = samples.viewed(source, (1, 1, 2, 3)) if variables["v"] else source
            yield Quantize(fmt, dtype, variables, viewed)
            if (
                fmt.ggml_type
                and fmt.uses_importance
                and not fmt.needs_importance
                and dtype is FLOAT32
            ):
                yield Quantize(fmt, dtype, {**variables, "importance": 1}, viewed)
    for fmt, dtype in itertools.product(FORMATS.values(), WIDE):
        for variables in _variants(fmt, dtype):
            if not {"scale", "scale_mode", "rounding"} & variables.keys():
                ne = variables["ne"]
                source = any_bytes(ne, fmt) if fmt.element is None else weights(ne, FLOAT32, fmt)
                shown = {name: value for name, value in variables.items() if name != "v"}
                yield Dequantize(fmt, dtype, shown, source)


def _per_row(fmt: Format, axis: int) -> Variables:
    return {"axis": axis} if "scale" in fmt.takes else {}


def timed(ne: Shape) -> Iterator[Case]:
    values = samples.gaussian(shape_of(ne), FLOAT32)
    for fmt in FORMATS.values():
        yield Quantize(fmt, FLOAT32, {"ne": ne, "v": 0, **_per_row(fmt, 2)}, values)
    for fmt in FORMATS.values():
        source = _plain_bytes(ne, fmt) if fmt.element is None else values
        yield Dequantize(fmt, FLOAT32, {"ne": ne, **_per_row(fmt, 2)}, source)


def on_part(part: Part) -> Iterator[Case]:
    dtype = next((t for t in part.own_type if t in WIDE), FLOAT32)
    for fmt in FORMATS.values():
        fits = fmt.element is not None or part.values.shape[1] % (fmt.block_size or 1) == 0
        if fits:
            yield Quantize(fmt, dtype, {**part.variables, **_per_row(fmt, 0)}, part.source(dtype))
