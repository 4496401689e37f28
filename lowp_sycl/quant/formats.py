"""Every quantization format, by name."""

from __future__ import annotations

from dataclasses import dataclass

from lowp_sycl.dtypes.formats import BFLOAT16, DTYPES, FLOAT16, FLOAT32, DType
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.quant import ggml


@dataclass(frozen=True)
class Format:
    name: str
    #: "scaled", "mx", "nvfp4" or "ggml".
    family: str
    #: The types of a code and of a scale. A ggml format keeps both inside its blocks.
    element: DType | None = None
    scale_type: DType | None = None
    #: The elements that share a scale, if the format fixes that.
    block_size: int | None = None
    #: Whether lp.quantize writes it. Every format is read.
    writable: bool = True


#: What quantize takes and dequantize gives.
VALUE_TYPES = (FLOAT32, FLOAT16, BFLOAT16)

_SCALED = (
    *("int8", "uint8", "int16", "uint16", "int4", "uint4"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float4_e2m1fn"),
)
_MX_ELEMENTS = {
    "mxfp8_e4m3": "float8_e4m3fn",
    "mxfp8_e5m2": "float8_e5m2",
    "mxfp6_e2m3": "float6_e2m3fn",
    "mxfp6_e3m2": "float6_e3m2fn",
    "mxfp4": "float4_e2m1fn",
    "mxint8": "int8",
}

FORMATS = {
    fmt.name: fmt
    for fmt in (
        *(Format(name, "scaled", DTYPES[name], FLOAT32) for name in _SCALED),
        *(
            Format(name, "mx", DTYPES[element], DTYPES["float8_e8m0fnu"], 32)
            for name, element in _MX_ELEMENTS.items()
        ),
        Format("nvfp4", "nvfp4", DTYPES["float4_e2m1fn"], DTYPES["float8_e4m3fn"], 16),
        *(
            Format(name, "ggml", block_size=blocks.block_size, writable=blocks.writable)
            for name, blocks in ggml.FORMATS.items()
        ),
    )
}


def lookup(name: object) -> Format:
    """The format called `name`, in any case. A NumPy or ml_dtypes type stands for its name."""
    if not isinstance(name, str):
        named = [t.name for t in DTYPES.values() if name is t.numpy or name is t.numpy.type]
        if not named:
            raise LowpTypeError(f'format must be a name such as "int8" or "q4_k", not {name!r}')
        name = named[0]
    found = FORMATS.get(name.lower())
    if found is None:
        raise LowpValueError(f"format: {name!r} is unknown; use one of {', '.join(FORMATS)}")
    return found
