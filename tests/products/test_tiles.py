"""The CPU's register-tiled products, against float64."""

import numpy as np
import pytest
from product_cases import GGML, SCALED, ggml_weights, nmse, normal, scaled_weights
from toolkit import assert_same

import lowp_sycl as lp
from lowp_sycl.dtypes.formats import COMPUTING
from lowp_sycl.products import launch
from lowp_sycl.quant.formats import FORMATS
from lowp_sycl.runtime.context import overridden

#: Those that round the activations, in each of their kernels' ways.
ROUNDING = ["q8_0", "q4_0", "q4_1", "q4_k", "q6_k", "iq4_nl", "int8:32", "uint4:128", "nvfp4"]


@pytest.fixture(autouse=True)
def _only_tiles():
    with overridden(launch_shape="cpu", variant="tiles"):
        yield


def exact(x, w):
    return x.astype("f8") @ lp.dequantize(w).T.astype("f8")


def assert_each_row_is_right(y, wanted):
    for row, right in zip(y, wanted, strict=True):
        assert nmse(row, right) <= 1e-8


def assert_tiled(w, values, device=None):
    """Nine rows of x take a tile of each height. Those for AVX2 must give the same bits."""
    x = np.random.default_rng(2).uniform(-1, 1, (9, values.shape[1])).astype("f4")
    y = lp.linear(x, w, device=device)
    assert nmse(y, x @ values.T) <= 1e-8
    with overridden(max_vector_bits=256):
        assert_same(lp.linear(x, w, device=device), y)


@pytest.mark.parametrize("name", GGML)
def test_ggml_formats(name):
    size = FORMATS[name].block_size
    # One block, and more than a slab of steps with a short last stretch.
    for m, k in (3, size), (64 + 17, 1280 + size):
        assert_tiled(*ggml_weights(name, (m, k)))


@pytest.mark.parametrize(("name", "options"), SCALED)
def test_scaled_formats(name, options):
    for size in (17, 32), (3, 1), (9, 77), (64 + 19, 1024 + 288):
        assert_tiled(*scaled_weights(name, size, **options))


@pytest.mark.parametrize("dtype", [dtype.name for dtype in COMPUTING])
def test_float_weights_of_any_strides(dtype):
    for m, k in (1, 1), (35, 77), (300, 5), (70, 300):
        w = normal((m, 2 * k + 1), dtype)
        for view in w[:, 1 : k + 1], np.asfortranarray(w[:, :k]), w[::-1, 1::2]:
            if view.astype("f8").any():
                assert_tiled(view, view.astype("f8"))


def test_a_device_without_fp16(pocl):
    assert_tiled(*ggml_weights("q4_k", (70, 512), pocl), pocl)
    assert_tiled(*scaled_weights("float8_e4m3fn", (70, 96), pocl, axis=0), pocl)
    w = normal((70, 150), "f2")
    assert_tiled(w, w.astype("f8"), pocl)


@pytest.mark.parametrize("name", ["q4_k", "bfloat16"])
def test_every_count_of_rows_with_a_bias_and_guards(name, replan):
    replan(launch, "LAUNCH_RESULTS", 70 * 400)
    values = normal((70, 256))
    w = lp.quantize(values, name) if name in FORMATS else values.astype(name)
    values = lp.dequantize(w) if name in FORMATS else w
    for n in *range(1, 14), 192, 193, 601:
        x, bias, room = normal((n, 256), "f2"), normal((n, 70)), np.full((n + 2, 100), 7, "f4")
        y = lp.linear(x, w, bias, dtype="float32", out=room[1:-1, 15:85])
        assert_each_row_is_right(y, x.astype("f8") @ values.astype("f8").T + bias)
        y[...] = 7
        assert (room == 7).all()


@pytest.mark.parametrize("name", ROUNDING)
@pytest.mark.parametrize(("weight", "outlier"), [(0.02, 1000), (0, 30), (0, 3e6), (1e-4, -7e5)])
def test_outliers_that_meet_small_weights(name, weight, outlier):
    values, x = normal((80, 1024)), normal((20, 1024), seed=1)
    values[:, 7::256] *= weight
    x[1::3, 7::256] = outlier
    w = lp.quantize(values, name)
    assert_each_row_is_right(lp.linear(x, w), exact(x, w))


@pytest.mark.parametrize("name", ["q4_0", "q4_k", "int4:32", "nvfp4"])
def test_activations_over_the_whole_range(name):
    sizes = (3e38, 1e-3), (1e25, 1), (1e17, 1), (1e-13, 1), (1e-25, 1), (1e-38, 100), (1e-41, 6e4)
    for x_size, w_size in sizes:
        w = lp.quantize(np.clip(normal((16, 512)), -3, 3) * np.float32(w_size / 3), name)
        x = (np.random.default_rng(0).uniform(-1, 1, (9, 512)) * x_size).astype("f4")
        assert nmse(lp.linear(x, w), exact(x, w)) < 1e-8


@pytest.mark.parametrize("name", ["q4_k", "iq4_nl", "mxfp4", "float8_e4m3fn:32"])
def test_zeros_nan_and_infinity_stay_in_their_own_outputs(name):
    values, x = normal((70, 512)), normal((10, 512))
    values[2, 300], x[0], x[1, 5], x[3, 511] = np.nan, 0, np.nan, np.inf
    w = lp.quantize(values, name, check=False)
    with np.errstate(invalid="ignore"):
        y, wanted = lp.linear(x, w), exact(x, w)
    is_finite = np.isfinite(wanted)
    assert_same(y[~is_finite], wanted[~is_finite].astype("f4"))
    assert nmse(y[is_finite], wanted[is_finite]) <= 1e-8
    assert not np.delete(y[0], 2).any()


@pytest.mark.parametrize("name", ["q4_0", "int4:32", "float8_e4m3fn:32", "float16", "by columns"])
def test_experts(name):
    values = normal((5, 70, 96))
    if name.startswith(("float16", "by")):
        w = values = values.astype("f2", order="F" if name == "by columns" else "C")
    else:
        values = lp.dequantize(w := lp.quantize(values, name))
    # One expert has more rows than a task takes, and one has none.
    chosen = np.random.default_rng(0).choice(5, (150, 3), p=[0.6, 0.2, 0, 0.19, 0.01])
    x, bias = normal((150, 3, 96)), normal((150, 3, 70), seed=1)
    x[7, :, 5] = 1e30
    for given in x, x[:, 0]:
        rows = np.broadcast_to(given.reshape(150, -1, 96), x.shape).astype("f8")
        wanted = np.einsum("tuk,tumk->tum", rows, values[chosen].astype("f8")) + bias
        found = lp.linear(given, w, bias, experts=chosen)
        assert_each_row_is_right(found.reshape(-1, 70), wanted.reshape(-1, 70))
    chosen[-1, 1] = 5
    with pytest.raises(lp.LowpIndexError, match=r"experts\[149, 1\] is 5"):
        lp.linear(x, w, experts=lp.asarray(chosen))


def test_batches_of_matrices():
    a, b = normal((2, 3, 20, 140)), normal((2, 3, 140, 33), "f2")
    for second in b, b.swapaxes(2, 3).copy().swapaxes(2, 3), b[:, :1]:
        assert nmse(lp.matmul(a, second), a.astype("f8") @ second.astype("f8")) < 1e-12
