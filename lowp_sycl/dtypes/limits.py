"""std::numeric_limits for every type, derived from its description."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field

from lowp_sycl.dtypes.formats import DType, DTypeLike, resolve


@dataclass(frozen=True)
class Limits:
    """The members of std::numeric_limits in lower case. A value that the type lacks is None."""

    dtype: str
    max: float
    lowest: float
    min: float
    epsilon: float | None
    round_error: float | None
    denorm_min: float | None
    infinity: float | None
    quiet_nan: float | None
    signaling_nan: float | None
    digits: int
    digits10: int
    max_digits10: int
    radix: int
    min_exponent: int
    max_exponent: int
    min_exponent10: int
    max_exponent10: int
    is_specialized: bool
    is_signed: bool
    is_integer: bool
    is_exact: bool
    is_iec559: bool
    is_bounded: bool
    is_modulo: bool
    has_infinity: bool
    has_quiet_nan: bool
    has_signaling_nan: bool
    #: std::float_denorm_style: 1 is denorm_present and 0 denorm_absent.
    has_denorm: int
    has_denorm_loss: bool
    #: std::float_round_style: 1 is round_to_nearest and 0 round_toward_zero.
    round_style: int
    traps: bool
    tinyness_before: bool
    #: The bit pattern of each member that is a value of the type.
    bits: dict[str, int] = field(hash=False)


def _float_codes(t: DType) -> dict[str, int]:
    mantissa_one = 1 << t.mantissa_bits
    all_ones = (mantissa_one << t.exponent_bits) - 1
    sign = all_ones + 1
    if t.kind == "scale":
        return {
            **{"max": all_ones - 1, "lowest": 0, "min": 0},
            **{"epsilon": t.bias, "round_error": t.bias - 1, "quiet_nan": all_ones},
        }

    def power_of_two(exponent: int) -> int:
        exponent_field = exponent + t.bias
        if exponent_field > 0:
            return exponent_field << t.mantissa_bits
        return mantissa_one >> (1 - exponent_field)

    largest = all_ones - {"ieee": mantissa_one, "fn": 1}.get(t.kind, 0)
    codes = {
        **{"max": largest, "lowest": sign | largest, "min": mantissa_one, "denorm_min": 1},
        **{"epsilon": power_of_two(-t.mantissa_bits), "round_error": power_of_two(-1)},
    }
    if t.kind == "ieee":
        codes["infinity"] = largest + 1
    if t.width > 8:
        codes["quiet_nan"] = largest + 1 + (mantissa_one >> 1)
        codes["signaling_nan"] = largest + 1 + (mantissa_one >> 2)
    elif t.kind != "finite":
        codes["quiet_nan"] = sign if t.kind == "fnuz" else all_ones
    return codes


def _finite_value(t: DType, code: int) -> float:
    if t.kind == "scale":
        return math.ldexp(1.0, code - t.bias)
    negative, magnitude = divmod(code, 1 << (t.width - 1))
    exponent_field = max(magnitude >> t.mantissa_bits, 1)
    significand = magnitude - ((exponent_field - 1) << t.mantissa_bits)
    value = math.ldexp(significand, exponent_field - t.bias - t.mantissa_bits)
    return -value if negative else value


def _float_limits(t: DType) -> Limits:
    codes = _float_codes(t)
    special = {"infinity": math.inf, "quiet_nan": math.nan, "signaling_nan": math.nan}
    values = {name: special.get(name) or _finite_value(t, code) for name, code in codes.items()}
    digits = t.mantissa_bits + 1
    return Limits(
        dtype=t.name,
        max=values["max"],
        lowest=values["lowest"],
        min=values["min"],
        epsilon=values["epsilon"],
        round_error=values["round_error"],
        denorm_min=values.get("denorm_min"),
        infinity=values.get("infinity"),
        quiet_nan=values.get("quiet_nan"),
        signaling_nan=values.get("signaling_nan"),
        digits=digits,
        digits10=math.floor((digits - 1) * math.log10(2)),
        max_digits10=math.ceil(digits * math.log10(2)) + 1,
        radix=2,
        min_exponent=math.frexp(values["min"])[1],
        max_exponent=math.frexp(values["max"])[1],
        min_exponent10=math.ceil(math.log10(values["min"])),
        max_exponent10=math.floor(math.log10(values["max"])),
        is_specialized=True,
        is_signed=t.kind != "scale",
        is_integer=False,
        is_exact=False,
        is_iec559=(t.exponent_bits, t.mantissa_bits) in {(5, 10), (8, 23), (11, 52)},
        is_bounded=True,
        is_modulo=False,
        has_infinity="infinity" in codes,
        has_quiet_nan="quiet_nan" in codes,
        has_signaling_nan="signaling_nan" in codes,
        has_denorm=int("denorm_min" in codes),
        has_denorm_loss="denorm_min" in codes and t.width <= 16,
        round_style=1,
        traps=False,
        tinyness_before=False,
        bits=codes,
    )


def _integer_limits(t: DType) -> Limits:
    signed = t.kind == "signed_int"
    digits = t.width - signed
    largest, lowest = (1 << digits) - 1, -(1 << digits) if signed else 0
    return Limits(
        t.name,
        *(largest, lowest, lowest),
        *(None, None, None, None, None, None),
        digits=digits,
        digits10=math.floor(digits * math.log10(2)),
        max_digits10=0,
        radix=2,
        min_exponent=0,
        max_exponent=0,
        min_exponent10=0,
        max_exponent10=0,
        is_specialized=True,
        is_signed=signed,
        is_integer=True,
        is_exact=True,
        is_iec559=False,
        is_bounded=True,
        is_modulo=not signed and t.width > 1,
        has_infinity=False,
        has_quiet_nan=False,
        has_signaling_nan=False,
        has_denorm=0,
        has_denorm_loss=False,
        round_style=0,
        traps=False,
        tinyness_before=False,
        bits={"max": largest, "lowest": -lowest, "min": -lowest},
    )


@functools.cache
def limits_of(dtype: DType) -> Limits:
    return _float_limits(dtype) if dtype.is_float else _integer_limits(dtype)


def limits(dtype: DTypeLike) -> Limits:
    """Every member of std::numeric_limits for `dtype`, as Python numbers."""
    return limits_of(resolve(dtype))
