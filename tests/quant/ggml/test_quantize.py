"""Quantizing to ggml's formats gives the bytes of the real libggml."""

import functools

import ggml_cases as cases
import libggml
import ml_dtypes
import numpy as np
import pytest
from libggml import GRIDLESS

import lowp_sycl as lp
from lowp_sycl.runtime.context import overridden

each_format = pytest.mark.parametrize("name", GRIDLESS)


@functools.cache
def expected(case, name):
    return libggml.quantize(cases.made(case), name)


def assert_bytes(q, wanted, note=""):
    np.testing.assert_array_equal(lp.asnumpy(q.data), wanted, err_msg=note, strict=True)


@each_format
def test_ordinary_blocks(name, device):
    for case in cases.ORDINARY:
        # ggml_nvfp4 clips some of these values, which the check would refuse.
        q = lp.quantize(cases.made(case), name, check=name != "ggml_nvfp4", device=device)
        assert_bytes(q, expected(case, name), case.__name__)


@each_format
def test_huge_blocks_unchecked(name, device):
    q = lp.quantize(cases.made(cases.huge), name, check=False, device=device)
    assert_bytes(q, expected(cases.huge, name))


@each_format
def test_smallest_blocks(name, device):
    x = cases.made(cases.smallest)
    q = lp.quantize(x, name, device=device)
    if name == "ggml_mxfp4":
        # Below 2^-125, ggml converts a negative exponent to a byte, which is undefined.
        defined = abs(x).reshape(-1, 32).max(axis=1) >= 2.0**-125
        blocks = q.data.reshape(-1, 17)
        assert (blocks[defined] == expected(cases.smallest, name).reshape(-1, 17)[defined]).all()
        assert not blocks[~defined].any()
    else:
        assert_bytes(q, expected(cases.smallest, name))
        assert not libggml.dequantize(q.data, name).any()


@each_format
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_input(name, dtype, device):
    x = cases.rows(cases.made(cases.heavy_tails)[::9], cases.made(cases.tiny)[200:216]).astype(
        dtype
    )
    assert_bytes(lp.quantize(x, name, device=device), libggml.quantize(x, name))


@each_format
def test_work_group_limits(name, gpu_group):
    q = lp.quantize(cases.made(cases.ties), name)
    assert_bytes(q, expected(cases.ties, name))


@pytest.mark.parametrize("name", ["q4_0", "q2_k", "q4_k", "iq4_xs", "tq1_0"])
def test_work_groups_on_pocl_keep_their_own_local_memory(name, pocl):
    x = np.tile(cases.made(cases.ties), (8, 1))
    with overridden(launch_shape="gpu"):
        q = lp.quantize(x, name, device=pocl)
    assert_bytes(q, np.tile(expected(cases.ties, name), (8, 1)))


def test_mxfp4_exponent_around_every_power_of_two(device):
    """log2f gives as many as 44 floats below a power of two that power's exponent."""
    powers = np.arange(3, 256)[:, None] << 23
    largest = (powers + np.arange(-100, 1)).ravel()[:-1].astype(np.uint32).view(np.float32)
    x = largest[:, None] * np.linspace(-1, 1, 32, dtype=np.float32)
    assert_bytes(lp.quantize(x, "ggml_mxfp4", device=device), libggml.quantize(x, "ggml_mxfp4"))


def test_no_fused_multiply_add(device):
    x = np.zeros(32, np.float32)
    x[:2] = -3, -2.8125
    assert lp.quantize(x, "q4_0", device=device).data[3] & 15 == 1


@each_format
def test_zero_block_beside_others(name, device):
    x = cases.gaussian((3, 256))
    x[1] = 0
    back = lp.dequantize(lp.quantize(x, name, device=device))
    assert np.isfinite(back).all()
    assert back[0].any()
    assert not back[1].any()


@each_format
@pytest.mark.slow
def test_many_random_blocks(name, shape):
    random = np.random.default_rng(5)
    sizes = np.exp2(random.uniform(-40, 6, (1 << 15, 1)))
    largest = 2688 if name == "ggml_nvfp4" else 6e4
    x = np.clip(random.standard_t(3, (1 << 15, 256)) * sizes, -largest, largest).astype(np.float32)
    assert_bytes(lp.quantize(x, name), libggml.quantize(x, name))


def test_iq3_s_keeps_the_sub_blocks_that_follow_zeros(device):
    x = cases.gaussian((8, 512))
    x[:, 32:64] = x[3, 256:352] = 0
    q = lp.quantize(x, "iq3_s", device=device)
    noise = np.square(libggml.dequantize(q.data, "iq3_s") - x).sum()
    assert 10 * np.log10(np.square(x).sum() / noise) > 14.5
    assert_bytes(q, libggml.quantize(x, "iq3_s"))
