"""rope."""

import itertools
import math

import dpnp
import numpy as np
import pytest
from row_checks import TYPES, assert_promised, normal
from toolkit import assert_same

import lowp_sycl as lp
from lowp_sycl.check import row_references as exact
from lowp_sycl.dtypes.formats import BOOL, DTYPES
from lowp_sycl.ops import staging
from lowp_sycl.runtime.context import context_for, overridden

POSITIONS = np.array([0, 1, -7, 15962, 1 << 20, -(1 << 20) - 1, (1 << 24) + 1])
each_pairing = pytest.mark.parametrize("neox", [False, True])


def check(x, positions, device=None, **options):
    result = lp.rope(x, positions, device=device, **options)
    assert result.dtype == x.dtype
    assert_promised(result, exact.rope(x, positions, **options))
    return result


@each_pairing
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_head_size_at_far_positions(dtype, neox, device):
    for size, dims in (2, 2), (7, 6), (64, 64), (80, 20), (80, 80), (128, 2), (1101, 1062):
        x = normal((2, len(POSITIONS), 3, size), dtype)
        result = check(x, POSITIONS, device, dims=dims, neox=neox)
        assert_same(result[..., dims:], x[..., dims:])
        assert_same(result[:, 0], x[:, 0])
        for other in TYPES:
            factors = np.linspace(0.9, 32, dims // 2).astype(other)
            check(x, POSITIONS, device, dims=dims, neox=neox, base=5e5, freq_factors=factors)


def test_known_values(device):
    x = np.array([[[1, 0]]], "f4")
    assert lp.rope(x, [15962], device=device)[0, 0] == pytest.approx(
        [-0.908016, 0.418936], abs=1e-6
    )
    # The second pair has the frequency 100^(-1/2) / 2, so it is turned by 1 radian.
    x, options = np.array([[[0, 1, 0, 0]]], "f4"), {"base": 100, "device": device}
    halves = lp.rope(x, [20], neox=True, freq_factors=np.array([1, 2], "f4"), **options)
    assert halves[0, 0] == pytest.approx([0, math.cos(1), 0, math.sin(1)], abs=1e-6)
    adjacent = lp.rope(x, [2], **options)
    assert adjacent[0, 0] == pytest.approx([-math.sin(2), math.cos(2), 0, 0], abs=1e-6)


def test_extreme_values_and_factors(shape):
    for size in 1e-30, 1e30:
        check(normal((7, 2, 32), "f4", size), POSITIONS)
    check(normal((7, 2, 4), "f4"), POSITIONS, freq_factors=np.array([1e30, np.inf], "f4"))
    check(normal((1, 1, 1 << 20), "f4"), [1 << 20], neox=True)


def test_positions_of_any_integer_type_and_kind(shape):
    x = normal((3, 2, 16), "f4")
    for dtype in DTYPES.values():
        if not dtype.is_float and dtype is not BOOL:
            top = (1 << min(dtype.width, 24)) - 1
            listed = [top // 2, -top // 2, -1] if dtype.kind == "signed_int" else [top, 0, 1]
            held = np.repeat(listed, 2).astype(dtype.numpy)[::2]
            assert_same(lp.rope(x, held), check(x, listed))
    for positions in range(5, 8), range(9, -9, -6), (np.int8(1), np.uint64(2), 3):
        expected = check(x, np.array([*map(int, positions)]))
        assert_same(lp.rope(x, positions), expected)
    result = lp.rope(x, dpnp.arange(1, 4))
    assert isinstance(result, dpnp.ndarray)
    assert_same(lp.asnumpy(result), expected)
    assert lp.rope(x[:0], []).shape == lp.rope(x[:0], range(0)).shape == (0, 2, 16)
    assert np.isfinite(lp.rope(x, [2**63 - 1, -(2**63), 0])).all()


def test_a_range_needs_no_new_plan():
    x, plans = normal((1, 2, 16), "f4"), context_for().shared.plans
    plans.clear()
    for positions in range(3, 4), range(900, 901), [17]:
        check(x, positions)
    assert len(plans) == 1


@each_pairing
def test_a_heads_bits_do_not_depend_on_the_others(neox, device):
    x, positions = normal((40, 9, 70), "f2"), np.arange(40) * 1001
    together = lp.rope(x, positions, neox=neox, device=device)
    for token, head in (0, 0), (25, 8), (39, 3):
        one = np.s_[token : token + 1, head : head + 1]
        assert_same(lp.rope(x[one], positions[one[0]], neox=neox, device=device), together[one])
    with overridden(fp16="emulated"):
        assert_same(lp.rope(x, positions, neox=neox, device=device), together)


VIEWS = [
    lambda a: a[..., 1:-2],
    lambda a: a[::-1, :, 1:, ::2],
    lambda a: a[..., ::-2],
    lambda a: a.transpose(1, 0, 2, 3, 4),
    lambda a: a.transpose(0, 1, 3, 2, 4),
]


@each_pairing
def test_any_strides_in_and_out_and_in_place(neox, shape):
    for view in VIEWS:
        whole = normal((2, 3, 3, 4, 41), "f2")
        x = view(whole)
        options = {"positions": range(7, 7 + x.shape[-3]), "dims": 18, "neox": neox}
        expected = check(x.copy(), **options)
        assert_same(lp.rope(x, **options), expected)
        around, wanted = np.zeros_like(whole), np.zeros_like(whole)
        view(wanted)[...] = expected
        lp.rope(x.copy(), out=view(around), **options)
        assert_same(around, wanted)
        assert lp.rope(x, out=x, **options) is x
        assert_same(x, expected)


def test_parts_keep_their_positions(shape, replan):
    x = normal((2, 5, 3, 8), "f4")
    for limit, positions in itertools.product([8, 16, 50, 130], [range(3, 13, 2), POSITIONS[:5]]):
        replan(staging, "LAUNCH_ELEMENTS", limit)
        check(x, positions)


X = np.ones((2, 1, 4), "f4")


@pytest.mark.parametrize(
    ("x", "positions", "options", "error", "message"),
    [
        (X, [1, 2, 3], {}, ValueError, r"positions has shape \(3,\), but x has \(2, 1, 4\)"),
        (X, range(2**62), {}, ValueError, r"positions has shape \(4611686018427387904,\)"),
        (X, [[1, 2]], {}, ValueError, r"positions has shape \(1, 2\)"),
        (X, 1, {}, ValueError, r"positions has shape \(\)"),
        (X, None, {}, TypeError, "positions must be integers"),
        (X, [1.0, 2.0], {}, TypeError, "positions must be integers, not float64"),
        (X, [True, False], {}, TypeError, "positions must be integers, not bool"),
        (X, [-1, 2**63], {}, ValueError, "range of int64"),
        (X, range(2**70, 2**70 + 2), {}, ValueError, "range of int64"),
        (X[:, 0], [1, 2], {}, ValueError, r"x has shape \(2, 4\), but rope needs"),
        (X[..., :3], [1, 2], {}, ValueError, "head size must be even"),
        (X, [1, 2], {"dims": 3}, ValueError, "dims is 3"),
        (X, [1, 2], {"dims": 6}, ValueError, r"dims is 6.*\(2, 1, 4\)"),
        (X, [1, 2], {"dims": 2.0}, TypeError, "dims must be an integer"),
        (X, [1, 2], {"base": 0}, ValueError, "base must be positive"),
        (
            X,
            [1, 2],
            {"freq_factors": X[0, 0]},
            ValueError,
            r"freq_factors has shape \(4,\).*\(2,\)",
        ),
        (X.astype("i4"), [1, 2], {}, TypeError, "x: .*not int32"),
    ],
)
def test_bad_input_is_named(x, positions, options, error, message):
    with pytest.raises(error, match=message) as raised:
        lp.rope(x, positions, **options)
    assert isinstance(raised.value, lp.LowpError)


def test_it_is_refused_in_a_fused_function():
    with pytest.raises(lp.LowpTypeError, match=r"lp\.rope outside it"):
        lp.fuse(lambda x: lp.rope(x, [1, 2]))(X)


def test_each_sequence_may_have_its_own_positions(device, replan):
    replan(staging, "STAGED_ELEMENTS", 256)
    x = normal((2, 3, 5, 2, 16), "f4")
    for shape in (2, 3, 5), (3, 5), (2, 1, 5), (1, 5):
        positions = np.random.default_rng(0).integers(-99, 9999, shape)
        for view in x, x[..., ::-1]:
            assert_promised(lp.rope(view, positions, device=device), exact.rope(view, positions))
    with pytest.raises(lp.LowpValueError, match=r"must be \(5,\) or \(2, 3, 5\)"):
        lp.rope(x, np.zeros((2, 5), int))


def test_yarn_is_that_of_transformers():
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    scaling = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 4096}
    config = LlamaConfig(
        max_position_embeddings=32768, rope_parameters=scaling | {"rope_theta": 1e4}
    )
    frequencies, magnitude = ROPE_INIT_FUNCTIONS["yarn"](config, "cpu")
    x = np.tile(np.array([1, 0], "f4"), (1, 1, 64))
    turned = lp.rope(x, [1], freq_scale=1 / 8, ext_factor=1, n_ctx_orig=4096).view("c8")[0, 0]
    np.testing.assert_allclose(np.angle(turned), frequencies, rtol=1e-5)
    np.testing.assert_allclose(np.abs(turned), magnitude, rtol=1e-6)
    with pytest.raises(lp.LowpValueError, match="n_ctx_orig"):
        lp.rope(x, [1], ext_factor=1)
