"""The planner of attention. include/lowp/attention/problem.hpp is the other half."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from lowp_sycl._constants import CONSTANTS, ENUMS
from lowp_sycl.dtypes.formats import FLOAT16, FLOAT32, UINT8, VALUE_TYPES, DType
from lowp_sycl.errors import LowpIndexError, LowpTypeError, LowpValueError
from lowp_sycl.ops import staging
from lowp_sycl.ops.cast import cast
from lowp_sycl.ops.operand import Operand, Shape, dense_strides, each_batch
from lowp_sycl.ops.plan import Arguments, Number, Plan
from lowp_sycl.products import attention_launch, indices, table, trials
from lowp_sycl.products.attention_cut import Sizes, matrix_columns
from lowp_sycl.products.planners import broadcast, check_values
from lowp_sycl.products.variant import Work
from lowp_sycl.products.weights import PIECE, shape_of
from lowp_sycl.quant.faults import Findings
from lowp_sycl.quant.format import Layout
from lowp_sycl.quant.grid import matrix_grid
from lowp_sycl.quant.scaled.launch import MAX_READ_ELEMENTS

MAX_HEAD_SIZE = CONSTANTS["MaxHeadSize"]
#: The most keys, and the most queries of all the heads of a sequence.
MAX_KEYS = MAX_QUERIES = 1 << 24
#: The call's numbers.
SCALE, LENGTH, SOFTCAP, INVERSE_SOFTCAP = map(Number, range(4))


class _Cache(NamedTuple):
    """Keys or values, as lowp::attention::Cache reads them."""

    #: The last part of the stem that reads it, or None if every one does.
    family: str | None
    kind: int
    #: Of its shape. For a quantized one, its strides and its offset count rows.
    places: Operand
    #: The Reader's arguments, if it is quantized.
    stored: Arguments | None = None

    @property
    def dtype(self) -> DType:
        """One that holds its values."""
        return FLOAT32 if self.stored else self.places.dtype

    def arguments(self, name: str, places: Operand) -> Arguments:
        """LOWP_CACHE_ARGUMENTS for one launch's `places`, which starts at the first row."""
        batch_step, head_step, stride = places.strides[:3]
        own: Arguments = {"kind": self.kind, "batch": batch_step, "head": head_step}
        own |= dict.fromkeys(("stride", "extent", "grouping", "height", "element", "options"), 0)
        if not self.stored:
            own |= {"stride": stride, "data": places, "element": places.dtype.word}
        elif self.family == "scaled":
            own |= self.stored
        else:
            row_bytes = self.stored["row_bytes"]
            own |= {"stride": row_bytes, "data": self.stored["data"].at(places.offset * row_bytes)}
        # The data stands in for the buffers that the kernel does not read.
        data = own.pop("data")
        own = {"scales": data, "extra": data, **own}
        return {name: data} | {f"{name}_{field}": value for field, value in own.items()}


def _cache(
    plan: Plan, name: str, layout: Layout | None, beside: str | None, batch: Shape
) -> _Cache:
    """What no kernel reads, or none together with the family `beside`, is decoded first."""
    kinds = ENUMS["CacheKind"]
    if layout is None:
        x = plan.input(name)
        family = None if x.dtype in VALUE_TYPES else "byte"
        if family and beside not in (None, family):
            given, x, family = x, plan.temporary(x.shape, FLOAT32), None
            cast(plan, x, given)
        return _Cache(family, 0, x if x.has_dense_rows else staging.densified(plan, x))
    fmt, arrays = layout.format, plan.fields(name)
    rows = Operand(None, 0, layout.shape, (*dense_strides(layout.shape[:-1]), 0), UINT8)
    if fmt.ggml_type is not None:
        family, kind = "ggml", kinds.index("ggml") + fmt.ggml_type
        is_read = fmt.block_size == PIECE and math.prod(layout.shape[:-1]) < 1 << 32
    else:
        family, kind = "scaled", kinds.index("scaled")
        has_grid = matrix_grid(layout.shape, layout.axis, layout.block_size) is not None
        # Its reader cannot start at a later row, so all sequences must fit one launch.
        is_read = has_grid and layout.size <= MAX_READ_ELEMENTS and sum(n > 1 for n in batch) <= 1
    if is_read and beside in (None, family):
        return _Cache(family, kind, rows, fmt.reader(plan, layout, arrays).arguments)
    decoded = plan.temporary(layout.shape, FLOAT32)
    fmt.decode(plan, layout, arrays, decoded)
    return _Cache(None, 0, decoded)


def _checked_batch(q: Shape, k: Shape, v: Shape) -> Shape:
    """The axes before the heads."""
    shapes = f"q has shape {q}, k has {k} and v has {v}"
    if min(map(len, (q, k, v))) < 3:
        raise LowpValueError(f"{shapes}, but each must be (..., heads, tokens, head size)")
    if q[-1] != k[-1] or k[-3:-1] != v[-3:-1]:
        raise LowpValueError(
            f"{shapes}, but q and k must have one head size, and k and v the same heads and tokens"
        )
    if q[-3] % k[-3] if k[-3] else q[-3]:
        raise LowpValueError(f"{shapes}, but the heads of q must be a multiple of those of k")
    if not 0 < q[-1] <= MAX_HEAD_SIZE >= v[-1]:
        raise LowpValueError(f"{shapes}, but a head's size must be from 1 to {MAX_HEAD_SIZE}")
    if k[-2] > MAX_KEYS or q[-3] * q[-2] > MAX_QUERIES:
        raise LowpValueError(f"{shapes}, past the limit of 2**24 keys, or queries of all heads")
    batch = broadcast(q[:-3], k[:-3], v[:-3])
    if batch is None:
        raise LowpValueError(f"{shapes}, but their axes before the heads do not broadcast")
    return batch


def _mask(plan: Plan, scores: Shape) -> Operand | None:
    mask = plan.optional("mask")
    if mask is None:
        return None
    if not mask.dtype.is_float:
        raise LowpTypeError(f"mask is added to the scores, so it must be floats, not {mask.dtype}")
    check_values(plan, mask.dtype, "mask")
    if broadcast(mask.shape, scores) != scores:
        raise LowpValueError(f"mask has shape {mask.shape}, but the scores have {scores}")
    mask = mask.broadcast_to((*mask.shape[:-1], scores[-1]))
    return (mask if mask.has_dense_rows else staging.densified(plan, mask)).broadcast_to(scores)


def _sinks(plan: Plan, heads: int) -> Operand | None:
    """As an array of heads, with one column."""
    sinks = plan.optional("sinks")
    if sinks is None:
        return None
    check_values(plan, sinks.dtype, "sinks")
    if sinks.shape != (heads,):
        raise LowpValueError(
            f"sinks has shape {sinks.shape}, but must be ({heads},): one for each head of q"
        )
    return sinks.view((1, heads, 1, 1), (0, sinks.strides[0], 0, 0))


def _lengths(plan: Plan, batch: Shape) -> Operand | None:
    """With three more axes, as the other operands have."""
    given = plan.optional("length")
    if given is None:
        return None
    if given.size != 1 and broadcast(given.shape, batch) != batch:
        raise LowpValueError(
            f"length has shape {given.shape}, but must be one number, or one for each sequence of "
            f"{batch}"
        )
    lengths = indices.for_kernels(plan, "length")
    lengths = (lengths.view(()) if given.size == 1 else lengths).broadcast_to(batch)
    return lengths.view((*batch, 1, 1, 1), (*lengths.strides, 0, 0, 0))


def _heads(name: str, x: Operand | None, stand_in: Operand | None = None) -> Arguments:
    """An array of heads. The kernel needs a buffer even for one that is absent."""
    numbers = (*x.strides[:3], x.dtype.word) if x else (0, 0, 0, 0)
    fields = (f"{name}_{field}" for field in ("batch", "head", "query", "type"))
    return {name: x or stand_in, **dict(zip(fields, numbers, strict=True))}


def plan_attention(
    plan: Plan, k_layout: Layout | None, v_layout: Layout | None, causal: bool, window: int
) -> Findings:
    """`window` is the capacity if there is none. The findings tell of a length out of range."""
    q = plan.input("q")
    check_values(plan, q.dtype, "q")
    k_shape, v_shape = shape_of(plan, "k", k_layout), shape_of(plan, "v", v_layout)
    batch = _checked_batch(q.shape, k_shape, v_shape)
    (heads, queries, key_size), (kv_heads, capacity, size) = q.shape[-3:], v_shape[-3:]
    result = plan.output("out", (*batch, heads, queries, size), q.dtype)
    mask, lengths = _mask(plan, (*batch, heads, queries, capacity)), _lengths(plan, batch)
    sinks = _sinks(plan, heads)
    findings = Findings(LowpIndexError("a length was out of range"))
    if not (result.size and capacity):
        staging.fill(plan, result, 0)
        return findings
    # The kernel does not say which length it was.
    report = findings.word(plan, range(1)) if lengths else q
    k = _cache(plan, "k", k_layout, None, batch)
    v = _cache(plan, "v", v_layout, k.family, batch)
    native = "f16" if plan.context.half_path == "native" else "soft16"
    tag, terms = (
        k.family or v.family or native,
        attention_launch.terms_of(q.dtype, k.dtype, v.dtype),
    )
    sizes = Sizes(1, kv_heads, heads // kv_heads, queries, key_size, size, capacity, window)
    work = Work(q.dtype, sizes.head_rows, terms.head_bytes(sizes) // 2)
    cache_type = FLOAT16 if terms.dtype is FLOAT16 else FLOAT32
    trial = functools.partial(
        trials.of_attention, plan_attention, q.dtype, cache_type, matrix_columns(size)
    )
    variant = trials.chosen(plan.context, table.ATTENTION, work, terms.tag(sizes), trial)
    plain = table.plain(plan.context, table.ATTENTION, work)
    target = result if result.has_dense_rows else plan.temporary(result.shape, result.dtype)
    q = q if q.has_dense_rows else staging.densified(plan, q)
    inputs = [x.broadcast_to((*batch, *x.shape[-3:])) for x in (q, k.places, v.places)]
    for out, q, keys, values, added, counts in each_batch(
        [target, *inputs, mask or target, lengths or target], 3
    ):
        problem = _heads("q", q) | _heads("mask", added if mask else None, q)
        problem |= {"lengths": counts, "lengths_step": counts.strides[0], "length": LENGTH}
        problem |= {"length_bytes": counts.dtype.itemsize if lengths else 0, "report": report}
        problem |= {"causal": causal, "scale": SCALE}
        problem |= {"softcap": SOFTCAP, "inverse_softcap": INVERSE_SOFTCAP}
        launches = attention_launch.Launches(
            plan,
            sizes._replace(sequences=out.shape[0]),
            _heads("out", out) | _heads("sinks", sinks, q),
            problem,
            tag,
            k.arguments("k", keys) | v.arguments("v", values),
        )
        if variant.packs:
            launches.on_matrix_units(variant, terms)
        launches.in_float32(plain, only_marked=variant.packs)
    if target is not result:
        staging.copy(plan, result, target)
    return findings
