"""Products with many rows of x, by oneMKL through dpnp, on tiles of bounded size.

Tiles are float32. But in the GPU shape, float16 activations meet float16 tiles of weights, which
oneMKL multiplies on a GPU's matrix units. Sums are float32 either way.
"""

from __future__ import annotations

from lowp_sycl.array.storage import OnDevice
from lowp_sycl.dtypes.formats import BFLOAT16, FLOAT16, FLOAT32
from lowp_sycl.ops.cast import cast
from lowp_sycl.ops.operand import Operand, ceil_div
from lowp_sycl.ops.plan import Plan
from lowp_sycl.products import steps
from lowp_sycl.products.weights import Weights, suits_onemkl
from lowp_sycl.runtime import interop
from lowp_sycl.runtime.context import Context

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


def _gemm(context: Context, out: Operand, a: Operand, b: Operand) -> None:
    interop.gemm(*(OnDevice(x, context.queue).to_dpnp(x.dtype.numpy) for x in (out, a, b)))


def _in_half(plan: Plan, weights: Weights, x: Operand) -> bool:
    """Weights that are stored in float32 are never rounded, and nor are bfloat16's."""
    has_units = not plan.is_cpu and plan.context.half_path == "native"
    return has_units and x.dtype is FLOAT16 and weights.dtype not in (FLOAT32, BFLOAT16)


def _tile(
    plan: Plan, weights: Weights, row: int, stop: int, in_half: bool
) -> tuple[Operand, Operand | None]:
    """These rows of the weights, and any factors that they must still be multiplied by."""
    # float16 holds every value of the narrower floats.
    dtype = FLOAT16 if in_half and weights.dtype else FLOAT32
    w = weights.decoded(plan, row, stop, dtype)
    return steps.half_tile(plan, w) if in_half and dtype is FLOAT32 else (w, None)


def _even_steps(total: int, most: int) -> range:
    return range(0, total, ceil_div(total, ceil_div(total, most)))


def multiply(plan: Plan, weights: Weights, out: Operand, x: Operand, bias: Operand | None) -> None:
    """The operands are matrices."""
    (n, k), m = x.shape, weights.shape[0]
    x_rows = _even_steps(n, min(TILE_ELEMENTS // k, 1 << 12))
    rows = _even_steps(m, TILE_ELEMENTS // max(k, x_rows.step))
    in_half = _in_half(plan, weights, x)
    dtype = FLOAT16 if in_half else FLOAT32
    for x_row in x_rows:
        x_stop = min(x_row + x_rows.step, n)
        a = x.sliced(0, x_row, x_stop)
        if not suits_onemkl(plan, a, dtype):
            given, a = a, plan.temporary(a.shape, dtype, "x tile")
            cast(plan, a, given)
        for row in rows:
            stop = min(row + rows.step, m)
            w, factors = _tile(plan, weights, row, stop, in_half)
            sums = plan.temporary((x_stop - x_row, stop - row), FLOAT32, "result tile")
            plan.call(_gemm, sums, a, w.view(w.shape[::-1], w.strides[::-1]))
            addend = bias and bias.sliced(0, x_row, x_stop).sliced(1, row, stop)
            steps.finish(
                plan, out.sliced(0, x_row, x_stop).sliced(1, row, stop), sums, factors, addend
            )
