"""Weights for the tests of products, each with its values in float64 from an outside reference."""

import functools

import libggml
import numpy as np
import quant_reference as ref
from toolkit import assert_same

import lowp_sycl as lp
from lowp_sycl.quant.formats import FORMATS

GGML = [name for name, fmt in FORMATS.items() if fmt.ggml_type is not None]
#: Each reaches another kernel, or another way to fetch scales.
SCALED = [
    ("int8", {}),
    ("int8", {"axis": 0}),
    ("int8", {"axis": 1}),
    ("int8", {"axis": 0, "block_size": 3}),
    ("uint8", {"axis": 1, "block_size": 32, "symmetric": False}),
    ("int4", {"axis": 1, "block_size": 128, "scale_dtype": "bfloat16"}),
    ("int4", {"axis": 1, "block_size": 352, "symmetric": False}),
    ("uint4", {"axis": 1, "block_size": 64}),
    ("uint4", {"axis": 1, "block_size": 7}),
    ("int4", {"block_size": (4, 96)}),
    ("int8", {"axis": 1, "block_size": 16}),
    ("uint4", {"axis": 1, "block_size": 48, "symmetric": False}),
    ("uint16", {"axis": 0}),
    ("int16", {"axis": 1, "block_size": 16}),
    ("float8_e4m3fn", {"axis": 1, "block_size": 16}),
    ("float4_e2m1fn", {"axis": 1, "block_size": 64}),
    ("float8_e4m3fn", {"block_size": (5, 128)}),
    ("float8_e4m3fnuz", {"axis": 0}),
    ("float8_e5m2", {"axis": 1}),
    ("float8_e5m2fnuz", {}),
    ("float4_e2m1fn", {"axis": 1, "block_size": 48}),
    *((name, {}) for name in (*ref.MX, "nvfp4")),
    ("mxfp4", {"axis": 0}),
]


def normal(shape, dtype="f4", seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


@functools.cache
def _blocks(name):
    """Blocks of random bytes, of which those are kept whose values are of ordinary size."""
    size, nbytes = libggml.sizes(name)
    data = np.random.default_rng(0).integers(0, 256, (3000, nbytes), np.uint8)
    largest = np.abs(libggml.dequantize(data, name)).reshape(-1, size).max(axis=1)
    return data[(largest > 3) & (largest < 3000)]


def ggml_weights(name, shape, device=None, skew=0):
    """They start `skew` bytes past an aligned address."""
    blocks = _blocks(name)
    count = np.prod(shape) // libggml.sizes(name)[0]
    chosen = blocks[np.random.default_rng(1).integers(0, len(blocks), count)]
    data = np.append(np.zeros(skew, np.uint8), chosen)[skew:]
    q = lp.Quantized.from_bytes(data, name, shape, device=device)
    return q, libggml.dequantize(q.data, name).astype("f8")


def scaled_weights(name, shape, device=None, **options):
    q = lp.quantize(ref.weights(shape), name, device=device, **options)
    return q, ref.values(q, q.codes()).astype("f8")


def nmse(actual, exact):
    actual = lp.asnumpy(actual).astype("f8")
    assert actual.shape == exact.shape
    return np.square(actual - exact).sum() / np.square(exact).sum()


def assert_product(w, values, device=None):
    """Right for 7 rows of x, each of which has the same bits in smaller batches."""
    x = np.random.default_rng(2).uniform(-1, 1, (7, values.shape[1])).astype(np.float32)
    y = lp.linear(x, w, device=device)
    assert nmse(y, x @ values.T) <= 1e-8
    for rows in np.s_[4], np.s_[1:3], np.s_[2:]:
        assert_same(lp.linear(x[rows], w, device=device), y[rows])
