"""The cases that lowp_sycl.testing makes for one op, with its user's parameters."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np

import lowp_sycl as lp
from lowp_sycl.check import samples
from lowp_sycl.check.cases import casts, elementwise, quantized, rows
from lowp_sycl.check.cases.caches import Attention
from lowp_sycl.check.cases.case import Case, shape_of
from lowp_sycl.check.cases.products import GetRows, MulMat
from lowp_sycl.check.cases.stored import WeightType
from lowp_sycl.check.samples import Source
from lowp_sycl.dtypes.formats import DTYPES, FLOAT32, VALUE_TYPES, DType, resolve
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.ops.operand import Shape
from lowp_sycl.quant.formats import FORMATS, with_blocks

Parameters = dict[str, Any]

#: As `ne`, fastest axis first, with whether it is a strided view: one element, less than a vector,
#: no multiple of anything, and just past a power of two.
_SHAPES = [((1,), 0), ((7,), 0), ((5, 7, 11, 13), 0), ((1025, 3), 0), ((33, 5), 1)]
_ROW_LENGTHS = (1, 3, 64, 577, 1025, 20001)
#: The parameters that each of the other ops takes.
_TAKES = {
    "cast": "to saturate rounding",
    "quantize": "format axis block_size symmetric scale scale_mode scale_dtype",
    "dequantize": "format axis block_size symmetric scale_dtype",
    **dict.fromkeys(("linear", "get_rows"), "format"),
    "matmul": "",
    "attention": "format scale mask causal length window softcap sinks",
    "rms_norm": "weight eps",
    "layer_norm": "weight bias eps",
    "softmax": "scale mask",
    "rope": "base dims neox freq_factors freq_scale ext_factor attn_factor n_ctx_orig",
}
OPS = (*elementwise.FUNCTIONS, *_TAKES)


def _viewed(source: Source, ne: Shape, v: int) -> Source:
    return samples.viewed(source, (2,) * len(ne)) if v else source


def _elementwise(op: str, dtype: DType, given: Parameters) -> Iterator[Case]:
    count, within = elementwise.input_count(op), elementwise.range_of(op, dtype)
    numbers = {}
    for name, parameter in list(inspect.signature(getattr(lp, op)).parameters.items())[count:]:
        if name not in ("out", "device", "swapped"):
            numbers[name] = given.pop(name, parameter.default)
            if numbers[name] is parameter.empty:
                raise LowpTypeError(f"{op} needs {name}=")
    if given:
        raise LowpTypeError(f"{op} takes {', '.join(numbers) or 'no parameter'}, not {min(given)}")
    shapes = _SHAPES
    if dtype is FLOAT32:
        shapes = [((1 << 18,), 0), *shapes]
    else:
        sources = samples.exhaustive(dtype, count)
        yield elementwise.Elementwise(op, dtype, {**numbers, "exhaustive": None}, sources, within)
    for ne, v in shapes:
        source = _viewed(samples.seeded(shape_of(ne), dtype, within), ne, v)
        yield elementwise.Elementwise(
            op, dtype, {"ne": ne, "v": v, **numbers}, [source] * count, within
        )


def _casts(dtype: DType, to: Any, **options: Any) -> Iterator[Case]:
    target = resolve(to, "to")
    # This call refuses options that make no sense.
    seed = 0 if options.get("rounding") == "stochastic" else None
    lp.cast(np.zeros(1, np.float32), target, seed=seed, **options)
    if dtype.itemsize <= 2:
        (every_input,) = samples.exhaustive(dtype)
        yield casts.Cast(dtype, target, {**options, "exhaustive": None}, every_input)
    for ne, v in [((1 << 18,), 0)] * (dtype.itemsize > 2) + _SHAPES:
        source = samples.seeded(shape_of(ne), dtype, (-150, 150))
        if dtype is FLOAT32 and target.computes and target is not FLOAT32:
            source = casts.with_ties(source, target)
        yield casts.Cast(
            dtype, target, {"ne": ne, "v": v, **options}, _viewed(source, ne, v), (-150, 150)
        )


def _coding(op: str, dtype: DType, format: Any, **options: Any) -> Iterator[Case]:
    fmt, axis, block_size = with_blocks(
        format, options.pop("axis", None), options.pop("block_size", None)
    )
    options |= {k: v for k, v in (("axis", axis), ("block_size", block_size)) if v is not None}
    # ggml's searched formats are judged byte for byte only on the shapes of the runner's own cases.
    shapes = [quantized.WHOLE_BLOCKS] + [(fmt.block_size or 96, 11, 3, 1)] * (
        fmt.element is not None
    )
    for ne in shapes:
        if op == "quantize":
            yield quantized.Quantize(
                fmt, dtype, {"ne": ne, "v": 0, **options}, quantized.weights(ne, dtype, fmt)
            )
        else:
            source = (
                quantized.weights(ne, FLOAT32, fmt) if fmt.element else quantized.any_bytes(ne, fmt)
            )
            yield quantized.Dequantize(fmt, dtype, {"ne": ne, **options}, source)


def _row_ops(op: str, dtype: DType, given: Parameters) -> Iterator[Case]:
    """An array among the parameters is given as it is, and decides the length of the rows. True
    stands for a random one."""
    name = next(name for name, function in rows.FUNCTIONS.items() if function == op)
    arrays = {k: given.pop(k) for k in ("weight", "bias", "mask", "freq_factors") if k in given}
    arrays = {
        k: x if x is True else lp.asnumpy(x)
        for k, x in arrays.items()
        if x is not None and x is not False
    }
    fixed = next((x.shape for x in arrays.values() if x is not True), ())
    shapes: list[tuple[int, ...]] = [*((5, length) for length in _ROW_LENGTHS), (2, 3, 4, 100)]
    if op == "rope":
        size = given.get("dims") or (2 * fixed[0] if fixed else 64)
        shapes = [(1, 1, size), (7, 3, size), (2, 33, 4, size + 16 * ("dims" in given))]
    elif fixed:
        shapes = [fixed] if "mask" in arrays else [(1, *fixed), (2, 7, *fixed)]
    for shape in shapes:
        sources = {"x": samples.uniform(shape, dtype, (-8, 8))}
        if op == "rope":
            sources["positions"] = lambda random, n=shape[-3]: random.integers(0, 4096, n, np.int32)  # type: ignore[misc]
        for key, x in arrays.items():
            own = {"mask": shape, "freq_factors": (given.get("dims", shape[-1]) // 2,)}.get(
                key, shape[-1:]
            )
            drawn = samples.uniform(own, FLOAT32 if op == "rope" else dtype, (0.5, 2))
            sources[key] = drawn if x is True else lambda _, x=x: x  # type: ignore[misc]
        variables = {"type": dtype, "ne": shape[::-1], **given} | dict.fromkeys(arrays)
        yield rows.RowOp(name, variables, sources, **given)


def _weights(dtype: DType, format: Any, rank: int) -> WeightType:
    """A scaled format has a scale for each row, unless its name gives a block."""
    if format is None or (format in DTYPES and format not in FORMATS):
        return resolve(format or dtype), {}
    fmt, _, block = with_blocks(format, None, None)
    if fmt.block_size or isinstance(block, tuple):
        return fmt, {"block_size": block} if block else {}
    return fmt, {"axis": rank - 1, "block_size": block or 256} if block or rank > 2 else {"axis": 0}


def _products(op: str, dtype: DType, format: Any = None, **given: Any) -> Iterator[Case]:
    weights = _weights(dtype, format, 4 if op == "attention" else 2)
    is_quantized = not isinstance(weights[0], DType)
    if op == "attention":
        arrays = "mask", "length", "sinks"
        if any(not isinstance(given.get(name, False), bool) for name in arrays):
            raise LowpTypeError(
                "mask, length and sinks depend on each case's shape; pass True for a random one"
            )
        if "softcap" in given:
            given["logit_softcap"] = given.pop("softcap")
        for nb, kv, nr23 in (1, 1, (1, 1)), (35, 35, (1, 2)), (1, 600, (1, 1)), (3, 113, (4, 1)):
            yield Attention(
                weights,
                type_q=dtype,
                hsk=256 if is_quantized else 64,
                nb=nb,
                kv=kv,
                nr23=nr23,
                **given,
            )
    elif op == "get_rows":
        yield from (GetRows(weights, dtype, 256, m, r) for m, r in ((1, 1), (5, 9), (300, 33)))
    else:
        for m, n, k in (
            (1, 1, 256),
            (16, 8, 256),
            (17, 3, 4352),
            (65, 33, 512 if is_quantized else 77),
        ):
            yield MulMat(weights, dtype, (m, n, k), transposed=op == "matmul")


def cases_for(op: str, dtype: DType, parameters: Parameters) -> list[Case]:
    if op not in OPS:
        raise LowpValueError(f"op: {op!r} is not one of {', '.join(OPS)}")
    if op != "cast" and not (dtype in VALUE_TYPES if op in _TAKES else dtype.computes):
        raise LowpTypeError(f"dtype: {op} is not defined for {dtype}")
    if op not in _TAKES:
        return list(_elementwise(op, dtype, dict(parameters)))
    takes = _TAKES[op].split()
    if unknown := parameters.keys() - takes:
        raise LowpTypeError(f"{op} takes {', '.join(takes) or 'no parameter'}, not {min(unknown)}")
    if op in ("cast", "quantize", "dequantize"):
        if takes[0] not in parameters:
            raise LowpTypeError(f"{op} needs {takes[0]}=")
        return list(
            _casts(dtype, **parameters) if op == "cast" else _coding(op, dtype, **parameters)
        )
    if op in rows.FUNCTIONS.values():
        return list(_row_ops(op, dtype, dict(parameters)))
    return list(_products(op, dtype, **parameters))
