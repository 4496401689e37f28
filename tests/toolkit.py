"""Helpers that several test files share."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parent.parent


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
