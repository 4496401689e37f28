"""The element types. Float formats are read from formats.def, which the kernels include too."""

from __future__ import annotations

import enum
from typing import Any

import ml_dtypes
import numpy as np

from lowp_sycl._files import read_table
from lowp_sycl.errors import LowpTypeError

DTypeLike = Any
"""A name, or a NumPy or ml_dtypes type."""


class Kind(enum.IntEnum):
    """Mirrors lowp::Kind in format.hpp."""

    ieee = 0
    fn = 1
    fnuz = 2
    finite = 3
    scale = 4
    signed_int = 5
    unsigned_int = 6


class DType:
    """One element type. There is one instance of each, so compare with `is`."""

    def __init__(
        self, name: str, exponent_bits: int, mantissa_bits: int, bias: int, kind: Kind
    ) -> None:
        self.name = name
        self.exponent_bits = exponent_bits
        self.mantissa_bits = mantissa_bits
        self.bias = bias
        self.kind = kind
        self.numpy: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name, name))
        self.itemsize = self.numpy.itemsize
        self.bits: np.dtype[Any] = np.dtype(f"u{self.itemsize}")
        self.bits_tag = f"u{8 * self.itemsize}"
        self.is_float = kind < Kind.signed_int
        self.width = exponent_bits + mantissa_bits + (kind < Kind.scale)
        #: Whether ops take it: a signed float format that float32 holds exactly.
        self.computes = kind < Kind.scale and self.itemsize <= 4
        #: The argument from which lowp::Format::unpack rebuilds this description.
        self.word = kind | exponent_bits << 4 | mantissa_bits << 8 | bias << 16

    def __repr__(self) -> str:
        return self.name


def _all_types() -> list[DType]:
    types = [DType("float32", 8, 23, 127, Kind.ieee)]
    for _, (name, exponent_bits, mantissa_bits, bias, kind) in read_table("formats.def"):
        types.append(DType(name, int(exponent_bits), int(mantissa_bits), int(bias), Kind[kind]))
    types.append(DType("float64", 11, 52, 1023, Kind.ieee))
    for width in (4, 8, 16, 32, 64):
        types.append(DType(f"int{width}", 0, width, 0, Kind.signed_int))
        types.append(DType(f"uint{width}", 0, width, 0, Kind.unsigned_int))
    return [*types, DType("bool", 0, 1, 0, Kind.unsigned_int)]


DTYPES = {dtype.name: dtype for dtype in _all_types()}
BY_NUMPY = {dtype.numpy: dtype for dtype in DTYPES.values()}
COMPUTING = [dtype for dtype in DTYPES.values() if dtype.computes]

FLOAT16, BFLOAT16 = DTYPES["float16"], DTYPES["bfloat16"]
FLOAT32, FLOAT64 = DTYPES["float32"], DTYPES["float64"]
UINT8, UINT32, BOOL = DTYPES["uint8"], DTYPES["uint32"], DTYPES["bool"]


def resolve(dtype: DTypeLike, argument: str = "dtype") -> DType:
    """The DType of a name, or of a NumPy or ml_dtypes type."""
    if isinstance(dtype, DType):
        return dtype
    if isinstance(dtype, str) and dtype.lower() in DTYPES:
        return DTYPES[dtype.lower()]
    try:
        # np.dtype(None) would be float64.
        if dtype is not None:
            return BY_NUMPY[np.dtype(dtype)]
    except (TypeError, ValueError, SyntaxError, KeyError):
        pass
    raise LowpTypeError(
        f"{argument}: {dtype!r} is not a known type; use one of {', '.join(DTYPES)}"
    )
