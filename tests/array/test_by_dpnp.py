"""lp.Array's comparisons, reductions, lists and DLPack export."""

import math
import operator

import dpnp
import numpy as np
import pytest
from toolkit import assert_same, every_value

import lowp_sycl as lp

RELATIONS = [getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e8m0fnu"])
def test_comparisons_are_of_values(dtype):
    host = every_value(dtype)
    x = lp.asarray(host)
    with np.errstate(invalid="ignore"):
        wide = host.astype("f8")
    for holds in RELATIONS:
        assert isinstance(holds(x, x), lp.Array)
        assert_same(holds(x, x[::-1]), holds(wide, wide[::-1]))
        assert_same(holds(host[::-1], x), holds(wide[::-1], wide))
        for number in 0, 1.5, 1000, math.nan:
            assert_same(holds(x, number), holds(wide, number))


def test_a_python_number_is_float32_as_in_arithmetic():
    assert lp.full((), 0.1, "float32") == 0.1
    assert lp.full((), 0.1, "float64") == 0.1
    assert lp.full((), 0.1, "bfloat16") > 0.1
    assert lp.full((), 1, "bfloat16") < 10**400


@pytest.mark.parametrize(
    ("dtype", "values"),
    [("int4", [-8, 0, 7]), ("uint8", [0, 1, 255]), ("bool", [0, 1]), ("int64", [2**53 + 1, -1])],
)
def test_integers_are_compared_exactly_with_any_number(dtype, values):
    x = lp.asarray(np.array(values, dtype))
    for holds in RELATIONS:
        for number in -1, 0, 0.5, -0.5, 255, 2.0**53, 10**30, -math.inf, math.nan, True:
            assert holds(x, number).tolist() == [holds(value, number) for value in values]


def test_different_types_are_compared_in_one_that_holds_both():
    assert lp.asarray([2**24 + 1], "int32") > lp.asarray([2**24], "float32")
    assert lp.asarray([257], "float16") > lp.asarray([256], "bfloat16")
    assert lp.asarray([-1], "int64") < lp.asarray([1], "uint64")
    assert (lp.asarray([[1], [2]], "bfloat16") == [1, 2]).tolist() == [[1, 0], [0, 1]]


def test_masks():
    x = lp.asarray([-1, 0.5, 2], "bfloat16")
    assert x[(x > 0) & (x < 1)].tolist() == [0.5]
    assert x[~((x < 0) | (x > 1))].tolist() == [0.5]
    assert (x > 0).any() and not (x > 0).all() and (x > 0).sum() == 2
    assert 2 in x and 3 not in x and None not in x
    assert (x == None) is False  # noqa: E711


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float8_e4m3fn", "int4"])
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2)])
def test_reductions(dtype, axis):
    check_reductions(dtype, axis, None)


@pytest.mark.parametrize("axis", [None, 1, (0, 2)])
def test_reductions_where_dpnps_own_would_crash(axis, pocl):
    check_reductions("bfloat16", axis, pocl)
    x = lp.asarray([1, math.nan, 3], "bfloat16", device=pocl)
    assert math.isnan(x.max()) and x[:0].sum().item() == 0 and x[2].sum().item() == 3
    assert (x > 2).any() and not (x > 2).all()


def check_reductions(dtype, axis, device):
    wide = np.random.default_rng(1).integers(-8, 8, (4, 2, 8))
    x, is_float = lp.asarray(wide, dtype, device=device), dtype != "int4"
    assert_same(x.sum(axis), wide.sum(axis).astype("f4" if is_float else "i8"))
    assert_same(x.mean(axis), wide.mean(axis).astype("f4" if is_float else "f8"))
    assert_same(x.max(axis), wide.max(axis).astype(dtype))
    assert_same(x.min(axis, keepdims=True), wide.min(axis, keepdims=True).astype(dtype))


def test_a_sum_neither_stalls_nor_overflows(pocl):
    for device in None, pocl:
        x = lp.full(5000, 448, "float16", device=device)
        assert (x.sum().item(), x.mean().item(), x.max().item()) == (448 * 5000, 448, 448)
    assert_same(x.mean(dtype="bfloat16"), np.array(448, "bfloat16"))
    assert float(np.mean(x)) == float(np.max(x)) == 448


def test_nan_empty_and_0d():
    x = lp.asarray([1, math.nan, 3], "bfloat16")
    assert all(math.isnan(value) for value in (x.max(), x.min(), x.sum()))
    assert x[:0].sum().item() == 0
    assert x[2].max().item() == x[2].sum().item() == x[2].mean().item() == x[2].tolist() == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x[:0].max(), "empty axis has no max"),
        (lambda x: x.sum(2), "out of range"),
        (lambda x: x.sum((0, -2)), "twice"),
        (lambda x: x.sum("a"), "axis must be"),
        (lambda x: x < x.T, "do not broadcast"),
        (lambda x: x < 1j, "other"),
        (lambda x: x & x, "take bool arrays"),
        (lambda x: x == lp.asarray(x, device="pocl"), "different queues"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(lp.LowpError, match=message):
        call(lp.zeros((2, 3), "bfloat16"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float4_e2m1fn", "int4", "bool"])
def test_tolist_gives_python_numbers(dtype):
    listed = lp.asarray(np.array([[0, 1]], dtype)).tolist()
    assert listed == [[0, 1]]
    assert type(listed[0][0]) is {"int4": int, "bool": bool}.get(dtype, float)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "bool"])
def test_dlpack_shares_the_values(dtype):
    x = lp.zeros((2, 3), dtype)
    shared = dpnp.from_dlpack(x[1:, 1:])
    assert shared.dtype == dtype
    shared[0, 0] = 1
    assert x.tolist() == [[0, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2", "int4"])
def test_dlpack_never_hands_out_bits(dtype):
    with pytest.raises(BufferError, match=r"lp\.to_torch"):
        lp.zeros(2, dtype).__dlpack__()
