"""The element types. Float formats are read from formats.def, which the kernels include too."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from lowp_sycl import _torch
from lowp_sycl._constants import ENUMS
from lowp_sycl._extras import imported
from lowp_sycl._files import read_table
from lowp_sycl.errors import LowpTypeError

DTypeLike = Any
"""A name, or a NumPy, ml_dtypes or PyTorch type."""


class DType:
    """One element type. There is one instance of each, so compare with `is`."""

    def __init__(
        self, name: str, exponent_bits: int, mantissa_bits: int, bias: int, kind: str
    ) -> None:
        self.name = name
        self.exponent_bits = exponent_bits
        self.mantissa_bits = mantissa_bits
        self.bias = bias
        #: What it does with special codes; constants.def explains the kinds.
        self.kind = kind
        self.is_float = not kind.endswith("int")
        has_sign_bit = self.is_float and kind != "scale"
        self.width = exponent_bits + mantissa_bits + has_sign_bit
        self.itemsize = -(-self.width // 8)
        self.bits: np.dtype[Any] = np.dtype(f"u{self.itemsize}")
        self.bits_tag = f"u{8 * self.itemsize}"
        #: Whether ops take it: a signed float format that float32 holds exactly.
        self.computes = has_sign_bit and self.itemsize <= 4
        #: The argument from which lowp::Format::unpack rebuilds this description.
        self.word = ENUMS["Kind"].index(kind) | exponent_bits << 4 | mantissa_bits << 8 | bias << 16

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        """ml_dtypes takes up to a second to import, so that waits for one of its types."""
        if self.name not in np.sctypeDict:
            imported("ml_dtypes")
        return np.dtype(self.name)

    def __repr__(self) -> str:
        return self.name


class _ByNumPy(dict[np.dtype[Any], DType]):
    """Gains each entry when it is first asked for with []."""

    def __missing__(self, dtype: np.dtype[Any]) -> DType:
        if DTYPES[dtype.name].numpy != dtype:
            raise KeyError(dtype)
        return self.setdefault(dtype, DTYPES[dtype.name])


def _all_types() -> list[DType]:
    types = [DType("float32", 8, 23, 127, "ieee")]
    for _, (name, exponent_bits, mantissa_bits, bias, kind) in read_table("formats.def"):
        types.append(DType(name, int(exponent_bits), int(mantissa_bits), int(bias), kind))
    types.append(DType("float64", 11, 52, 1023, "ieee"))
    for width in (4, 8, 16, 32, 64):
        types.append(DType(f"int{width}", 0, width, 0, "signed_int"))
        types.append(DType(f"uint{width}", 0, width, 0, "unsigned_int"))
    return [*types, DType("bool", 0, 1, 0, "unsigned_int")]


DTYPES = {dtype.name: dtype for dtype in _all_types()}
BY_NUMPY = _ByNumPy()
COMPUTING = [dtype for dtype in DTYPES.values() if dtype.computes]

FLOAT16, BFLOAT16 = DTYPES["float16"], DTYPES["bfloat16"]
FLOAT32, FLOAT64 = DTYPES["float32"], DTYPES["float64"]
#: What quantization, products and the row ops take and give.
VALUE_TYPES = (FLOAT32, FLOAT16, BFLOAT16)
UINT8, UINT32, BOOL = DTYPES["uint8"], DTYPES["uint32"], DTYPES["bool"]


def resolve(dtype: DTypeLike, argument: str = "dtype") -> DType:
    """The DType of a name, or of a NumPy, ml_dtypes or PyTorch type."""
    if isinstance(dtype, DType):
        return dtype
    if isinstance(dtype, str) and dtype.lower() in DTYPES:
        return DTYPES[dtype.lower()]
    if (name := _torch.dtype_name(dtype)) in DTYPES:
        return DTYPES[name]
    try:
        # np.dtype(None) would be float64.
        if dtype is not None:
            return BY_NUMPY[np.dtype(dtype)]
    except (TypeError, ValueError, SyntaxError, KeyError):
        pass
    raise LowpTypeError(
        f"{argument}: {dtype!r} is not a known type; use one of {', '.join(DTYPES)}"
    )
