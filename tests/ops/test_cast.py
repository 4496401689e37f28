"""Casts, against ml_dtypes and against exact arithmetic."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from toolkit import assert_same, bits, every_value

import lowp_sycl as lp
from lowp_sycl.check.rounding import round_once
from lowp_sycl.dtypes.formats import DTYPES

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NARROW = [t.name for t in DTYPES.values() if t.is_float and t.itemsize < 4]
SIGNED = [name for name in NARROW if name != "float8_e8m0fnu"]
INTEGERS = [t.name for t in DTYPES.values() if not t.is_float and t.name != "bool"]
BF16 = ml_dtypes.bfloat16
rng = np.random.default_rng(3)


def ladder(name):
    """The format's finite magnitudes in order, and the next one that it would have."""
    values = every_value(name).astype("f8")
    steps = np.unique(np.abs(values[np.isfinite(values)]))
    return np.r_[steps, steps[-1] + 2.0 ** (np.frexp(steps[-1])[1] - lp.limits(name).digits)]


def nearest(values, name):
    """float64 rounded once, which ml_dtypes does not do; NaN as ml_dtypes casts it."""
    result, nan = round_once(values, np.dtype(name)), np.isnan(values)
    result[nan] = values[nan].astype("f4").astype(name)
    return result


def around_midpoints(name, dtype):
    """Every value of the format and every midpoint, each with both its neighbours in `dtype`."""
    steps = ladder(name)
    points = np.r_[steps, (steps[:-1] + steps[1:]) / 2, np.inf, np.nan, 0, 1e-45, 3e38].astype(
        dtype
    )
    near = np.r_[points, np.nextafter(points, dtype(0)), np.nextafter(points, dtype(np.inf))]
    return np.r_[near, -near]


@pytest.mark.parametrize("name", NARROW)
def test_float32_midpoints_equal_ml_dtypes(name, device):
    x = np.r_[around_midpoints(name, np.float32), rng.integers(0, 2**32, 9999, "u4").view("f4")]
    assert_same(lp.cast(x, name, device=device), x.astype(name), x)


@pytest.mark.slow
@pytest.mark.parametrize("name", NARROW)
def test_every_float32_equals_ml_dtypes(name):
    """Rounding is monotonic. So where both ends of a run of equal results are right, all of it is,
    and the slow reference need only see the ends."""
    codes = np.arange(1 << 22, dtype="u4")
    x, ours = codes.view("f4"), np.empty(codes.size, name)
    for _ in range((1 << 32) // codes.size):
        found = bits(lp.cast(x, name, out=ours))
        changes = np.flatnonzero(found[1:] != found[:-1])
        ends = np.r_[0, 1, changes, changes + 1, -1]
        assert_same(ours[ends], x[ends].astype(name), x[ends])
        codes += np.uint32(codes.size)


@pytest.mark.parametrize("name", SIGNED)
def test_float64_is_rounded_once(name, device):
    x = np.r_[around_midpoints(name, np.float64), 1e300, -1e-300, 5e-324]
    assert_same(lp.cast(x, name, device=device), nearest(x, name), x)


def test_float64_to_float32_and_back(device):
    x = np.ldexp(
        rng.integers(-(2**26), 2**26, 50_000).astype("f8"), rng.integers(-180, 110, 50_000)
    )
    assert_same(lp.cast(x, "float32", device=device), x.astype("f4"), x)
    assert_same(lp.cast(x.astype("f4"), "float64", device=device), x.astype("f4").astype("f8"))


def test_every_narrow_value_to_every_float(device):
    for source, target in itertools.product(NARROW, [*NARROW, "float32", "float64"]):
        x = every_value(source)
        assert_same(lp.cast(x, target, device=device), x.astype("f4").astype(target), x)


@pytest.mark.parametrize("name", SIGNED)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_saturation_keeps_nan_and_nothing_else_past_the_limit(name, dtype, device):
    x, top = around_midpoints(name, dtype), lp.limits(name).max
    expected = nearest(np.clip(x.astype("f8"), -top, top), name)
    assert_same(lp.cast(x, name, saturate=True, device=device), expected, x)


@pytest.mark.parametrize("name", SIGNED)
def test_toward_zero(name, device):
    x, steps = around_midpoints(name, np.float32), ladder(name)[:-1]
    below = np.copysign(steps[np.searchsorted(steps, np.abs(x), "right") - 1], x)
    expected = np.where(np.isfinite(x), below, x).astype("f4").astype(name)
    assert_same(lp.cast(x, name, rounding="toward_zero", device=device), expected, x)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float4_e2m1fn"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_stochastic_rounding_is_unbiased(name, dtype):
    steps, count = ladder(name), 200_000
    for k, fraction in itertools.product([0, 1, len(steps) // 2], [0, 1 / 256, 0.25, 0.875]):
        low, high = -steps[k], -steps[k + 1]
        x = np.full(count, low + fraction * (high - low), dtype)
        y = lp.cast(x, name, rounding="stochastic", seed=k).astype("f8")
        assert np.isin(y, [low, high]).all()
        assert abs((y == high).mean() - fraction) <= 5 * (fraction * (1 - fraction) / count) ** 0.5


def test_stochastic_bits_depend_on_seed_and_c_order_index_alone(device, replan):
    def cast(x, seed=7, device=device):
        return lp.cast(x, "float8_e5m2", rounding="stochastic", seed=seed, device=device)

    x = rng.normal(size=(6, 50, 40)).astype("f4")
    expected = cast(x.ravel(), device=None).reshape(x.shape)
    assert_same(cast(x.astype("f8")), expected)
    replan("lowp_sycl.ops.staging.STAGED_ELEMENTS", 700)
    replan("lowp_sycl.ops.staging.LAUNCH_ELEMENTS", 900)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 2)])[..., 1:-2]
    for layout in (x, np.asfortranarray(x), padded):
        assert_same(cast(lp.asarray(layout, device=device) if layout is x else layout), expected)
    for seed in (8, 7 + 2**32):
        assert 0.2 < (bits(cast(x, seed)) != bits(expected)).mean() < 0.5


@pytest.mark.parametrize("name", INTEGERS)
def test_to_integers_truncates_and_saturates(name, device):
    info = ml_dtypes.iinfo(DTYPES[name].numpy)
    edges = np.ldexp(1.0, np.arange(-2, 66))[:, None] + [-1, -0.5, 0, 0.5, 1]
    edges = np.r_[edges.ravel(), np.inf, np.nan, 1e300]
    edges = np.r_[edges, -edges]
    for x in (edges, edges.astype("f4"), edges.astype("f2"), every_value("float8_e5m2")):
        values = np.nan_to_num(x.astype("f8")).tolist()
        expected = [min(max(int(value), info.min), info.max) for value in values]
        assert lp.cast(x, name, device=device).tolist() == expected


@pytest.mark.parametrize("name", INTEGERS)
def test_from_integers(name, device):
    info = ml_dtypes.iinfo(DTYPES[name].numpy)
    near = [
        s * ((m << k) + d) for s in (1, -1) for k in range(64) for m in (1, 257) for d in (-1, 0, 1)
    ]
    values = [v for v in [*near, info.min, info.max] if info.min <= v <= info.max]
    x = np.array(values, "u8" if info.min == 0 else "i8").astype(name)
    for target in INTEGERS:
        limits = lp.limits(target)
        expected = [min(max(v, limits.lowest), limits.max) for v in values]
        assert lp.cast(x, target, device=device).tolist() == expected
    # Rounded to odd at 53 bits, so that float64 holds each and the second rounding is harmless.
    excess = [max(v.bit_length() - 53, 0) for v in values]
    odd = np.array(
        [float((v >> e | (v % 2**e != 0)) << e) for v, e in zip(values, excess, strict=True)]
    )
    for target in ("float32", "float16", "bfloat16", "float8_e4m3fn"):
        assert_same(lp.cast(x, target, device=device), nearest(odd, target), x)


def test_known_faults():
    x = np.array([464, 465], "f4")
    assert_same(lp.cast(x, "float8_e4m3fn").astype("f4"), np.array([448, np.nan], "f4"))
    assert lp.cast(x, "float8_e4m3fn", saturate=True).tolist() == [448, 448]
    assert lp.cast(np.array(1 + 2**-8 + 2**-40), "bfloat16") == 1.0078125
    assert bits(lp.cast(np.float16(-0.0), "float8_e4m3fn")) == 0x80
    assert bits(lp.cast(np.float32(-1e-8), "float8_e4m3fnuz")) == 0
    smallest = np.array([1], "u2").view(BF16)
    assert bits(lp.cast(lp.cast(smallest, "float32"), "bfloat16")) == 1
    assert np.isnan(lp.cast(np.array([0x7F800001], "u4").view("f4"), "bfloat16"))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rounding": "up"}, ValueError, "nearest_even, toward_zero, stochastic"),
        ({"rounding": "stochastic"}, ValueError, "needs a seed"),
        ({"rounding": "stochastic", "seed": -1}, ValueError, "2\\*\\*64"),
        ({"rounding": "stochastic", "seed": 0.5}, TypeError, "integer"),
        ({"rounding": "stochastic", "seed": 1, "dtype": "int8"}, ValueError, "truncates"),
        ({"seed": 1}, ValueError, "stochastic"),
        ({"dtype": "float7"}, TypeError, "float7.*bfloat16"),
        ({"dtype": "bool"}, TypeError, "bool"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message) as caught:
        lp.cast(np.ones(2, "f4"), **{"dtype": "float16", **options})
    assert isinstance(caught.value, lp.LowpError)
