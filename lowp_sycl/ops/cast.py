"""Conversion between types."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

from lowp_sycl.dtypes.formats import BOOL, DType
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.ops.operand import Operand
from lowp_sycl.ops.rows import FIRST_INDEX, copy, run_rows
from lowp_sycl.runtime.context import Context

#: In the order of lowp::Rounding.
ROUNDINGS = ("nearest_even", "toward_zero", "stochastic")
NO_BOOL = "nothing casts to bool; compare the values, or use isnan, isinf or isfinite"


@dataclass(frozen=True)
class CastOptions:
    saturate: bool = False
    rounding: str = "nearest_even"
    seed: int = 0

    @property
    def word(self) -> int:
        """The `options` of lowp::Cast."""
        return self.saturate | ROUNDINGS.index(self.rounding) << 1


NEAREST = CastOptions()


def checked_options(target: DType, saturate: bool, rounding: str, seed: Any) -> CastOptions:
    if target is BOOL:
        raise LowpTypeError(f"dtype: {NO_BOOL}")
    if not isinstance(rounding, str) or rounding not in ROUNDINGS:
        raise LowpValueError(f"rounding: {rounding!r} is not one of {', '.join(ROUNDINGS)}")
    if rounding != "stochastic":
        if seed is not None:
            raise LowpValueError('seed is for rounding="stochastic" only; pass both or neither')
        return CastOptions(bool(saturate), rounding)
    if not target.is_float:
        raise LowpValueError(f'rounding: a cast to {target} truncates and cannot be "stochastic"')
    if seed is None:
        raise LowpValueError('rounding="stochastic" needs a seed, an integer in [0, 2**64)')
    try:
        seed = operator.index(seed)
    except TypeError:
        raise LowpTypeError(f"seed must be an integer, not {type(seed).__name__}") from None
    if not 0 <= seed < 1 << 64:
        raise LowpValueError("seed must be in [0, 2**64); pass seed % 2**64")
    return CastOptions(bool(saturate), rounding, seed)


def convert(context: Context, out: Operand, x: Operand, options: CastOptions = NEAREST) -> None:
    """Any cast, by the general kernel. It uses no hardware half, and asks no fp16 policy."""
    stem = f"convert_{x.dtype.bits_tag}_{out.dtype.bits_tag}"
    words = x.dtype.word, out.dtype.word, options.word
    run_rows(context, stem, out, [x], FIRST_INDEX, *words, options.seed, widest_bytes=4)


def cast(context: Context, out: Operand, x: Operand, options: CastOptions = NEAREST) -> None:
    source, target = x.dtype, out.dtype
    if source is target and not options.saturate:
        copy(context, out, x)
        return
    stem = f"cast_{context.element(source)}_{context.element(target)}"
    if source.computes and target.computes and options.rounding == "nearest_even":
        run_rows(context, stem, out, [x], source.word, target.word, options.saturate)
    else:
        convert(context, out, x, options)
