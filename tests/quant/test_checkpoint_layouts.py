"""What checkpoints need of quantization: 2-D blocks, scales of 16 bits, and packed data."""

import pickle

import numpy as np
import pytest
import quant_reference as ref
from quant_checks import assert_equal, assert_holds, views
from toolkit import assert_same

import lowp_sycl as lp
from lowp_sycl.check import quant_references
from lowp_sycl.ops import staging


def assert_as_defined(x, name, device=None, **options):
    q = lp.quantize(x, name, device=device, **options)
    fields = quant_references.quantize(x, name, **options)
    assert_holds(q, fields["codes"], fields["scale"], fields.get("zero_point"))
    return q


def test_a_2d_block_shares_one_scale():
    x = np.float32([[127, 1, 254], [2, 3, 4], [508, 8, -63.5]])
    q = lp.quantize(x, "int8", block_size=(2, 2))
    assert (q.axis, q.block_size) == (None, (2, 2))
    assert q.scale.tolist() == [[1, 2], [4, 0.5]]
    assert q.codes().tolist() == [[127, 1, 127], [2, 3, 2], [127, 2, -127]]


@pytest.mark.parametrize(
    ("size", "block"),
    [
        ((256, 384), (128, 128)),
        ((130, 200), (128, 128)),
        ((2, 3, 11, 37), (4, 16)),
        ((3, 8, 32), (4, 32)),
        ((5, 7), (1, 3)),
        ((5, 7), (3, 1)),
        ((2, 5, 7), (100, 100)),
        ((3, 1, 9), (2, 2)),
    ],
)
def test_2d_blocks(device, size, block):
    x = ref.weights(size)
    assert_as_defined(x, "float8_e4m3fn", device, block_size=block)
    q = assert_as_defined(x, "int4", device, block_size=block, symmetric=False)
    assert lp.error(x, q, axis=-2).noise == pytest.approx(
        lp.error(x, lp.dequantize(q), axis=-2).noise
    )


@pytest.mark.parametrize("limit", [16, 100, 256])
def test_2d_blocks_cut_between_launches(device, replan, limit):
    replan(staging, "LAUNCH_ELEMENTS", limit)
    assert_as_defined(ref.weights((2, 14, 21)), "int4", device, block_size=(5, 8 + limit % 7))


def test_2d_blocks_of_views_and_of_nothing():
    for view in views(ref.weights((12, 40))):
        assert_as_defined(view, "int8", block_size=(5, 16))
    q = lp.quantize(np.zeros((2, 0, 9), np.float32), "int8", block_size=[4, 4])
    assert (q.scale.shape, lp.dequantize(q).shape) == ((2, 0, 3), (2, 0, 9))


@pytest.mark.parametrize("scale_dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "layout", [{}, {"axis": 0}, {"axis": 1}, {"axis": 1, "block_size": 32}, {"block_size": (4, 16)}]
)
def test_codes_use_the_rounded_scale(device, layout, scale_dtype):
    x = ref.weights((19, 80))
    assert_as_defined(x, "float8_e4m3fn", device, scale_dtype=scale_dtype, **layout)
    q = assert_as_defined(x, "int4", device, symmetric=False, scale_dtype=scale_dtype, **layout)
    assert q.scale.dtype == scale_dtype


def test_scales_at_the_ends_of_float16():
    q = assert_as_defined(
        np.float32([[1e-7, 0], [0, 0], [1e-3, 1e-4]]), "int8", axis=0, scale_dtype="float16"
    )
    assert q.scale[:2].tolist() == [2.0**-24, 1]
    large = np.float32([1e7, 1])
    with pytest.raises(ValueError, match="too large for a scale in float16"):
        lp.quantize(large, "int8", scale_dtype="float16")
    assert np.isnan(lp.quantize(large, "int8", scale_dtype="float16", check=False).scale)
    with pytest.raises(ValueError, match=r"x\[1\] is nan"):
        lp.quantize(np.float32([1, np.nan]), "int8", scale_dtype="bfloat16")
    assert_as_defined(large, "int8", scale_dtype="bfloat16")


def test_a_given_scale_is_rounded_too():
    assert_as_defined(ref.weights((40,)), "int8", scale=0.1, scale_dtype="bfloat16")
    with pytest.raises(ValueError, match="positive and finite in float16"):
        lp.quantize(ref.weights((40,)), "int8", scale=1e-9, scale_dtype="float16")


def test_a_name_may_hold_the_block_size():
    x = ref.weights((6, 64))
    assert_equal(lp.quantize(x, "int4:32"), lp.quantize(x, "int4", axis=-1, block_size=32))
    assert_equal(lp.quantize(x, "int4:2", axis=0), lp.quantize(x, "int4", axis=0, block_size=2))
    assert_equal(lp.quantize(x, "INT8:4x16"), lp.quantize(x, "int8", block_size=(4, 16)))
    assert lp.supports("quantize", "float32", format="int4:32")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("int4:0", {}, "such as int4:32"),
        ("int4:", {}, "such as int4:32"),
        ("q4_0:32", {}, "not a scaled format"),
        ("int4:32", {"block_size": 16}, "but the format is int4:32"),
        ("int8", {"block_size": (2, 2), "axis": 0}, "leave axis out"),
        ("int8", {"block_size": (2, 2, 2)}, r"\(rows, columns\)"),
        ("int8", {"block_size": (2, 0)}, "at least 1"),
        ("mxfp4", {"block_size": (32, 32)}, "has blocks of 32"),
        ("mxfp4", {"scale_dtype": "float16"}, "for the scaled formats"),
        ("int8", {"scale_dtype": "float64"}, "float32, float16 or bfloat16"),
    ],
)
def test_bad_options(name, options, message):
    with pytest.raises(lp.LowpError, match=message):
        lp.quantize(ref.weights((4, 32)), name, **options)


def test_2d_blocks_need_two_axes():
    with pytest.raises(ValueError, match="last two axes"):
        lp.quantize(ref.weights((32,)), "int8:4x4")


def test_the_new_layouts_go_everywhere():
    x, options = ref.weights((2, 9, 40)), {"block_size": (4, 16), "scale_dtype": "bfloat16"}
    q = lp.quantize(x, "uint4", **options)
    assert "scale_dtype='bfloat16'" in repr(q)
    out = lp.quantize(x * 3, "uint4", **options)
    assert lp.quantize(x, "uint4", out=out, **options) is out
    rebuilt = lp.Quantized.from_codes(
        q.codes(), "uint4", q.scale, zero_point=q.zero_point, **options
    )
    for other in out, rebuilt, q.to(q.device), pickle.loads(pickle.dumps(q)):
        assert_equal(other, q)
        assert_same(lp.asnumpy(lp.dequantize(other)), lp.dequantize(q))
    with pytest.raises(ValueError, match="out has"):
        lp.quantize(x, "uint4", block_size=(4, 16), out=out)
    assert lp.Quantized.from_codes(q.codes(), "uint4:4x16", q.scale).scale.dtype == np.float32


def repacked(q, data=None):
    return lp.Quantized.from_packed(
        q.data if data is None else data,
        *(q.format, q.shape, q.scale),
        **{name: getattr(q, name) for name in ("zero_point", "axis", "block_size", "tensor_scale")},
    )


@pytest.mark.parametrize("kind", [np.asarray, lp.asarray])
@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("int4", (3, 5), {}),
        ("int4:8", (3, 32), {"symmetric": False, "scale_dtype": "float16"}),
        ("int16", (), {}),
        ("float8_e4m3fn:2x8", (2, 3, 20), {"scale_dtype": "bfloat16"}),
        ("mxfp6_e2m3", (3, 33), {}),
        ("nvfp4", (32, 3), {"axis": 0}),
        ("q8_0", (2, 32), {}),
        ("int8", (0, 4), {"axis": 1}),
    ],
)
def test_from_packed_is_the_inverse_of_data(kind, name, shape, options):
    q = lp.quantize(kind(ref.weights(shape)), name, **options)
    for other in repacked(q), repacked(q, lp.asnumpy(q.data).tobytes()):
        assert_equal(other, q)
        assert_same(lp.asnumpy(lp.dequantize(other)), lp.asnumpy(lp.dequantize(q)))
    assert type(repacked(q).data) is type(q.data)


def test_from_packed_copies_only_what_it_must():
    q = lp.quantize(ref.weights((4, 8)), "int16", axis=0)
    assert np.shares_memory(repacked(q).data, q.data)
    assert not np.shares_memory(repacked(q).scale, q.scale)
    odd = np.frombuffer(b"\0" + q.data.tobytes(), np.uint8)[1:]
    assert repacked(q, odd).data.ctypes.data % 2 == 0
    assert_equal(repacked(q, odd), q)
    assert_equal(repacked(q, np.asfortranarray(q.data)), q)


def test_from_packed_refuses_what_does_not_fit():
    q = lp.quantize(ref.weights((4, 32)), "int4:16")
    for data, message in [
        (q.data[1:], "has 48 bytes, but int4 of shape"),
        (q.data.T, r"has shape \(16, 4\)"),
        (q.data.view(np.int8), "must be bytes or uint8"),
    ]:
        with pytest.raises(lp.LowpError, match=message):
            repacked(q, data)
    with pytest.raises(ValueError, match="scale has shape"):
        lp.Quantized.from_packed(q.data, "int4:8", q.shape, q.scale)
    with pytest.raises(ValueError, match="keeps its scales in data"):
        lp.Quantized.from_packed(bytes(34), "q8_0", (32,), 1.0)


@pytest.mark.parametrize(
    ("name", "columns", "options"),
    [
        ("float8_e4m3fn:8x128", 288, {"scale_dtype": "bfloat16"}),
        ("int8:8x32", 96, {"scale_dtype": "float16", "symmetric": False}),
        ("int4:8x5", 33, {}),
        ("int8", 64, {"axis": 1, "scale_dtype": "bfloat16"}),
    ],
)
def test_products_and_rows_of_an_expert(device, name, columns, options):
    stack = lp.quantize(ref.weights((2, 19, columns)), name, device=device, **options)
    w, wanted = stack[1], ref.values(stack, stack.codes())[1]
    assert_same(lp.dequantize(w[8:]), wanted[8:])
    assert_same(lp.dequantize(w[9]), wanted[9])
    assert_same(lp.get_rows(w, [18, 0, 9]), wanted[[18, 0, 9]])
    for batch in 1, 40:
        x = np.random.default_rng(0).standard_normal((batch, columns), np.float32)
        exact = x.astype("f8") @ wanted.astype("f8").T
        assert np.square(lp.linear(x, w) - exact).sum() < 1e-8 * np.square(exact).sum()
