"""What ggml's formats do with values that they cannot hold."""

import pickle

import dpnp
import ggml_cases as cases
import libggml
import ml_dtypes
import numpy as np
import pytest
from libggml import GRIDLESS

import lowp_sycl as lp
from lowp_sycl.quant.ggml.faults import BadBlockError
from lowp_sycl.runtime.context import Context, overridden

HALF_SCALED = [name for name in GRIDLESS if not name.endswith("fp4")]


def error_of(x, name, device=None):
    with pytest.raises(BadBlockError) as caught:
        lp.quantize(x, name, device=device)
    return caught.value


@pytest.mark.parametrize("name", GRIDLESS)
def test_first_non_finite_value_is_named(name, device):
    for value, word in (np.nan, "NaN"), (np.inf, "infinite"), (-np.inf, "infinite"):
        for row, column in (0, 0), (3, 301), (70, 508):
            x = cases.gaussian((71, 512))
            x[row, column + 2] = x[-1, -1] = np.nan
            x[row, column] = value
            error = error_of(x, name, device)
            assert str(error).startswith(f"x[{row}, {column}] is {word}")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_place_is_that_in_the_view(dtype, device):
    x = cases.gaussian((64, 3)).astype(dtype)
    x[40, 1] = x[2, 2] = np.nan
    assert str(error_of(x.T, "q8_0", device)).startswith("x[1, 40] is NaN")


def test_overflowing_scale_names_its_block(device):
    x = cases.gaussian((2, 128))
    x[1, 70] = 1e7
    message = str(error_of(x, "q8_0", device))
    assert "x[1, 64:96] (block 6)" in message
    assert "overflows float16" in message


@pytest.mark.parametrize("name", HALF_SCALED)
def test_raises_just_where_ggml_overflows(name, shape):
    x = cases.made(cases.huge)[::3]
    holds = np.isfinite(libggml.dequantize(libggml.quantize(x, name), name)).all(axis=1)
    assert holds.any()
    assert not holds.all()
    lp.quantize(x[holds], name)
    for row in x[~holds]:
        assert error_of(row, name).cause == "overflow"


@pytest.mark.parametrize("name", HALF_SCALED)
def test_values_that_overflow_the_search_are_reported(name, device):
    """ggml itself turns some of these into zeros."""
    for value in 1e10, -1e13, 1e20, -3.4e38:
        x = cases.gaussian(1024)
        x[512] = value
        error = error_of(x, name, device)
        assert (error.cause, error.index) == ("overflow", 512)


def test_ggml_nvfp4_refuses_what_it_would_clip(device):
    x = cases.gaussian(256)
    x[70] = -2784
    assert lp.dequantize(lp.quantize(x, "ggml_nvfp4", device=device))[70] == -2688
    x[70] = 1e4
    assert "x[64:128] (block 1) is too large" in str(error_of(x, "ggml_nvfp4", device))
    assert lp.dequantize(lp.quantize(x, "ggml_nvfp4", check=False, device=device))[70] == 2688


def test_earlier_block_wins_and_nan_wins_within_one(device):
    x = np.ones(1024, np.float32)
    x[256], x[500] = 1e12, np.nan
    assert str(error_of(x, "q4_k", device)).startswith("x[500] is NaN")
    x[255] = 1e12
    assert str(error_of(x, "q4_k", device)).startswith("x[0:256] (block 0)")


def test_error_can_be_restated_and_pickled():
    x = np.zeros(64, np.float32)
    x[33] = np.inf
    error = pickle.loads(pickle.dumps(error_of(x, "q4_0")))
    assert isinstance(error, ValueError)
    assert isinstance(error, lp.LowpError)
    assert error.describe("w", (4, 64), skipped=128).startswith("w[2, 33] is infinite")


@pytest.mark.parametrize("name", GRIDLESS)
def test_unchecked_non_finite_spoils_its_block_alone(name, device):
    x = cases.gaussian((5, libggml.sizes(name)[0]))
    wanted = libggml.quantize(x, name)
    x[1, 17], x[3, -1] = np.nan, -np.inf
    data = lp.quantize(x, name, check=False, device=device).data
    assert (data[::2] == wanted[::2]).all()
    assert (data[1] == data[3]).all()
    spoiled = {"ggml_mxfp4": np.isinf, "ggml_nvfp4": np.logical_not}.get(name, np.isnan)
    assert spoiled(libggml.dequantize(data[1], name)).all()


def test_unchecked_does_not_wait(monkeypatch):
    x = dpnp.ones((8, 512), dtype="float32")
    waits = []
    monkeypatch.setattr(Context, "wait", waits.append)
    for view in x, x[:, ::2]:
        lp.dequantize(lp.quantize(view, "q4_k", check=False))
    assert not waits


def test_wrong_lengths_give_the_numbers():
    with pytest.raises(ValueError, match=r"576.*256|256.*576"):
        lp.quantize(np.zeros((4, 576), np.float32), "q4_k")
    with pytest.raises(ValueError, match=r"143.*144"):
        lp.Quantized.from_bytes(bytes(143), "q4_k", (256,))


@pytest.mark.parametrize("name", ["q8_0", "q4_k"])
def test_half_scales_need_no_fp16(name, pocl):
    x = cases.gaussian(256)
    with overridden(fp16="native"):
        q = lp.quantize(x, name, device=pocl)
        assert (lp.dequantize(q) == libggml.dequantize(libggml.quantize(x, name), name)).all()
        with pytest.raises(lp.UnsupportedError):
            lp.quantize(x.astype(np.float16), name, device=pocl)
        with pytest.raises(lp.UnsupportedError):
            lp.dequantize(q, "float16")
