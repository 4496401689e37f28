"""Products in which an axis has one element, so that strides no longer tell rows from columns."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import lowp_sycl as lp
from lowp_sycl.products import onemkl
from lowp_sycl.runtime.context import overridden

RANDOM = np.random.default_rng(0)
#: How a matrix, or each of a batch, may lie in memory.
LAYOUTS = (
    lambda x: x,
    lambda x: x.swapaxes(-1, -2).copy().swapaxes(-1, -2),
    lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    lambda x: x[..., ::-1, :].copy()[..., ::-1, :],
)


def integers(shape, dtype):
    """Every variant multiplies these exactly."""
    return RANDOM.integers(-9, 10, shape).astype(dtype)


def test_a_large_outer_product(in_gpu_shape, by_onemkl):
    a, b = integers((4096, 1), "f4"), integers((4096, 1), "f4")
    assert np.array_equal(lp.linear(a, b), a * b.T)
    assert np.array_equal(lp.matmul(a, b.T), a * b.T)
    assert by_onemkl


@pytest.mark.parametrize(
    ("launch_shape", "variant", "dtype"),
    [
        ("cpu", "gemv", "f4"),
        ("cpu", "tiles", "f4"),
        ("gpu", "gemv", "f4"),
        ("gpu", "onemkl_float32", "f4"),
        ("gpu", "onemkl_float16", "f2"),
        ("gpu", "onemkl_float16", ml_dtypes.bfloat16),
    ],
)
def test_every_variant_and_layout(launch_shape, variant, dtype, replan):
    # Some tiles then have a single row of x or of the weights.
    replan(onemkl, "TILE_ELEMENTS", 20)
    with overridden(launch_shape=launch_shape, variant=variant):
        for n, k, m in itertools.product((1, 3), (1, 10), (1, 3, 7)):
            a, b, bias = integers((2, n, k), dtype), integers((2, k, m), dtype), integers(m, "f4")
            wanted = a.astype("f4") @ b.astype("f4")
            for of_a, of_b in zip(LAYOUTS * 2, LAYOUTS + LAYOUTS[1:] + LAYOUTS[:1], strict=True):
                out = of_a(np.zeros_like(wanted))
                assert np.array_equal(lp.matmul(of_a(a), of_b(b), dtype="f4", out=out), wanted)
                found = lp.linear(of_a(a)[0], of_b(b)[0].T, bias, dtype="f4")
                assert np.array_equal(found, wanted[0] + bias)


@pytest.mark.parametrize("variant", ["onemkl_float32", "onemkl_float16"])
def test_quantized_weights_and_operands_that_onemkl_reads_in_place(variant, in_gpu_shape):
    dtype = variant.removeprefix("onemkl_")
    for n, k, m in itertools.product((1, 3), (1, 10), (1, 3, 7)):
        x, w = integers((n, k), dtype), integers((m, k), dtype)
        quantized = lp.quantize(w, "int8", scale=1.0)
        for given in lp.asarray(w), lp.asarray(w.T.copy()).T, quantized:
            with overridden(variant=variant):
                assert np.array_equal(lp.asnumpy(lp.linear(lp.asarray(x), given)), x @ w.T)
