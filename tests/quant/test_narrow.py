"""Large arrays whose runs or rows are a few elements long."""

import tracemalloc

import numpy as np
import pytest
import quant_reference as ref
from quant_checks import assert_equal, assert_holds
from toolkit import assert_same

import lowp_sycl as lp
from lowp_sycl.quant import narrow

#: (shape, axis, block_size)
LAYOUTS = [
    *[((50_001 // width, width), axis, None) for width in (1, 3, 7, 17, 31) for axis in (0, 1)],
    ((701, 90), 1, 3),
    ((701, 91), 1, 3),
    ((16_384, 3), 0, 32),
    ((16_390, 3), 0, 32),
    ((16_384, 3), 0, 128),
    ((50, 400, 3), 1, None),
    ((1, 9000, 5), 1, None),
    ((50, 400, 3), 1, 100),
]


@pytest.fixture(params=[1 << 20, 20_000], ids=["whole", "in_parts"])
def parts(request, replan):
    replan(narrow, "_PART_ELEMENTS", request.param)


@pytest.mark.parametrize("name", ["int8", "uint4"])
def test_scaled(name, device, parts):
    for shape, axis, block in LAYOUTS:
        x, symmetric = ref.weights(shape), name == "int8"
        q = lp.quantize(x, name, axis=axis, block_size=block, symmetric=symmetric, device=device)
        assert_holds(q, *ref.scaled(x, name, axis, block, symmetric))


@pytest.mark.parametrize("width", [1, 3, 5])
def test_mx_and_nvfp4(width, device, parts):
    x = ref.weights((30_001, width))
    for name in "mxfp4", "mxfp6_e2m3":
        assert_holds(lp.quantize(x, name, device=device), *ref.mx(x, name))
    assert_holds(lp.quantize(x, "nvfp4", device=device), *ref.nvfp4(x)[:2])


def test_strides_given_scales_and_noise_change_nothing(shape, parts, replan):
    x = ref.weights((3, 20_001)).T
    q = lp.quantize(x.copy(), "int4", axis=0, scale_dtype="float16")
    assert_equal(lp.quantize(x, "int4", axis=0, scale_dtype="float16"), q)
    assert_equal(lp.quantize(x, "int4", axis=0, scale=q.scale, scale_dtype="float16"), q)
    assert_same(lp.dequantize(q, out=np.empty_like(x)), lp.dequantize(q))
    noisy = lp.quantize(x, "int4", axis=0, rounding="stochastic", seed=5)
    replan(narrow, "_width", lambda *_: None)
    assert_equal(lp.quantize(x, "int4", axis=0, rounding="stochastic", seed=5), noisy)


@pytest.mark.parametrize(("rows", "axis"), [((-1, 1), 0), ((-1, 3), 0), ((3, -1), 1)])
def test_error_takes_little_more_memory_than_its_result(rows, axis):
    x = ref.weights((3 << 20,)).reshape(rows)
    other = x + 1
    lp.error(x, other, axis=axis)
    tracemalloc.start()
    stats = lp.error(x, other, axis=axis)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 * x.shape[axis]
    np.testing.assert_allclose(stats.signal, (x.astype("f8") ** 2).sum(1 - axis), rtol=1e-6)
