"""ggml's tensor types under our names, and under the names that llama-quantize's users type."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from lowp_sycl._extras import require
from lowp_sycl.errors import LowpValueError
from lowp_sycl.quant.formats import FORMATS

FLOATS = ("float32", "float16", "bfloat16")
#: In llama-quantize these stand for their _M mixtures.
MIXTURE_ALIASES = ("q3_k", "q4_k", "q5_k")

#: Every other type's name is ggml's, in lower case.
_RENAMED = {
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    "mxfp4": "ggml_mxfp4",
    "nvfp4": "ggml_nvfp4",
}


class TensorType(NamedTuple):
    name: str
    #: The gguf package's GGMLQuantizationType.
    ggml: Any
    block_size: int
    block_bytes: int

    def bytes_for(self, elements: int) -> int:
        return elements // self.block_size * self.block_bytes


@functools.cache
def tensor_types() -> dict[str, TensorType]:
    types = (
        TensorType(_RENAMED.get(ggml.name.lower(), ggml.name.lower()), ggml, *sizes)
        for ggml, sizes in require("gguf").GGML_QUANT_SIZES.items()
    )
    return {tensor_type.name: tensor_type for tensor_type in types}


def writable() -> list[str]:
    """The types that a GGUF can be converted to."""
    return [*(f.name for f in FORMATS.values() if f.family == "ggml" and f.writable), *FLOATS]


def parse(text: str, argument: str, others: Sequence[str] = ()) -> str:
    """The writable type that `text` names. `others` are what the argument takes besides."""
    typed = text.strip().lower()
    name = _RENAMED.get(typed, typed)
    if name in writable():
        return name
    if mixture := re.fullmatch(r"(q[2-6]_k)_(?:s|m|l|xl)|(mxfp4)_moe", typed):
        raise LowpValueError(
            f"{argument}: {text} is a mixture of types; type {(mixture[1] or mixture[2]).upper()} "
            "for a uniform model, and quantize's --tensor-type REGEX=FORMAT to vary it"
        )
    if name in tensor_types() or re.fullmatch("iq[1-3]_[a-z]+", typed):
        cause = "is not a type that lowp-sycl writes"
    else:
        cause = "is not a GGUF tensor type"
    # Beside the other formats, a bare MXFP4 would be OCP's.
    names = writable() if others else [tensor_types()[name].ggml.name for name in writable()]
    choices = ", ".join([*names, *others])
    raise LowpValueError(f"{argument}: {text} {cause}; use one of {choices}")


def file_type(name: str) -> int:
    """general.file_type, as llama-quantize writes it when it is given this type's name."""
    suffix = "_M" if name in MIXTURE_ALIASES else "_MOE" if name == "ggml_mxfp4" else ""
    prefix = "ALL_" if name == "float32" else "MOSTLY_"
    return int(require("gguf").LlamaFileType[prefix + tensor_types()[name].ggml.name + suffix])
