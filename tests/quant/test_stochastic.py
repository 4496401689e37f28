"""lp.quantize with rounding="stochastic"."""

import numpy as np
import pytest
import quant_reference as ref
from quant_checks import assert_equal, views
from toolkit import assert_same

import lowp_sycl as lp
from lowp_sycl.check import quant_references
from lowp_sycl.ops import staging

SEEDED = {"rounding": "stochastic", "seed": 0xFEDCBA9876543210}


def assert_as_defined(x, name, device=None, **options):
    q = lp.quantize(x, name, device=device, **SEEDED, **options)
    fields = quant_references.quantize(x, name, **SEEDED, **options)
    assert_same(q.scale, fields["scale"])
    assert_same(q.codes(), fields["codes"])


@pytest.mark.parametrize("name", [*ref.INTEGERS, *ref.FLOATS, *ref.MX, "nvfp4"])
def test_every_format(device, name):
    assert_as_defined(ref.weights((7, 77)), name, device)


@pytest.mark.parametrize("dtype", ref.VALUE_TYPES)
def test_layouts_and_types(device, dtype):
    x = ref.weights((3, 9, 40), dtype)
    assert_as_defined(x, "int4", device, axis=1, symmetric=False)
    assert_as_defined(x, "int8", device, axis=1, block_size=4)
    assert_as_defined(x, "float8_e5m2", device, block_size=(4, 16), scale_dtype="bfloat16")
    assert_as_defined(x, "int4", device, scale=0.25)


def test_only_the_seed_and_the_index_count(device, replan):
    replan(staging, "LAUNCH_ELEMENTS", 96)
    for view in views(ref.weights((10, 35))):
        assert_as_defined(view, "int4", device, axis=0)


def test_floats_round_as_a_cast_does():
    x = np.float32([*ref.weights((500,)) * 20, 0, -0.0, 1e-40, -1e-4, np.inf, -1e30])
    q = lp.quantize(x, "float8_e4m3fn", scale=1, **SEEDED)
    assert_same(q.codes(), lp.cast(x, "float8_e4m3fn", saturate=True, **SEEDED))


@pytest.mark.parametrize(("name", "value"), [("int4", -2.3), ("float4_e2m1fn", 4.6)])
def test_the_mean_is_kept(name, value):
    x = np.full(1 << 16, value, np.float32)
    first, second = (lp.quantize(x, name, scale=1, rounding="stochastic", seed=k) for k in (1, 2))
    assert lp.dequantize(first).mean() == pytest.approx(value, abs=0.015)
    assert not np.array_equal(first.data, second.data)
    assert_equal(lp.quantize(x, name, scale=1, rounding="stochastic", seed=1, out=second), first)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("int8", {"rounding": "stochastic"}, "needs a seed"),
        ("int8", {"seed": 1}, "pass both or neither"),
        ("int8", {"rounding": "toward_zero"}, "not one of nearest_even, stochastic"),
        ("q8_0", SEEDED, "rounds as ggml does"),
    ],
)
def test_bad_options(name, options, message):
    with pytest.raises(ValueError, match=message):
        lp.quantize(ref.weights((32,)), name, **options)
