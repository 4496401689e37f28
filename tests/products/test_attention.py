"""lp.attention. The runner's cases cover the formats and sizes."""

import types

import numpy as np
import pytest
import torch
from row_checks import normal
from toolkit import assert_same

import lowp_sycl as lp
from lowp_sycl.check import row_references as exact
from lowp_sycl.dtypes.formats import FLOAT16
from lowp_sycl.ops.operand import Operand, dense_strides
from lowp_sycl.ops.plan import Plan
from lowp_sycl.products import attention, attention_cut, launch
from lowp_sycl.products.attention import plan_attention
from lowp_sycl.runtime.context import context_of, overridden
from lowp_sycl.runtime.devices import queue_for

Q, K, V = (normal(s, "f4", seed=k) for k, s in enumerate([(2, 6, 5, 32), *[(2, 2, 700, 32)] * 2]))


def assert_close(actual, wanted):
    actual = lp.asnumpy(actual)
    assert actual.shape == wanted.shape
    assert np.square(actual - wanted).sum() <= 1e-10 * np.square(wanted).sum()


def test_it_is_pytorchs(device):
    mask = normal((5, 700), "f4")
    tensors = [torch.from_numpy(x).double() for x in (Q, K, V, mask)]
    theirs = torch.nn.functional.scaled_dot_product_attention(*tensors, scale=0.3, enable_gqa=True)
    assert_close(lp.attention(Q, K, V, mask=mask, scale=0.3, device=device), theirs.numpy())
    square = [x[:, :2, :5] for x in tensors[:3]]
    theirs = torch.nn.functional.scaled_dot_product_attention(*square, is_causal=True)
    ours = lp.attention(Q[:, :2], K, V, causal=True, length=5, device=device)
    assert_close(ours, theirs.numpy())


@pytest.mark.parametrize("causal", [False, True])
def test_hidden_places_have_no_effect_and_seeing_nothing_gives_zeros(causal, device):
    mask = np.where(np.arange(700) % 7 == 1, -np.inf, 0).astype("f2")
    for lengths in [0, 3], [333, 700]:
        k, v = K.copy(), V.copy()
        for x in k, v:
            x[0, :, lengths[0] :] = x[1, :, lengths[1] :] = x[:, :, 1::7] = np.nan
        options = {"mask": mask, "causal": causal}
        found = lp.attention(Q, k, v, length=lp.asarray(lengths, device=device), **options)
        assert_close(found, exact.attention(Q, K, V, length=lengths, **options))
        assert lengths[0] or not lp.asnumpy(found)[0].any()
    assert not lp.attention(Q, K, V, mask=np.float32(-np.inf), device=device).any()
    assert not lp.attention(Q, K[:, :, :0], V[:, :, :0], device=device).any()


def test_a_later_value_of_nan_spoils_only_the_queries_that_see_it(shape):
    v = V.copy()
    v[:, :, -1] = np.nan
    found = lp.attention(Q, K, v, causal=True)
    assert np.isnan(found[:, :, -1]).all()
    assert_same(found[:, :, :-1], lp.attention(Q, K, V, causal=True)[:, :, :-1])


def test_any_strides_and_batches(device):
    def by_token(x):
        return x.swapaxes(-2, -3).copy().swapaxes(-2, -3)

    wanted = exact.attention(Q, K, V)
    for view in by_token, np.asfortranarray:
        out = view(np.zeros_like(Q))
        assert lp.attention(*map(view, (Q, K, V)), out=out, device=device) is out
        assert_close(out, wanted)
    q = Q.copy()
    assert_close(lp.attention(q, K, V, out=q, device=device), wanted)
    assert_close(lp.attention(Q[0], K[0], V[0], device=device), wanted[0])
    more = np.stack([Q, Q[::-1], -Q])
    for name in "q8_0", "int8:32":
        k = lp.quantize(K, name, device=device)
        assert_close(
            lp.attention(more, k, V[0], device=device),
            exact.attention(more, lp.dequantize(k), V[0]),
        )


@pytest.mark.parametrize(
    "options",
    [{}, *({"axis": k} for k in range(4)), {"axis": 2, "block_size": 64}, {"block_size": (8, 16)}],
)
def test_every_layout_of_scales(options, shape):
    k, v = (lp.quantize(x, "int8", **options) for x in (K, V))
    assert_close(lp.attention(Q, k, v), exact.attention(Q, lp.dequantize(k), lp.dequantize(v)))


def test_long_sums_and_any_work_group_limit(gpu_group):
    q, k = normal((1, 1, 8), "f4"), normal((1, 300_000, 8), "f4", 0.1)
    assert_close(lp.attention(q, k, k + 1), exact.attention(q, k, k + 1))
    wide = normal((1, 3, 640), "f4")
    assert_close(
        lp.attention(wide, wide[:, ::-1], wide), exact.attention(wide, wide[:, ::-1], wide)
    )


SINKS = np.array([-np.inf, 0, 3, 6, 9, 200], "f4")


def test_window_softcap_and_sinks_are_the_plain_formula_in_pytorch(device):
    q, k, v, sinks = map(torch.from_numpy, (Q, K, V, SINKS))
    scores = q.double() @ k.double().repeat_interleave(3, 1).mT * 0.3
    seen = torch.ones(5, 700).tril(695).triu(695 - 599).bool()
    scores = (2 * torch.tanh(scores / 2)).masked_fill(~seen, -torch.inf)
    weights = torch.cat([scores, sinks[:, None, None].expand(2, 6, 5, 1)], -1).softmax(-1)
    options = {"scale": 0.3, "causal": True, "window": 600, "softcap": 2, "device": device}
    ours = lp.attention(q, k, v, sinks=sinks, **options)
    assert isinstance(ours, torch.Tensor)
    assert_close(ours, (weights[..., :-1] @ v.double().repeat_interleave(3, 1)).numpy())


@pytest.mark.parametrize("window", [1, 33, 600])
def test_what_a_window_hides_has_no_effect(window, device):
    lengths, k, v = [3, 690], K.copy(), V.copy()
    for x in k, v:
        x[0, :, 3:] = x[1, :, 690:] = x[1, :, : 686 - window] = np.nan
    options = {"causal": True, "window": window, "length": lengths, "sinks": SINKS}
    found = lp.attention(Q, k, v, device=device, **options)
    assert_close(found, exact.attention(Q, K, V, **options))
    assert not found[0, :, :2].any()
    # Only the first query sees this one.
    k[1, :, 686 - window] = v[1, :, 686 - window] = np.nan
    spoiled = lp.attention(Q, k, v, device=device, **options)
    assert np.isnan(spoiled[1, :, 0]).all()
    assert_same(spoiled[:, :, 1:], found[:, :, 1:])


def test_options_at_their_extremes(device):
    plain = lp.attention(Q, K, V, causal=True, device=device)
    for option in {"window": 700}, {"window": 10**30}, {"sinks": np.full(6, -np.inf, "f2")}:
        assert_same(lp.attention(Q, K, V, causal=True, device=device, **option), plain)
    q = np.where(np.arange(5)[:, None] == 0, 0, Q)
    for softcap in 1e-44, 1e-3, 1e30, 3e38:
        found = lp.attention(q, K, V, softcap=softcap, device=device)
        assert_close(found, exact.attention(q, K, V, softcap=softcap))
    for dtype in "float16", "bfloat16":
        sinks = lp.cast(np.repeat(SINKS, 2), dtype)[::-2]
        found = lp.attention(Q, K, V, sinks=sinks, device=device)
        assert_close(found, exact.attention(Q, K, V, sinks=SINKS[::-1]))


@pytest.mark.parametrize(
    ("products", "partial_bytes"), [(1 << 22, 1 << 26), (1 << 17, 1 << 26), (1 << 19, 1 << 10)]
)
def test_many_launches_give_the_result(products, partial_bytes, device, replan):
    replan(launch, "LAUNCH_PRODUCTS", products)
    replan(attention_cut, "PARTIAL_BYTES", partial_bytes)
    k, mask = lp.quantize(K, "int8:32", device=device), normal((2, 6, 5, 700), "f4")
    options = {"mask": mask, "causal": True, "length": [400, 700], "sinks": SINKS, "softcap": 4}
    for window in None, 550:
        found = lp.attention(Q, k, V, window=window, device=device, **options)
        assert_close(found, exact.attention(Q, lp.dequantize(k), V, window=window, **options))


@pytest.mark.parametrize("head_count", [1, 2, 5])
def test_caches_that_must_be_copied_are_copied_a_few_heads_at_a_time(head_count, shape, replan):
    q, k, v = (normal((2, 3, n, t, 256), "f4", seed=n + t) for n, t in ((6, 2), (3, 9), (3, 9)))
    options = {"mask": normal((2, 3, 6, 1, 9), "f4"), "length": [[9, 3, 5]], "sinks": SINKS}
    replan(attention, "COPIED_BYTES", head_count * 9 * 256 * 4)
    by_columns = v.swapaxes(-1, -2).copy().swapaxes(-1, -2)
    for keys, values in [
        (lp.quantize(k, "q4_k"), v),
        (lp.quantize(k[:, :1], "int8:32"), lp.quantize(v[:1], "q8_0")),
        (lp.quantize(k, "q8_0"), v.astype("float8_e4m3fn")),
        (lp.quantize(k[:1], "nvfp4"), by_columns),
        (k, lp.quantize(v[:, :1], "q6_k")),
    ]:
        plain = (lp.dequantize(x) if isinstance(x, lp.Quantized) else x for x in (keys, values))
        whole = (np.broadcast_to(x, k.shape) for x in plain)
        assert_close(
            lp.attention(q, keys, values, **options), exact.attention(q, *whole, **options)
        )


def planned_launches(monkeypatch, q, k, window, **more):
    """The plan of causal attention for these shapes, and the launches of its kernel. None runs."""
    launches, shapes = [], {"q": q, "k": k, "v": k, **more}
    context = context_of(queue_for(None))
    memory = context.allocate(4)
    operands = {n: Operand(memory, 0, s, dense_strides(s), FLOAT16) for n, s in shapes.items()}
    plan = Plan(context, operands)

    def note(stem, items, group=1, **arguments):
        if "key_size" in arguments:
            launches.append(types.SimpleNamespace(tasks=items // group, **arguments))

    monkeypatch.setattr(plan, "launch", note)
    plan_attention(plan, None, None, True, window)
    return plan, launches


@pytest.mark.parametrize(
    ("q", "k", "window"),
    [
        ((32, 32768, 128), (32, 32768, 128), 32768),
        ((32, 32768, 128), (8, 32768, 128), 32768),
        ((32, 32768, 128), (8, 32768, 128), 128),
        ((64, 1, 640), (1, 1 << 24, 640), 1 << 24),
        ((32, 1, 128), (8, 1 << 20, 128), 128),
    ],
)
def test_launches_are_bounded_and_follow_the_window(q, k, window, shape, monkeypatch):
    plan, launches = planned_launches(monkeypatch, q, k, window)
    rows = 0
    for x in launches:
        keys = min(k[1], window + x.block_rows) / x.sections
        columns = x.key_size + min(x.task_columns, x.value_size)
        assert x.tasks * x.block_rows * keys * columns <= launch.LAUNCH_PRODUCTS
        assert x.sections == 1 or keys >= attention_cut.MIN_SECTION
        rows += x.tasks * x.block_rows / x.sections / -(-q[2] // x.task_columns)
    assert q[0] * q[1] <= round(rows) < 2 * q[0] * q[1]
    assert len(launches) <= 1 + 2 * q[0] * q[1] * (window + 128) * 2 * q[2] / launch.LAUNCH_PRODUCTS
    assert sum(plan._temporary_bytes.values()) <= 64 << 20


@pytest.mark.parametrize("mask", [(), (32768, 1), (32, 32768, 1)])
def test_a_mask_that_is_broadcast_over_the_keys_is_not_expanded(mask, shape, monkeypatch):
    heads = 32, 32768, 128
    plan, _ = planned_launches(monkeypatch, heads, heads, 128, mask=mask)
    assert sum(plan._temporary_bytes.values()) <= 64 << 20


@pytest.mark.parametrize("keys", [1, 7, 16, 700])
def test_masks_of_any_strides(keys, device):
    k, v, whole = K[:, :, :keys], V[:, :, :keys], normal((2, 6, 5, keys), "f4", 3)
    whole[:, :, 2] = -np.inf
    for mask in (
        whole[0, :, :, :1],
        whole[0, 0, 0, 0],
        whole[..., ::-1],
        np.asfortranarray(whole),
        np.broadcast_to(whole[..., :1], whole.shape),
        np.broadcast_to(np.asfortranarray(whole[0, 0]), whole.shape),
    ):
        found = lp.attention(Q, k, v, mask=mask, sinks=SINKS, device=device)
        assert_close(found, exact.attention(Q, k, v, mask=mask, sinks=SINKS))


@pytest.mark.parametrize("size", [64, 80])
def test_a_cpus_register_tiles_of_every_shape(size):
    """Hidden keys and values hold NaN. The tiles for AVX2 must give the same bits."""
    random = np.random.default_rng(0)
    for queries in 1, 4, 5, 9, 101:
        q, k, v = (random.standard_normal((2, n, size), "f4") for n in (queries, 150, 150))
        mask = np.zeros(150, "f4")
        mask[70] = -np.inf
        wanted = exact.attention(q, k, v, mask=mask, causal=True)
        k[:, 70] = v[:, 70] = np.nan
        with overridden(launch_shape="cpu"):
            found = lp.attention(q, k, v, mask=mask, causal=True)
            with overridden(max_vector_bits=256):
                assert np.array_equal(lp.attention(q, k, v, mask=mask, causal=True), found)
        assert_close(found, wanted)


def test_a_recording_follows_the_length_past_the_window(shape):
    q, k, v, sinks, length = map(lp.asarray, (Q, K, V, SINKS, np.array(0)))
    options = {"causal": True, "window": 520, "softcap": 5.0}
    with lp.record() as step:
        out = lp.attention(q, k, v, length=length, sinks=sinks, **options)
    for count in 4, 521, 700:
        length[...] = count
        step()
        assert_close(out, exact.attention(Q, K, V, length=count, sinks=SINKS, **options))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lp.attention(Q, K, V, length=701), "length is 701, but k has 700"),
        (lambda: lp.attention(Q, K, V, length=[5, -1]), r"length\[1\] is -1"),
        (lambda: lp.attention(Q, K, V, length=lp.asarray([5, 701])), r"length\[1\] is 701"),
        (lambda: lp.attention(Q, K, V, length=[1, 2, 3]), "one for each sequence"),
        (lambda: lp.attention(Q, K, V, length=2.5), "integer"),
        (lambda: lp.attention(Q[:, :5], K, V), "multiple"),
        (lambda: lp.attention(Q, K[..., :8], V), "one head size"),
        (lambda: lp.attention(Q[0, 0], K, V), "heads, tokens"),
        (lambda: lp.attention(Q, K, V, mask=np.ones(700, bool)), "added to the scores"),
        (lambda: lp.attention(Q, K, V, mask=np.ones(7, "f4")), "mask has shape"),
        (lambda: lp.attention(*[np.ones((1, 1, 641), "f4")] * 3), "1 to 640"),
        (lambda: lp.attention(Q, K, V, window=10**6), "needs causal=True"),
        (lambda: lp.attention(Q, K, V, causal=True, window=0), "at least 1"),
        (lambda: lp.attention(Q, K, V, causal=True, window=True), "window must be an integer"),
        (lambda: lp.attention(Q, K, V, causal=True, window=4.0), "window must be an integer"),
        (lambda: lp.attention(Q, K, V, softcap=True), "softcap must be a number"),
        (lambda: lp.attention(Q, K, V, causal=np.ones((2, 2), bool)), "an array as mask="),
        (lambda: lp.attention(Q, K, V, softcap=0), "softcap must be positive"),
        (lambda: lp.attention(Q, K, V, softcap=1e-60), "softcap must be positive"),
        (lambda: lp.attention(Q, K, V, softcap=np.inf), "softcap must be finite"),
        (lambda: lp.attention(Q, K, V, softcap=np.nan), "softcap must be finite"),
        (lambda: lp.attention(Q, K, V, sinks=SINKS[:2]), "one for each head of q"),
        (lambda: lp.attention(Q, K, V, sinks=np.ones(6, "i4")), "sinks must be float32"),
    ],
)
def test_wrong_calls(call, message):
    with pytest.raises(lp.LowpError, match=message):
        call()
