"""Weights for the tests of products, each with its values in float64 from an outside reference."""

import functools

import libggml
import numpy as np
import quant_reference as ref

import lowp_sycl as lp
from lowp_sycl.quant.formats import FORMATS

GGML = [name for name, fmt in FORMATS.items() if fmt.ggml_type is not None]


def normal(shape, dtype="f4", seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


@functools.cache
def _blocks(name):
    """Blocks of random bytes, of which those are kept whose values are of ordinary size."""
    size, nbytes = libggml.sizes(name)
    data = np.random.default_rng(0).integers(0, 256, (3000, nbytes), np.uint8)
    largest = np.abs(libggml.dequantize(data, name)).reshape(-1, size).max(axis=1)
    return data[(largest > 3) & (largest < 3000)]


def ggml_weights(name, shape, device=None):
    """They start at an odd address."""
    blocks = _blocks(name)
    count = np.prod(shape) // libggml.sizes(name)[0]
    chosen = blocks[np.random.default_rng(1).integers(0, len(blocks), count)]
    data = np.append(np.uint8(0), chosen)[1:]
    q = lp.Quantized.from_bytes(data, name, shape, device=device)
    return q, libggml.dequantize(q.data, name).astype("f8")


def scaled_weights(name, shape, device=None, **options):
    q = lp.quantize(ref.weights(shape), name, device=device, **options)
    return q, ref.values(q, q.codes()).astype("f8")


def nmse(actual, exact):
    actual = lp.asnumpy(actual).astype("f8")
    assert actual.shape == exact.shape
    return np.square(actual - exact).sum() / np.square(exact).sum()
