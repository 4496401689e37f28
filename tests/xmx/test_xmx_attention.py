"""Attention on the matrix units, against float64."""

import ml_dtypes
import numpy as np
import pytest
from attention_extremes import SCORES, extreme_scores, huge_values, other_options
from product_cases import normal
from toolkit import assert_same

import lowp_sycl as lp
from lowp_sycl.check import row_references
from lowp_sycl.dtypes.formats import FLOAT16
from lowp_sycl.ops.operand import Operand, dense_strides
from lowp_sycl.ops.plan import Plan
from lowp_sycl.products import attention_cut, attention_launch, launch
from lowp_sycl.products.attention import plan_attention
from lowp_sycl.runtime.context import context_for

pytestmark = pytest.mark.xmx

F16, BF16 = np.float16, ml_dtypes.bfloat16
both_types = pytest.mark.parametrize("dtype", [F16, BF16])


def arrays(dtype, queries=21, keys=150, sizes=(64, 64), heads=(4, 2), batch=2):
    q = normal((batch, heads[0], queries, sizes[0])) * 3
    k, v = (normal((batch, heads[1], keys, size), seed=1 + k) for k, size in enumerate(sizes))
    return [x.astype(dtype) for x in (q, k, v)]


def values_of(x):
    return (lp.asnumpy(lp.dequantize(x)) if isinstance(x, lp.Quantized) else x).astype("f8")


def assert_within_an_ulp(found, exact):
    """Of each row's largest result."""
    found = lp.asnumpy(found)
    limits, largest = ml_dtypes.finfo(found.dtype), np.abs(exact).max(axis=-1, keepdims=True)
    ulp = 2.0 ** np.floor(np.log2(np.maximum(largest, float(limits.tiny)))) * float(limits.eps)
    assert (np.abs(found.astype("f8") - exact) / ulp).max() <= 1


@pytest.fixture
def check(on_xmx):
    def call(q, k, v, **options):
        exact = row_references.attention(q, values_of(k), values_of(v), **options)
        assert_within_an_ulp(on_xmx(lp.attention, q, k, v, **options), exact)

    return call


@both_types
@pytest.mark.parametrize("sizes", [(1, 3), (40, 40), (80, 80), (128, 128), (192, 128), (576, 520)])
def test_head_sizes(dtype, sizes, check):
    check(*arrays(dtype, keys=70, sizes=sizes, batch=1), causal=True)


@both_types
@pytest.mark.parametrize("cache", ["float32", "float16", "bfloat16", "float8_e4m3fn"])
def test_caches_of_floats(dtype, cache, check):
    q, k, v = arrays(np.float32)
    check(q.astype(dtype), k.astype(cache), v.astype(cache), causal=True)
    check(q.astype(dtype), k.astype(dtype), v.astype(cache))


@both_types
@pytest.mark.parametrize("cache", ["q8_0", "q4_1", "int8:32", "nvfp4", "q4_k"])
def test_quantized_caches(dtype, cache, check):
    q, k, v = arrays(dtype, keys=70, sizes=(256, 256) if cache == "q4_k" else (64, 96))
    check(q, lp.quantize(k, cache), lp.quantize(v, cache), causal=True, length=[70, 33])


@both_types
def test_seeded_combinations_of_options(dtype, check):
    random = np.random.default_rng(0)
    for _ in range(25):
        queries, keys = random.integers(16, 90), random.choice([1, 31, 64, 100, 700])
        options = {"causal": True, "window": int(random.integers(1, 200))}
        options = dict(list(options.items())[: random.integers(3)])
        mask = np.where(random.random((2, 1, queries, keys)) < 0.2, -np.inf, normal(keys))
        for name, value in {
            "mask": np.where(np.arange(keys) % 128 < 70, mask, -np.inf).astype(dtype),
            "length": random.integers(keys + 1, size=2),
            "softcap": 4.0,
            "sinks": random.uniform(-3, 10, 4).astype("f4"),
            "scale": -0.3,
        }.items():
            if random.random() < 0.4:
                options[name] = value
        check(*arrays(dtype, queries, keys, (32, 24)), **options)


@both_types
def test_long_sums_of_one_sign(dtype, check):
    q, k, v = arrays(dtype, queries=32, keys=20000, sizes=(16, 16), heads=(1, 1), batch=1)
    check(q * dtype(0.1), k, np.abs(v) + dtype(1))


@both_types
def test_large_scores_and_values_that_cancel(dtype, check):
    q, k, v = arrays(dtype, sizes=(128, 64))
    check(q, k + dtype(8), v, scale=0.25)
    # Each two keys are nearly equal, and their values opposite.
    k[..., 1::2, :], v[..., 1::2, :] = k[..., ::2, :], -v[..., ::2, :]
    k[..., 1::2, 0] += dtype(0.25)
    q[..., 0] = 1
    check(q, k, v)


@pytest.mark.parametrize(("keys", "run"), [(100, 1), (64, 32), (512, 256)])
def test_values_that_nearly_cancel_in_a_tile_or_between_sections(keys, run, on_xmx):
    q, k, _ = arrays(BF16, queries=128, keys=keys, heads=(1, 1), batch=1)
    v = np.broadcast_to((-1.0) ** (np.arange(keys) // run)[:, None], k.shape).astype(BF16)
    scale = 3e-6 * keys**0.5
    found = on_xmx(lp.attention, q, k, v, scale=scale)
    exact = row_references.attention(q, k, v, scale=scale)
    # Beyond this, sums in float32 would not do either.
    is_in_reach = np.abs(exact).max(axis=-1) > 2.0**-15
    assert is_in_reach.sum() > 16
    assert_within_an_ulp(found[is_in_reach], exact[is_in_reach])


@both_types
@pytest.mark.parametrize("keys", [100, 3000])
def test_usual_rows_are_not_made_again(dtype, keys, check, replan):
    """Most of the weight goes to a first key with a small value, as in a real model."""
    q, k, v = arrays(dtype, queries=32, keys=keys, heads=(2, 1), batch=1)
    v[..., 0, :] *= dtype(0.01)
    mask = np.where(np.arange(keys) == 0, [[[0]], [[18]]], 0).astype(dtype)
    found = lp.attention(q, k, v, mask=mask)
    replan(attention_launch.Launches, "in_float32", lambda *_, **__: None)
    check(q, k, v, mask=mask)
    assert_same(lp.attention(q, k, v, mask=mask), found)


def test_weights_below_the_range_of_float16_that_meet_large_values(check):
    q, k, v = (
        np.zeros((1, 32, 8), F16),
        np.zeros((1, 3000, 8), F16),
        np.full((1, 3000, 8), 6e4, F16),
    )
    q[..., 0], k[0, 0, 0], v[0, 0] = np.linspace(20, 32, 32), 1, 0
    check(q, k, v, scale=1.0)


@pytest.mark.parametrize("size", [1e-39, 1e-33, 1e-20, 1e20, 1e34])
def test_the_whole_range_of_bfloat16(size, check):
    q, k, v = arrays(np.float64)
    check(q.astype(BF16), k.astype(BF16), (v * size).astype(BF16))
    if size < 1:
        check((q * 1e36).astype(BF16), (k * size).astype(BF16), v.astype(BF16), scale=1e-37 / size)


@pytest.mark.parametrize("keys", [70, 1100])
@pytest.mark.parametrize("name", SCORES)
def test_large_scores_and_masks_are_not_rounded(name, keys, check):
    q, k, v, options = extreme_scores(name, BF16, 16, keys)
    for more in other_options(keys):
        check(q, k, v, **options, **more)


@pytest.mark.parametrize("keys", [70, 1100])
def test_a_mask_of_one_number_for_each_query(keys, check):
    mask = np.resize([0, -500, -1e4, -1e9, -np.inf], (21, 1)).astype("f4")
    check(*arrays(F16, keys=keys, batch=1), mask=mask)


@pytest.mark.parametrize("keys", [70, 1100])
@pytest.mark.parametrize("size", [1e36, -3e38])
def test_huge_values_do_not_overflow(size, keys, check):
    q, k, v = huge_values(size, BF16, 16, keys)
    for options in other_options(keys):
        check(q, k, v, **options)
    check(q, lp.quantize(k, "int8:32"), lp.quantize(v, "int8:32"))


@pytest.mark.parametrize("keys", [100, 3000])
def test_padding_under_the_lowest_mask_is_not_made_again(keys, check, replan):
    replan(attention_launch.Launches, "in_float32", lambda *_, **__: None)
    mask = np.where(np.arange(keys) < keys // 2, ml_dtypes.finfo(BF16).min, 0).astype(BF16)
    check(*arrays(BF16, queries=32, keys=keys, heads=(2, 1), batch=1), mask=mask)


def test_subnormals_of_float16(check):
    q, k, v = arrays(np.float64)
    check(*(x.astype(F16) for x in (q * 1e3, k * 1e-5, v * 1e-5)), scale=10.0)


@both_types
def test_what_is_hidden_may_be_nan(dtype, on_xmx):
    q, k, v = arrays(dtype, queries=40)
    mask = np.where(np.arange(150) % 50 == 7, -np.inf, 0).astype(dtype)
    options = {"causal": True, "window": 60, "length": [140, 120], "mask": mask}
    exact = row_references.attention(q, k, v, **options)
    for x in k, v:
        x[..., 7::50, :] = x[..., :21, :] = x[0, :, 140:] = x[1, :, 120:] = np.nan
    # Only the last query sees this one.
    v[1, 0, 119] = np.inf
    found = on_xmx(lp.attention, q, k, v, **options)
    assert not np.isfinite(found[1, :2, -1].astype("f4")).any()
    found[1, :2, -1], exact[1, :2, -1] = 0, 0
    assert_within_an_ulp(found, exact)


@both_types
def test_many_launches_give_the_result(dtype, check, replan):
    replan(launch, "LAUNCH_PRODUCTS", 1 << 20)
    replan(attention_launch, "PACKED_BYTES", 1 << 18)
    q, k, v = arrays(dtype, queries=50, keys=700, batch=3)
    for partial_bytes in 1 << 26, 1 << 14:
        replan(attention_cut, "PARTIAL_BYTES", partial_bytes)
        check(q, k, v, causal=True, length=[700, 30, 400], sinks=normal(4))
    v[1, 1, 5] = np.nan
    mask = np.where(np.arange(700) == 5, -np.inf, 0).astype(dtype)
    assert_within_an_ulp(
        lp.attention(q, k, v, mask=mask),
        row_references.attention(q, k, np.nan_to_num(v.astype("f4")), mask=mask),
    )


def test_strides_and_a_recording(on_xmx):
    q, k, v = arrays(F16)
    by_token = [lp.asarray(x.swapaxes(1, 2).copy()).swapaxes(1, 2) for x in (q, k, v)]
    length, out = lp.zeros((), "int32"), lp.zeros((2, 21, 4, 64), F16).swapaxes(1, 2)
    with lp.record() as step:
        on_xmx(lp.attention, *by_token, causal=True, window=70, length=length, out=out)
    for count in 150, 5, 99:
        length[...] = count
        step()
        assert_same(lp.asnumpy(out), lp.attention(q, k, v, causal=True, window=70, length=count))


def test_float32_queries_and_few_rows_stay_off_the_matrix_units(launched):
    lp.attention(*arrays(np.float32))
    lp.attention(*arrays(F16, queries=1))
    assert not any("xmx" in name or "pack" in name for name in launched)


def test_a_long_prompt_has_bounded_launches_and_memory(monkeypatch):
    """From the plan, which is not run."""
    shape, launches = (32, 32768, 128), []
    context = context_for()
    heads = Operand(context.allocate(4), 0, shape, dense_strides(shape), FLOAT16)
    plan = Plan(context, dict.fromkeys("qkv", heads))
    monkeypatch.setattr(plan, "launch", lambda stem, items, **x: launches.append((stem, items, x)))
    plan_attention(plan, None, None, True, shape[1])
    rows = [items / x["sections"] for stem, items, x in launches if "_xmx" in stem]
    assert round(sum(rows)) == shape[0] * shape[1]
    assert max(rows) * shape[1] * 2 * shape[2] <= 2 * launch.LAUNCH_PRODUCTS
    assert sum(plan._temporary_bytes.values()) <= 128 << 20
