"""lp.top_k and lp.argmax. The runner's cases cover a router's and a vocabulary's shapes."""

import numpy as np
import pytest
import torch
from row_checks import TYPES, normal

import lowp_sycl as lp
from lowp_sycl.check import row_references as exact
from lowp_sycl.ops import top_k
from lowp_sycl.ops.plan import Plan

X = normal((3, 4, 50), "f4")


def assert_top(found, x, k):
    values, indices = map(lp.asnumpy, found)
    wanted = exact.top_k(x, k)
    np.testing.assert_array_equal(indices, wanted, strict=True)
    assert values.dtype == x.dtype
    assert values.tobytes() == np.take_along_axis(x, wanted, -1).tobytes()


def rows(random, count, length, dtype):
    """Random bits, few distinct values, sorted either way, all negative, and all equal."""
    bits = random.integers(256, size=(count, length * dtype.itemsize), dtype="u1").view(dtype)
    few = random.choice([-np.inf, -1, -0.0, 0.0], (count, length))
    plain = random.standard_normal((count, length))
    others = few, np.sort(plain), -np.sort(plain), -np.abs(plain), np.full_like(plain, -np.inf)
    return np.concatenate([bits, *(x.astype(dtype) for x in others)])


def test_the_reference_is_pytorchs_stable_sort_and_numpys_argmax():
    x = rows(np.random.default_rng(0), 5, 700, np.dtype("f4"))
    order = torch.from_numpy(x).sort(descending=True, stable=True).indices.numpy()
    np.testing.assert_array_equal(exact.top_k(x, 700), order)
    np.testing.assert_array_equal(exact.top_k(x, 1)[:, 0], x.argmax(-1))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_any_length_and_k(dtype, device):
    random = np.random.default_rng(1)
    for length in 1, 2, 15, 16, 17, 128, 129, 300, 1025, 2048, 2049, 4200:
        x = rows(random, 1, length, dtype)
        for k in {1, 2, 16, 17, int(random.integers(length)), length} & {*range(length + 1)}:
            assert_top(lp.top_k(x, k, device=device), x, k)
        np.testing.assert_array_equal(lp.argmax(x, device=device), exact.top_k(x, 1)[:, 0])


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_a_nan_of_either_sign_is_the_largest_wherever_it_is(dtype, device):
    for sign in 1, -1:
        x = normal((300, 300), dtype)
        x[:, 0] = np.inf
        np.fill_diagonal(x, np.copysign(np.nan, sign))
        assert lp.argmax(x, device=device).tolist() == [*range(300)]


def test_any_work_group_limit(gpu_group):
    for length, k in (8, 2), (64, 8), (200, 200), (5000, 70):
        x = normal((37, length), "f4")
        assert_top(lp.top_k(x, k), x, k)


def test_launches_are_bounded(device, replan):
    counts, launch = [], Plan.launch

    def counted(plan, stem, items, /, **arguments):
        if stem.startswith("top_k"):
            counts.append(arguments["count"] << arguments.get("part_bits", 0))
        launch(plan, stem, items, **arguments)

    replan(Plan, "launch", counted)
    replan(top_k, "LAUNCH_ENTRIES", 1024)
    replan(top_k, "PART_BITS", {"cpu": 6, "gpu": 9})
    for shape, k in ((2, 9001), 3), ((2, 9001), 600), ((1, 9001), 9001), ((7, 30, 32), 4):
        x = normal(shape, "f2")
        assert_top(lp.top_k(x, k, device=device), x, k)
    assert max(counts) <= 1024


def test_any_strides_and_empty_results(device):
    for x in X[::-1, :, ::-2], X.T, X[:, 1:3], X[1, 1], np.broadcast_to(X[0, 0], X.shape), X[:0]:
        assert_top(lp.top_k(x, 3, device=device), x, 3)
        assert_top(lp.top_k(x, 0, device=device), x, 0)
        np.testing.assert_array_equal(lp.argmax(x, device=device), x.argmax(-1))
    assert_top(lp.top_k(X[..., :0], 0, device=device), X[..., :0], 0)
    out = np.zeros((5, 4, 3), "f4").T, np.zeros((3, 4, 10), "i4")[..., ::2]
    found = lp.top_k(X, 5, out=out, device=device)
    assert found[0] is out[0] and found[1] is out[1]
    assert_top(out, X, 5)
    first = out[1][..., 1]
    assert lp.argmax(X, out=first, device=device) is first
    np.testing.assert_array_equal(first, X.argmax(-1))


@pytest.mark.parametrize(
    "kind", [np.asarray, lp.asarray, lambda x: lp.asarray(x).to_dpnp(), torch.from_numpy]
)
def test_results_are_of_the_kind_of_x(kind):
    x = kind(X)
    found, first = lp.top_k(x, 4), lp.argmax(x)
    assert {type(y) for y in (found.values, found.indices, first)} == {type(x)}
    assert_top(found, X, 4)
    assert_top(lp.top_k(-X, 4, out=found), -X, 4)
    np.testing.assert_array_equal(lp.asnumpy(first), X.argmax(-1))


def test_a_replay_sees_new_values(shape):
    x = lp.zeros((2, 5000), "float32")
    with lp.record() as step:
        found, first = lp.top_k(x, 40), lp.argmax(x)
    for seed in range(2):
        lp.cast(new := normal(x.shape, "f4", seed=seed), "float32", out=x)
        step()
        assert_top(found, new, 40)
        assert first.tolist() == new.argmax(-1).tolist()


VALUES, INDICES = np.zeros((3, 4, 2), "f4"), np.zeros((3, 4, 2), "i4")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lp.top_k(X, 51), "from 0 to 50"),
        (lambda: lp.top_k(X, -1), "from 0 to 50"),
        (lambda: lp.top_k(X, 2.0), "k must be an integer, not 2.0"),
        (lambda: lp.top_k(X, True), "k must be an integer, not True"),
        (lambda: lp.top_k(X, None), "k must be an integer, not None"),
        (lambda: lp.top_k(INDICES, 1), "not int32"),
        (lambda: lp.top_k(X, 2, out=VALUES), "a pair"),
        (lambda: lp.top_k(X, 2, out=(VALUES, None)), "a pair"),
        (lambda: lp.top_k(X, 2, out=(INDICES, VALUES)), "out.values has dtype int32"),
        (lambda: lp.top_k(X, 3, out=(VALUES, INDICES)), "out.values has shape"),
        (lambda: lp.top_k(X, 2, out=(VALUES, VALUES.view("i4"))), "overlaps itself"),
        (lambda: lp.top_k(VALUES, 2, out=(VALUES, INDICES)), "overlaps x"),
        (lambda: lp.argmax(X[..., :0]), "no largest"),
        (lambda: lp.argmax(np.float32(1)), "last axis"),
        (lambda: lp.fuse(lp.argmax)(X), "whole rows"),
    ],
)
def test_wrong_calls(call, message):
    with pytest.raises(lp.LowpError, match=message):
        call()
