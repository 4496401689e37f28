"""What only the GPU shape's products have: sections, shifted words and float16 tiles."""

import ml_dtypes
import numpy as np
import pytest
from product_cases import GGML, assert_product, ggml_weights, nmse, normal, scaled_weights
from toolkit import assert_same

import lowp_sycl as lp
from lowp_sycl.products import launch, onemkl
from lowp_sycl.runtime.context import Context, overridden

F32, BF16 = np.float32, ml_dtypes.bfloat16


@pytest.fixture(autouse=True)
def gpu_shape():
    with overridden(launch_shape="gpu"):
        yield


@pytest.fixture
def launches(monkeypatch):
    """The name and the items of each launch."""
    seen, submit = [], Context.submit

    def spy(context, launches, *rest):
        seen.extend((launch.kernel.name, launch.items) for launch in launches)
        return submit(context, launches, *rest)

    monkeypatch.setattr(Context, "submit", spy)
    return seen


@pytest.mark.parametrize("name", GGML)
def test_blocks_at_any_address(name):
    for skew in 1, 2, 3:
        assert_product(*ggml_weights(name, (3, 768), skew=skew))


@pytest.mark.parametrize("name", ["q4_k", "q8_0", "int4", "float16", "by columns"])
def test_a_few_long_rows_fill_a_card(name, launches):
    size = 16, 1 << 18
    if name in GGML:
        w, values = ggml_weights(name, size)
    elif name == "int4":
        w, values = scaled_weights(name, size, axis=1, block_size=128)
    else:
        w = np.array(normal(size, "f2"), order="C" if name == "float16" else "F")
        values = w.astype("f8")
    x, bias = normal((2, size[1]), seed=1), normal(16) * 1000
    launches.clear()
    y = lp.linear(x[0], w, bias)
    (items,) = (count for kernel, count in launches if kernel.startswith("linear"))
    assert items >= launch.FULL_CARD // 4
    assert nmse(y, values @ x[0] + bias) < 1e-10
    assert_same(lp.linear(x, w, bias)[0], y)


@pytest.mark.parametrize("name", ["q4_k", "int4:32", "float16"])
def test_activations_of_16_bits_are_read_exactly(name):
    w = normal((9, 512), name) if name == "float16" else lp.quantize(normal((9, 512)), name)
    for dtype in "float16", ml_dtypes.bfloat16:
        x = normal((3, 513), dtype, seed=1)[:, 1:]
        assert_same(lp.linear(x, w, dtype="float32"), lp.linear(x.astype(F32), w))


def rounded_to_half(values):
    """As PyTorch would round them, but under each row's own power of two, so that all fit."""
    shift = np.frexp(np.abs(values).max(axis=1, keepdims=True))[1] - 15
    return np.ldexp(np.ldexp(values, -shift).astype("f2").astype("f8"), shift)


@pytest.mark.parametrize("name", ["q4_k", "int4:32", "nvfp4", "float16", "float8_e4m3fn"])
def test_float16_batches_go_to_float16_tiles(name, by_onemkl, replan):
    replan(onemkl, "TILE_ELEMENTS", 1 << 17)
    if name.startswith("float"):
        w = np.asfortranarray(normal((301, 512), name))
        values = w.astype("f8")
    else:
        w = lp.quantize(normal((301, 512)), name)
        values = lp.dequantize(w).astype("f8")
    x, bias = normal((300, 512), "f2", seed=1), normal(301)
    y = lp.linear(x, w, bias, dtype="float32")
    assert len(by_onemkl) > 2 and {dtype for *_, dtype in by_onemkl} == {np.dtype("f2")}
    assert nmse(y, x.astype("f8") @ rounded_to_half(values).T + bias) < 1e-12


def test_weights_past_the_range_of_float16_still_fit_a_tile(by_onemkl):
    sizes = np.logspace(-30, 30, 256, dtype=F32)[:, None]
    w, x = lp.quantize(normal((256, 256)) * sizes, "int8", axis=0), normal((256, 256), "f2", seed=1)
    exact = x.astype("f8") @ rounded_to_half(lp.dequantize(w).astype("f8")).T
    assert nmse(lp.linear(x, w, dtype="float32") / sizes.T, exact / sizes.T) < 1e-12
    assert [dtype for *_, dtype in by_onemkl] == ["f2"]


def test_sums_of_float16_tiles_are_float32(by_onemkl):
    x = np.full((256, 256), 60000, "f2")
    y = lp.linear(x, x, dtype="float32")
    assert by_onemkl and np.allclose(y, 256 * 60000.0**2, rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", ["q4_k", "int4:32", "float16", "float8_e4m3fn"])
def test_bfloat16_batches_go_to_float16_tiles_whatever_their_size(name, by_onemkl, replan):
    replan(onemkl, "TILE_ELEMENTS", 1 << 17)
    w = (
        normal((301, 512), name)
        if name.startswith("float")
        else lp.quantize(normal((301, 512)), name)
    )
    values = (w if name.startswith("float") else lp.dequantize(w)).astype("f8")
    sizes = np.logspace(-35, 35, 300)[:, None]
    x = (normal((300, 512), seed=1) * sizes).astype(BF16)
    y = lp.linear(x, w, dtype="float32")
    assert len(by_onemkl) > 2 and {dtype for *_, dtype in by_onemkl} == {np.dtype("f2")}
    assert nmse(y / sizes, x.astype("f8") @ rounded_to_half(values).T / sizes) < 1e-12


@pytest.mark.parametrize("x_type", ["float16", BF16])
@pytest.mark.parametrize("order", "CF")
def test_bfloat16_weights_are_not_rounded_in_float16_tiles(x_type, order, by_onemkl):
    sizes = np.logspace(-30, 30, 256)
    w = (normal((256, 256)) * sizes[:, None]).astype(BF16, order=order)
    x, bias = normal((256, 256), x_type, seed=1), (normal(256) * sizes).astype(F32)
    exact = x.astype("f8") @ w.T.astype("f8") + bias
    assert nmse(lp.linear(x, w, bias, dtype="float32") / sizes, exact / sizes) < 1e-12
    assert [dtype for *_, dtype in by_onemkl] == ["f2"]


@pytest.mark.parametrize("outlier", [1e6, 1e11, 1e30])
def test_outliers_do_not_drown_the_rest_of_a_bfloat16_tile(outlier, by_onemkl):
    x, w = normal((256, 256), BF16), normal((256, 256), BF16, seed=1)
    # Each outlier meets zeros on the other side.
    x[::9, 3], w[:, 3] = outlier, 0
    w[::7, 5], x[:, 5] = outlier, 0
    exact = x.astype("f8") @ w.T.astype("f8")
    for y, wanted in zip(lp.linear(x, w, dtype="float32"), exact, strict=True):
        assert nmse(y, wanted) < 1e-9
    assert [dtype for *_, dtype in by_onemkl] == ["f2"]


def test_nan_and_infinity_in_a_bfloat16_tile(by_onemkl):
    x, w = normal((256, 256), BF16), normal((256, 256), BF16, seed=1)
    x[1, 1], x[2, 2], w[3, 2] = np.nan, np.inf, 1e-30
    y = lp.linear(x, w, dtype="float32")
    assert by_onemkl and np.isnan(y[1]).all() and np.isfinite(np.delete(y, [1, 2], 0)).all()
    assert_same(y[2], w[:, 2].astype(F32) * F32(np.inf))


@pytest.mark.parametrize(("x_type", "w_type"), [("float32", "float16"), ("float16", "float32")])
def test_other_types_keep_float32_tiles(x_type, w_type, by_onemkl):
    x, w = normal((256, 256), x_type), normal((256, 256), w_type, seed=1)
    assert nmse(lp.linear(x, w, dtype="float32"), x.astype("f8") @ w.T.astype("f8")) < 1e-12
    assert [dtype for *_, dtype in by_onemkl] == [F32]
