"""The codebooks of iq1, iq2 and iq3, which come from the gguf package."""

from __future__ import annotations

import numpy as np

from lowp_sycl._extras import require
from lowp_sycl.ops.operand import Operand, upload
from lowp_sycl.quant.ggml.formats import GgmlFormat
from lowp_sycl.runtime.context import Context


def grid_for(context: Context, fmt: GgmlFormat) -> Operand | None:
    """The format's points as signed bytes on the device, or None if it has no codebook."""
    if not fmt.name.startswith(("iq1", "iq2", "iq3")):
        return None
    key = "ggml grid", fmt.name
    grid: Operand | None = context.cache.get(key)
    if grid is None:
        codec = getattr(require("gguf.quants"), fmt.name.upper())
        codec.init_grid()
        grid = context.cache[key] = upload(context, codec.grid.astype(np.int8))
    return grid
