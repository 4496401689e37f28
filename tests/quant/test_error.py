"""lp.error, against float64."""

import dpnp
import numpy as np
import pytest
import quant_reference as ref
from quant_checks import views

import lowp_sycl as lp
from lowp_sycl.ops import staging

F32 = np.float32


def assert_measures(stats, reference, x, axis=None, weights=1.0):
    reference, x = reference.astype("f8"), x.astype("f8")
    finite = np.isfinite(reference) & np.isfinite(x)
    is_same = (reference == x) | (np.isnan(reference) & np.isnan(x))
    reference, x = np.where(finite, reference, 0), np.where(finite, x, np.where(is_same, 0, np.nan))
    others = tuple(k for k in range(x.ndim) if axis is None or k != axis % x.ndim)
    np.testing.assert_allclose(stats.signal, (weights * reference**2).sum(others), rtol=1e-6)
    np.testing.assert_allclose(stats.noise, (weights * (x - reference) ** 2).sum(others), rtol=1e-6)
    largest = np.abs(x - reference).max(others, initial=0)
    np.testing.assert_allclose(stats.max_abs_error, largest, rtol=2e-7)
    np.testing.assert_array_equal(stats.non_finite, (~finite).sum(others))
    assert np.shape(stats.snr_db) == np.shape(stats.nmse) == np.shape(largest)


@pytest.mark.parametrize(
    "shape",
    [
        *[(), (5,), (40_003,), (300, 21), (3, 17_000), (7, 5, 3), (4, 6, 70), (0, 3), (1, 9)],
        *[(40_003, 3), (2, 40_003), (900, 7, 3)],
    ],
)
def test_every_axis(shape, device):
    reference = ref.weights(shape)
    x = np.asarray(reference + ref.weights(shape, seed=1) / 100)
    for axis in None, *range(-len(shape), 0):
        assert_measures(lp.error(reference, x, axis=axis, device=device), reference, x, axis)


@pytest.mark.parametrize(
    "shape", [(5,), (300, 21), (3, 17_000), (7, 5, 3), (4, 6, 70), (0, 2, 3), (9000, 3)]
)
def test_importance(shape, device):
    reference = ref.weights(shape)
    x = reference + ref.weights(shape, seed=1) / 100
    x.flat[4:5] = reference.flat[4:5] = np.nan
    for extent in shape[-1:], (*shape[:-2], shape[-1]):
        importance = np.exp(3 * np.random.default_rng(0).standard_normal(extent)).astype(F32)
        importance[..., 1] = 0
        weights = importance[:, None] if importance.ndim > 1 else importance
        for axis in None, *range(len(shape)):
            stats = lp.error(reference, x, axis=axis, importance=importance, device=device)
            assert_measures(stats, reference, x, axis, weights.astype("f8"))


@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
@pytest.mark.parametrize("weight", [1e-35, 1e35])
def test_importance_over_all_of_float32s_range(size, weight, device):
    """A huge error in a column that does not matter must not drown the others."""
    reference, x = ref.weights((3, 40)) * F32(size), ref.weights((3, 40), seed=1) * F32(size)
    x[:, 0], importance = 1e36, np.arange(40, dtype=F32) * F32(weight)
    stats = lp.error(reference, x, importance=importance, device=device)
    assert_measures(stats, reference, x, weights=importance.astype("f8"))


def test_importance_of_experts_in_several_parts(replan):
    replan(staging, "STAGED_ELEMENTS", 1024)
    reference = ref.weights((3, 5, 768))
    q, importance = lp.quantize(reference, "q4_0"), abs(ref.weights((3, 768), seed=1))
    stats = lp.error(dpnp.asarray(reference), q, importance=dpnp.asarray(importance))
    assert_measures(stats, reference, lp.dequantize(q), weights=importance[:, None].astype("f8"))


def test_importance_is_checked():
    x = np.ones((2, 3), F32)
    with pytest.raises(lp.LowpValueError, match=r"importance\[2\] is -1"):
        lp.error(x, x, importance=[1, 1, -1])
    with pytest.raises(lp.LowpValueError, match=r"shape \(2,\)"):
        lp.error(x, x, importance=[1, 1])
    with pytest.warns(RuntimeWarning, match="all zero"):
        assert lp.error(x, x, importance=[0, 0, 0]).signal == 6


def test_work_group_limits(gpu_group):
    reference, x = ref.weights((3, 200_000)), ref.weights((3, 200_000), seed=1)
    assert_measures(lp.error(reference, x, axis=0), reference, x, 0)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e5m2", "float4_e2m1fn", "float64"])
def test_float_types(name, device):
    reference = ref.weights((9, 100))
    x = (reference.astype("f8") * (1 + 1e-5)).astype(np.dtype(name))
    assert_measures(lp.error(reference, x, axis=0, device=device), reference, x, 0)
    assert_measures(lp.error(x, reference, device=device), x, reference)


def test_a_float64_reference_shows_float32_rounding(device):
    reference = np.random.default_rng(0).normal(size=1000)
    x = reference.astype(F32)
    assert_measures(lp.error(reference, x, device=device), reference, x)


def test_huge_and_tiny_rows(device):
    sizes = np.array([1e-44, 1e-38, 1e-25, 1e-13, 1, 1e13, 1e25, 3e38])
    reference = (np.linspace(-1, 1, 200) * sizes[:, None]).astype(F32)
    for x in -reference, reference * F32(0.999):
        for axis in None, 0, 1:
            assert_measures(lp.error(reference, x, axis=axis, device=device), reference, x, axis)
            stats = lp.error(reference.T.copy(), x.T.copy(), axis=axis, device=device)
            assert_measures(stats, reference.T, x.T, axis)


def test_a_long_sum_does_not_stall(shape):
    reference = np.broadcast_to(F32(0.1), (1 << 25) + 5)
    stats = lp.error(reference, np.broadcast_to(F32(0.3), reference.shape))
    assert stats.signal == pytest.approx(reference.size * float(F32(0.1)) ** 2, rel=1e-6)
    assert stats.nmse == pytest.approx(4, rel=1e-6)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_a_non_finite_place_is_left_out_only_if_both_sides_agree(dtype, device):
    specials = [np.nan, np.inf, -np.inf, 1.0]
    pairs = np.array([(a, b) for a in specials for b in specials])
    reference, x = (ref.weights((16, 90), seed=k).astype(dtype) for k in (0, 1))
    reference[:, 83], x[:, 83] = pairs.T
    stats = lp.error(reference, x, axis=0, device=device)
    assert list(stats.non_finite) == [1] * 15 + [0]
    assert list(np.flatnonzero(np.isfinite(stats.snr_db))) == [0, 5, 10, 15]
    assert_measures(stats, reference, x, 0)
    assert_measures(lp.error(reference, x, axis=1, device=device), reference, x, 1)


def test_a_result_of_nan_passes_no_quality_gate():
    w = ref.weights((4, 90))
    stats = lp.error(w, np.full_like(w, np.nan)) + lp.error(w, w)
    assert np.isnan([stats.snr_db, stats.nmse, stats.noise, stats.max_abs_error]).all()
    assert np.isnan(lp.error(np.array([1e300, 1]), np.array([2e300, 1])).nmse)


def test_ratios():
    reference = F32([[3, 4], [3, 4], [0, 0], [0, 0]])
    stats = lp.error(reference, F32([[3, 4.5], [3, 4], [0, 0], [0, 1]]), axis=0)
    np.testing.assert_allclose(stats.nmse, [0.01, 0, 0, np.inf])
    np.testing.assert_allclose(stats.snr_db, [20, np.inf, np.inf, -np.inf])
    overall = lp.error(reference, reference)
    assert (type(overall.snr_db), type(overall.non_finite)) == (float, int)
    assert repr(overall) == "ErrorStats(snr_db=inf, nmse=0.0, max_abs_error=0.0, non_finite=0)"


def test_chunks_add_up():
    reference, x = ref.weights((10, 30)), ref.weights((10, 30), seed=1)
    for axis in None, 1:
        halves = [lp.error(reference[k::2], x[k::2], axis=axis) for k in (0, 1)]
        assert_measures(halves[0] + halves[1], reference, x, axis)
    with pytest.raises(lp.LowpValueError, match="same axis"):
        lp.error(reference, x) + lp.error(reference, x, axis=0)


def test_views_and_device_arrays(shape):
    reference, x = ref.weights((30, 70)), ref.weights((30, 70), seed=1)
    for left, right in zip(views(reference), views(x), strict=True):
        assert_measures(lp.error(left, right, axis=1), left, right, 1)
    assert_measures(lp.error(dpnp.asarray(reference).T, lp.asarray(x).T), reference, x)


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("q8_0", (2100, 1024), {}),
        ("q4_0", (2_100_032,), {}),
        ("mxfp6_e2m3", (2101, 1023), {}),
        ("int4", (2101, 1023), {"axis": 0, "block_size": 48}),
    ],
)
def test_quantized_in_several_parts(name, size, options):
    x = ref.weights(size)
    q = lp.quantize(x, name, **options)
    axis = 0 if x.ndim > 1 else None
    assert_measures(lp.error(x, q, axis=axis), x, lp.dequantize(q), axis)
    assert lp.error(q, q).noise == 0


def test_bad_arguments():
    x = np.ones((2, 3), F32)
    with pytest.raises(
        lp.LowpValueError, match=r"x has shape \(3, 2\), but reference has \(2, 3\)"
    ):
        lp.error(x, x.T)
    with pytest.raises(lp.LowpValueError, match="axis 2 is out of range"):
        lp.error(x, x, axis=2)
    with pytest.raises(lp.LowpTypeError, match=r"x must be of a float type.*lp\.cast"):
        lp.error(x, x.astype("i1"))
