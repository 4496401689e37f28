"""lp.linear: every format and type against float64, invariance, and the edges."""

import dpnp
import ml_dtypes
import numpy as np
import pytest
import quant_reference as ref
from product_cases import GGML, SCALED, assert_product, ggml_weights, nmse, normal, scaled_weights
from toolkit import assert_same, every_value, ulp_errors

import lowp_sycl as lp
from lowp_sycl.dtypes.formats import COMPUTING
from lowp_sycl.products import launch, onemkl
from lowp_sycl.quant.formats import FORMATS
from lowp_sycl.runtime.context import Context, overridden

F32, BF16 = np.float32, ml_dtypes.bfloat16


@pytest.mark.parametrize("name", GGML)
def test_ggml_formats(name, shape):
    size = FORMATS[name].block_size
    # One block; three; and more than a window of x, with a short last slab.
    for m, k in (17, size), (3, 3 * size), (5, 16384 + 2304 + size):
        assert_product(*ggml_weights(name, (m, k)))


@pytest.mark.parametrize("name", ["q4_0", "q4_k", "iq4_xs", "iq2_xs"])
def test_ggml_formats_without_fp16(name, pocl):
    assert_product(*ggml_weights(name, (17, 768), pocl), pocl)


@pytest.mark.parametrize(("name", "options"), SCALED)
def test_scaled_formats(name, options, device):
    for size in (17, 32), (3, 1), (9, 77), (11, 4096 + 288):
        assert_product(*scaled_weights(name, size, device, **options), device)


@pytest.mark.parametrize("dtype", [dtype.name for dtype in COMPUTING])
def test_float_weights_of_any_strides(dtype, device):
    for m, k in (1, 1), (35, 77), (300, 5), (3, 17000):
        w = normal((m, 2 * k + 1), dtype)
        for view in w[:, 1 : k + 1], np.asfortranarray(w[:, :k]), w[::-1, 1::2]:
            if view.astype("f8").any():
                assert_product(view, view.astype("f8"), device)


@pytest.mark.parametrize("dtype", [dtype.name for dtype in COMPUTING if dtype.itemsize == 1])
def test_every_code_of_a_byte(dtype, shape):
    codes = every_value(dtype)
    for columns in 1, 32:
        w = np.repeat(codes[:, None], columns, axis=1)
        expected = codes.astype(F32) * columns + 0
        assert_same(lp.linear(np.ones(columns, F32), w), expected)
        if dtype in FORMATS:
            q = lp.Quantized.from_codes(w, dtype, 1.0)
            assert_same(lp.linear(np.ones(columns, F32), q), expected)


def test_work_group_limits(gpu_group):
    w, values = ggml_weights("q4_k", (37, 1280))
    assert_product(w, values)
    x = normal((3, 1280))
    with overridden(max_work_group=32):
        expected = lp.linear(x, w)
    assert_same(lp.linear(x, w), expected)


@pytest.mark.parametrize("x_type", ref.VALUE_TYPES)
def test_types_and_bias_are_rounded_once(x_type, device):
    w = normal((21, 100), "f2")
    x = normal((2, 3, 100), x_type)
    for weights in w, np.asfortranarray(w):
        sums = lp.linear(x, weights, dtype="float32", device=device)
        assert nmse(sums, x.astype("f8") @ w.T.astype("f8")) < 1e-12
        assert_same(lp.linear(x, weights, device=device), sums.astype(x_type))
        for dtype in ref.VALUE_TYPES:
            for bias in normal(42, dtype)[::2], normal((3, 1), dtype), normal((2, 3, 21), dtype):
                y = lp.linear(x, weights, bias, dtype=dtype, device=device)
                assert_same(y, (sums + bias.astype(F32)).astype(dtype))


@pytest.mark.parametrize("make", [np.array, dpnp.asarray, lp.asarray])
def test_kinds_strides_and_out(make, shape):
    host, q = normal((4, 3, 128)), lp.quantize(normal((128, 64)), "q8_0")
    for view in lambda x: x[..., :64], lambda x: x[::-1, :, ::2], lambda x: x[:, 1:, 64:]:
        expected = lp.linear(view(host).copy(), q)
        y = lp.linear(view(make(host)), q)
        assert type(y) is type(make(host))
        assert_same(lp.asnumpy(y), expected)
        room = make(np.full((4, 4, 258), 7, F32))
        for out in room[:, : y.shape[1], 1:129], room[:, : y.shape[1], 2::2]:
            assert lp.linear(view(make(host)), q, out=out) is out
            assert_same(lp.asnumpy(out), expected)
        assert (lp.asnumpy(room)[..., 0] == 7).all() and (lp.asnumpy(room)[:, 3] == 7).all()


@pytest.mark.parametrize("make", [np.array, dpnp.asarray])
def test_out_may_be_x_or_the_bias(make, device):
    host, w = normal((3, 600)), normal((600, 600), "f2")
    x = lp.asarray(host, device=device).to_dpnp() if make is dpnp.asarray else host.copy()
    expected = lp.linear(host, w, host, device=device)
    assert_same(lp.asnumpy(lp.linear(x, w, x, out=x, device=device)), expected)
    with pytest.raises(lp.LowpValueError, match="out overlaps x"):
        lp.linear(x[:2], w, out=x[1:], device=device)


def test_empty(shape):
    for w in lp.quantize(normal((5, 32)), "q4_0"), normal((5, 32)):
        assert lp.linear(normal((0, 2, 32)), w).shape == (0, 2, 5)
        assert lp.linear(normal((2, 32)), w[:0]).shape == (2, 0)
    for w in lp.quantize(normal((3, 0)), "int8"), normal((3, 0)):
        assert lp.linear(normal((2, 0)), w, F32([1, 2, 3])).tolist() == [[1, 2, 3]] * 2


def test_sums_are_not_kept_in_half(device):
    w = lp.quantize(np.repeat(F32([[1, -1]]), 128, axis=1), "q4_0", device=device)
    assert lp.linear(np.array([1024] * 255 + [1000], "f2"), w).tolist() == [24]


def test_an_odd_count_of_rows(device):
    w = lp.quantize(np.repeat(np.arange(17, dtype=F32)[:, None], 32, 1), "q4_0", device=device)
    room = np.full(17 + 64, -1, F32)
    lp.linear(np.ones(32, F32), w, out=room[32:-32])
    assert room.tolist() == [-1] * 32 + [32 * r for r in range(17)] + [-1] * 32


@pytest.mark.parametrize("name", ["q4_0", "q4_k", "q8_0", "int4:32", "nvfp4"])
def test_activations_over_the_whole_range(name, shape):
    for x_size, w_size in (3e38, 1e-3), (1e25, 1), (1e-25, 1), (1e-38, 100), (1e-41, 6e4):
        w = lp.quantize(np.clip(normal((8, 512)), -3, 3) * F32(w_size / 3), name)
        x = (np.random.default_rng(0).uniform(-1, 1, (2, 512)) * x_size).astype(F32)
        assert nmse(lp.linear(x, w), x.astype("f8") @ lp.dequantize(w).T.astype("f8")) < 1e-8


@pytest.mark.parametrize("name", ["q4_0", "q4_k", "int8"])
def test_a_row_of_zeros_gives_zeros(name, shape):
    x = normal((3, 512)) * F32([[1], [0], [1]])
    assert not lp.linear(x, lp.quantize(normal((20, 512)), name))[1].any()


@pytest.mark.parametrize("name", ["q4_0", "q6_k", "int8"])
def test_huge_activations_do_not_drown_those_256_columns_away(name, shape):
    values, x = normal((8, 512)), normal(512) * F32(1e-30)
    values[:, :256], x[:256] = 0, 1e30
    w = lp.quantize(values, name)
    assert nmse(lp.linear(x, w), x[256:] @ lp.dequantize(w)[:, 256:].T.astype("f8")) < 1e-8


@pytest.mark.parametrize("name", ["q4_k", "iq4_nl", "mxfp4", "float8_e4m3fn:32", "int8:7"])
def test_nan_and_infinity_spoil_only_their_own_outputs(name, shape):
    values, x = normal((6, 512)), normal((5, 512))
    clean = lp.linear(x, lp.quantize(values, name))
    values[2, 300], x[1, 5], x[3, 511] = np.nan, np.nan, np.inf
    w = lp.quantize(values, name, check=False)
    y, spoiled = lp.linear(x, w), np.zeros((5, 6), bool)
    spoiled[:, 2] = spoiled[[1, 3]] = True
    assert_same(y[~spoiled], clean[~spoiled])
    assert np.isnan(y[:, 2]).all() and np.isnan(y[1]).all()
    with np.errstate(invalid="ignore"):
        assert_same(y[3], lp.dequantize(w)[:, 511] * F32(np.inf) + y[0] * 0)


@pytest.mark.parametrize("weights", ["q5_k", "int4", "bfloat16", "transposed"])
def test_large_batches_of_a_gpu_go_to_onemkl_in_tiles(weights, replan, by_onemkl, in_gpu_shape):
    replan(onemkl, "TILE_ELEMENTS", 1 << 17)
    if weights in FORMATS:
        w, values = (ggml_weights if weights in GGML else scaled_weights)(weights, (301, 512))
    else:
        w = normal((301, 512), BF16) if weights == "bfloat16" else normal((512, 301), "f2").T
        values = w.astype("f8")
    x, bias = normal((2, 300, 512), "f2").astype(F32), normal(301, BF16)
    exact = x.astype("f8") @ values.T + bias.astype("f8")
    assert nmse(lp.linear(x, w, bias, dtype="float32"), exact) < 1e-12
    assert (
        len(by_onemkl) > 2 and max(max(n * k, k * m, n * m) for n, k, m, _ in by_onemkl) <= 1 << 17
    )
    assert np.median(ulp_errors(lp.linear(x, w, bias, dtype=BF16), exact)) < 0.26


def test_invariant_keeps_any_batch_on_gemv(by_onemkl, replan, shape):
    w, x = ggml_weights("iq4_xs", (128, 256))[0], normal((601, 256))
    alone = np.array([lp.linear(row, w) for row in x[::50]])
    assert_same(lp.linear(x, w, invariant=True)[::50], alone)
    with overridden(deterministic=True):
        assert_same(lp.linear(x, w)[::50], alone)
    replan(launch, "LAUNCH_RESULTS", 5000)
    assert_same(lp.linear(x, w, invariant=True)[::50], alone)
    assert not by_onemkl


@pytest.mark.parametrize("name", ["q4_0", "q6_k", "int4:64", "int8", "bfloat16", "mxfp8_e4m3"])
def test_each_batch_of_up_to_eight_rows_has_the_same_bits(name, device):
    values, x = normal((70, 2304)), normal((8, 2304), seed=1)
    w = values.astype(name) if name == "bfloat16" else lp.quantize(values, name, device=device)
    alone = np.array([lp.linear(row, w, device=device) for row in x])
    for rows in range(2, 9):
        assert_same(lp.linear(x[:rows], w, device=device), alone[:rows])


@pytest.mark.parametrize("name", ["q4_k", "int4:32", "nvfp4"])
def test_a_call_allocates_only_its_result_and_does_not_wait(name, monkeypatch):
    w, x = lp.quantize(dpnp.ones((64, 256), dtype="f4"), name), dpnp.ones((8, 256), dtype="f2")
    sizes, allocate = [], Context.allocate
    monkeypatch.setattr(Context, "allocate", lambda *a: sizes.append(a[1]) or allocate(*a))
    monkeypatch.setattr(Context, "wait", lambda _: pytest.fail("the call waited"))
    assert sizes == [lp.linear(x, w).nbytes]


def test_fp16_policy(pocl):
    x, half = normal((2, 32)), normal((2, 32), "f2")
    with overridden(fp16="native"):
        assert lp.linear(x, lp.quantize(x, "q8_0", device=pocl)).shape == (2, 2)
        for call in (
            lambda: lp.linear(half, x, device=pocl),
            lambda: lp.linear(x, half, device=pocl),
            lambda: lp.linear(x, x, half[0, :2], device=pocl),
            lambda: lp.linear(x, x, dtype="float16", device=pocl),
            lambda: lp.matmul(x, half.T, device=pocl),
            lambda: lp.get_rows(half, [0], device=pocl),
        ):
            with pytest.raises(lp.UnsupportedError):
                call()


X = normal((2, 32))
ERRORS = {
    r"x has shape \(2, 31\) and w has shape \(2, 32\)": lambda: lp.linear(X[:, 1:], X),
    r"x has shape \(\) and": lambda: lp.linear(F32(1), lp.quantize(X, "q4_0")),
    r"bias has shape \(3,\), but w has shape \(2, 32\)": lambda: lp.linear(X, X, X[0, :3]),
    r"\(1, 2, 32\); w\[i\] is": lambda: lp.linear(X, lp.quantize(X[None], "q4_0")),
    "x must be float32, float16 or bfloat16, not float64": lambda: lp.linear(X.astype("f8"), X),
    "w: ops take float32": lambda: lp.linear(X, X.astype("i1")),
    "bias must be": lambda: lp.linear(X, X, [1, 2]),
    "dtype must be": lambda: lp.linear(X, X, dtype="int8"),
    "out has shape": lambda: lp.linear(X, X, out=X.copy()),
    r"x: .*lp\.dequantize": lambda: lp.linear(lp.quantize(X, "int8"), X),
    "multiply it in parts": lambda: lp.linear(X[0, :1], np.broadcast_to(X[0, 0], (1 << 27, 1))),
}


@pytest.mark.parametrize("message", ERRORS)
def test_bad_arguments(message):
    with pytest.raises(lp.LowpError, match=message):
        ERRORS[message]()


@pytest.mark.parametrize(
    ("name", "scale", "code"),
    [("float8_e4m3fn", 2.0**125, 0.5), ("float8_e5m2fnuz", 3 * 2.0**-149, 2.0**14)],
)
def test_float8_scales_at_the_ends_of_the_range(name, scale, code):
    codes = np.zeros((1, 32), name)
    codes[0, 3] = code
    w = lp.Quantized.from_codes(codes, name, np.float32([scale]), axis=0)
    assert lp.linear(np.ones(32, "f4"), w).tolist() == [scale * code]


@pytest.mark.parametrize("name", ["uint4", "int8"])
def test_groups_of_every_length_find_their_scales(name):
    """A CPU spreads the scales of 16 sub-blocks at a time, from anywhere in a group."""
    for length in range(16, 41 * 16, 16):
        options = {"axis": 1, "block_size": length, "symmetric": name == "int8"}
        assert_product(*scaled_weights(name, (3, 2400), **options))
