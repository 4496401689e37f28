"""The scaled formats, against NumPy and ONNX."""

import numpy as np
import onnx
import onnx.reference
import onnxruntime
import pytest
import quant_reference as ref
from quant_checks import assert_holds
from toolkit import assert_same

import lowp_sycl as lp
from lowp_sycl.runtime.context import overridden

F32 = np.float32
#: (shape, axis, block_size)
LAYOUTS = [
    *[(shape, None, None) for shape in [(), (1,), (33,), (7, 9), (70_001,)]],
    *[((37, 50), axis, None) for axis in (0, 1)],
    *[((5, 7, 9), axis, None) for axis in (0, 1, -1)],
    ((3, 4, 80), 1, None),
    ((19,), 0, None),
    ((1, 40), 0, None),
    ((5, 4100), 0, None),
    ((2, 66_000), 0, None),
    ((600, 34), 1, None),
    *[((41, 96), -1, block) for block in (1, 2, 7, 16, 32, 40, 96, 1000)],
    *[((3, 75, 22), 1, block) for block in (1, 4, 32, 50, 75)],
    ((9, 33), 1, 8),
    ((9, 33), 0, 2),
    ((101,), 0, 16),
]


@pytest.mark.parametrize("name", ["int8", "uint4", "int16", "float8_e4m3fn", "float4_e2m1fn"])
def test_every_layout(name, device):
    symmetric = name not in ("uint4", "int16")
    for shape, axis, block in LAYOUTS:
        x = ref.weights(shape)
        q = lp.quantize(x, name, axis=axis, block_size=block, symmetric=symmetric, device=device)
        assert_holds(q, *ref.scaled(x, name, axis, block, symmetric))


@pytest.mark.parametrize("dtype", ref.VALUE_TYPES)
def test_every_format_and_type(dtype, device):
    x = ref.weights((21, 70), dtype)
    x[3], x[:, 5], x[4], x[6] = 0, 0, np.abs(x[4]), -np.abs(x[6])
    for name in ref.INTEGERS + ref.FLOATS:
        for symmetric in [True, False] if name in ref.INTEGERS else [True]:
            for axis in 0, 1:
                q = lp.quantize(x, name, axis=axis, symmetric=symmetric, device=device)
                assert_holds(q, *ref.scaled(x, name, axis, None, symmetric), dtype)


def test_work_group_limits(gpu_group):
    for shape, axis, block in LAYOUTS:
        x = ref.weights(shape)
        q = lp.quantize(x, "uint8", axis=axis, block_size=block, symmetric=False)
        assert_holds(q, *ref.scaled(x, "uint8", axis, block, False))


def test_the_gpu_shape_on_pocl(pocl):
    """Teams share local memory there too, and many work-groups run at once."""
    with overridden(launch_shape="gpu"):
        for shape, axis, block in [*LAYOUTS, ((3000, 700), 0, None)]:
            x = ref.weights(shape)
            q = lp.quantize(x, "uint4", axis=axis, block_size=block, symmetric=False, device=pocl)
            assert_holds(q, *ref.scaled(x, "uint4", axis, block, False))
        x = ref.weights((3000, 96))
        assert_holds(lp.quantize(x, "mxfp6_e2m3", device=pocl), *ref.mx(x, "mxfp6_e2m3"))
        q = lp.quantize(x, "nvfp4", device=pocl)
        assert_holds(q, *ref.nvfp4(x)[:2])
        noise = ((lp.dequantize(q).astype("f8") - x) ** 2).sum(axis=1)
        np.testing.assert_allclose(lp.error(x, q, axis=0).noise, noise, rtol=1e-6)


def quantize_linear(x, name, scale, zero_point, axis, block):
    """ONNX's codes as float32, and its packed bytes."""
    helper, from_array = onnx.helper, onnx.numpy_helper.from_array
    attributes = {"axis": axis or 0, "block_size": block or 0}
    graph = helper.make_graph(
        [
            helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["q"], **attributes),
            helper.make_node("DequantizeLinear", ["q", "one"], ["y"]),
        ],
        "quantize",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, x.shape)],
        [from_array(scale, "scale"), from_array(zero_point, "zero"), from_array(F32(1), "one")],
    )
    opset = 23 if name == "float4_e2m1fn" else 21
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    # onnxruntime has no CPU kernel for float4.
    if name == "float4_e2m1fn":
        return onnx.reference.ReferenceEvaluator(model).run(None, {"x": x})[0]
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})[0]


@pytest.mark.parametrize("name", ref.INTEGERS + ref.FLOATS)
def test_given_scales_match_onnx(name, device):
    rng = np.random.default_rng(1)
    shape = 5, 13, 21
    for axis, block in (None, None), (0, None), (1, None), (2, None), (1, 4), (2, 8):
        scale_shape = np.shape(ref.extreme(np.maximum, np.ones(shape), axis, block))
        scale = np.asarray(rng.choice([0.25, 7, 0.013, 3e-4], scale_shape), F32)
        zero_point = np.zeros(scale_shape, np.dtype(name))
        if name in ref.INTEGERS:
            limits = ref.info(name)
            zero_point[...] = rng.integers(limits.min, limits.max + 1, scale_shape)
        # Halves of the scale give ties, and the tails saturate.
        steps = np.rint(ref.weights(shape) * 8 * rng.choice([1, 1, 30, 4000], shape)) / 2 + 0.0
        x = (steps * ref.spread(scale, shape, axis, block)).astype(F32)
        q = lp.quantize(
            x, name, axis=axis, block_size=block, scale=scale, zero_point=zero_point, device=device
        )
        expected = quantize_linear(x, name, scale, zero_point, axis, block)
        np.testing.assert_array_equal(q.codes().astype(F32), expected)
        shift = ref.spread(zero_point, shape, axis, block).astype("f8")
        reference = ref.to_codes(x / ref.spread(scale, shape, axis, block), name, shift)
        np.testing.assert_array_equal(reference.astype(F32), expected)
        assert q.data.tobytes() == onnx.numpy_helper.from_array(q.codes()).raw_data


def codes_of(values, name, dtype="float32", **options):
    return lp.quantize(np.array(values, np.dtype(dtype)), name, **options).codes().astype("f8")


def test_known_faults(device):
    at = {"device": device}
    assert list(codes_of([1, -1], "int16", "float16", **at)) == [32767, -32767]
    assert list(codes_of([0.5, 1.5, 2.5], "int8", scale=1, zero_point=1, **at)) == [1, 3, 3]
    assert list(codes_of([45.5], "int8", scale=7, **at)) == [6]
    assert list(codes_of([0, 0.1], "float8_e5m2", "float16", **at)) == [0, 57344]


def test_given_scale_saturates_and_passes_nan_only_unchecked(device):
    x, options = [np.inf, -np.inf, 3e38, -3e38, np.nan], {"scale": 1e-3, "device": device}
    assert list(codes_of(x[:4], "int8", **options)) == [127, -128, 127, -128]
    for name, dtype in ("int8", "float32"), ("uint4", "bfloat16"), ("float8_e5m2", "bfloat16"):
        with pytest.raises(lp.LowpValueError, match=r"x\[4\] is nan"):
            codes_of(x, name, dtype, **options)
    options["check"] = False
    assert list(codes_of(x, "int8", zero_point=5, **options)) == [127, -128, 127, -128, 5]
    assert list(codes_of(x, "uint16", **options)) == [65535, 0, 65535, 0, 0]
    assert list(codes_of(x, "float4_e2m1fn", **options)) == [6, -6, 6, -6, 0]
    for name in ref.FLOATS[:4]:
        top = float(ref.info(name).max)
        np.testing.assert_array_equal(codes_of(x, name, **options), [top, -top, top, -top, np.nan])


@pytest.mark.parametrize("name", ["int8", "uint4", "int16", "float8_e5m2"])
def test_tiny_and_huge_rows(name, device):
    sizes = np.array([0, 1e-45, 1e-43, 1e-40, 1e-38, 1e-30, 1, 1e30, 1e38])
    x = (np.linspace(-1, 1.5, 40) * sizes[:, None]).astype(F32)
    for symmetric in [True, False] if name in ref.INTEGERS else [True]:
        q = lp.quantize(x, name, axis=0, symmetric=symmetric, device=device)
        assert_holds(q, *ref.scaled(x, name, 0, None, symmetric))
        assert q.scale[0] == 1 and (q.scale > 0).all() and not lp.dequantize(q)[0].any()


def test_a_range_beyond_float32_still_has_a_scale(device):
    q = lp.quantize(F32([-3e38, 0, 2e38]), "uint8", symmetric=False, device=device)
    assert q.scale == pytest.approx(5e38 / 255, rel=1e-6)
    assert list(q.codes()) == [0, 153, 255]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["int16", "float8_e4m3fn"])
def test_dequantize_rounds_once(name, dtype, device):
    """Scales are chosen so that the float32 product is a tie of `dtype`, and the exact one not."""
    rng = np.random.default_rng(2)
    count = 20_000
    codes = ref.to_codes(rng.uniform(3, 400, count) * rng.choice([-1, 1], count), name)
    if name != "int16":
        codes[::2] = ref.to_codes(rng.uniform(0.01, 1, count // 2), name)
    lower = rng.integers(1, 0x7B00, count).astype("u2")
    lower[::4] = rng.integers(1, 200, count // 4)
    ties = sum(code.view(np.dtype(dtype)).astype("f8") for code in (lower, lower + 1)) / 2
    scale = np.abs(ties / codes.astype("f8")).astype(F32)
    q = lp.Quantized.from_codes(codes, name, scale, axis=0, device=device)
    expected = ref.values(q, codes, dtype)
    assert (lp.dequantize(q).astype(expected.dtype) != expected).sum() > count // 10
    assert_same(lp.dequantize(q, dtype), expected)


@pytest.mark.parametrize("name", ref.INTEGERS + ref.FLOATS)
def test_every_code_decodes(name, device):
    dtype = np.dtype(name)
    codes = np.arange(1 << ref.info(name).bits).astype(f"u{dtype.itemsize}").view(dtype)
    q = lp.Quantized.from_codes(codes, name, 2.7, device=device)
    for target in ref.VALUE_TYPES:
        with np.errstate(invalid="ignore"):
            assert_same(lp.dequantize(q, target), ref.values(q, codes, target))
