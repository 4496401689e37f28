"""Assertions that the tests of quantization share."""

import numpy as np
import quant_reference as ref
from toolkit import assert_same

import lowp_sycl as lp


def assert_holds(q, codes, scale, zero_point=None, dtype="float32"):
    """`q` has these codes and scales, packs them as it should, and decodes to their values."""
    assert_same(q.scale, scale)
    assert (q.zero_point is None) == (zero_point is None)
    if zero_point is not None:
        assert_same(q.zero_point, zero_point)
    assert_same(q.data.reshape(-1), ref.pack(codes))
    assert_same(q.codes(), codes)
    assert_same(lp.dequantize(q, dtype), ref.values(q, codes, dtype))


def assert_equal(a, b):
    """Two Quantized, of any kinds, hold the same."""
    assert (a.format, a.shape, a.axis, a.block_size) == (b.format, b.shape, b.axis, b.block_size)
    for field in "data", "scale", "zero_point", "tensor_scale":
        left, right = getattr(a, field), getattr(b, field)
        assert (left is None) == (right is None)
        if left is not None:
            assert_same(lp.asnumpy(left), lp.asnumpy(right))


def views(x):
    """Views of a matrix that are not dense, or do not start where it does."""
    return [x[::2], x.T, x[::-1], x[1:], x[:, 3:], x[:, ::-2], np.broadcast_to(x[0], x.shape)]
