"""lp.set_rows. The runner's cases cover the formats."""

import contextlib

import numpy as np
import pytest
import torch
from row_checks import normal
from toolkit import assert_same

import lowp_sycl as lp

CACHE, NEW = normal((2, 3, 9, 64), "f4"), normal((2, 3, 4, 64), "f4", seed=1)
INDICES = [8, 2, 0, 2]
FINAL = CACHE.copy()
FINAL[:, :, [8, 0, 2]] = NEW[:, :, [0, 2, 3]]


@pytest.mark.parametrize("dtype", ["f4", "f2", "float8_e5m2"])
def test_any_strides_and_kinds(dtype, device):
    for view in np.copy, np.asfortranarray, lambda x: x.swapaxes(0, 2).copy().swapaxes(0, 2):
        w = view(CACHE.astype(dtype))
        assert lp.set_rows(w, INDICES, view(NEW), device=device) is w
        assert_same(w, FINAL.astype(dtype))
    w = torch.zeros(2, 9, 64)
    lp.set_rows(w, torch.tensor([1], dtype=torch.int16), NEW[0, 0, :1], device=device)
    assert_same(w.sum(1).numpy(), NEW[0, 0, [0, 0]])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("uint4:16", {"symmetric": False}),
        ("int8:64", {"scale_dtype": "bfloat16"}),
        ("mxfp6_e2m3", {}),
    ],
)
def test_a_quantized_cache_has_the_bytes_of_quantize(name, options, device):
    w, whole = (lp.quantize(x, name, device=device, **options) for x in (CACHE, FINAL))
    lp.set_rows(w, INDICES, NEW)
    assert_same(w.data, whole.data)
    assert_same(lp.dequantize(w), lp.dequantize(whole))


def test_a_scale_for_each_row_and_nvfp4s_tensor_scale():
    w = lp.set_rows(lp.quantize(CACHE[0, 0], "int8", axis=0), INDICES, NEW[0, 0])
    assert_same(lp.dequantize(w), lp.dequantize(lp.quantize(FINAL[0, 0], "int8", axis=0)))
    w = lp.set_rows(lp.quantize(np.zeros_like(NEW), "nvfp4"), range(4), NEW)
    assert w.tensor_scale == 1 and lp.error(NEW, w).snr_db > 20


@pytest.mark.parametrize("indices", [[0, 9, 1, 2], [0, -1, 1, 2], [0, 1 << 40, 1, 2]])
def test_an_index_out_of_range_writes_nothing(indices, device):
    whole = lp.zeros((3, 9, 64), "float32", device=device)
    for given in indices, lp.asarray(indices, device=device):
        with pytest.raises(lp.LowpIndexError, match=rf"indices\[1\] is {indices[1]}, but w has 9"):
            lp.set_rows(whole[1], given, NEW[0, 0])
        assert not lp.asnumpy(whole).any()


@pytest.mark.parametrize(
    ("w", "values", "message"),
    [
        (lambda: lp.quantize(CACHE, "int8"), NEW, "share their scales"),
        (lambda: lp.quantize(CACHE, "mxfp4", axis=2), NEW, "share their scales"),
        (lambda: lp.quantize(CACHE, "q8_0"), NEW * np.nan, r"\[0, 0, 0, 0\] is NaN"),
        (lambda: lp.quantize(CACHE, "int8:32"), NEW * np.inf, "is -?inf"),
        (CACHE.copy, NEW[..., :3, :], r"must be \(n,\) and \(2, 3, n, 64\)"),
        (lambda: np.broadcast_to(CACHE, CACHE.shape), NEW, "read-only"),
        (lambda: CACHE, CACHE[:, :, :4], "overlaps"),
    ],
)
def test_wrong_calls(w, values, message):
    with pytest.raises(lp.LowpValueError, match=message):
        lp.set_rows(w(), INDICES, values)


@pytest.mark.parametrize("name", ["q8_0", "uint4:16", "mxfp4", "nvfp4"])
def test_a_call_that_raises_leaves_a_quantized_cache_as_it_was(name, device):
    w = lp.quantize(lp.asarray(CACHE, device=device), name)
    before, with_nan = lp.asnumpy(lp.dequantize(w)), NEW.copy()
    with_nan[1, 2, 3, 63] = np.nan
    for indices, values in (INDICES, with_nan), ([8, 2, 0, 9], NEW), ([1], with_nan[:, :, 3:]):
        with pytest.raises(lp.LowpError, match=r"(?i)is (nan|9)"):
            lp.set_rows(w, lp.asarray(indices, device=device), values)
        assert_same(lp.asnumpy(lp.dequantize(w)), before)


def test_a_bad_replay_does_not_stop_the_next_from_writing():
    w, values = lp.zeros((4, 8), "float32"), lp.asarray(np.ones((2, 8), "f4"))
    indices, bad, good = (lp.asarray(np.array(k, "i4")) for k in ([0, 0], [0, 4], [2, 3]))
    with lp.record() as step:
        lp.set_rows(w, indices, values)
    for given in bad, good:
        lp.cast(given, "int32", out=indices)
        step()
    with pytest.raises(lp.LowpIndexError):
        lp.synchronize()
    assert lp.asnumpy(w)[:, 0].tolist() == [1, 0, 1, 1]


@pytest.mark.parametrize("size", [1e-3, 1e4])
def test_nvfp4_refuses_rows_that_its_tensor_scale_cannot_hold(size, device):
    zeros, values = np.zeros_like(NEW), NEW.copy()
    values[1, 0, 2] *= size
    w = lp.quantize(zeros, "nvfp4", device=device)
    with pytest.raises(lp.LowpValueError, match=r"values\[1, 0, 2\] is too small .* tensor_scale="):
        lp.set_rows(w, range(4), values)
    assert not lp.dequantize(w).any()
    w = lp.quantize(zeros, "nvfp4", tensor_scale=size / 10, device=device)
    assert lp.error(NEW * size, lp.set_rows(w, range(4), NEW * size)).nmse < 0.012
    assert not lp.dequantize(lp.set_rows(w, range(4), zeros)).any()


def test_each_row_that_nvfp4_takes_keeps_its_accuracy():
    w, taken = lp.quantize(np.zeros((1, 1024), "f4"), "nvfp4"), 0
    for size in np.geomspace(1e-4, 1e5, 60):
        row = normal((1, 1024), "f4") * np.float32(size)
        with contextlib.suppress(lp.LowpValueError):
            assert lp.error(row, lp.set_rows(w, [0], row)).nmse < 0.025
            taken += 1
    assert taken >= 30


def test_a_slice_cannot_change_the_scales_of_other_rows():
    x = CACHE[0]
    for name, options, write in [
        ("int8", {"axis": 1}, lambda q: lp.set_rows(q[0], [0], x[0, :1] * 100)),
        ("int8", {"axis": 1}, lambda q: lp.set_rows(q[:2][:], [0], x[:2, :1] * 100)),
        ("int8", {}, lambda q: lp.quantize(x[0] * 100, "int8", out=q[0])),
        ("int8", {}, lambda q: lp.quantize(x[0], "int8", scale=3, out=q[0])),
        ("int8:4x32", {}, lambda q: lp.quantize(x[0, :2] * 100, "int8:4x32", out=q[0][:2])),
        ("nvfp4", {}, lambda q: lp.quantize(x[0] * 100, "nvfp4", out=q[0])),
    ]:
        q = lp.quantize(x, name, **options)
        with pytest.raises(lp.LowpValueError, match=r"slice that shares its \w*scale"):
            write(q)
        assert_same(lp.dequantize(q), lp.dequantize(lp.quantize(x, name, **options)))
    with pytest.raises(lp.LowpValueError, match="inside a byte"):
        lp.quantize(
            x[0, 1:2, :5], "int4", axis=0, out=lp.quantize(x[0, :, :5], "int4", axis=0)[1:2]
        )


def test_a_slice_that_keeps_the_shared_scale_is_written():
    x = CACHE[0]
    q = lp.quantize(np.zeros_like(x), "nvfp4", tensor_scale=0.1)
    lp.set_rows(q[0], range(9), x[0])
    lp.quantize(x[1], "nvfp4", tensor_scale=0.1, out=q[1])
    lp.quantize(x[2], "nvfp4", tensor_scale=q.tensor_scale, out=q[2])
    assert_same(lp.dequantize(q), lp.dequantize(lp.quantize(x, "nvfp4", tensor_scale=0.1)))
