"""Cases for quantize and dequantize, in every format."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import lowp_sycl as lp
from lowp_sycl.check import quant_references, samples
from lowp_sycl.check.bench import Bench
from lowp_sycl.check.cases.case import (
    Case,
    Job,
    NotApplicable,
    Outputs,
    Variables,
    job_into,
    path_of,
    shape_of,
)
from lowp_sycl.check.cases.elementwise import WIDE
from lowp_sycl.check.judge import Expectation, Verdict, judge, judge_parts, nmse
from lowp_sycl.check.libggml import Ggml
from lowp_sycl.check.rounding import Tensor, round_once, widen
from lowp_sycl.check.samples import Random, Source
from lowp_sycl.check.tensor_files import Part
from lowp_sycl.dtypes.formats import FLOAT32, DType
from lowp_sycl.errors import LowpValueError
from lowp_sycl.ops.operand import Shape
from lowp_sycl.quant import ggml as ggml_formats
from lowp_sycl.quant.formats import FORMATS, Format
from lowp_sycl.quant.layout import checked_layout
from lowp_sycl.quant.quantized import assemble
from lowp_sycl.runtime.context import Context

_OPTIONS = ("axis", "block_size", "symmetric", "scale", "scale_mode")
#: Nine blocks of 256 to a row, and a shape with no multiple of a block or of a vector.
_WHOLE_BLOCKS, _RAGGED = (2304, 4, 2, 1), (77, 11, 3, 1)


def _by_gguf(direction: str, x: Tensor, fmt: Format) -> Tensor | None:
    """The gguf package's "quantize" or "dequantize", if it is installed and has this format."""
    with contextlib.suppress(ImportError, NotImplementedError), np.errstate(all="ignore"):
        gguf = importlib.import_module("gguf")
        kind = gguf.GGMLQuantizationType(ggml_formats.FORMATS[fmt.name].type_id)
        return np.asarray(getattr(gguf.quants, direction)(np.ascontiguousarray(x), kind))
    return None


def _where_ggml_is_defined(x: Tensor, fmt: Format) -> Tensor:
    """`x` in float32, with zeros for the blocks whose exponent would wrap in ggml_mxfp4."""
    values = x.astype(np.float32, order="C")
    if fmt.name == "ggml_mxfp4":
        blocks = values.reshape(-1, fmt.block_size or 1)
        blocks[np.abs(blocks).max(axis=1) < 2.0**-125] = 0
    return values


def _round_trip(x: Tensor, back: Tensor, fmt: Format, reference: str) -> Verdict:
    """Each block's RMS error is within 0.6 of an even step between its extremes. Rounding to such
    steps errs by 0.5 at most, and by 0.29 on average."""
    digit = next(int(c) for c in fmt.name if c.isdigit())
    # ggml_mxfp4's widest step is a quarter of its range.
    steps = 2 if fmt.name.startswith("tq") else 4 if "fp4" in fmt.name else 2**digit - 1
    blocks, decoded = (widen(a).reshape(-1, fmt.block_size or 1) for a in (x, back))
    errors = np.sqrt(np.square(decoded - blocks).mean(axis=1))
    # The last term covers a float16 scale that is subnormal.
    bounds = 0.6 * 2 * np.abs(blocks).max(axis=1) / steps + 2.0**-13
    worst = int(np.argmax(errors / bounds))
    problem = ""
    if not errors[worst] <= bounds[worst]:
        problem = f"block {worst} has an RMS error of {errors[worst]:.3g}, over {bounds[worst]:.3g}"
    return Verdict(problem, None, nmse(back, x), reference)


class _Coding(Case):
    function: str

    def __init__(self, fmt: Format, dtype: DType, variables: Variables, source: Source) -> None:
        """The options of lp.quantize are taken from `variables`."""
        named = {"type": dtype, "format": fmt.name, **variables}
        super().__init__(self.function.upper(), named, [source])
        self.fmt, self.dtype = fmt, dtype
        self.options = {name: variables[name] for name in _OPTIONS if name in variables}
        self.blocking = self.options.get("axis"), self.options.get("block_size")

    def path(self, context: Context) -> str:
        return path_of(context, self.function, self.dtype, format=self.fmt.name)

    def _type_id(self, ggml: Ggml) -> int:
        blocks = ggml_formats.FORMATS.get(self.fmt.name)
        if blocks is None or not ggml.has_type(blocks.type_id):
            raise NotApplicable(f"ggml has no {self.fmt.name}")
        return blocks.type_id


class Quantize(_Coding):
    function = "quantize"

    def prepare(self, bench: Bench, inputs: list[Tensor]) -> Job:
        x = bench.put(inputs[0])
        if not np.isfinite(inputs[0]).all():
            raise NotApplicable("the tensor holds NaN or infinity, which have no scale")
        try:
            model = lp.quantize(x, self.fmt.name, **self.options)
        except LowpValueError as error:
            # A user's tensor may be past what the format's scales hold. Ours are not.
            if np.abs(widen(inputs[0])).max() > 65504:
                raise NotApplicable(str(error)) from error
            raise
        guarded = {name: bench.output(a.shape, a.dtype) for name, a in model._arrays.items()}
        out = assemble(model._layout, guarded, bench.context.queue)
        return Job(
            lambda: lp.quantize(x, self.fmt.name, **self.options, check=False, out=out),
            lambda: {name: bench.read(array) for name, array in guarded.items()},
            x.nbytes + out.nbytes,
            x.size,
        )

    def judge(self, context: Context, inputs: list[Tensor], outputs: Outputs) -> Verdict:
        x, data, fmt = inputs[0], outputs["data"], self.fmt
        if fmt.element is not None:
            codes = quant_references.unpack(data, x.shape, fmt.element.numpy)
            expected = quant_references.quantize(x, fmt, **self.options)
            return judge_parts({**outputs, "codes": codes}, expected, inputs)
        if (theirs := _by_gguf("quantize", _where_ggml_is_defined(x, fmt), fmt)) is not None:
            return judge_parts(outputs, {"data": theirs}, reference="gguf")
        if (back := _by_gguf("dequantize", data, fmt)) is not None:
            return _round_trip(x, back, fmt, "round trip through gguf")
        q = lp.Quantized.from_bytes(data, fmt.name, x.shape, device=context.queue)
        return _round_trip(x, lp.dequantize(q), fmt, "round trip on the device")

    def ggml_judge(self, ggml: Ggml) -> Callable[[list[Tensor], Outputs], Verdict]:
        type_id = self._type_id(ggml)
        return lambda inputs, outputs: judge_parts(
            outputs,
            {"data": ggml.quantize(_where_ggml_is_defined(inputs[0], self.fmt), type_id)},
            reference="ggml",
        )


class Dequantize(_Coding):
    """Its source gives the bytes of a ggml format, or values for the reference to quantize."""

    function = "dequantize"

    def inputs(self, seed: int) -> list[Tensor]:
        (x,) = super().inputs(seed)
        if self.fmt.family == "ggml":
            return [x]
        fields = quant_references.quantize(x, self.fmt, **self.options)
        return [fields[name] for name in sorted(fields)]

    def _fields(self, inputs: list[Tensor]) -> dict[str, Tensor]:
        third = "tensor_scale" if self.fmt.family == "nvfp4" else "zero_point"
        return dict(zip(("codes", "scale", third), inputs, strict=False))

    def prepare(self, bench: Bench, inputs: list[Tensor]) -> Job:
        *outer, columns = inputs[0].shape
        if self.fmt.family == "ggml":
            blocks = ggml_formats.FORMATS[self.fmt.name]
            shape = (*outer, columns // blocks.block_bytes * blocks.block_size)
            q = lp.Quantized.from_bytes(bench.put(inputs[0]), self.fmt.name, shape)
        else:
            fields = self._fields(inputs)
            layout = checked_layout(self.fmt, inputs[0].shape, *self.blocking)
            fields["data"] = quant_references.pack(fields.pop("codes")).reshape(layout.data_shape)
            arrays = {name: bench.put(array) for name, array in fields.items()}
            q = assemble(layout, arrays, bench.context.queue)
        out = bench.output(q.shape, self.dtype)
        return job_into(bench, out, lambda: lp.dequantize(q, self.dtype, out=out), q)

    def _beside(self, outputs: Outputs, values: Tensor, reference: str) -> Verdict:
        wanted = Expectation(round_once(widen(values), self.dtype.numpy), widen(values))
        return judge(outputs["output"], wanted, reference=reference)

    def judge(self, context: Context, inputs: list[Tensor], outputs: Outputs) -> Verdict:
        fmt = self.fmt
        if fmt.family != "ggml":
            values = quant_references.dequantize(self._fields(inputs), fmt, *self.blocking)
            return self._beside(outputs, values, "numpy")
        if (theirs := _by_gguf("dequantize", inputs[0], fmt)) is not None:
            return self._beside(outputs, theirs, "gguf")
        if not fmt.writable:
            raise NotApplicable("its reference is the gguf package: pip install gguf")
        x = samples.gaussian(outputs["output"].shape, self.dtype)(np.random.default_rng(0))
        back = lp.dequantize(lp.quantize(x, fmt.name, device=context.queue), self.dtype)
        return _round_trip(x, back, fmt, "round trip on the device")

    def ggml_judge(self, ggml: Ggml) -> Callable[[list[Tensor], Outputs], Verdict]:
        type_id = self._type_id(ggml)
        return lambda inputs, outputs: self._beside(
            outputs, ggml.dequantize(inputs[0], type_id), "ggml"
        )


def _weights(ne: Shape, dtype: DType) -> Source:
    """Rows of different kinds in turn: ggml's uniform, Gaussian, heavy-tailed, full of ties,
    small, zero, constant, and of one sign."""

    def make(random: Random) -> Tensor:
        n = ne[0]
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


def _bytes(ne: Shape, fmt: Format, low: int = 0, high: int = 256) -> Source:
    blocks = ggml_formats.FORMATS[fmt.name]
    shape = shape_of((ne[0] // blocks.block_size * blocks.block_bytes, *ne[1:]))
    return lambda random: random.integers(low, high, size=shape, dtype=np.uint8)


def _variants(fmt: Format, dtype: DType) -> Iterator[Variables]:
    """Every type gets the usual layout, and float32 the other options too."""
    usual: Variables = {"ne": _WHOLE_BLOCKS, "v": 0}
    ragged: Variables = {"ne": _RAGGED, "v": 1}
    yield {**usual, "axis": 2} if fmt.family == "scaled" else usual
    if dtype is not FLOAT32:
        return
    if fmt.family == "ggml":
        yield {"ne": (3 * (fmt.block_size or 1), 11, 1, 1), "v": 1}
    elif fmt.family == "scaled":
        yield from (usual, {**usual, "scale": 0.7}, {**usual, "axis": 3, "block_size": 32})
        yield from ({**ragged, "axis": 3}, {**ragged, "axis": 2, "block_size": 4})
        if fmt.element is not None and not fmt.element.is_float:
            yield {**usual, "axis": 3, "block_size": 128, "symmetric": False}
    else:
        yield from (ragged, {**ragged, "axis": 2})
        if fmt.family == "mx":
            yield from ({**usual, "scale_mode": mode} for mode in ("ceil", "even", "rceil"))


def standard() -> Iterator[Case]:
    for fmt, dtype in itertools.product(FORMATS.values(), WIDE):
        for variables in _variants(fmt, dtype) if fmt.writable else ():
            source = _weights(variables["ne"], dtype)
            viewed = samples.viewed(source, (1, 1, 2, 3)) if variables["v"] else source
            yield Quantize(fmt, dtype, variables, viewed)
    for fmt, dtype in itertools.product(FORMATS.values(), WIDE):
        for variables in _variants(fmt, dtype):
            if not {"scale", "scale_mode"} & variables.keys():
                ne = variables["ne"]
                source = _bytes(ne, fmt) if fmt.family == "ggml" else _weights(ne, FLOAT32)
                shown = {name: value for name, value in variables.items() if name != "v"}
                yield Dequantize(fmt, dtype, shown, source)


def _per_row(fmt: Format, axis: int) -> Variables:
    return {"axis": axis} if fmt.family == "scaled" else {}


def timed(ne: Shape) -> Iterator[Case]:
    values = samples.gaussian(shape_of(ne), FLOAT32)
    for fmt in FORMATS.values():
        if fmt.writable:
            yield Quantize(fmt, FLOAT32, {"ne": ne, "v": 0, **_per_row(fmt, 2)}, values)
    for fmt in FORMATS.values():
        # Bytes of 0x40 to 0x7B make no scale NaN, infinite or so small that products are subnormal.
        source = _bytes(ne, fmt, 0x40, 0x7C) if fmt.family == "ggml" else values
        yield Dequantize(fmt, FLOAT32, {"ne": ne, **_per_row(fmt, 2)}, source)


def on_part(part: Part) -> Iterator[Case]:
    dtype = next((t for t in part.own_type if t in WIDE), FLOAT32)
    for fmt in FORMATS.values():
        fits = fmt.family != "ggml" or part.values.shape[1] % (fmt.block_size or 1) == 0
        if fmt.writable and fits:
            yield Quantize(fmt, dtype, {**part.variables, **_per_row(fmt, 0)}, part.source(dtype))
