"""lp.supports. It asks the tables and rules that the dispatcher uses, so the two agree."""

from __future__ import annotations

from dataclasses import dataclass

from lowp_sycl.dtypes.formats import BOOL, FLOAT16, DType, DTypeLike, resolve
from lowp_sycl.errors import LowpValueError
from lowp_sycl.ops import rules
from lowp_sycl.ops.cast import NO_BOOL
from lowp_sycl.ops.table import OPS, PREDICATES
from lowp_sycl.quant import formats
from lowp_sycl.runtime.context import context_for
from lowp_sycl.runtime.devices import DeviceLike

_WITH_TARGET = ("cast", "bitcast")
_WITH_FORMAT = ("quantize", "dequantize")
_NEVER_REFUSED = ("bitcast", "asarray", "asnumpy", "empty", "full")
_NAMES = (*OPS, *PREDICATES, "cast", "fuse", *_WITH_FORMAT, "error", "zeros", *_NEVER_REFUSED)


@dataclass(frozen=True)
class Support:
    """True if the op runs."""

    #: "native", "emulated" (float16 in integer code), or None.
    path: str | None
    reason: str

    def __bool__(self) -> bool:
        return self.path is not None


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
    if op not in _WITH_FORMAT:
        return rules.dtype_refusal(dtype)
    if format_name is not None and not formats.lookup(format_name).writable and op == "quantize":
        return f"{format_name} can be read, but not written"
    if dtype not in formats.VALUE_TYPES:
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
    `dtype` is the type of the values. Nothing is built or launched.
    """
    if op not in _NAMES:
        raise LowpValueError(f"op: {op!r} is not one of {', '.join(_NAMES)}")
    if to is not None and op not in _WITH_TARGET:
        raise LowpValueError(f"to= is for cast and bitcast, not for {op}")
    if format is not None and op not in _WITH_FORMAT:
        raise LowpValueError(f"format= is for quantize and dequantize, not for {op}")
    source, target = resolve(dtype), None if to is None else resolve(to, "to")
    context = context_for(device)
    if refusal := _refusal(op, source, target, format):
        return Support(None, refusal)
    if FLOAT16 not in (source, target):
        return Support("native", f"{source} needs no optional feature of the device")
    is_copy = op in (*_NEVER_REFUSED, "zeros") or source is target
    if is_copy:
        return Support(context.half_path or "emulated", "creating and copying are never refused")
    if context.half_path is None:
        return Support(None, context.half_refusal())
    if context.half_path == "native":
        return Support("native", "the device has the fp16 aspect")
    cause = "LOWP_SYCL_FP16=emulated" if context.caps.fp16 else "the device has no fp16 aspect"
    return Support("emulated", f"{cause}, so float16 runs in integer code, with the same bits")
