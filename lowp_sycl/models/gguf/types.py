"""ggml's tensor types under our names, and under the names that llama-quantize's users type."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lowp_sycl.dtypes.formats import DTYPES
from lowp_sycl.errors import LowpValueError
from lowp_sycl.quant.ggml import format as ggml
from lowp_sycl.quant.spec import FLOATS

#: From ggml's names, in lower case, to ours. The other types have one name.
_RENAMED = {
    "bf16": "bfloat16",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    "mxfp4": "ggml_mxfp4",
    "nvfp4": "ggml_nvfp4",
}
_DTYPE_IDS = dict(
    float32=0, float16=1, int8=24, int16=25, int32=26, int64=27, float64=28, bfloat16=30
)
_UNKNOWN = "type "


class TensorType(NamedTuple):
    name: str
    id: int
    block_size: int = 1
    #: 0 for a type that is not read.
    block_bytes: int = 0

    def bytes_for(self, elements: int) -> int:
        return elements // self.block_size * self.block_bytes


TYPES = {
    kind.name: kind
    for kind in (
        *(TensorType(name, id, 1, DTYPES[name].itemsize) for name, id in _DTYPE_IDS.items()),
        # ggml has these two for activations, and files hardly hold them.
        TensorType("q8_1", 9),
        TensorType("q8_k", 15),
        *(TensorType(f.name, f.ggml_type, f.block_size, f.block_bytes) for f in ggml.FORMATS),
    )
}
_BY_ID = {kind.id: kind for kind in TYPES.values()}


def by_id(type_id: int) -> TensorType:
    """The types of a newer ggml, or of a fork, are named by their numbers."""
    return _BY_ID.get(type_id, TensorType(f"{_UNKNOWN}{type_id}", type_id))


def id_of(name: str) -> int:
    return TYPES[name].id if name in TYPES else int(name.removeprefix(_UNKNOWN))


def block_size(name: str) -> int:
    return TYPES[name].block_size if name in TYPES else 1


def our_name(name: str) -> str:
    return _RENAMED.get(name.lower(), name.lower())


def ggml_name(name: str) -> str:
    return next((theirs for theirs, ours in _RENAMED.items() if ours == name), name)


def writable() -> list[str]:
    """The types that a GGUF can be converted to."""
    return [*(f.name for f in ggml.FORMATS), *FLOATS]


def parse(text: str, argument: str, others: Sequence[str] = (), ggml_names: bool = True) -> str:
    """The writable type that `text` names. `others` are what the argument takes besides."""
    name = our_name(text.strip())
    if name in writable():
        return name
    cause = "is not a type that lowp-sycl writes" if name in TYPES else "is not a GGUF tensor type"
    names = [ggml_name(name).upper() for name in writable()] if ggml_names else writable()
    raise LowpValueError(f"{argument}: {text} {cause}; use one of {', '.join([*names, *others])}")
