"""The error for values that a ggml format cannot hold."""

from __future__ import annotations

import numpy as np

from lowp_sycl.errors import LowpValueError
from lowp_sycl.ops.operand import Shape


class BadBlockError(LowpValueError):
    """`cause` is "nan", "inf" or "overflow". `index` is the place, in C order within `shape`, of
    the NaN or infinity, or of the first value of the block whose scale overflows."""

    def __init__(self, format: str, block_size: int, cause: str, index: int, shape: Shape) -> None:
        super().__init__(format, block_size, cause, index, shape)
        self.format, self.block_size = format, block_size
        self.cause, self.index, self.shape = cause, index, shape

    def describe(self, name: str, shape: Shape, skipped: int = 0) -> str:
        """The place and the cause, if the values were those of `name` from index `skipped` on."""
        *outer, last = (int(k) for k in np.unravel_index(skipped + self.index, shape))
        row = "".join(f"{k}, " for k in outer)
        if self.cause == "overflow":
            block = (skipped + self.index) // self.block_size
            limit = "e4m3" if self.format == "ggml_nvfp4" else "float16"
            return (
                f"{name}[{row}{last}:{last + self.block_size}] (block {block}) is too large for "
                f"{self.format}: its scale overflows {limit}"
            )
        value = "NaN" if self.cause == "nan" else "infinite"
        return f"{name}[{row}{last}] is {value}, so its {self.format} block has no scale"

    def __str__(self) -> str:
        remedy = (
            "scale the values down or clip them"
            if self.cause == "overflow"
            else "replace NaN and inf with finite values"
        )
        return f"{self.describe('x', self.shape)}; {remedy}"
