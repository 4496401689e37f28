"""Helpers that several test files share."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

ROOT = Path(__file__).resolve().parents[2]


@functools.cache
def conda_prefix(name):
    """The folder of "icpx", "pocl" or "llama", fetched into the user's cache if need be."""
    command = [sys.executable, ROOT / "cmake" / "conda_env.py", name]
    return Path(
        subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    )


def run_python(*arguments, timeout=300, **environment):
    """A fresh interpreter, in the checkout, with these variables added."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )


def bits(x):
    return np.asarray(x).view(f"u{x.dtype.itemsize}")


def assert_same(actual, expected, inputs=None):
    """The same dtype, shape and bits, except that any NaN equals any other."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    with np.errstate(invalid="ignore"):
        both_nan = np.isnan(actual.astype("f8")) & np.isnan(expected.astype("f8"))
    wrong = (bits(actual) != bits(expected)) & ~both_nan
    shown = "" if inputs is None else f" for {np.asarray(inputs)[wrong][:5]}"
    assert not wrong.any(), (
        f"{wrong.sum()} differ{shown}: got {actual[wrong][:5]}, expected {expected[wrong][:5]}"
    )


def every_value(dtype):
    """Every code of a type of 16 bits or fewer."""
    dtype = np.dtype(getattr(ml_dtypes, dtype, dtype))
    return np.arange(1 << ml_dtypes.finfo(dtype).bits, dtype=f"u{dtype.itemsize}").view(dtype)


def ulp_errors(actual, exact):
    """The error of each element against float64 values, in ulps of the type of `actual`."""
    info = ml_dtypes.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        exponent = np.maximum(np.frexp(exact)[1] - 1, info.minexp)
        return np.abs(actual.astype("f8") - exact) / np.ldexp(1.0, exponent - info.nmant)
