"""Every quantization format, by name."""

from __future__ import annotations

import re
from typing import Any

from lowp_sycl import _torch
from lowp_sycl.dtypes.formats import DTYPES
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.quant import mx
from lowp_sycl.quant.format import Format, checked_block_size
from lowp_sycl.quant.ggml import format as ggml
from lowp_sycl.quant.grid import BlockSize
from lowp_sycl.quant.scaled import format as scaled

FORMATS: dict[str, Format] = {
    fmt.name: fmt for fmt in (*scaled.FORMATS, *mx.FORMATS, *ggml.FORMATS)
}


def lookup(name: object) -> Format:
    """The format called `name`, in any case. A NumPy or PyTorch type stands for its name."""
    name = _torch.dtype_name(name) or name
    if not isinstance(name, str):
        named = [t.name for t in DTYPES.values() if name is t.numpy or name is t.numpy.type]
        if not named:
            raise LowpTypeError(f'format must be a name such as "int8" or "q4_k", not {name!r}')
        name = named[0]
    found = FORMATS.get(name.lower())
    if found is None:
        raise LowpValueError(f"format: {name!r} is unknown; use one of {', '.join(FORMATS)}")
    return found


def parse(text: object, argument: str = "format") -> tuple[Format, BlockSize | None]:
    """A format's name, with the block size that may follow it: "int4:32", "int8:128x128"."""
    if not isinstance(text, str) or ":" not in text:
        return lookup(text), None
    name, _, block = text.lower().partition(":")
    fmt, sizes = (
        FORMATS.get(name),
        re.fullmatch("([1-9][0-9]{0,17})(?:x([1-9][0-9]{0,17}))?", block),
    )
    if fmt is None or fmt.block_size is not None or sizes is None:
        raise LowpValueError(
            f"{argument}: {text!r} is not a scaled format with a block size, such as int4:32 or "
            "float8_e4m3fn:128x128"
        )
    return fmt, (int(sizes[1]), int(sizes[2])) if sizes[2] else int(sizes[1])


def spelled(name: str, block_size: BlockSize | None) -> str:
    """The inverse of `parse`."""
    if isinstance(block_size, tuple):
        return f"{name}:{block_size[0]}x{block_size[1]}"
    return name if block_size is None else f"{name}:{block_size}"


def with_blocks(text: object, axis: Any, block_size: Any) -> tuple[Format, Any, Any]:
    """The format, axis and block size that these arguments of lp.quantize mean together. Blocks
    that the name gives run along the last axis, unless `axis` is another."""
    fmt, named = parse(text)
    if named is None:
        return fmt, axis, block_size
    if checked_block_size(block_size) not in (None, named):
        raise LowpValueError(f"block_size is {block_size}, but the format is {text}; leave it out")
    return fmt, -1 if axis is None and isinstance(named, int) else axis, named
