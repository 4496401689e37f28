"""The row ops' accuracy promise, and inputs for it."""

import ml_dtypes
import numpy as np

TYPES = [np.dtype(np.float32), np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)]


def normal(shape, dtype, spread=1.0, mean=0.0, seed=0):
    return (np.random.default_rng(seed).standard_normal(shape) * spread + mean).astype(dtype)


def assert_promised(actual, exact):
    """For each row alone: within an ulp of its largest result, or in float32, an NMSE of 1e-12."""
    actual = np.asarray(actual)
    assert actual.shape == exact.shape
    error, info = np.abs(actual.astype("f8") - exact), ml_dtypes.finfo(actual.dtype)
    if actual.dtype == np.float32:
        allowed = 1e-12 * (exact**2).sum(-1) + exact.shape[-1] * 2.0**-298
        assert np.all((error**2).sum(-1) <= allowed), np.max((error**2).sum(-1) / allowed)
    else:
        largest = np.maximum(np.abs(exact).max(-1), float(info.smallest_normal))
        ulps = error.max(-1) / np.ldexp(1.0, np.frexp(largest)[1] - 1 - info.nmant)
        assert np.all(ulps <= 1), ulps.max()
