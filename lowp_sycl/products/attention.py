"""The planner of attention. include/lowp/attention/problem.hpp is the other half."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from lowp_sycl._constants import CONSTANTS
from lowp_sycl.dtypes.formats import FLOAT16, FLOAT32
from lowp_sycl.errors import LowpIndexError, LowpTypeError, LowpValueError
from lowp_sycl.ops import staging
from lowp_sycl.ops.operand import Operand, Shape, each_batch, even_ranges
from lowp_sycl.ops.plan import Arguments, Number, Plan
from lowp_sycl.ops.rows import CPU_LANES
from lowp_sycl.products import attention_launch, indices, table, trials
from lowp_sycl.products.attention_caches import Cache
from lowp_sycl.products.attention_cut import Sizes, matrix_columns
from lowp_sycl.products.planners import broadcast, check_values
from lowp_sycl.products.variant import Work
from lowp_sycl.products.weights import shape_of
from lowp_sycl.quant.faults import Findings
from lowp_sycl.quant.format import Layout

MAX_HEAD_SIZE = CONSTANTS["MaxHeadSize"]
#: The most keys, and the most queries of all the heads of a sequence.
MAX_KEYS = MAX_QUERIES = 1 << 24
#: The most memory for copies of the keys and values, unless one head needs more.
COPIED_BYTES = 1 << 26
#: The call's numbers.
SCALE, LENGTH, SOFTCAP, INVERSE_SOFTCAP = map(Number, range(4))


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
    mask = mask.broadcast_to(scores)
    if mask.has_dense_rows:
        return mask
    # What is broadcast is copied once. A number for all keys is repeated to fill one vector load.
    rows = (size if step else 1 for size, step in zip(scores[:-1], mask.strides, strict=False))
    columns = scores[-1] if mask.strides[-1] else min(scores[-1], CPU_LANES)
    dense = staging.densified(plan, mask.view((*rows, columns), mask.strides))
    return dense.broadcast_to((*scores[:-1], columns))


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
    return sinks.view((heads, 1, 1), (sinks.strides[0], 0, 0))


def _lengths(plan: Plan, batch: Shape) -> Operand | None:
    """With three more axes, as the other operands have."""
    given = plan.optional("length")
    if given is None:
        return None
    if given.size != 1 and broadcast(given.shape, batch) != batch:
        raise LowpValueError(
            f"length has shape {given.shape}, but must be one number, or one for each sequence: "
            f"the axes of q, k and v before the heads have shape {batch}"
        )
    lengths = indices.for_kernels(plan, "length")
    lengths = (lengths.view(()) if given.size == 1 else lengths).broadcast_to(batch)
    return lengths.view((*batch, 1, 1, 1), (*lengths.strides, 0, 0, 0))


def _heads(name: str, x: Operand | None, stand_in: Operand | None = None) -> Arguments:
    """An array of heads. The kernel needs a buffer even for one that is absent."""
    numbers = (*x.strides[:3], x.dtype.word) if x else (0, 0, 0, 0)
    fields = (f"{name}_{field}" for field in ("batch", "head", "query", "type"))
    return {name: x or stand_in, **dict(zip(fields, numbers, strict=True))}


def _parts(sequences: int, kv_heads: int, head_bytes: int) -> Iterator[tuple[range, range]]:
    """The sequences and heads whose caches are copied at once, at `head_bytes` for a head."""
    most = max(COPIED_BYTES // head_bytes, 1) if head_bytes else sequences * kv_heads
    for some in even_ranges(range(sequences), max(most // kv_heads, 1)):
        yield from ((some, heads) for heads in even_ranges(range(kv_heads), most))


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
    k = Cache(plan, "k", k_layout, None)
    v = Cache(plan, "v", v_layout, k.family)
    tag = k.family or v.family or ("f16" if plan.context.half_path == "native" else "soft16")
    terms = attention_launch.terms_of(q.dtype, k.dtype, v.dtype)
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
    by_head = [
        x.broadcast_to((*batch, count, *x.shape[-2:]))
        for x, count in [
            *((x, heads) for x in (target, q, mask or target, sinks or target, lengths or target)),
            *((cache.places, kv_heads) for cache in (k, v)),
        ]
    ]
    for arrays in each_batch(by_head, 3):
        copied = k.copied_head_bytes + v.copied_head_bytes
        for sequences, own in _parts(arrays[0].shape[0], kv_heads, copied):
            out, q, added, own_sinks, counts, keys, values = (
                x.sliced(0, sequences.start, sequences.stop).sliced(
                    1, own.start * x.shape[1] // kv_heads, own.stop * x.shape[1] // kv_heads
                )
                for x in arrays
            )
            problem = _heads("q", q) | _heads("mask", mask and added, q)
            problem |= {"lengths": counts, "lengths_step": counts.strides[0], "length": LENGTH}
            problem |= {"length_bytes": counts.dtype.itemsize if lengths else 0, "report": report}
            problem |= {"causal": causal, "inverse_softcap": INVERSE_SOFTCAP}
            problem["mask_by_key"] = added.shape[-1] == capacity
            results = _heads("out", out) | _heads("sinks", sinks and own_sinks, q)
            launches = attention_launch.Launches(
                plan,
                sizes._replace(sequences=len(sequences), kv_heads=len(own)),
                results | {"scale": SCALE, "softcap": SOFTCAP},
                problem,
                tag,
                k.arguments(keys) | v.arguments(values),
            )
            if variant.packs:
                launches.on_matrix_units(variant, terms)
            launches.in_float32(plain, only_marked=variant.packs)
    if target is not result:
        staging.copy(plan, result, target)
    return findings
