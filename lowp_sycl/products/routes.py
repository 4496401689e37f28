"""Which variants a device takes for usual calls, as `lowp-sycl devices` shows them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from lowp_sycl.dtypes.formats import FLOAT16
from lowp_sycl.products import table, trials
from lowp_sycl.products.attention import plan_attention
from lowp_sycl.products.planners import plan_linear
from lowp_sycl.products.variant import Family, Strides, Variant, Work
from lowp_sycl.products.weights import QuantizedWeights, Reading
from lowp_sycl.quant.formats import FORMATS
from lowp_sycl.runtime.context import Context

_SIZE = 4096


def _by_rows(
    context: Context,
    variants: Sequence[Variant],
    work: Work,
    tag: str,
    trial: Callable[[Context], trials.Trial],
) -> dict[str, int]:
    found: dict[str, int] = {}
    for rows in sorted({max(variant.from_rows, 1) for variant in variants}):
        sized = work._replace(rows=rows, products=rows * _SIZE * _SIZE)
        found.setdefault(trials.chosen(context, variants, sized, tag, trial).name, rows)
    return found


def routes(context: Context) -> dict[str, dict[str, int]]:
    """For `linear` with float16 activations and q4_k weights, and for `attention` in float16: the
    rows from which each variant is taken. Those for the matrix units get their trial here."""
    product = Work(FLOAT16, 1, _SIZE, family=Family.GGML, strides=Strides.ALIGNED_ROWS)
    weights = QuantizedWeights(FORMATS["q4_k"].layout((_SIZE, _SIZE)), {})
    of_product = functools.partial(
        trials.of_product, plan_linear, FLOAT16, weights, Reading("", {})
    )
    of_attention = functools.partial(trials.of_attention, plan_attention, FLOAT16, FLOAT16, 128)
    attention = Work(FLOAT16, 1, _SIZE)
    return {
        "linear": _by_rows(context, table.PRODUCTS, product, "q4_k", of_product),
        "attention": _by_rows(context, table.ATTENTION, attention, "f16_128", of_attention),
    }
