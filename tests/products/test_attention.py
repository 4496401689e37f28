"""lp.attention. The runner's cases cover the formats and sizes."""

import numpy as np
import pytest
import torch
from row_checks import normal
from toolkit import assert_same

import lowp_sycl as lp
from lowp_sycl.check import row_references as exact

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
    ],
)
def test_wrong_calls(call, message):
    with pytest.raises(lp.LowpError, match=message):
        call()
