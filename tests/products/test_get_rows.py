"""lp.get_rows, q[i] and q[a:b]: the bits that dequantizing the whole tensor gives."""

import itertools
import pickle

import dpnp
import numpy as np
import pytest
import quant_reference as ref
from product_cases import GGML, ggml_weights, nmse, normal
from toolkit import assert_same

import lowp_sycl as lp
from lowp_sycl.ops import staging
from lowp_sycl.quant.formats import FORMATS
from lowp_sycl.runtime.context import Context

INDICES = np.array([[8, 0, 3], [3, 3, 1]])
CALLS = [
    *(
        ("int8", options)
        for options in ({}, {"axis": 0}, {"axis": -1}, {"axis": 0, "block_size": 4})
    ),
    ("uint4", {"axis": -1, "block_size": 12, "symmetric": False}),
    ("uint16", {"axis": 0, "symmetric": False}),
    ("int4", {}),
    ("float8_e4m3fn", {"block_size": (4, 16), "scale_dtype": "float16"}),
    *((name, {}) for name in ("mxfp6_e3m2", "mxfp4", "nvfp4")),
    ("mxint8", {"axis": 0}),
]


@pytest.mark.parametrize("name", GGML)
def test_ggml_formats(name, shape):
    w, values = ggml_weights(name, (9, 3 * FORMATS[name].block_size))
    for dtype in ref.VALUE_TYPES:
        assert_same(lp.get_rows(w, INDICES, dtype), values[INDICES].astype("f4").astype(dtype))


@pytest.mark.parametrize(("name", "options"), CALLS)
def test_scaled_formats(name, options, device):
    for k in 1, 77, 1024:
        w = lp.quantize(ref.weights((9, k)), name, device=device, **options)
        for dtype in ref.VALUE_TYPES:
            assert_same(lp.get_rows(w, INDICES, dtype), ref.values(w, w.codes(), dtype)[INDICES])


@pytest.mark.parametrize(
    "dtype", ["float32", "float16", "bfloat16", "float8_e5m2", "float4_e2m1fn"]
)
def test_float_weights(dtype, device):
    w = normal((9, 80), dtype)
    for view in w, w[:, 1:], w[::-1, ::-2], np.asfortranarray(w):
        assert_same(lp.get_rows(view, INDICES, device=device), view[INDICES].astype("f4"))


@pytest.mark.parametrize("make", [np.array, dpnp.asarray, lp.asarray])
@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "i4", "u4", "i8", "u8"])
def test_indices_of_any_kind_and_type(make, dtype, shape):
    w = normal((9, 40))
    indices = make(INDICES.astype(dtype))
    assert_same(lp.asnumpy(lp.get_rows(w, indices.T[::-1])), w[INDICES.T[::-1]])
    limits = np.iinfo(dtype)
    for bad in {9, limits.max, limits.min, max(limits.min, -1), min(limits.max, 1 << 32)} - {0}:
        with pytest.raises(IndexError, match=rf"indices\[1\] is {bad}, but w has 9 rows") as caught:
            lp.get_rows(w, make(np.array([2, bad, 9], dtype)))
        assert isinstance(caught.value, lp.LowpValueError)


def test_plain_indices_out_and_several_launches(replan):
    w = normal((9, 40))
    for indices in 4, [1, 2], range(3), [], np.zeros((0, 2), int):
        assert_same(lp.get_rows(w, indices), w[np.array(indices, int)])
    replan(staging, "LAUNCH_ELEMENTS", 100)
    for out in np.zeros((2, 3, 50), "f4")[..., 5:45], np.zeros((40, 3, 2), "f4").T:
        assert lp.get_rows(w, INDICES, out=out) is out
        assert_same(out, w[INDICES])


def test_indices_on_the_host_cost_no_wait(monkeypatch):
    w = lp.quantize(dpnp.ones((4, 32), dtype="f4"), "q8_0")
    monkeypatch.setattr(Context, "wait", lambda _: pytest.fail("the call waited"))
    assert lp.get_rows(w, [1, 2]).shape == (2, 32)


def test_bad_indices():
    w = normal((2, 4))
    for indices in [0.0], [True]:
        with pytest.raises(lp.LowpTypeError, match="indices must be integers"):
            lp.get_rows(w, indices)
    with pytest.raises(IndexError, match="w has 0 rows"):
        lp.get_rows(w[:0], dpnp.zeros(1, dtype="i4"))
    with pytest.raises(lp.LowpValueError, match=r"must be a matrix, but has shape \(4,\)"):
        lp.get_rows(w[0], [0])


@pytest.mark.parametrize("make", [np.array, dpnp.asarray])
@pytest.mark.parametrize(("name", "options"), [*CALLS, ("q4_0", {})])
def test_parts_of_the_first_axis(name, options, make):
    sizes = [(9, 3, 32), (9, 64), (96,)] if name == "q4_0" else [(9, 3, 33), (70, 7), (70,)]
    keys = [
        0,
        1,
        -1,
        np.int8(5),
        np.s_[:],
        np.s_[4:],
        np.s_[1:3],
        np.s_[32:64],
        np.s_[:5],
        np.s_[3:1],
    ]
    made = 0
    for size, key in itertools.product(sizes, keys):
        if len(size) == 1 and isinstance(options.get("block_size"), tuple):
            continue
        q = lp.quantize(make(ref.weights(size)), name, **options)
        try:
            part = q[key]
        except lp.LowpValueError as error:
            assert q.block_size and "first axis" in str(error)
            continue
        made += 1
        assert type(part.data) is type(q.data)
        for same in part, pickle.loads(pickle.dumps(part)):
            assert_same(lp.asnumpy(lp.dequantize(same)), lp.asnumpy(lp.dequantize(q))[key])
    assert made >= 14


@pytest.mark.parametrize("name", ["q4_k", "mxfp4", "int4:32"])
def test_an_expert_is_a_view_that_linear_takes(name):
    experts, x = lp.quantize(normal((3, 5, 256)), name), normal(256)
    assert np.shares_memory(experts[2].data, experts.data)
    for expert, values in zip(experts, lp.dequantize(experts), strict=True):
        assert nmse(lp.linear(x, expert), values.astype("f8") @ x) < 1e-8


def test_bad_keys():
    q = lp.quantize(normal((4, 32)), "q8_0")
    for key in 4, -5:
        with pytest.raises(IndexError, match=r"out of range for shape \(4, 32\)"):
            q[key]
    for key in (0, 1), [0], 1.0, True, None, np.s_[::2], np.s_[:0.5]:
        with pytest.raises(lp.LowpError, match=r"lp\.get_rows"):
            q[key]
