"""Dequantizing gives the values of libggml and of the gguf package, for any bytes."""

import gguf
import libggml
import ml_dtypes
import numpy as np
import pytest
from libggml import NAMES
from toolkit import assert_same, run_python

import lowp_sycl as lp
from lowp_sycl.check import quant_references
from lowp_sycl.quant.ggml.format import FORMATS

each_format = pytest.mark.parametrize("name", NAMES)
NEWER_THAN_GGUF = ["q1_0", "q2_0"]


def random_blocks(name, rows, blocks=3):
    """Their scales include NaN, infinities and subnormals."""
    size, nbytes = libggml.sizes(name)
    data = np.random.default_rng(0).integers(0, 256, (rows, blocks * nbytes), np.uint8)
    data[0], data[1] = 0, 255
    return data, (rows, blocks * size)


def test_table_has_all_that_gguf_decodes():
    decoded = {codec for codec in gguf.quants._type_traits if codec.name != "BF16"}
    assert {libggml.type_of(name) for name in NAMES if name not in NEWER_THAN_GGUF} == decoded
    assert sorted(fmt.name for fmt in FORMATS) == sorted(NAMES)
    for fmt in FORMATS:
        assert fmt.ggml_type == (42 if fmt.name == "q2_0" else libggml.type_of(fmt.name))
        assert (fmt.block_size, fmt.block_bytes) == libggml.sizes(fmt.name)


def test_q2_0_by_hand():
    """d is 1.5, and the first byte holds the codes 0, 1, 2 and 3."""
    data = np.array([0x00, 0x3E, 0b11100100] + [0b01010101] * 15, np.uint8)
    wanted = [-1.5, 0, 1.5, 3] + [0] * 60
    assert lp.dequantize(lp.Quantized.from_bytes(data, "q2_0", (64,))).tolist() == wanted
    x = np.array([-0.75, 0.74, 1.5, 0.75] + [-0.74] * 60, np.float32)
    assert lp.quantize(x, "q2_0").data.tolist() == [0x00, 0x3E, 0b10100100] + [0b01010101] * 15


def test_the_runners_q1_0_is_libggmls():
    data, shape = random_blocks("q1_0", 50)
    assert_same(
        quant_references.dequantize_few_bits(data, "q1_0"), libggml.dequantize(data, "q1_0")
    )
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    assert (quant_references.quantize_few_bits(x, "q1_0") == libggml.quantize(x, "q1_0")).all()


@each_format
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_any_bytes(name, dtype, device):
    data, shape = random_blocks(name, 401)
    values = lp.dequantize(lp.Quantized.from_bytes(data, name, shape, device=device), dtype)
    with np.errstate(all="ignore"):
        if name not in NEWER_THAN_GGUF:
            assert_same(values, gguf.dequantize(data, libggml.type_of(name)).astype(dtype))
        assert_same(values, libggml.dequantize(data, name).astype(dtype))


@each_format
def test_work_group_limits(name, gpu_group):
    data, shape = random_blocks(name, 67)
    values = lp.dequantize(lp.Quantized.from_bytes(data, name, shape))
    assert_same(values, libggml.dequantize(data, name))


@pytest.mark.parametrize("name", ["q4_0", "q6_k", "iq2_xs"])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("skip_bytes", [16, 4])
def test_output_large_enough_to_stream(name, dtype, skip_bytes):
    width = np.dtype(dtype).itemsize
    data, shape = random_blocks(name, 3 + (1 << 24) // width // libggml.sizes(name)[0], blocks=1)
    nbytes = shape[0] * shape[1] * width
    room = np.zeros(nbytes + 256, np.uint8)
    start = -room.ctypes.data % 64 + skip_bytes
    out = room[start : start + nbytes].view(dtype).reshape(shape)
    lp.dequantize(lp.Quantized.from_bytes(data, name, shape), dtype, out=out)
    with np.errstate(all="ignore"):
        assert_same(out, libggml.dequantize(data, name).astype(dtype))
    assert not room[:start].any()
    assert not room[start + nbytes :].any()


def test_only_codebooks_need_the_gguf_package():
    script = """
import sys
sys.modules["gguf"] = None
import lowp_sycl as lp
print(lp.dequantize(lp.Quantized.from_bytes(bytes(144), "q4_k", (256,))).shape)
lp.dequantize(lp.Quantized.from_bytes(bytes(50), "iq1_s", (256,)))
"""
    result = run_python("-c", script)
    assert result.stdout.strip() == "(256,)"
    assert "pip install gguf" in result.stderr
