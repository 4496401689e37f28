"""Dequantizing gives the values of libggml and of the gguf package, for any bytes."""

import gguf
import libggml
import ml_dtypes
import numpy as np
import pytest
from libggml import READ_ONLY, WRITABLE
from toolkit import assert_same, run_python

import lowp_sycl as lp
from lowp_sycl.quant import ggml

each_format = pytest.mark.parametrize("name", WRITABLE + READ_ONLY)


def random_blocks(name, rows, blocks=3):
    """Their scales include NaN, infinities and subnormals."""
    size, nbytes = libggml.sizes(name)
    data = np.random.default_rng(0).integers(0, 256, (rows, blocks * nbytes), np.uint8)
    data[0], data[1] = 0, 255
    return data, (rows, blocks * size)


def test_table_has_all_that_gguf_decodes():
    decoded = {codec for codec in gguf.quants._type_traits if codec.name != "BF16"}
    assert {libggml.type_of(name) for name in ggml.FORMATS} == decoded
    for name, fmt in ggml.FORMATS.items():
        assert fmt.type_id == libggml.type_of(name)
        assert (fmt.block_size, fmt.block_bytes) == libggml.sizes(name)
        assert fmt.writable == (name in WRITABLE)


@each_format
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_any_bytes(name, dtype, device):
    data, shape = random_blocks(name, 401)
    values = lp.dequantize(lp.Quantized.from_bytes(data, name, shape, device=device), dtype)
    with np.errstate(all="ignore"):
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


@pytest.mark.parametrize("name", READ_ONLY)
def test_read_only_formats_are_not_written(name):
    with pytest.raises(lp.LowpError, match=name):
        lp.quantize(np.zeros(256, np.float32), name)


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
