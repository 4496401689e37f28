"""rms_norm, layer_norm and softmax."""

import itertools

import dpnp
import numpy as np
import pytest
import torch
from row_checks import TYPES, assert_promised, normal
from toolkit import assert_same, bits

import lowp_sycl as lp
from lowp_sycl.check import row_references as exact
from lowp_sycl.ops import staging
from lowp_sycl.ops.row_ops import LONGEST_UNSPLIT
from lowp_sycl.runtime.context import context_for, overridden

OPS = ["rms_norm", "layer_norm", "softmax"]
#: Around a span, a team, a stretch of a sum, and the terms that softmax keeps.
LENGTHS = [1, 2, 3, 15, 16, 17, 31, 32, 100, 257, 576, 4096, 8207, 8208, 8209, 8300]
#: One length for each way to walk a row.
SHORT_AND_LONG = [5, 300]
each_op = pytest.mark.parametrize("op", OPS)
each_type = pytest.mark.parametrize("dtype", TYPES, ids=str)


def further_arrays(op, length, dtype):
    names = {"rms_norm": ["weight"], "layer_norm": ["weight", "bias"], "softmax": ["mask"]}[op]
    return {name: normal(length, dtype, seed=1 + k) for k, name in enumerate(names)}


def check(op, x, device=None, **options):
    result = getattr(lp, op)(x, device=device, **options)
    assert result.dtype == x.dtype
    assert_promised(result, getattr(exact, op)(x, **options))
    return result


@each_op
@each_type
def test_every_length_with_every_type_beside_it(op, dtype, device):
    for length in LENGTHS:
        x = normal((19 if length < 1000 else 3, length), dtype, 3.0, 1.0)
        check(op, x, device)
        for other in TYPES:
            check(op, x, device, **further_arrays(op, length, other))


def test_a_bias_needs_no_weight_and_may_differ_in_type(shape):
    for length in SHORT_AND_LONG:
        x, bias = normal((3, length), "f2"), normal(length, TYPES[2], seed=1)
        check("layer_norm", x, bias=bias)
        check("layer_norm", x, weight=normal(length, "f4", seed=2), bias=bias, eps=0.25)


@each_op
def test_sums_stay_exact_over_a_million_elements(op, shape):
    x = normal((3, (1 << 20) + 3), "f4")
    x[1] = 0.1
    x[1, 7] = 0.1000001
    x[2] = np.where(np.arange(x.shape[1]) % 3, 0.7, 1.1)
    check(op, x, **({} if op == "softmax" else {"eps": 0.0}))


@each_op
def test_any_work_group_limit(op, gpu_group):
    for length in 1, 9, 70, 1000, 20000:
        check(op, normal((5, length), "f2", 2.0, 3.0), **further_arrays(op, length, "f2"))


@pytest.mark.parametrize("op", OPS[:2])
@pytest.mark.parametrize("dtype", [TYPES[0], TYPES[2]], ids=str)
def test_norms_neither_overflow_nor_underflow(op, dtype, device):
    sizes = np.array([1, 1e30, 1e-30, 3e37, 1e-37, 1e-42, 1e19, 1e-19, 1e13, 1e-12, 0])[:, None]
    for length, mean, eps in itertools.product(SHORT_AND_LONG, [0, 4], [0.0, 1e-6, 1e-38, 1e38]):
        check(op, (normal((11, length), "f8", mean=mean) * sizes).astype(dtype), device, eps=eps)
    largest = np.array([[3e38, -3e38] * 10, [3e38] * 19 + [-3e38]], dtype)
    check(op, largest, device)


@pytest.mark.parametrize("op", OPS[:2])
def test_a_large_weight_brings_back_a_row_that_eps_makes_tiny(op, device):
    cases = [(1e-5, 1e6), (1e-5, 1e30), (1.0, 1e20), (1e38, 1e38), (1e-30, 1.0), (1e-5, 1e-20)]
    for length, (eps, weight) in itertools.product([5, 32], cases):
        x = (np.arange(1, length + 1) * 2.0 ** np.array([[-149], [-130], [-90], [-50]])).astype(
            "f4"
        )
        check(op, x, device, weight=np.full(length, weight, "f4"), eps=eps)


def test_squares_of_float16_do_not_overflow(device):
    result = lp.rms_norm(np.array([300, -400, 0, 0], "f2"), device=device)
    assert_same(result, np.array([1.2, -1.6, 0, 0], "f2"))


def test_layer_norm_of_a_large_mean_with_a_small_variance(device):
    means = np.array([10, 1e3, 1e6, 1e30, -1e-30, 3e38], "f4")[:, None]
    for length, eps in itertools.product([2, 5, 300, 5000], [0.0, 1e-5]):
        steps = np.random.default_rng(0).integers(-3, 4, (6, length))
        check("layer_norm", (means + steps * np.spacing(means)).astype("f4"), device, eps=eps)
        assert not lp.layer_norm(np.repeat(means, length, 1), eps=eps, device=device).any()


@each_type
def test_masked_elements_and_fully_masked_rows_give_zeros(dtype, device):
    x = np.array([[-np.inf] * 3, [-np.inf, -60000, -60000]], dtype)
    assert_same(lp.softmax(x, device=device), np.array([[0, 0, 0], [0, 0.5, 0.5]], dtype))
    for length in SHORT_AND_LONG:
        hidden = np.arange(length) >= np.arange(length)[:, None]
        mask = np.where(hidden, -np.inf, 0).astype("f2")
        result = check("softmax", normal((2, length, length), dtype), device, mask=mask, scale=0.3)
        assert not bits(result)[:, hidden].any()


def test_softmax_does_not_round_or_overflow_its_logits(device):
    for length in SHORT_AND_LONG:
        noise, mask = normal((4, length), "f8"), normal((4, length), "f4", seed=1)
        for mean, scale in itertools.product([100, -3000, 1e6, 1e8], [1.0, 0.3, -0.7]):
            x = (noise + mean).astype("f4")
            check("softmax", x, device, scale=scale)
            check("softmax", x, device, scale=scale, mask=mask)
            check("softmax", mask, device, scale=scale, mask=x)
        huge = (noise * 5e37).astype("f4")
        for scale in 1.0, 1e10, -1e30, 1e-37, 0.0:
            check("softmax", huge, device, scale=scale)
            check("softmax", huge, device, scale=scale, mask=huge[::-1])
        ties = np.full((1, length), 1e30, "f4")
        assert_promised(lp.softmax(ties, scale=0.3, device=device), np.full(ties.shape, 1 / length))


@pytest.mark.parametrize("length", [4, 300, LONGEST_UNSPLIT + 1])
def test_huge_equal_logits_leave_the_softmax_of_the_mask(length, device):
    mask = (np.arange(length) % 7 * 0.7).astype("f4")
    wanted = np.broadcast_to(
        np.exp(mask.astype("f8")) / np.exp(mask.astype("f8")).sum(), (5, length)
    )
    x = np.repeat(np.array([[1e20], [-1e20], [3e38], [1.2345e13], [7.7e8]], "f4"), length, 1)
    for scale in 0.088388, -0.3, 1.0, 1.7e10:
        assert_promised(lp.softmax(x, scale=scale, mask=mask, device=device), wanted)
        assert_promised(exact.softmax(x, scale, mask).astype("f4"), wanted)


def test_a_huge_mask_may_cancel_the_differences_of_huge_logits(device):
    for length, size in itertools.product(SHORT_AND_LONG, [2.0**24, 2.0**27, 2.0**30]):
        x = ((1 + np.abs(normal((8, length), "f8"))) * size).astype("f4")
        mask = (3 * size - x.astype("f8") * np.float32(0.3)).astype("f4")
        check("softmax", x, device, scale=0.3, mask=mask)


@each_type
@pytest.mark.parametrize("length", [LONGEST_UNSPLIT + 1, 300_001])
def test_a_gpu_shares_the_softmax_of_a_long_row_among_groups(dtype, length, launches):
    x, mask = normal((6, length), dtype, spread=4), normal((6, length), "f4", seed=1)
    x[1, : length // 2] = mask[2, 100:] = mask[3] = -np.inf
    mask[4] += 1e8
    mask[5, : length // 2] -= 1e8
    with overridden(launch_shape="gpu"):
        check("softmax", x[2:], None, scale=-0.3)
        check("softmax", x, None)
        check("softmax", x, None, mask=mask)
        whole = lp.softmax(x, mask=mask)
        assert_same(lp.softmax(x[2], mask=mask[2]), whole[2])
        assert_same(lp.softmax(y := x.copy(), mask=mask, out=y), whole)
        x[0, -1] = np.nan
        assert np.isnan(lp.softmax(x[0]).astype("f4")).all()
        launches.clear()
        lp.softmax(x[2])
    groups = [launch.items // launch.group for launch in launches]
    assert len(groups) == 2
    assert min(groups) > 4


def test_softmax_keeps_the_smallest_results(shape):
    x = np.linspace(0, -120, 500, dtype="f4")
    np.testing.assert_allclose(lp.softmax(x), exact.softmax(x), rtol=1e-6, atol=2.0**-149)


@each_op
@each_type
def test_a_rows_bits_do_not_depend_on_the_other_rows(op, dtype, device):
    run, huge = getattr(lp, op), 6e4 if dtype == np.float16 else 1e30
    for length in 3, 33, 301:
        x, arrays = normal((37, length), dtype), further_arrays(op, length, "f4")
        x[1], x[2], x[3, 1], x[4, 0], x[5], x[20] = huge, 0, np.nan, np.inf, -np.inf, x[20] + 50
        for given in {}, arrays:
            together = run(x, device=device, **given)
            alone = np.array([run(row.copy(), device=device, **given) for row in x])
            assert np.array_equal(bits(together), bits(alone))
            spoiled = np.isnan(together.astype("f4"))
            assert list(np.flatnonzero(spoiled.any(1))) == [3, 4, 5][: 2 if op == "softmax" else 3]
            assert spoiled[3:5].all()


@each_op
def test_emulated_half_has_the_same_bits(op, shape):
    x, arrays = normal((9, 300), "f2", 4.0), further_arrays(op, 300, "f2")
    native = getattr(lp, op)(x, **arrays)
    with overridden(fp16="emulated"):
        assert_same(getattr(lp, op)(x, **arrays), native)


def test_the_fp16_policy_covers_every_operand(pocl):
    with overridden(fp16="native"), pytest.raises(lp.UnsupportedError, match="fp16"):
        lp.rms_norm(np.ones(4, "f4"), np.ones(4, "f2"), device=pocl)


VIEWS = [
    lambda a: a[..., 1:-2],
    lambda a: a[::-1, :, 1:, ::2],
    lambda a: a[..., ::-2],
    lambda a: a.transpose(1, 0, 2, 3, 4),
    lambda a: a.transpose(3, 2, 1, 0, 4),
    lambda a: a.transpose(0, 1, 2, 4, 3),
]


@each_op
def test_any_strides_in_and_out_and_in_place(op, shape):
    run = getattr(lp, op)
    for length, view in itertools.product([7, 41], VIEWS):
        whole = normal((2, 3, 3, 4, length), "f2")
        x = view(whole)
        arrays = {k: v[::-2] for k, v in further_arrays(op, 2 * x.shape[-1], "f2").items()}
        expected = run(x.copy(), **{k: v.copy() for k, v in arrays.items()})
        assert_same(run(x, **arrays), expected)
        around, wanted = np.zeros_like(whole), np.zeros_like(whole)
        view(wanted)[...] = expected
        run(x.copy(), out=view(around), **arrays)
        assert_same(around, wanted)
        assert run(x, out=x, **arrays) is x
        assert_same(x, expected)


def test_a_mask_broadcasts_on_any_axes(shape):
    for length in 5, 20:
        x = normal((2, 3, 2, 3, length), "f4")
        for kept in itertools.product([False, True], repeat=5):
            check("softmax", x, mask=normal(np.where(kept, x.shape, 1), "f2", seed=1))
        check("softmax", x, mask=np.float32(2))


@each_op
def test_parts_hold_whole_rows(op, shape, replan):
    x, arrays = normal((3, 5, 80), "f4"), further_arrays(op, 40, "f4")
    expected = getattr(lp, op)(x[..., ::2].copy(), **arrays)
    replan(staging, "STAGED_ELEMENTS", 16)
    replan(staging, "LAUNCH_ELEMENTS", 100)
    assert_same(getattr(lp, op)(x[..., ::2], **arrays), expected)
    assert_same(getattr(lp, op)(x[..., ::2].copy(), **arrays), expected)


@each_op
@pytest.mark.parametrize("length", [4096, 4099, 8408])
def test_large_results_that_bypass_the_cache(op, length):
    rows = normal((8, length), "f2")
    result = getattr(lp, op)(np.tile(rows, ((1 << 20) // length + 1, 1, 1)))
    assert (bits(result) == bits(getattr(lp, op)(rows))).all()


@each_op
def test_every_kind_of_array(op):
    run, x, arrays = getattr(lp, op), normal((3, 40), "f4"), further_arrays(op, 40, "f4")
    for convert, kind in (dpnp.asarray, dpnp.ndarray), (lp.asarray, lp.Array):
        result = run(convert(x), **arrays)
        assert isinstance(result, kind)
        assert_same(lp.asnumpy(result), run(x, **arrays))
    for empty in (0, 4), (4, 0):
        assert run(np.ones(empty, "f2")).shape == empty


def test_tensors_pass_through_all_four_also_under_torch_compile():
    def chain(x, weight, positions):
        return lp.softmax(lp.layer_norm(lp.rope(lp.rms_norm(x, weight), positions)))

    arrays = normal((2, 3, 40), "f2"), normal(40, "f4", seed=1), np.array([5, 9])
    for run in chain, torch.compile(chain, backend="eager"):
        assert_same(run(*map(torch.from_numpy, arrays)).numpy(), chain(*arrays))


@each_op
def test_teams_on_a_second_driver(op, pocl):
    """Rows that need further passes run in step with rows that do not."""
    sizes, means = np.array([[1, 1e30, 1, 1e-30, 1], [0, 0, 1e3, 0, 0]])[..., None]
    with overridden(launch_shape="gpu"):
        for length in SHORT_AND_LONG:
            check(op, (normal((5, length), "f8") * sizes + means).astype("f4"), pocl)


def test_eps_and_scale_need_no_new_plan():
    x, plans = normal((2, 23), "f4"), context_for().shared.plans
    plans.clear()
    for number in 0.5, 2, np.float32(3):
        check("rms_norm", x, eps=number)
        check("softmax", x, scale=number)
    assert len(plans) == 2


X = np.ones((2, 4), "f4")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: lp.rms_norm(X, X[0, :3]), ValueError, r"weight has shape \(3,\).*\(2, 4\)"),
        (lambda: lp.layer_norm(X, None, X), ValueError, r"bias has shape \(2, 4\).*\(4,\)"),
        (lambda: lp.softmax(X, mask=X[:, :3]), ValueError, r"mask has shape \(2, 3\).*\(2, 4\)"),
        (lambda: lp.softmax(X[0], mask=X), ValueError, r"mask has shape \(2, 4\).*\(4,\)"),
        (lambda: lp.softmax(X, mask=X > 0), TypeError, "mask: .*-inf"),
        (lambda: lp.softmax(X, out=X[:1].copy()), ValueError, r"out has shape \(1, 4\).*\(2, 4\)"),
        (lambda: lp.softmax(X, out=X.astype("f2")), TypeError, "out has dtype float16"),
        (lambda: lp.softmax(X, out=X[::-1]), ValueError, "out overlaps x"),
        (lambda: lp.rms_norm(X, X[0], out=X), ValueError, "out overlaps weight"),
        (lambda: lp.softmax(X.astype("f8")), TypeError, "x: .*not float64"),
        (lambda: lp.rms_norm(X, np.ones(4)), TypeError, "weight: .*not float64"),
        (lambda: lp.softmax(np.float32(1)), ValueError, r"x has shape \(\)"),
        (lambda: lp.softmax(np.broadcast_to(X[0, 0], 2**30 + 1)), ValueError, "at most"),
        (lambda: lp.rms_norm(X, eps=-1), ValueError, "eps must be zero or more"),
        (lambda: lp.layer_norm(X, eps=np.nan), ValueError, "eps must be"),
        (lambda: lp.rms_norm(X, eps="1"), TypeError, "eps must be a real number"),
        (lambda: lp.softmax(X, scale=1e39), ValueError, "scale must be finite"),
        (lambda: lp.fuse(lambda x: lp.softmax(x + 1))(X), TypeError, "lp.softmax outside it"),
        (lambda: lp.fuse(lambda w: lp.rms_norm(X, w))(X[0]), TypeError, "lp.rms_norm outside it"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message) as raised:
        call()
    assert isinstance(raised.value, lp.LowpError)
