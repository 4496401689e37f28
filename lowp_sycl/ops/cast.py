"""Conversion between types."""

from __future__ import annotations

from typing import NamedTuple

from lowp_sycl._constants import CONSTANTS, ENUMS
from lowp_sycl.dtypes.formats import BOOL, DTYPES, FLOAT16, FLOAT32, DType
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.ops.operand import Operand
from lowp_sycl.ops.plan import Number, Plan, run
from lowp_sycl.ops.rows import FIRST_INDEX, GPU_STEPS, gpu_lanes
from lowp_sycl.ops.staging import copy, run_rows
from lowp_sycl.runtime.context import Context

ROUNDINGS = ENUMS["Rounding"]
INT64 = DTYPES["int64"]
#: A number, or 64 bits in device memory.
Seed = int | Number | Operand
NO_BOOL = "nothing casts to bool; compare it, as in x != 0, or use isnan, isinf or isfinite"


class CastOptions(NamedTuple):
    saturate: bool = False
    rounding: str = "nearest_even"

    @property
    def word(self) -> int:
        """The `options` of lowp::Cast."""
        return self.saturate | ROUNDINGS.index(self.rounding) << 1


NEAREST = CastOptions()


def checked_options(target: DType, saturate: bool, rounding: str) -> CastOptions:
    if target is BOOL:
        raise LowpTypeError(f"dtype: {NO_BOOL}")
    if rounding is NEAREST.rounding and saturate is False:
        return NEAREST
    if not isinstance(rounding, str) or rounding not in ROUNDINGS:
        raise LowpValueError(f"rounding: {rounding!r} is not one of {', '.join(ROUNDINGS)}")
    if rounding == "stochastic" and not target.is_float:
        raise LowpValueError(f'rounding: a cast to {target} truncates and cannot be "stochastic"')
    return CastOptions(bool(saturate), rounding)


def seed_of(plan: Plan) -> Operand | Number:
    """The call's operand "seed" in 64 bits, or without that, its first number."""
    given = plan.optional("seed")
    if given is None or given.dtype.itemsize == 8:
        return given or Number(0)
    wide = plan.temporary(given.shape, INT64)
    cast(plan, wide, given)
    return wide


def _convert(plan: Plan, out: Operand, x: Operand, options: CastOptions, seed: Seed) -> None:
    """Any cast, by the general kernel, which uses no hardware half."""
    stem = f"convert_{x.dtype.bits_tag}_{out.dtype.bits_tag}"
    flags = options.word | CONSTANTS["SeedInMemory"] * isinstance(seed, Operand)
    words = {"source": x.dtype.word, "target": out.dtype.word, "options": flags}
    lanes = gpu_lanes(max(2, x.dtype.itemsize, out.dtype.itemsize))
    run_rows(plan, stem, out, {"x": x}, GPU_STEPS * lanes, first=FIRST_INDEX, seed=seed, **words)


def cast(
    plan: Plan, out: Operand, x: Operand, options: CastOptions = NEAREST, seed: Seed = 0
) -> None:
    source, target = x.dtype, out.dtype
    if source is target and not options.saturate:
        copy(plan, out, x)
        return
    stem = f"cast_{plan.context.element(source)}_{plan.context.element(target)}"
    if source.computes and target.computes and options.rounding == "nearest_even":
        words = {"source": source.word, "target": target.word}
        run_rows(plan, stem, out, {"x": x}, saturate=options.saturate, **words)
    else:
        _convert(plan, out, x, options, seed)


def as_dense_float32(plan: Plan, x: Operand, name: str) -> Operand:
    """`x` itself if it is that, else a copy in the temporary `name`."""
    if x.dtype is FLOAT32 and x.is_dense:
        return x
    copy = plan.temporary(x.shape, FLOAT32, name)
    cast(plan, copy, x)
    return copy


def plan_cast(plan: Plan, target: DType, saturate: bool, rounding: str) -> None:
    x = plan.input("x")
    out = plan.output("out", x.shape, target, in_place=["x"])
    cast(plan, out, x, CastOptions(saturate, rounding), seed_of(plan))


def _plan_converted(plan: Plan, target: DType) -> None:
    x = plan.input("x")
    out = plan.output("out", x.shape, target)
    if plan.context.half_path is None and FLOAT16 in (x.dtype, target):
        _convert(plan, out, x, NEAREST, 0)
    else:
        cast(plan, out, x)


def converted(context: Context, x: Operand, dtype: DType) -> Operand:
    """`x` itself if it has this type, else a rounded copy. The fp16 policy never refuses it."""
    return x if x.dtype is dtype else run(context, _plan_converted, dtype, x=x)[1]["out"]
