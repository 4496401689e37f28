"""The numerical promises of the one-input ops."""

import functools

import ml_dtypes
import numpy as np
import pytest
from toolkit import assert_same, bits, every_value, run_python, ulp_errors

import lowp_sycl as lp
from lowp_sycl.check import references
from lowp_sycl.dtypes.formats import COMPUTING
from lowp_sycl.ops.table import OPS
from lowp_sycl.runtime.context import overridden

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

PLAIN = [op.name for op in OPS.values() if op.family in ("direct", "tabled")]
NARROW = [dtype.name for dtype in COMPUTING if dtype.itemsize < 4]
XIELU = [(-4.0, 20.0, 0.5, 0.1), (0.8, 0.8, 0.5, -1e-6), (1.0, -2.0, 0.0, -0.75)]
WITH_PARAMETERS = [
    ("leaky_relu", ()),
    ("leaky_relu", (-1.3,)),
    ("scale", (1.7,)),
    ("scale", (-0.3, 1.1)),
    ("clip", ()),
    ("clip", (-0.37, 2.6)),
]
BF16 = ml_dtypes.bfloat16


@functools.cache
def expected_for_all(op, dtype, parameters=()):
    return references.expected(op, every_value(dtype), *parameters)


@functools.cache
def float32_inputs(count=1 << 18):
    """Every exponent, the ranges where activations bend or underflow, and the edges."""
    rng = np.random.default_rng(32)
    info = np.finfo("f4")
    edges = np.array([0, np.inf, np.nan, info.max, info.tiny, 1e-45, 0.5, 1, 3, 88.72283, 2**16])
    parts = [rng.integers(0, 2**32, count, dtype="u4").view("f4"), edges, -edges]
    parts += [rng.uniform(-reach, reach, count) for reach in (1, 4, 15, 105)]
    parts += [np.arange(1, 50_000) * (np.pi / 2), 1 + rng.normal(0, 1e-4, 1000)]
    return np.concatenate([part.astype("f4") for part in parts])


def assert_within_4_ulp(op, x, y):
    exact = references.exact(op, x)
    rounded = exact.astype("f4")
    finite = np.isfinite(rounded) & (exact != 0)
    assert_same(y[~finite], rounded[~finite], x[~finite])
    assert np.array_equal(np.signbit(y[finite]), np.signbit(exact[finite]))
    errors = ulp_errors(y[finite], exact[finite])
    assert errors.max(initial=0) <= 4, f"{errors.max()} ulp at {x[finite][errors.argmax()]!r}"
    return errors.max(initial=0)


@pytest.mark.parametrize("op", PLAIN)
def test_narrow_types_are_correctly_rounded_on_every_input(op, device):
    for dtype in NARROW:
        x = every_value(dtype)
        assert_same(getattr(lp, op)(x, device=device), expected_for_all(op, dtype), x)


@pytest.mark.parametrize("op", PLAIN)
def test_float32_is_within_4_ulp(op):
    x = float32_inputs()
    assert_within_4_ulp(op, x, getattr(lp, op)(x))


@pytest.mark.slow
@pytest.mark.parametrize("op", [op for op in PLAIN if OPS[op].family == "tabled"])
def test_float32_is_within_4_ulp_on_every_61st_input(op):
    worst = 0
    for start in range(0, 1 << 32, 1 << 28):
        x = np.arange(start, start + (1 << 28), 61, dtype="i8").astype("u4").view("f4")
        worst = max(worst, assert_within_4_ulp(op, x, getattr(lp, op)(x)))
    print(f"{op}: {worst:.2f} ulp")


@pytest.mark.parametrize("op", PLAIN)
def test_every_device_and_shape_gives_the_same_bits_even_in_nans(op, pocl):
    for x in (float32_inputs(1 << 12), every_value("float16")):
        default = bits(getattr(lp, op)(x))
        assert np.array_equal(bits(getattr(lp, op)(x, device=pocl)), default)
        with overridden(launch_shape="gpu"):
            assert np.array_equal(bits(getattr(lp, op)(x)), default)


@pytest.mark.slow
@pytest.mark.parametrize("op", ["tanh", "sigmoid", "silu", "gelu", "gelu_erf", "gelu_quick"])
def test_a_gpus_refined_quotient_is_a_cpus_division_on_every_float32(op):
    """In a process of its own, since the GPU shape is slow without the driver's vectorizer."""
    script = f"""
import numpy as np, lowp_sycl as lp
from lowp_sycl.runtime.context import overridden
codes = np.arange(1 << 22, dtype="u4")
x, results = codes.view("f4"), np.empty((2, codes.size), "u4")
for _ in range((1 << 32) // codes.size):
    for shape, out in zip(("gpu", "cpu"), results):
        with overridden(launch_shape=shape):
            lp.{op}(x, out=out.view("f4"))
    differ = results[0] != results[1]
    assert not differ.any(), x[differ][:5]
    codes += np.uint32(codes.size)
"""
    done = run_python("-c", script, timeout=3000, CL_CONFIG_USE_VECTORIZER="True")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("op", "parameters"), WITH_PARAMETERS)
def test_ops_with_parameters_narrow_the_float32_result(op, parameters, device):
    for dtype in NARROW:
        x = every_value(dtype)
        y = getattr(lp, op)(x, *parameters, device=device)
        assert_same(y, expected_for_all(op, dtype, parameters), x)
    x = float32_inputs(1 << 10)[:6000]
    y = getattr(lp, op)(x, *parameters, device=device)
    assert_same(y, references.expected(op, x, *parameters), x)


@pytest.mark.parametrize("parameters", XIELU)
def test_xielu_float32_is_within_4_ulp_of_its_largest_term(parameters, device):
    x = float32_inputs()
    given = [float(np.float32(p)) for p in parameters]
    exact = references.exact("xielu", x, *given)
    largest = np.max(np.abs(references.xielu_terms(x.astype("f8"), *given)), axis=0)
    y = lp.xielu(x, *parameters, device=device)
    finite = np.isfinite(exact.astype("f4"))
    assert_same(y[~finite], exact.astype("f4")[~finite], x[~finite])
    ulps = np.ldexp(1.0, np.maximum(np.frexp(largest)[1] - 24, -149))
    assert (np.abs(y - exact) / ulps)[finite].max() <= 4


@pytest.mark.parametrize("parameters", XIELU)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e5m2"])
def test_xielu_narrow_is_within_1_ulp(dtype, parameters, device):
    x = every_value(dtype)
    # float64 loses expm1(x) - x for the smallest x, so it is no reference there.
    x = x[~(np.abs(x.astype("f8")) < 2.0**-30)]
    exact = references.exact("xielu", x, *(float(np.float32(p)) for p in parameters))
    y = lp.xielu(x, *parameters, device=device)
    finite = np.isfinite(exact.astype(x.dtype))
    assert_same(y[~finite], exact.astype(x.dtype)[~finite])
    assert ulp_errors(y[finite], exact[finite]).max() <= 1


def half(*values):
    return np.array(values, "f2")


def test_gelu_does_not_overflow():
    assert_same(lp.gelu(half(10.5, 20.625, -13.25, 65504)), half(10.5, 20.625, -0.0, 65504))


@pytest.mark.parametrize("op", ["silu", "gelu", "gelu_erf", "gelu_quick", "hardswish"])
@pytest.mark.parametrize("dtype", ["f2", "f4", BF16])
def test_infinities_give_the_limit(op, dtype):
    x = np.array([-np.inf, np.inf, np.nan], dtype)
    assert_same(getattr(lp, op)(x), np.array([-0.0, np.inf, np.nan], dtype))


def test_tails_do_not_cancel():
    assert float(lp.gelu(np.array(-6, BF16))) == pytest.approx(-8.44e-11, rel=4e-3)
    assert lp.softplus(half(12)) == 12
    assert float(lp.silu(half(-12))[0]) == pytest.approx(-7.37e-5, rel=1e-3)


def test_a_tiny_term_breaks_the_tie_of_half_x():
    x = np.array([1, 3, 0x8001, 0x8003], "u2").view(BF16)
    for op in (lp.silu, lp.gelu, lp.gelu_erf, lp.gelu_quick, lp.hardswish):
        assert bits(op(x)).tolist() == [1, 2, 0x8000, 0x8001]


def test_clip_bounds():
    assert_same(lp.clip(half(-3, 7), min=-1), half(-1, 7))
    assert_same(lp.clip(half(-3, 7), max=5), half(-3, 5))
    assert_same(lp.clip(half(-np.inf, np.inf)), half(-65504, 65504))
    assert_same(lp.clip(half(5), min=8, max=1), half(1))
    assert_same(lp.clip(half(np.nan), 0, 1), half(np.nan))
    assert_same(lp.clip(half(2), np.nan, 1), half(np.nan))
    assert_same(lp.clip(half(2), 0, np.nan), half(np.nan))


def test_leaky_relu_with_no_slope_has_a_limit():
    assert_same(lp.leaky_relu(half(-np.inf, -2, 2), 0.0), half(-0.0, -0.0, 2))


def test_every_row_of_the_table_is_exported():
    assert [getattr(lp, name).__name__ for name in OPS] == list(OPS)


def test_extreme_parameters_keep_the_limits_at_infinity(device):
    x = half(-np.inf, np.inf)
    assert_same(lp.xielu(x, -200, -200, 0.5, -1e-6, device=device), half(np.inf, np.inf))
    assert_same(lp.swiglu_oai(x, half(1, 1), alpha=0, device=device), half(-np.inf, 7))


def test_the_root_of_every_float32_significand_is_correctly_rounded(shape):
    x = np.arange(127 << 23, 129 << 23, dtype=np.uint32).view("f4")
    np.testing.assert_array_equal(lp.sqrt(x), np.sqrt(x))
    for exponent in -149, -126, -102, -100, 126:
        some = np.ldexp(x[::997], exponent)
        np.testing.assert_array_equal(lp.sqrt(some), np.sqrt(some))
