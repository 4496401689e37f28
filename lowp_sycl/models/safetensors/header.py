"""The header of a safetensors file: its names for types, and how it is written."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

from lowp_sycl.dtypes.formats import DType
from lowp_sycl.errors import LowpValueError
from lowp_sycl.ops.operand import Shape

#: Two to a byte in a file, the first in the low half.
PACKED_FLOAT4 = "float4_e2m1fn"
#: The safetensors package's own limit.
MAX_HEADER_BYTES = 100_000_000
METADATA = "__metadata__"

#: Our name for each of the file's types.
TYPE_NAMES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": PACKED_FLOAT4,
}
#: The file's name for each type that it holds as NumPy does.
FILE_TYPES = {ours: theirs for theirs, ours in TYPE_NAMES.items() if ours != PACKED_FLOAT4}

#: The shape and type of each tensor, by name.
Entries = Mapping[str, tuple[Shape, DType]]


class Header:
    """Places the tensors. Wider types come first, so that each is aligned with no gaps."""

    def __init__(self, entries: Entries, metadata: Mapping[str, str]) -> None:
        spans, end = {}, 0
        for name, (shape, dtype) in sorted(entries.items(), key=lambda item: -item[1][1].itemsize):
            spans[name] = end, (end := end + math.prod(shape) * dtype.itemsize)
        content: dict[str, Any] = {METADATA: dict(metadata)} if metadata else {}
        for name, (shape, dtype) in entries.items():
            file_type = FILE_TYPES[dtype.name]
            content[name] = {"dtype": file_type, "shape": shape, "data_offsets": spans[name]}
        try:
            text = json.dumps(content, ensure_ascii=False, separators=(",", ":")).encode()
        except UnicodeEncodeError as error:
            raise LowpValueError(f"a name or the metadata is not text ({error})") from None
        text += b" " * (-len(text) % 8)
        if len(text) > MAX_HEADER_BYTES:
            raise LowpValueError(
                f"the names and metadata take {len(text):,} bytes, and safetensors allows "
                f"{MAX_HEADER_BYTES:,}; store large metadata as a tensor"
            )
        self.bytes = len(text).to_bytes(8, "little") + text
        #: Where each tensor starts in the file, in the file's order.
        self.offsets = {name: len(self.bytes) + start for name, (start, _) in spans.items()}
        self.file_size = len(self.bytes) + end
