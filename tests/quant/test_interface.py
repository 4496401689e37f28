"""quantize, dequantize and Quantized as a user meets them: kinds, views, out=, pickles, errors."""

import multiprocessing
import pickle
import pydoc
import re

import dpctl
import dpnp
import numpy as np
import pytest
import quant_reference as ref
from quant_checks import assert_equal, assert_holds, views
from toolkit import assert_same, bits

import lowp_sycl as lp
from lowp_sycl.ops import staging
from lowp_sycl.quant.formats import FORMATS
from lowp_sycl.quant.quantized import assemble
from lowp_sycl.runtime.context import Context, overridden

F32 = np.float32
X = ref.weights((6, 64))
CALLS = [
    ("int8", {}),
    ("int8", {"axis": 0}),
    ("uint4", {"axis": 1, "symmetric": False}),
    ("int4", {"axis": 1, "block_size": 12}),
    ("int16", {"axis": 0, "block_size": 5, "symmetric": False}),
    ("float8_e4m3fn", {"scale": 0.5}),
    ("mxfp6_e3m2", {}),
    ("mxfp4", {"axis": 0}),
    ("nvfp4", {}),
]
each_call = pytest.mark.parametrize(("name", "options"), [*CALLS, ("q8_0", {})])


def arrays_of(q):
    return [a for a in (q.data, q.scale, q.zero_point, q.tensor_scale) if a is not None]


def test_members():
    q = lp.quantize(X, "UInt4", axis=-1, block_size=24)
    assert (q.format, q.shape, q.axis, q.block_size) == ("uint4", (6, 64), 1, 24)
    assert (q.data.shape, q.scale.shape, q.zero_point.shape) == ((6, 32), (6, 3), (6, 3))
    assert (q.nbytes, q.size, q.ndim, q.tensor_scale) == (192 + 18 * 5, 384, 2, None)
    assert "format='uint4', shape=(6, 64), axis=1, block_size=24, nbytes=282" in repr(q)
    q = lp.quantize(X, "Q8_0")
    assert (q.format, q.axis, q.block_size, q.data.shape) == ("q8_0", 1, 32, (6, 68))
    assert (q.nbytes, q.scale, q.zero_point) == (6 * 68, None, None)
    assert lp.quantize(X, "mxfp6_e2m3").nbytes * 8 == X.size * 6.25
    assert lp.quantize(X[:3, :5], "int4").data.shape == (8,)
    assert lp.quantize(X, np.int8).format == "int8"


@each_call
def test_kinds(name, options):
    expected = lp.quantize(X, name, **options)
    assert all(type(array) is np.ndarray for array in arrays_of(expected))
    for x in dpnp.asarray(X), lp.asarray(X):
        q = lp.quantize(x, name, **options)
        assert type(q.data) is type(lp.dequantize(q)) is type(x)
        assert isinstance(lp.dequantize(q, "bfloat16"), lp.Array)
        assert_equal(q, expected)
        assert_same(lp.asnumpy(lp.dequantize(q)), lp.dequantize(expected))


@pytest.mark.parametrize("part", [100, 128, 1 << 21])
@pytest.mark.parametrize(("name", "options"), CALLS)
def test_views_in_parts(name, options, part, shape, replan):
    replan(staging, "STAGED_ELEMENTS", part)
    cube = ref.weights((4, 7, 30))
    for x in *views(X), *views(ref.weights((5, 259))), cube[::-1], cube.transpose(2, 0, 1):
        expected = lp.quantize(np.ascontiguousarray(x), name, **options)
        assert_equal(lp.quantize(x, name, **options), expected)
        out = np.zeros(x.shape[::-1], F32).T[::-1]
        assert lp.dequantize(expected, out=out) is out
        assert_same(out, lp.dequantize(expected))


@pytest.mark.parametrize(("name", "options"), CALLS)
def test_dense_arrays_in_several_launches(name, options, shape, replan):
    inputs = ref.weights((9, 96)), ref.weights((3, 1001)), ref.weights((4, 70, 6))
    whole = [lp.quantize(x, name, **options) for x in inputs]
    values = list(map(lp.dequantize, whole))
    replan(staging, "LAUNCH_ELEMENTS", 256)
    for x, expected, expected_values in zip(inputs, whole, values, strict=True):
        assert_equal(lp.quantize(x, name, **options), expected)
        assert_same(lp.dequantize(expected), expected_values)


@each_call
def test_device_views(name, options, pocl):
    x = ref.weights((64, 128))
    for device in None, pocl:
        there = dpnp.asarray(x, device=device)
        for view in lambda a: a[1:], lambda a: a.T[::-2], lambda a: a[::2, 32:]:
            expected = lp.quantize(view(x).copy(), name, **options)
            assert_equal(lp.quantize(view(there), name, **options), expected)


@pytest.mark.parametrize(("name", "options"), CALLS)
def test_nothing_is_written_past_the_end(name, options, shape):
    def guarded(like):
        memory = np.full(like.nbytes + 128, 0xA5, "u1")
        guards.append(memory)
        return memory[64 : 64 + like.nbytes].view(like.dtype).reshape(like.shape)

    for size in (1, 1), (3, 7), (1, 15), (17, 1), (1, 32), (3, 32), (9, 32), (2, 257), (33, 16):
        x, guards = ref.weights(size), []
        expected = lp.quantize(x, name, **options)
        arrays = {field: guarded(array) for field, array in expected._arrays.items()}
        out = assemble(expected._layout, arrays, expected._queue)
        assert_equal(lp.quantize(x, name, out=out, **options), expected)
        assert_same(lp.dequantize(out, out=guarded(x)), lp.dequantize(expected))
        assert all((g[:64] == 0xA5).all() and (g[-64:] == 0xA5).all() for g in guards)


@each_call
def test_out(name, options):
    for move in np.asarray, dpnp.asarray:
        out = lp.quantize(move(X * 3 + 1), name, **options)
        data = out.data
        assert lp.quantize(move(X), name, out=out, **options) is out and out.data is data
        assert_equal(out, lp.quantize(X, name, **options))


def test_out_may_not_hold_x():
    out = lp.quantize(X[0], "int8", axis=0)
    with pytest.raises(lp.LowpValueError, match="out overlaps x"):
        lp.quantize(out.scale, "int8", axis=0, out=out)


def test_out_may_supply_the_scales():
    out = lp.quantize(dpnp.asarray(X), "uint8", axis=0, symmetric=False)
    options = {"axis": 0, "scale": out.scale, "zero_point": out.zero_point}
    expected = lp.quantize(X / 2, "uint8", **options)
    assert_equal(lp.quantize(X / 2, "uint8", out=out, **options), expected)


@pytest.mark.parametrize(
    ("name", "options"), [("int8", {"axis": 0}), ("int16", {"scale": 0.01}), ("mxfp8_e4m3", {})]
)
def test_outputs_large_enough_to_stream(name, options):
    rows = ref.weights((64, 1024))
    small = lp.quantize(rows, name, **options)
    q = lp.quantize(np.tile(rows, (256, 1)), name, **options)
    assert (q.data.reshape(256, 64, -1) == small.data).all()
    for dtype in "float32", "bfloat16":
        values = bits(lp.dequantize(q, dtype)).reshape(256, 64, -1)
        assert (values == bits(lp.dequantize(small, dtype))).all()


def test_no_full_size_temporary(monkeypatch):
    x = dpnp.ones((16384, 8192), dtype="f4").T
    # A block that an earlier call left would hide a temporary.
    lp.release_memory()
    sizes, allocate = [], Context.allocate
    monkeypatch.setattr(Context, "allocate", lambda *a: sizes.append(a[1]) or allocate(*a))
    for name, options in ("int8", {"axis": 0}), ("int8", {"axis": 1}), ("nvfp4", {}):
        q = lp.quantize(x, name, **options)
        assert lp.error(x, q).snr_db > 100
        lp.dequantize(q, out=x)
    assert max(sizes) <= x.nbytes // 4


@each_call
def test_check_false_does_not_wait(name, options, monkeypatch):
    x = dpnp.asarray(X)
    with monkeypatch.context() as patch:
        patch.setattr(Context, "wait", lambda _: pytest.fail("the call waited"))
        q = lp.quantize(x, name, check=False, **options)
        lp.dequantize(q)
    assert_equal(q, lp.quantize(X, name, **options))


@pytest.mark.parametrize("size", [(0,), (0, 64), (3, 0)])
@pytest.mark.parametrize("name", ["uint4", "float8_e5m2", "mxfp4", "nvfp4", "q4_0"])
def test_empty(name, size):
    axes = [None, 0, -1] if FORMATS[name].element else [None]
    for axis in axes:
        for x in np.ones(size, F32), dpnp.ones(size, dtype="f4"):
            q = lp.quantize(x, name, axis=axis)
            assert (q.data.size, lp.dequantize(q).shape) == (0, size)
            assert FORMATS[name].block_size or (lp.asnumpy(q.scale) == 1).all()


@pytest.mark.parametrize(("name", "options"), CALLS)
def test_from_codes(name, options):
    for x in X, X[:5, :7], lp.asarray(X):
        q = lp.quantize(x, name, **options)
        placed = {"axis": q.axis, "block_size": q.block_size, "tensor_scale": q.tensor_scale}
        copy = lp.Quantized.from_codes(q.codes(), name, q.scale, zero_point=q.zero_point, **placed)
        assert_equal(copy, q)


def test_from_codes_takes_what_other_tools_store():
    codes = np.array([[-8, 0, 7], [1, -1, 2]])
    scale = np.array([[0.5], [2]], "f2")
    q = lp.Quantized.from_codes(dpnp.asarray(codes, "i1"), "int4", scale, zero_point=[1, 0], axis=0)
    assert lp.asnumpy(lp.dequantize(q)).tolist() == [[-4.5, -0.5, 3], [2, -2, 4]]
    q = lp.Quantized.from_codes(codes.astype("i1").T, "mxint8", np.full((3, 1), 133, "u1"))
    assert_same(lp.dequantize(q), codes.T.astype(F32))


def test_from_bytes():
    q = lp.quantize(X, "q4_0")
    wide = np.repeat(q.data, 2, axis=1)
    on_device = dpnp.asarray(wide)[:, ::2], dpnp.asarray(q.data.ravel()), lp.asarray(q.data)
    for data in q.data.tobytes(), bytearray(q.data), memoryview(q.data), wide[:, ::2], *on_device:
        copy = lp.Quantized.from_bytes(data, "Q4_0", X.shape)
        assert_equal(copy, q)
        assert_same(lp.asnumpy(lp.dequantize(copy)), lp.dequantize(q))
    tail = lp.Quantized.from_bytes(dpnp.asarray(q.data.ravel())[72:], "q4_0", (4, 64))
    assert_same(lp.asnumpy(lp.dequantize(tail)), lp.dequantize(q)[2:])


@each_call
def test_to_and_pickle(name, options, pocl):
    expected = lp.quantize(X, name, **options)
    for x in X, dpnp.asarray(X), lp.asarray(X):
        q = lp.quantize(x, name, **options)
        moved = q.to(pocl)
        assert moved.data.device == moved.device != q.device
        assert_same(lp.asnumpy(lp.dequantize(moved)), lp.dequantize(expected))
        for original in q, moved:
            copy = pickle.loads(pickle.dumps(original))
            assert_equal(copy, expected)
            assert list(map(type, arrays_of(copy))) == list(map(type, arrays_of(original)))
            assert copy.device == original.device


def test_the_stored_form_of_a_pickle():
    """Old pickles call this function with these arguments, so neither may change."""
    function = pickle.loads(b"clowp_sycl.quant.quantized\n_unpickle\n.")
    arrays = {
        "data": (np.array([0x21, 0x0F], "u1"), "uint8"),
        "scale": (np.array(0x40000000, "u4"), "float32"),
    }
    for kind in "numpy", "dpnp", "lowp_sycl":
        q = function("int4", (3,), None, None, arrays, kind, "level_zero:gpu:99")
        assert lp.asnumpy(lp.dequantize(q)).tolist() == [2, 4, -2]


def test_spawn():
    q = lp.quantize(dpnp.asarray(X), "nvfp4")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        values = pool.apply_async(lp.dequantize, (q, "bfloat16")).get(timeout=120)
    assert_same(lp.asnumpy(values), lp.asnumpy(lp.dequantize(q, "bfloat16")))


def test_fp16_policy(pocl):
    x = X.astype("f2")
    with overridden(fp16="native"):
        q = lp.quantize(X, "int8", device=pocl)
        for call in (
            lambda: lp.quantize(x, "int8", device=pocl),
            lambda: lp.dequantize(q, "float16"),
            lambda: lp.error(x, q),
        ):
            with pytest.raises(lp.UnsupportedError):
                call()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("name", "options"), CALLS[:5] + CALLS[-1:])
def test_check_names_the_first_bad_value(name, options, dtype, device):
    for bad in np.nan, np.inf, -np.inf:
        x = ref.weights((6, 64), dtype)
        x[2, 37], x[4, 1] = bad, np.nan
        with pytest.raises(lp.LowpValueError, match=rf"x\[2, 37\] is {bad}"):
            lp.quantize(x, name, device=device, **options)
        q = lp.quantize(x, name, check=False, device=device, **options)
        spoilt = ref.spread(np.isnan(q.scale.astype(F32)), x.shape, q.axis, q.block_size)
        assert spoilt[2, 37] and (np.isnan(lp.dequantize(q)) == spoilt).all()


@pytest.mark.parametrize("bad", [0, -1, np.nan, np.inf, 1e-60, 1e60])
def test_a_bad_given_scale_is_named_and_nothing_is_written(bad, device):
    out = lp.quantize(X, "int8", axis=0, device=device)
    with pytest.raises(lp.LowpValueError, match=r"scale\[3\] is .*positive and finite"):
        lp.quantize(X, "int8", axis=0, scale=[1, 1, 1, bad, bad, 1], out=out)
    assert_holds(out, *ref.scaled(X, "int8", 0))


def quantizing(*arguments, **options):
    return lambda: lp.quantize(*arguments, **options)


def from_codes(*arguments, **options):
    return lambda: lp.Quantized.from_codes(*arguments, **options)


CODES = np.zeros((2, 32), "i1")
VALUE_ERRORS = {
    "'q9_9' is unknown": quantizing(X, "q9_9"),
    "iq2_xs needs importance": quantizing(X, "iq2_xs"),
    "axis 2 is out of range": quantizing(X, "int8", axis=2),
    "block_size needs the axis": quantizing(X, "int8", block_size=8),
    "block_size must be at least 1": quantizing(X, "int8", axis=0, block_size=0),
    "mxfp4 has blocks of 32, not 16": quantizing(X, "mxfp4", block_size=16),
    r"shape \(\) has none": quantizing(F32(1), "nvfp4"),
    "along the last axis only": quantizing(X, "q8_0", axis=0),
    "q4_k has blocks of 256, but .* rows of 64": quantizing(X, "q4_k"),
    "symmetric=False is for .* not float8_e5m2": quantizing(X, "float8_e5m2", symmetric=False),
    "symmetric=False is for .* not mxint8": quantizing(X, "mxint8", symmetric=False),
    "scale_mode is for the MX formats": quantizing(X, "int8", scale_mode="floor"),
    "'up' is not one of floor": quantizing(X, "mxfp4", scale_mode="up"),
    "scale: q8_0 computes its own": quantizing(X, "q8_0", scale=1),
    "zero_point needs a scale": quantizing(X, "int8", zero_point=1),
    "float8_e5m2 is symmetric": quantizing(X, "float8_e5m2", scale=1, zero_point=1),
    "zero_point is 300, outside .* 0 to 255": quantizing(X, "uint8", scale=1, zero_point=300),
    "zero_point is -1, outside": quantizing(X, "uint8", scale=1, zero_point=-1, check=False),
    r"scale has shape \(6,\).* pass the axis": quantizing(X, "int8", scale=np.ones(6)),
    r"takes \(64,\)": quantizing(X, "int8", axis=1, scale=np.ones(6)),
    "out has format='int4'": lambda: lp.quantize(X, "int8", out=lp.quantize(X, "int4")),
    "out has no zero_point": lambda: lp.quantize(
        X, "int8", symmetric=False, out=lp.quantize(X, "int8")
    ),
    "out.data is read-only": lambda: lp.quantize(
        X[0], "q8_0", out=lp.Quantized.from_bytes(bytes(68), "q8_0", 64)
    ),
    "out has shape": lambda: lp.dequantize(lp.quantize(X, "int8"), out=X.T.copy()),
    "data has 67 bytes, but .* takes 68": lambda: lp.Quantized.from_bytes(bytes(67), "q8_0", 64),
    "use Quantized.from_codes": lambda: lp.Quantized.from_bytes(bytes(4), "int8", 4),
    "use Quantized.from_bytes": from_codes(CODES, "q8_0", 1),
    r"codes\[0, 0\] is 8, outside": from_codes(CODES + 8, "int4", 1),
    "scale is 0.0": from_codes(CODES, "int8", 0.0),
    "tensor_scale is for nvfp4": from_codes(CODES, "int8", 1, tensor_scale=1),
    "use .data": lambda: lp.quantize(X, "q8_0").codes(),
}
TYPE_ERRORS = {
    r"not float64; convert it with lp\.cast": quantizing(X.astype("f8"), "int8"),
    "not int8": quantizing(CODES, "int8"),
    "format must be a name": quantizing(X, 8),
    "axis must be an integer": quantizing(X, "int8", axis=(0, 1)),
    "out must be an lp.Quantized": quantizing(X, "int8", out=CODES),
    "zero_point has dtype float64": quantizing(X, "int8", scale=1, zero_point=0.5),
    "x is already int8": lambda: lp.quantize(lp.quantize(X, "int8"), "int4"),
    "q must be an lp.Quantized": lambda: lp.dequantize(X),
    "dtype must be float32": lambda: lp.dequantize(lp.quantize(X, "int8"), "float64"),
    "out has dtype float16": lambda: lp.dequantize(lp.quantize(X, "int8"), out=X.astype("f2")),
    "data must be bytes or uint8": lambda: lp.Quantized.from_bytes(X, "q8_0", 64),
    "codes has dtype int8": from_codes(CODES, "float8_e5m2", 1),
    "mxint8 takes float8_e8m0fnu": from_codes(CODES, "mxint8", 1.0),
    "make a Quantized with": lp.Quantized,
}


@pytest.mark.parametrize("message", [*VALUE_ERRORS, *TYPE_ERRORS])
def test_bad_arguments(message):
    with pytest.raises(
        lp.LowpValueError if message in VALUE_ERRORS else lp.LowpTypeError, match=message
    ):
        (VALUE_ERRORS | TYPE_ERRORS)[message]()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["int4", "mxfp4"])
def test_past_32_bit_indices(name):
    """The input is a broadcast view, which costs no memory."""
    rows = (1 << 26) + 1
    row = ref.weights((32,), "bfloat16")
    q = lp.quantize(np.broadcast_to(row, (rows, 32)), name)
    expected = lp.quantize(row, name)
    assert_same(q.data[-1], expected.data)
    assert_same(q.scale.reshape(-1)[-1:], expected.scale.reshape(-1))


@pytest.mark.parametrize(
    ("format", "name", "value"),
    [
        ("int8", "symmetric", None),
        ("int8", "symmetric", "False"),
        ("int8", "axis", np.array([0, 1])),
        ("int8", "block_size", np.array(0.5)),
        ("mxfp4", "scale_mode", np.array([0, 1])),
    ],
)
def test_an_option_of_the_wrong_type_is_named(format, name, value):
    with pytest.raises(lp.LowpError, match=f"^{name}"):
        lp.quantize(np.ones((2, 32), "f4"), format, **{name: value})


def test_dequantize_does_not_ignore_a_quantized_out():
    q = lp.quantize(np.ones(4, "f4"), "int8")
    with pytest.raises(lp.LowpTypeError, match=r"out must be .* not Quantized"):
        lp.dequantize(q, out=q)


def test_from_bytes_refuses_a_shape_in_ggmls_order():
    data = lp.quantize(np.ones((64, 96), "f4"), "q4_0").data
    with pytest.raises(lp.LowpValueError, match=r"of shape \(64, 96\), not \(96, 64\)"):
        lp.Quantized.from_bytes(data, "q4_0", np.array([96, 64], np.uint64))
    for same in data, data.ravel(), data.reshape(-1, 18):
        assert np.array_equal(lp.Quantized.from_bytes(same, "q4_0", (64, 96)).data, data)


def test_figures_add_up_with_sum():
    total = sum(lp.error(np.float32([2]), np.float32([x])) for x in (1, 5))
    assert (total.signal, total.noise, total.max_abs_error) == (8, 10, 3)


def test_numpy_is_told_to_dequantize():
    q = lp.quantize(X, "int8")
    for use in np.asarray, np.array, lp.asarray, lp.asnumpy, lp.silu:
        with pytest.raises(lp.LowpTypeError, match=r"lp\.dequantize"):
            use(q)


@pytest.mark.parametrize("name", ["mxfp4", "mxfp6_e3m2", "mxfp8_e5m2", "nvfp4", "float8_e4m3fn"])
def test_from_codes_takes_bit_patterns(name):
    q = lp.quantize(X, name)
    for move in np.asarray, dpnp.asarray:
        codes = move(bits(q.codes()))
        assert_equal(lp.Quantized.from_codes(codes, name, q.scale, tensor_scale=q.tensor_scale), q)


def test_from_codes_refuses_bit_patterns_that_are_too_wide():
    with pytest.raises(lp.LowpValueError, match=r"codes\[0, 0\] is 33, but .* has 4 bits"):
        lp.Quantized.from_codes(np.full((1, 32), 33, "u1"), "mxfp4", np.uint8(127))


@pytest.mark.parametrize(
    ("name", "argument", "given"),
    [
        ("mxfp4", "codes", lambda codes: bits(codes).astype("i4")),
        ("mxfp4", "codes", lambda codes: codes.astype(F32)),
        ("mxfp8_e4m3", "codes", lambda codes: codes.view("i1")),
        ("mxint8", "codes", bits),
        ("mxint8", "codes", lambda codes: codes.astype("f2")),
        ("mxfp4", "scale", lambda scale: bits(scale).astype("i8")),
        ("mxfp4", "scale", lambda scale: scale.astype(F32)),
    ],
)
def test_from_codes_advice_works_when_followed(name, argument, given):
    q = lp.quantize(X, name)
    arguments = {"codes": q.codes(), "scale": q.scale}
    arguments[argument] = given(arguments[argument])
    with pytest.raises(lp.LowpError) as caught:
        lp.Quantized.from_codes(format=name, **arguments)
    advice = re.search(r"lp\.\w+\(.*\)", str(caught.value))[0]
    arguments[argument] = eval(advice, {"lp": lp, **arguments})
    assert_equal(lp.Quantized.from_codes(format=name, **arguments), q)


def test_advice_on_queues_works_when_followed():
    other = dpctl.SyclQueue(lp.capabilities().filter_string)
    q = lp.quantize(dpnp.asarray(X, sycl_queue=other), "int8")
    names = {"lp": lp, "q": q, "x": q, "reference": dpnp.asarray(X)}
    with pytest.raises(lp.LowpValueError, match="different queues") as caught:
        lp.error(names["reference"], q)
    moved = eval(str(caught.value).partition("move one with ")[2], names)
    assert lp.error(names["reference"], moved).snr_db > 20


@pytest.mark.parametrize("dtype", ref.VALUE_TYPES)
def test_from_codes_takes_negative_scales_and_blocks_of_zeros(dtype, device):
    codes = np.random.default_rng(0).integers(0, 16, (3, 64)).astype("uint4")
    scale = F32([[0.3, -0.7], [-1e-3, -0.0], [0, -5]])
    options = {"zero_point": 8, "axis": 1, "block_size": 32, "device": device}
    q = lp.Quantized.from_codes(codes, "uint4", scale, **options)
    assert_holds(q, codes, scale, np.full((3, 2), 8, "uint4"), dtype)
    with pytest.raises(lp.LowpValueError, match=r"scale\[0, 1\] is -inf"):
        lp.Quantized.from_codes(codes, "uint4", F32([[1, -np.inf]] * 3), **options)


def test_help_names_the_formats():
    words = set(re.findall(r"\w+", pydoc.render_doc(lp.quantize)))
    assert {"int4", "float8_e4m3fn", "mxfp4", "nvfp4", "q4_k", "iq4_xs"} <= words
