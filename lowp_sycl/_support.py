"""lp.supports. It asks the tables and rules that the dispatcher uses, so the two agree."""

from __future__ import annotations

from dataclasses import dataclass

from lowp_sycl.dtypes.formats import BOOL, DTYPES, FLOAT16, VALUE_TYPES, DType, DTypeLike, resolve
from lowp_sycl.errors import LowpValueError
from lowp_sycl.ops import row_ops, rules
from lowp_sycl.ops.cast import NO_BOOL
from lowp_sycl.ops.table import OPS, PREDICATES
from lowp_sycl.products import table
from lowp_sycl.products.variant import Family, Work
from lowp_sycl.products.weights import family_of
from lowp_sycl.quant import measure
from lowp_sycl.quant.formats import FORMATS, parse
from lowp_sycl.runtime.context import Context, context_of, refusal_of
from lowp_sycl.runtime.devices import DeviceLike, queue_for

_WITH_TARGET = ("cast", "bitcast")
_WITH_WEIGHTS = ("linear", "matmul", "get_rows", "set_rows", "attention")
_WITH_FORMAT = ("quantize", "dequantize", *_WITH_WEIGHTS)
_NEVER_REFUSED = ("bitcast", "asarray", "asnumpy", "empty", "full")
_NAMES = (
    *OPS,
    *PREDICATES,
    *row_ops.NAMES,
    "cast",
    "fuse",
    *_WITH_FORMAT,
    "error",
    "zeros",
    *_NEVER_REFUSED,
)


@dataclass(frozen=True)
class Support:
    """True if the op runs."""

    #: "native", "emulated" (float16 in integer code), or None.
    path: str | None
    reason: str
    #: For linear, matmul and attention: the kernel variants that the device has for these types.
    variants: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.path is not None


def _float_weights(op: str, format_name: str | None) -> DType | None:
    """The type of an array of weights, where `format=` names one and no quantized format."""
    dtype = DTYPES.get(str(format_name).lower()) if op in _WITH_WEIGHTS else None
    return dtype if dtype and dtype.computes and dtype.name not in FORMATS else None


def _refusal(op: str, dtype: DType, target: DType | None, format_name: str | None) -> str | None:
    """Why no device runs this."""
    if op == "bitcast" and target is not None:
        return rules.bitcast_refusal(dtype, target)
    if op == "cast" or op in _NEVER_REFUSED:
        return NO_BOOL if target is BOOL else None
    if op == "zeros":
        return rules.zero_refusal(dtype)
    if op == "fuse":
        return "a fused function works on 32 bits or fewer" if dtype.itemsize > 4 else None
    if op in row_ops.NAMES:
        return row_ops.dtype_refusal(dtype)
    if op == "error":
        return (reason := measure.refusal(dtype)) and f"an array {reason}"
    if op not in _WITH_FORMAT:
        return rules.dtype_refusal(dtype)
    if format_name is not None and _float_weights(op, format_name) is None:
        fmt, _ = parse(format_name)
        if reason := fmt.refusal():
            return reason
        if op == "set_rows" and fmt.needs_importance:
            return f"{fmt.name} needs importance, which set_rows does not take"
    if dtype not in VALUE_TYPES:
        return f"{op} works with float32, float16 and bfloat16, not {dtype}"
    return None


def supports(
    op: str,
    dtype: DTypeLike,
    *,
    to: DTypeLike = None,
    format: str | None = None,
    device: DeviceLike = None,
) -> Support:
    """Whether the function named `op` runs on `dtype` on this device, and by which path.

    `to` is the target of cast and bitcast, and `format` that of quantize and dequantize, whose
    `dtype` is the type of the values. For linear, matmul, get_rows, set_rows and attention,
    `format` is the format or the float type of the weights or the cache. Nothing is built or
    launched but the device's self-check.
    """
    if op not in _NAMES:
        raise LowpValueError(f"op: {op!r} is not one of {', '.join(_NAMES)}")
    if to is not None and op not in _WITH_TARGET:
        raise LowpValueError(f"to= is for cast and bitcast, not for {op}")
    if format is not None and op not in _WITH_FORMAT:
        raise LowpValueError(f"format= is for {', '.join(_WITH_FORMAT)}, not for {op}")
    source, target = resolve(dtype), None if to is None else resolve(to, "to")
    queue = queue_for(device)
    if refusal := _refusal(op, source, target, format) or refusal_of(queue):
        return Support(None, refusal)
    context = context_of(queue)
    path, reason = _path(context, op, source, target or _float_weights(op, format))
    if path and op == "quantize" and format is not None and parse(format)[0].needs_importance:
        reason += f"; {format} needs importance="
    work = Work(source, 1, 1, family=_family(op, format))
    return Support(path, reason, tuple(table.names(context, op, work) if path else ()))


def _family(op: str, format_name: str | None) -> Family:
    if format_name is None:
        return Family.ANY
    if dtype := _float_weights(op, format_name):
        return family_of(dtype)
    if op == "matmul":
        # It decodes the weights first.
        return Family.FLOAT32
    fmt, block = parse(format_name)
    run = block[-1] if isinstance(block, tuple) else block
    return Family.OTHER_SCALED if run and run % 16 else family_of(fmt)


def _path(context: Context, op: str, source: DType, target: DType | None) -> tuple[str | None, str]:
    """The fields of Support, for an op that takes these types."""
    if FLOAT16 not in (source, target):
        return "native", f"{source} needs no optional feature of the device"
    is_copy = op in (*_NEVER_REFUSED, "zeros") or (op == "cast" and source is target)
    if is_copy:
        return context.half_path or "emulated", "creating and copying are never refused"
    if context.half_path is None:
        return None, context.half_refusal()
    if context.half_path == "native":
        return "native", "the device has the fp16 aspect"
    cause = "LOWP_SYCL_FP16=emulated" if context.has_half else context.lack_of_half()
    return "emulated", f"{cause}, so float16 runs in integer code, with the same bits"
