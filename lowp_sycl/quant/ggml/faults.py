"""The error for values that a ggml format cannot hold."""

from __future__ import annotations

import numpy as np

from lowp_sycl.errors import LowpValueError
from lowp_sycl.ops.operand import Shape
from lowp_sycl.quant.ggml.formats import GgmlFormat

#: In the order of lowp::ggml::Fault.
CAUSES = ("overflow", "inf", "nan")
#: What a launch's report holds until a kernel lowers it.
NO_FAULT = 0xFFFFFFFF


class BadBlockError(LowpValueError):
    """`cause` is one of CAUSES. `index` is the place, in C order within `shape`, of the NaN or
    infinity, or of the first value of the block whose scale overflows."""

    def __init__(self, fmt: GgmlFormat, cause: str, index: int, shape: Shape) -> None:
        super().__init__(fmt, cause, index, shape)
        self.format, self.cause, self.index, self.shape = fmt, cause, index, shape

    def describe(self, name: str, shape: Shape, skipped: int = 0) -> str:
        """The place and the cause, if the values were those of `name` from index `skipped` on."""
        *outer, last = (int(k) for k in np.unravel_index(skipped + self.index, shape))
        row = "".join(f"{k}, " for k in outer)
        size = self.format.block_size
        if self.cause == "overflow":
            block = (skipped + self.index) // size
            return (
                f"{name}[{row}{last}:{last + size}] (block {block}) is too large for "
                f"{self.format.name}: its scale overflows float16"
            )
        value = "NaN" if self.cause == "nan" else "infinite"
        return f"{name}[{row}{last}] is {value}, so its {self.format.name} block has no scale"

    def __str__(self) -> str:
        remedy = (
            "scale the values down or clip them"
            if self.cause == "overflow"
            else "replace NaN and inf with finite values"
        )
        return f"{self.describe('x', self.shape)}; {remedy}"


def error_from(fmt: GgmlFormat, key: int, first: int, shape: Shape) -> BadBlockError:
    """Unpacks the key of lowp::ggml::Report, from a launch that began at index `first`."""
    block, place = divmod(key // 4, 2 * fmt.block_size)
    index = first + block * fmt.block_size + place % fmt.block_size
    return BadBlockError(fmt, CAUSES[key % 4], index, shape)
