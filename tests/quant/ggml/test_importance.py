"""Quantizing with an importance matrix gives the bytes of the real libggml."""

import functools

import dpnp
import ggml_cases as cases
import libggml
import ml_dtypes
import numpy as np
import pytest
from libggml import GRIDDED, NAMES, NEEDS_IMPORTANCE, USES_IMPORTANCE

import lowp_sycl as lp
from lowp_sycl.ops import staging
from lowp_sycl.quant.formats import FORMATS
from lowp_sycl.quant.ggml import searches
from lowp_sycl.runtime.context import overridden

each_format = pytest.mark.parametrize("name", USES_IMPORTANCE)
#: One that needs sums over rows, then those with 16, 2 and 1 blocks in a CPU's lanes.
LAYOUTS = ["q4_0", "iq4_nl", "q4_k", "q6_k"]


@functools.cache
def expected(name, holes):
    return libggml.quantize(cases.sample(), name, importance=cases.importance(256, holes=holes))


def assert_as_ggml(x, name, importance, **options):
    q = lp.quantize(x, name, importance=importance, **options)
    wanted = libggml.quantize(lp.asnumpy(x), name, importance=lp.asnumpy(importance))
    np.testing.assert_array_equal(lp.asnumpy(q.data), wanted, strict=True)


def test_formats_know_what_they_do_with_importance():
    library = libggml.library()._library
    for name in set(NAMES) - {"q2_0"}:
        needed = library.ggml_quantize_requires_imatrix(int(libggml.type_of(name))) & 1
        assert FORMATS[name].needs_importance == needed == (name in NEEDS_IMPORTANCE)
    assert {name for name in NAMES if FORMATS[name].uses_importance} == set(USES_IMPORTANCE)


@each_format
@pytest.mark.parametrize("holes", [False, True], ids=["positive", "with zeros"])
def test_every_kind_of_block(name, holes, device):
    importance = cases.importance(256, holes=holes)
    q = lp.quantize(cases.sample(), name, importance=importance, check=False, device=device)
    np.testing.assert_array_equal(q.data, expected(name, holes), strict=True)


@pytest.mark.parametrize("name", [name for name in GRIDDED if name not in NEEDS_IMPORTANCE])
def test_grids_without_importance(name, device):
    q = lp.quantize(cases.sample(), name, check=False, device=device)
    np.testing.assert_array_equal(q.data, expected_without(name), strict=True)


@functools.cache
def expected_without(name):
    return libggml.quantize(cases.sample(), name)


@pytest.mark.parametrize("name", ["q3_k", "q4_k", "iq1_m", "iq3_s"])
def test_work_group_limits(name, gpu_group):
    assert_as_ggml(cases.gaussian((7, 1280)), name, cases.importance(1280))


@pytest.mark.parametrize("name", ["q3_k", "q4_k", "iq2_s"])
def test_gpu_shape_on_pocl(name, pocl):
    with overridden(launch_shape="gpu"):
        assert_as_ggml(cases.gaussian((9, 1280)), name, cases.importance(1280), device=pocl)


@pytest.mark.parametrize("name", sorted(set(NAMES) - set(USES_IMPORTANCE)))
def test_other_formats_ignore_it(name):
    x = cases.gaussian((3, 256))
    q = lp.quantize(x, name, importance=cases.importance(256))
    assert (q.data == libggml.quantize(x, name)).all()


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_rows_and_experts(name, dtype, device):
    """Rows of three blocks, so a CPU's lanes straddle rows and experts, and the last are empty."""
    k = 3 * libggml.sizes(name)[0]
    x = (cases.gaussian((3, 5, k)) * np.arange(1, 6)[:, None]).astype(dtype)
    for extent in k, (1, k), (3, k):
        assert_as_ggml(x, name, cases.importance(extent), device=device)
    assert_as_ggml(x[0, 0], name, cases.importance(k), device=device)
    assert_as_ggml(x.reshape(3, 5, 1, k), name, cases.importance((3, 5, k)), device=device)


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("step", [1, 2], ids=["dense", "staged"])
@pytest.mark.parametrize("extent", [(7, 1, 768), (3, 5, 768), (2, 2, 5120)], ids=str)
def test_several_launches(name, step, extent, shape, replan):
    """They hold several experts, several rows of one, or part of a row."""
    replan(staging, "LAUNCH_ELEMENTS", 2048)
    x = cases.gaussian((*extent[:2], extent[2] * step))[..., ::step]
    assert_as_ggml(x, name, cases.importance(extent[::2]))


def test_a_gpu_launch_is_bounded_by_the_cost_of_the_search(replan, launches):
    replan(searches, "GPU_LAUNCH_INSTRUCTIONS", 1 << 26)
    x = cases.gaussian((5, 768))
    with overridden(launch_shape="gpu"):
        for name in "iq2_xs", "q4_k":
            assert_as_ggml(x, name, cases.importance(768))
    launched = [launch.kernel.name for launch in launches]
    assert launched.count("ggml_search_iq2_xs_weighted_gpu") == 5
    assert launched.count("ggml_search_q4_k_weighted_gpu") == 1


def test_any_kind_type_and_strides_of_importance():
    x, whole = cases.gaussian((4, 256)), np.arange(512) % 7
    wanted = libggml.quantize(x, "q4_k", importance=whole[::2])
    for importance in (
        whole[::2],
        whole[::2].tolist(),
        whole.astype(np.float64)[::2],
        dpnp.asarray(whole.astype(np.float32))[::2],
        lp.asarray(whole[::2], "bfloat16"),
    ):
        for values in x, dpnp.asarray(x):
            q = lp.quantize(values, "q4_k", importance=importance)
            assert (lp.asnumpy(q.data) == wanted).all()


def test_importance_may_change_between_calls():
    x, importance = cases.gaussian((4, 256)), cases.importance(256)
    assert_as_ggml(x, "q5_1", importance)
    importance[::2] *= 100
    assert_as_ggml(x, "q5_1", importance)


def test_importance_that_is_all_zero_becomes_ones():
    x, importance = cases.gaussian((2, 3, 256)), cases.importance((2, 256))
    importance[1] = 0
    with pytest.warns(RuntimeWarning, match="all zero for expert 1,") as caught:
        q = lp.quantize(x, "q4_k", importance=importance)
    assert caught[0].filename == __file__
    assert not importance[1].any()
    importance[1] = 1
    assert (q.data == libggml.quantize(x, "q4_k", importance=importance)).all()


def spoiled(value):
    importance = np.ones((2, 256))
    importance[1, 7] = value
    return importance


@pytest.mark.parametrize("name", ["q4_k", "q8_0"])
@pytest.mark.parametrize(
    ("importance", "message"),
    [
        (spoiled(np.nan), r"importance\[1, 7\] is nan"),
        (spoiled(np.inf), r"importance\[1, 7\] is inf"),
        (spoiled(-1e-60), r"importance\[1, 7\] is -1e-60"),
        (spoiled(1e39), "finite in float32"),
        (np.ones(255), r"shape \(255,\).*take \(256,\).*or \(2, 256\)"),
        (np.ones((3, 256)), r"shape \(3, 256\)"),
        (np.ones(768), r"shape \(768,\)"),
        (1.0, r"shape \(\)"),
        (np.ones(256, bool), "not bool"),
        (np.ones(256, complex), "importance"),
    ],
)
def test_bad_importance_is_refused_before_anything_is_written(name, importance, message):
    x = cases.gaussian((2, 3, 256))
    out = lp.quantize(x * 0, name)
    before = out.data.copy()
    with pytest.raises(lp.LowpError, match=message):
        lp.quantize(x, name, importance=importance, check=False, out=out)
    assert (out.data == before).all()


@pytest.mark.parametrize("name", NEEDS_IMPORTANCE)
def test_a_format_that_needs_importance_says_so(name):
    with pytest.raises(lp.LowpValueError, match=f"{name} needs importance"):
        lp.quantize(np.zeros(256, np.float32), name)
    assert "importance" in lp.supports("quantize", "float32", format=name).reason


@each_format
def test_bad_values_are_named(name, shape):
    x, importance = cases.gaussian((3, 512)), cases.importance(512)
    x[2, 300] = np.nan
    with pytest.raises(ValueError, match=r"x\[2, 300\] is NaN"):
        lp.quantize(x, name, importance=importance)
    data = lp.quantize(x, name, importance=importance, check=False).data
    assert (data[:2] == libggml.quantize(x[:2], name, importance=importance)).all()
    lost = np.flatnonzero(~np.isfinite(libggml.dequantize(data[2], name)))
    assert 300 in lost
    assert len(lost) == libggml.sizes(name)[0]
    for value in 1e10, -1e20, 3e38:
        x[1, 256] = value
        with pytest.raises(ValueError, match=r"x\[1, 256:\d+\] .* is too large"):
            lp.quantize(x, name, importance=importance)


@pytest.mark.parametrize("extent", [(0, 256), (3, 0), (0, 2, 256)])
def test_empty(extent):
    importance = np.ones((*extent[:-2], extent[-1]))
    assert lp.quantize(np.zeros(extent, np.float32), "q4_0", importance=importance).data.size == 0


@each_format
@pytest.mark.slow
def test_many_random_blocks(name, shape):
    """Enough near ties among neighbours to show a search that is skipped wrongly."""
    random = np.random.default_rng(5)
    x = random.standard_t(3, (1 << 11, 2048)) * np.exp2(random.uniform(-20, 6, (1 << 11, 1)))
    x[::2] = x[::2].astype(ml_dtypes.bfloat16)
    x[::8] = np.rint(4 * random.standard_normal(x[::8].shape))
    importance = cases.importance(2048)
    importance[:512] = 1
    assert_as_ggml(np.clip(x, -6e4, 6e4).astype(np.float32), name, importance)


def test_the_importance_of_experts_may_be_flat():
    x, importance = cases.gaussian((2, 3, 256)), np.abs(cases.gaussian((2, 256)))
    q = lp.quantize(x, "q4_k", importance=importance.ravel())
    assert (q.data == libggml.quantize(x, "q4_k", importance=importance)).all()


@pytest.mark.parametrize("factor", [2.0**100, 2.0**-100])
@pytest.mark.parametrize("name", ["q2_k", "iq4_xs"])
def test_importance_of_any_size_gives_the_bytes_of_its_ratios(name, factor):
    random = np.random.default_rng(0)
    x, importance = random.normal(size=(4, 256)).astype("f4"), random.uniform(0.1, 1, 256)
    expected = lp.quantize(x, name, importance=importance).data
    assert np.array_equal(lp.quantize(x, name, importance=importance * factor).data, expected)
