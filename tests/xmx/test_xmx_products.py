"""Products on the matrix units, against float64."""

import ml_dtypes
import numpy as np
import pytest
from product_cases import GGML, ggml_weights, nmse, normal, scaled_weights
from toolkit import assert_same

import lowp_sycl as lp
from lowp_sycl.products import experts, launch
from lowp_sycl.runtime.context import overridden

pytestmark = pytest.mark.xmx

F32, F16, BF16 = np.float32, np.float16, ml_dtypes.bfloat16
TYPES = F16, BF16, F32
SCALED = [
    ("int8", {}),
    ("int8", {"axis": 0}),
    ("uint8", {"axis": 1, "block_size": 32, "symmetric": False}),
    ("int8", {"axis": 1, "block_size": 16}),
    ("int4", {"axis": 1, "block_size": 128, "scale_dtype": "bfloat16"}),
    ("int4", {"axis": 1, "block_size": 352, "symmetric": False}),
    ("uint4", {"axis": 1, "block_size": 48, "symmetric": False}),
    ("int4", {"block_size": (4, 96)}),
    ("float4_e2m1fn", {"axis": 1, "block_size": 64}),
    ("float4_e2m1fn", {"axis": 1, "block_size": 48}),
    *((name, {}) for name in ("mxint8", "mxfp4", "nvfp4")),
]
#: One of each way to make the operands: biased with a minimum or a zero, signed, converted, floats.
KINDS = ["q4_k", "q4_0", "q6_k", "mxfp4", "uint8:32", "int8:32", "float16", "bfloat16"]


def stored(values, kind):
    """The weights, and their values in float64."""
    if kind in ("float16", "bfloat16"):
        return values.astype(kind), values.astype(kind).astype("f8")
    w = lp.quantize(values.astype(F32), kind, check=False)
    return w, lp.asnumpy(lp.dequantize(w)).astype("f8")


def assert_rows(y, exact, bound=1e-8):
    for row, wanted in zip(lp.asnumpy(y), exact, strict=True):
        assert nmse(row, wanted) <= bound


def check(on_xmx, x, w, values):
    assert_rows(on_xmx(lp.linear, x, w, dtype=F32), x.astype("f8") @ values.T)


@pytest.mark.parametrize("name", GGML)
def test_ggml_formats(name, on_xmx):
    for dtype, (n, m, k) in zip(TYPES, [(9, 17, 256), (33, 40, 2560), (17, 35, 768)], strict=True):
        check(on_xmx, normal((n, k), dtype), *ggml_weights(name, (m, k)))


@pytest.mark.parametrize(("name", "options"), SCALED)
def test_scaled_formats(name, options, on_xmx):
    for dtype, (n, m, k) in zip(TYPES, [(9, 17, 32), (33, 40, 1056), (17, 35, 96)], strict=True):
        check(on_xmx, normal((n, k), dtype), *scaled_weights(name, (m, k), **options))


@pytest.mark.parametrize("w_type", [F16, BF16])
@pytest.mark.parametrize("x_type", TYPES)
def test_float_weights_of_any_strides(w_type, x_type, on_xmx):
    for m, k in (35, 288), (18, 77), (9, 1):
        w, x = normal((m, 2 * k + 2), w_type), normal((23, k + 1), x_type, seed=1)[:, 1:]
        given = lp.asarray(w), lp.asarray(w.T.copy()).T
        for take in np.s_[:, :k], np.s_[:, 1 : k + 1], np.s_[::-1, 2::2]:
            for whole in given:
                y = on_xmx(lp.linear, x, whole[take], dtype=F32)
                assert_rows(y, x.astype("f8") @ w[take].T.astype("f8"), 1e-11)


def test_batches_of_matmul(on_xmx):
    a, b = normal((3, 2, 11, 64), F16), normal((3, 2, 20, 64), F16, seed=1)
    for right in lp.asarray(b).mT, b.swapaxes(-1, -2).copy():
        exact = a.astype("f8") @ b.astype("f8").swapaxes(-1, -2)
        assert nmse(on_xmx(lp.matmul, a, right, dtype=F32), exact) < 1e-12


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", TYPES)
def test_outliers_that_meet_small_weights(kind, dtype, on_xmx):
    largest = float(ml_dtypes.finfo(dtype).max)
    for weight, outliers in (0.02, [1000, 30]), (0, [300, 3e4, 3e6, 1e12, 1e30]):
        values, x = normal((48, 1024)), normal((10, 1024), seed=1)
        values[:, 7::256] *= weight
        x[:, 7::256] = np.resize(np.minimum(outliers, largest), (10, 1))
        check(on_xmx, x.astype(dtype), *stored(values, kind))


@pytest.mark.parametrize("kind", KINDS)
def test_activations_that_make_truncated_sums_drift(kind, on_xmx):
    k, random = 14336, np.random.default_rng(0)
    positive = random.uniform(0.5, 1, (3, k))
    x = np.concatenate([positive * np.resize(np.repeat([1, -1], run), k) for run in (k, 32, 256)])
    for values in normal((16, k)), np.abs(normal((16, k))):
        for dtype in F16, F32:
            check(on_xmx, x.astype(dtype), *stored(values, kind))


@pytest.mark.parametrize("kind", KINDS)
def test_heavy_tails(kind, on_xmx):
    x = np.random.default_rng(3).standard_cauchy((12, 512)) ** 3
    for dtype in BF16, F32:
        check(on_xmx, x.astype(dtype), *stored(normal((32, 512)), kind))


@pytest.mark.parametrize("kind", ["q4_k", "int4:32", "int8:32", "float16", "bfloat16"])
def test_the_whole_range(kind, on_xmx):
    sizes = [(3e38, 1e-3), (1e25, 1), (1e-25, 1), (1e-38, 100), (1e-40, 6e4), (1, 1e-6)]
    if kind not in ("q4_k", "float16"):
        sizes += [(1e30, 1e-39), (1e10, 1e-25), (1e-10, 1e25), (1e-30, 1e37)]
    for x_size, w_size in sizes:
        w, values = stored(np.clip(normal((16, 512)), -3, 3) * (w_size / 3), kind)
        x = np.random.default_rng(0).uniform(-1, 1, (9, 512)) * x_size
        for dtype in BF16, F32:
            if values.any():
                check(on_xmx, x.astype(dtype), w, values)


@pytest.mark.parametrize("kind", KINDS)
def test_nan_infinity_and_zeros(kind, on_xmx):
    values, x = normal((20, 512)), normal((12, 512), F16)
    values[2, 300], values[7] = np.nan, 0
    x[1, 5], x[3, 511], x[4] = np.nan, np.inf, 0
    w, values = stored(values, kind)
    with np.errstate(invalid="ignore"):
        exact = (x.astype("f8")[:, None] * values).sum(-1)
    y = on_xmx(lp.linear, x, w, dtype=F32)
    assert_same(np.where(np.isfinite(y), 0, y), np.where(np.isfinite(exact), 0, exact).astype(F32))
    assert nmse(y[np.isfinite(y)], exact[np.isfinite(y)]) < 1e-8
    assert not np.nan_to_num(y[4]).any() and not np.nan_to_num(y[:, 7]).any()


@pytest.mark.parametrize("dtype", TYPES)
def test_bias_and_strides_are_rounded_once(dtype, on_xmx):
    w, x = lp.quantize(normal((21, 256)), "q4_k"), normal((2, 7, 256), dtype)
    sums, bias = on_xmx(lp.linear, x, w, dtype=F32), normal((2, 7, 21), dtype, seed=1)
    expected = (sums + bias.astype(F32)).astype(dtype)
    room = lp.full((2, 8, 44), 7, dtype)
    for out in room[:, :7, 1:22], room[:, :7, 2::2]:
        lp.cast(bias, dtype, out=out)
        assert_same(lp.asnumpy(on_xmx(lp.linear, x, w, out, out=out)), expected)
    assert (lp.asnumpy(room)[..., 0] == 7).all() and (lp.asnumpy(room)[:, 7] == 7).all()


def test_a_rows_bits_do_not_depend_on_the_other_rows_or_on_the_launches(on_xmx, replan):
    w, x = lp.quantize(normal((40, 512)), "q4_k"), normal((100, 512), F16)
    x[::7, 3] = 6e4
    whole = on_xmx(lp.linear, x, w)
    assert_same(on_xmx(lp.linear, x[50:61], w), whole[50:61])
    replan(launch, "LAUNCH_RESULTS", 1500)
    assert_same(on_xmx(lp.linear, x, w), whole)


def test_few_rows_and_invariant_calls_keep_the_bits_of_one_row(launched):
    w, x = lp.quantize(normal((3, 20, 256)), "q4_k"), normal((30, 256), F16)
    alone = np.array([lp.linear(row, w[1]) for row in x])
    chosen = np.ones((30, 1), int)
    assert_same(lp.linear(x[:8], w[1]), alone[:8])
    assert_same(lp.linear(x[:8], w, experts=chosen[:8])[:, 0], alone[:8])
    assert_same(lp.linear(x, w[1], invariant=True), alone)
    assert_same(lp.linear(x, w, experts=chosen, invariant=True)[:, 0], alone)
    for setting in {"deterministic": True}, {"matrix_units": False}, {"max_work_group": 32}:
        with overridden(**setting):
            assert_same(lp.linear(x, w[1]), alone)
    assert not any("xmx" in name for name in launched)


@pytest.mark.parametrize("kind", ["q4_k", "int4:32", "mxfp4", "float16", "bfloat16"])
@pytest.mark.parametrize("dtype", TYPES)
def test_experts(kind, dtype, on_xmx, launched, replan):
    w, values = stored(normal((7, 19, 256)), kind)
    for tokens, most_pairs in (9, 1 << 15), (70, 1 << 15), (70, 50):
        replan(experts, "_MAX_PAIRS", most_pairs)
        # Some experts get several tiles of tokens, and some none.
        chosen = np.random.default_rng(tokens).choice([0, 2, 2, 2, 3, 6], (tokens, 3))
        x, bias = normal((tokens, 3, 256), dtype), normal((tokens, 3, 19))
        for given in x, x[:, :1]:
            exact = (values[chosen] @ given.astype("f8")[..., None])[..., 0] + bias
            y = on_xmx(lp.linear, given, w, bias, experts=chosen, dtype=F32)
            assert nmse(y, exact) < 1e-9
            assert not any("get_rows" in name for name in launched)


def test_an_expert_out_of_range_is_an_error():
    chosen = np.zeros((20, 2), int)
    chosen[7, 1] = 3
    w = lp.quantize(normal((3, 8, 32)), "q8_0")
    with pytest.raises(lp.LowpIndexError, match=r"experts\[7, 1\] is 3"):
        lp.linear(normal((20, 32), F16), w, experts=lp.asarray(chosen))


def test_a_recording_follows_its_inputs(on_xmx):
    w, values = stored(normal((4, 24, 256)), "q4_k")
    w, x, chosen = w.to("gpu"), lp.zeros((20, 256), F16), lp.zeros((20, 2), "int32")
    with lp.record() as step:
        y = on_xmx(lp.linear, x, w, experts=chosen, dtype=F32)
    for seed in range(2):
        new_x, picks = (
            normal((20, 256), F16, seed),
            np.random.default_rng(seed).integers(4, size=(20, 2)),
        )
        x[...], chosen[...] = new_x, picks.astype("i4")
        step()
        assert nmse(y, (values[picks] @ new_x.astype("f8")[:, None, :, None])[..., 0]) < 1e-9


def test_supports_names_them_only_for_blocks_that_they_take():
    for name, expected in {"q4_k": True, "int4:32": True, "int8": True, "int4:24": False}.items():
        assert ("xmx" in lp.supports("linear", "float16", format=name).variants) is expected


@pytest.mark.parametrize(("n", "k", "m"), [(40, 1, 40), (9, 1, 1), (40, 32, 1), (9, 1, 33)])
@pytest.mark.parametrize("order", "CF")
def test_axes_of_one_element(n, k, m, order, on_xmx):
    random = np.random.default_rng(0)
    x, w = (random.integers(-7, 8, (rows, k)).astype("f2", order=order) for rows in (n, m))
    assert np.array_equal(on_xmx(lp.linear, x, w), x @ w.T)
    out = np.zeros((n, m), "f2", order=order)
    assert np.array_equal(on_xmx(lp.matmul, x, w.T, out=out), x @ w.T)
