"""The oracle itself, against known values, gfloat and mpmath."""

import gfloat
import gfloat.formats
import ml_dtypes
import mpmath
import numpy as np
import pytest
from toolkit import assert_same, bits

from lowp_sycl.check import references
from lowp_sycl.check.references import exact, expected
from lowp_sycl.check.rounding import round_once, widen
from lowp_sycl.ops.table import OPS

BF16 = ml_dtypes.bfloat16
INF, NAN = np.inf, np.nan


@pytest.mark.parametrize(
    ("op", "x", "parameters", "result"),
    [
        ("gelu", [10.5, 20.625, -13.25, 65504], (), [10.5, 20.625, -0.0, 65504]),
        *(
            (op, [-INF, INF, NAN, -0.0], (), [-0.0, INF, NAN, -0.0])
            for op in ("silu", "gelu", "gelu_erf", "gelu_quick", "hardswish")
        ),
        ("softplus", [12, -INF, INF], (), [12, 0, INF]),
        ("sgn", [-0.0, -2, NAN], (), [0, -1, NAN]),
        ("step", [-0.0, 2, NAN], (), [0, 1, NAN]),
        ("relu", [-0.0, -2, NAN], (), [0, 0, NAN]),
        ("round", [0.5, -2.5, -0.25, INF], (), [1, -3, -0.0, INF]),
        ("hardsigmoid", [-3, -4, 0, 3], (), [0, 0, 0.5, 1]),
        ("clip", [-3, 7, INF], (-1,), [-1, 7, 65504]),
        ("clip", [5, NAN], (8, 1), [1, NAN]),
        ("clip", [5], (NAN, 9), [NAN]),
        ("scale", [3], (2,), [6]),
        ("xielu", [-INF, INF], (4, 20, 0.5, 1e-7), [INF, INF]),
    ],
)
def test_known_values(op, x, parameters, result):
    assert_same(expected(op, np.array(x, "f2"), *parameters), np.array(result, "f2"))


def test_ties_that_float64_loses_go_up():
    codes = np.arange(1, 256, 2, dtype="u2")
    for op in ("silu", "gelu", "gelu_erf", "gelu_quick", "hardswish"):
        assert np.array_equal(bits(expected(op, codes.view(BF16))), (codes + 1) // 2)
        assert np.array_equal(bits(expected(op, -codes.view(BF16))), 0x8000 | codes // 2)


@pytest.mark.parametrize("op", [op for op in references._PRECISE if op != "scale"])
def test_formulas_agree_with_the_textbook_in_the_tails(op):
    x = np.concatenate([np.linspace(-10, 10, 42), [-1e-30, 1e-30, 1e-5, 80]])
    x = np.abs(x) if op == "log" else x
    with mpmath.workprec(600):
        true = [float(references._PRECISE[op](references._mp.mpf(v))) for v in x]
    np.testing.assert_allclose(exact(op, x), true, rtol=2.0**-42, atol=0)


def test_every_op_has_a_formula():
    for op in OPS.values():
        arguments = [np.ones(3, "f2")] * op.inputs + [0.5] * op.parameter_count
        assert np.isfinite(expected(op.name, *arguments)).all()


def test_float64_is_rounded_once():
    assert round_once(np.array([1 + 2**-8 + 2**-40]), BF16)[0] == 1.0078125


@pytest.mark.parametrize(
    ("dtype", "info"),
    [
        (np.float16, gfloat.formats.format_info_binary16),
        (BF16, gfloat.formats.format_info_bfloat16),
        (ml_dtypes.float8_e4m3fn, gfloat.formats.format_info_ocp_e4m3),
        (ml_dtypes.float8_e5m2, gfloat.formats.format_info_ocp_e5m2),
        (ml_dtypes.float6_e2m3fn, gfloat.formats.format_info_ocp_e2m3),
        (ml_dtypes.float4_e2m1fn, gfloat.formats.format_info_ocp_e2m1),
    ],
)
@pytest.mark.parametrize("toward_zero", [False, True])
def test_rounding_agrees_with_gfloat(dtype, info, toward_zero):
    grid = widen(np.arange(1 << info.k).astype(f"u{np.dtype(dtype).itemsize}").view(dtype))
    grid = np.unique(grid[np.isfinite(grid)])
    ties = (grid[1:] + grid[:-1]) / 2
    x = np.concatenate([grid, ties, ties * (1 + 2**-40), ties * (1 - 2**-40), grid * 1.5])
    mode = gfloat.RoundMode.TowardZero if toward_zero else gfloat.RoundMode.TiesToEven
    ours = round_once(x, dtype, toward_zero=toward_zero, saturate=True)
    assert_same(widen(ours), gfloat.round_ndarray(info, x, mode, sat=True))
