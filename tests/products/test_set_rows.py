"""lp.set_rows. The runner's cases cover the formats."""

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
def test_an_index_out_of_range_writes_nothing_outside(indices, device):
    whole = lp.zeros((3, 9, 64), "float32", device=device)
    for given in indices, lp.asarray(indices, device=device):
        with pytest.raises(lp.LowpIndexError, match=rf"indices\[1\] is {indices[1]}, but w has 9"):
            lp.set_rows(whole[1], given, NEW[0, 0])
        assert not lp.asnumpy(whole)[::2].any()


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
