"""Products with many rows of x, by oneMKL through dpnp, on float32 tiles of bounded size."""

from __future__ import annotations

import numpy as np

from lowp_sycl.array.storage import OnDevice
from lowp_sycl.dtypes.formats import FLOAT32
from lowp_sycl.linear.weights import Weights
from lowp_sycl.ops import elementwise
from lowp_sycl.ops.cast import cast
from lowp_sycl.ops.operand import Operand, ceil_div
from lowp_sycl.ops.plan import Plan
from lowp_sycl.ops.table import OPS
from lowp_sycl.runtime.context import Context
from lowp_sycl.runtime.interop import dpnp

#: The most elements in a tile of x, of the weights and of the result: 32 MiB each.
TILE_ELEMENTS = 1 << 23
#: With fewer rows of x, decoding the weights into memory costs more than oneMKL saves.
MIN_ROWS = 64
#: The same for ggml's formats on a CPU, where our kernel multiplies 16-bit integers.
MIN_ROWS_FOR_GGML = 256
#: With fewer multiplications, the call of dpnp costs more than it saves.
MIN_PRODUCTS = 1 << 24


def is_faster(plan: Plan, weights: Weights, n: int) -> bool:
    """Whether the device has oneMKL, and a product with `n` rows of x should go to it."""
    m, k = weights.shape
    if plan.is_cpu and weights.is_ggml and n < MIN_ROWS_FOR_GGML:
        return False
    # The tiles of longer rows would have so few of them that oneMKL could not be fast.
    is_large = n >= MIN_ROWS and n * m * k >= MIN_PRODUCTS and k <= TILE_ELEMENTS // MIN_ROWS
    return is_large and plan.context.caps.platform.startswith("Intel")


def _matmul(context: Context, out: Operand, a: Operand, b: Operand) -> None:
    result, *factors = (OnDevice(x, context.queue).to_dpnp(np.dtype("f4")) for x in (out, a, b))
    dpnp.matmul(*factors, out=result)


def _even_steps(total: int, most: int) -> range:
    return range(0, total, ceil_div(total, ceil_div(total, most)))


def multiply(plan: Plan, weights: Weights, out: Operand, x: Operand, bias: Operand | None) -> None:
    """The operands are matrices."""
    (n, k), m = x.shape, weights.shape[0]
    x_rows = _even_steps(n, min(TILE_ELEMENTS // k, 1 << 12))
    rows = _even_steps(m, TILE_ELEMENTS // max(k, x_rows.step))
    for x_row in x_rows:
        x_stop = min(x_row + x_rows.step, n)
        wide = plan.temporary((x_stop - x_row, k), FLOAT32, "x tile")
        cast(plan, wide, x.sliced(0, x_row, x_stop))
        for row in rows:
            stop = min(row + rows.step, m)
            w = weights.decoded(plan, row, plan.temporary((stop - row, k), FLOAT32, "weight tile"))
            sums = plan.temporary((x_stop - x_row, stop - row), FLOAT32, "result tile")
            plan.call(_matmul, sums, wide, w.view(w.shape[::-1], w.strides[::-1]))
            if bias:
                addend = bias.sliced(0, x_row, x_stop).sliced(1, row, stop)
                elementwise.binary(plan, OPS["add"], sums, sums, addend)
            cast(plan, out.sliced(0, x_row, x_stop).sliced(1, row, stop), sums)
