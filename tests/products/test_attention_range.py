"""Attention with scores, masks and values of any size."""

import numpy as np
import pytest
from attention_extremes import LARGEST, SCORES, extreme_scores, huge_values, other_options
from product_cases import normal
from toolkit import assert_same

import lowp_sycl as lp
from lowp_sycl.check import row_references as exact

#: Queries and keys: one tile, several tiles, and split-KV.
SIZES = (1, 4), (7, 300), (1, 1100), (7, 1100)


def assert_each_row_close(actual, wanted):
    errors = np.square(actual - wanted).sum(axis=-1)
    assert (errors <= 1e-10 * np.square(wanted).sum(axis=-1) + 1e-70).all()


@pytest.mark.parametrize("scale", [1.0, 0.3, -0.3, 1e30])
def test_the_weights_are_those_of_softmax(scale, device):
    q, k = np.full((1, 1, 1), 1e10, "f4"), np.full((1, 4, 1), 1e10, "f4")
    options = {"scale": scale, "mask": np.arange(4, dtype="f4"), "device": device}
    found = lp.attention(q, k, np.eye(4, dtype="f4")[None], **options)
    assert_each_row_close(found, np.exp(np.arange(4)) / np.exp(np.arange(4)).sum())
    assert_each_row_close(found, lp.softmax(np.full(4, 1e20, "f4"), **options))


@pytest.mark.parametrize("name", SCORES)
def test_large_scores_and_masks_are_not_rounded(name, device):
    for queries, keys in SIZES:
        q, k, v, options = extreme_scores(name, "f4", queries, keys)
        for more in other_options(keys):
            found = lp.attention(q, k, v, device=device, **options, **more)
            assert_each_row_close(found, exact.attention(q, k, v, **options, **more))


@pytest.mark.parametrize("size", [1e36, -LARGEST])
def test_huge_values_do_not_overflow(size, device):
    for queries, keys in SIZES:
        q, k, v = huge_values(size, "f4", queries, keys)
        for options in other_options(keys):
            found = lp.attention(q, k, v, device=device, **options)
            np.testing.assert_allclose(found, exact.attention(q, k, v, **options), rtol=1e-5)
        # Rounding must not take the mean of the largest floats past them.
        v[:] = size
        np.testing.assert_allclose(lp.attention(q, k, v, device=device), v[0, 0, 0], rtol=1e-5)


def test_huge_values_in_one_of_the_tasks_that_share_a_row(gpu_group):
    q, k, v = huge_values(1e38, "f4", 1, 1100, columns=640)
    np.testing.assert_allclose(lp.attention(q, k, v), exact.attention(q, k, v), rtol=1e-5)


@pytest.mark.parametrize("name", ["q8_0", "int8:32", "float8_e4m3fn"])
def test_quantized_caches(name, shape):
    q, k, v = huge_values(1 if name == "q8_0" else 1e38, "f4", 3, 1100)
    k, v, mask = lp.quantize(k, name), lp.quantize(v, name), np.float32(-1e4)
    wanted = exact.attention(q, lp.dequantize(k), lp.dequantize(v))
    assert_each_row_close(lp.attention(q, k, v, mask=mask), wanted)


def test_a_fallback_leaves_the_other_rows_their_bits(shape):
    q, k, v = (normal((1, n, 32), seed=k) for k, n in enumerate([7, 700, 700]))
    v *= np.float32(1e-36)
    mask = np.zeros((7, 700), "f4")
    mask[:, :9] = -np.inf
    usual = lp.attention(q, k, v, mask=mask)
    mask[0], mask[1, :9], v[0, :9] = -1e9, 20, LARGEST
    found = lp.attention(q, k, v, mask=mask)
    assert_each_row_close(found[:, :2], exact.attention(q, k, v, mask=mask)[:, :2])
    assert_same(found[:, 2:], usual[:, 2:])


@pytest.mark.parametrize("added", [0, -1e9])
@pytest.mark.parametrize("keys", [300, 1100])
def test_what_is_not_finite_stays_so(added, keys, shape):
    q, k, v = np.ones((1, 1, 2), "f4"), normal((1, keys, 2)), normal((1, keys, 2), seed=1)
    mask = np.float32(added)
    wanted = exact.attention(q, k[:, 200:], v[:, 200:])
    k[0, :200, 0] = -np.inf
    assert_each_row_close(lp.attention(q, k, v, mask=mask), wanted)
    v[0, -1, 0] = np.inf
    found = lp.attention(q, k, v, mask=mask)
    assert found[0, 0, 0] == np.inf
    assert_each_row_close(found[..., 1:], wanted[..., 1:])
    for product in np.inf, np.nan:
        k[0, 250, 0] = product
        assert np.isnan(lp.attention(q, k, v, mask=mask)).all()
