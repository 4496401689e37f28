"""Kinds of array, layouts, `out=`, and lp.Array itself."""

import pickle

import dpctl
import dpnp
import ml_dtypes
import numpy as np
import pytest
from toolkit import assert_same

import lowp_sycl as lp

BF16 = ml_dtypes.bfloat16
KINDS = {"numpy": np.array, "dpnp": dpnp.asarray, "array": lp.asarray}
VIEWS = {
    "stepped": lambda x: x[::2, ::3],
    "transposed": lambda x: x.T,
    "reversed": lambda x: x[::-1, ::-1],
    "rows_reversed": lambda x: x[::-1],
    "offset": lambda x: x[1:, 1:],
    "column": lambda x: x[:, 5],
    "scalar": lambda x: x[2, 3, ...],
    "empty": lambda x: x[:0],
}
rng = np.random.default_rng(5)


@pytest.fixture(params=KINDS)
def make(request):
    return KINDS[request.param]


def normal(shape, dtype="f2"):
    return rng.normal(0, 3, shape).astype(dtype)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_in_and_out(view, make, shape):
    host, canvas = normal((9, 41)), np.zeros((9, 41), "f2")
    x, out = make(host), make(canvas)
    expected = lp.tanh(view(host).copy())
    y = lp.tanh(view(x))
    assert type(y) is type(x)
    assert_same(lp.asnumpy(y), expected)
    target = view(out)
    assert lp.tanh(view(x), out=target) is target
    view(canvas)[...] = expected
    assert_same(lp.asnumpy(out), canvas)
    lp.tanh(view(x), out=view(x))
    view(host)[...] = expected
    assert_same(lp.asnumpy(x), host)


def test_unusual_numpy_arrays(device):
    x = normal(40, "f4")
    record = np.zeros(40, [("tag", "u1"), ("value", "f4")])
    record["value"] = x
    ranked = normal((2,) * 9).transpose(rng.permutation(9))
    for odd in (x.astype(">f4"), record["value"], np.broadcast_to(x, (3, 40)), x[3], ranked):
        assert_same(lp.neg(odd, device=device), -np.asarray(odd))
    lp.neg(x, out=record["value"], device=device)
    assert_same(record["value"].copy(), -x)


@pytest.mark.parametrize("dtype", ["f4", "f2", "float8_e5m2"])
def test_nothing_is_written_past_either_end(dtype, device):
    sizes = [n + d for n in (4, 8, 16, 64, 256, 1024, 16384, 32768) for d in (-1, 0, 1)]
    for start, size in enumerate([1, *sizes]):
        x = normal(size, dtype)
        host = np.full(size + 100, 7, dtype)
        canvas = lp.asarray(host, device=device)
        lp.neg(x, out=canvas[start + 1 : start + 1 + size])
        host[start + 1 : start + 1 + size] = -x
        assert_same(canvas, host)


@pytest.mark.parametrize("dtype", ["f4", "f2", "float8_e5m2"])
@pytest.mark.parametrize("columns", [1031, 1 << 24])
def test_outputs_large_enough_to_be_streamed(dtype, columns):
    rows = -(-(1 << 24) // columns)
    x = np.resize(normal(1009, dtype), (rows, columns))
    out = np.zeros((rows, columns + 4), dtype)
    lp.neg(x, out=out[:, 3:-1])
    assert out.tobytes() == np.pad(-x, [(0, 0), (3, 1)]).tobytes()


def test_work_group_limits_do_not_change_the_bits(gpu_group):
    x = normal((37, 531))
    assert_same(lp.abs(x), np.abs(x))
    assert_same(lp.tanh(x.T), np.tanh(x.T.astype("f8")).astype("f2"))
    assert_same(lp.add(x, x[:, :1]), x + x[:, :1])
    assert_same(lp.cast(x[:, 1:], "int8"), x[:, 1:].astype("i1"))
    assert_same(lp.fuse(lambda a, b: -(a * b))(x, x[0]), -(x * x[0]))


def test_a_wrong_out_is_refused_before_anything_is_written(make):
    host = normal((4, 32))
    x = make(host)
    for out, error, message in [
        (make(np.zeros((4, 32), "f4")), TypeError, "out has dtype float32.*float16"),
        (make(np.zeros((32, 4), "f2")), ValueError, r"out has shape \(32, 4\).*\(4, 32\)"),
        (x[::-1], ValueError, "out overlaps x"),
        ([0.0], TypeError, "out must be"),
    ]:
        with pytest.raises(error, match=message) as caught:
            lp.neg(x, out=out)
        assert isinstance(caught.value, lp.LowpError)
    with pytest.raises(ValueError, match="out overlaps x"):
        lp.neg(x[1:], out=x[:-1])
    with pytest.raises(ValueError, match="out overlaps a"):
        lp.swiglu(x, out=x[:, 16:])
    assert_same(lp.asnumpy(x), host)
    lp.neg(x[:, ::2], out=x[:, 1::2])  # Interleaved, but apart.
    assert_same(lp.asnumpy(x)[:, 1::2], -host[:, ::2])


def test_read_only_and_self_overlapping_outs_are_refused():
    x = normal((3, 4))
    frozen, on_device = x.copy(), dpnp.asarray(x)
    frozen.flags.writeable = on_device.flags.writable = False
    for out in (frozen, on_device, lp.asarray(on_device), lp.bitcast(on_device, "float16")):
        with pytest.raises(ValueError, match="read-only"):
            lp.neg(x, out=out)
    for strides in ((0, 2), (2, 2)):
        with pytest.raises(ValueError, match="overlaps itself"):
            lp.neg(x, out=np.lib.stride_tricks.as_strided(x.copy(), (3, 4), strides))


def test_queues():
    queue = dpctl.SyclQueue(lp.capabilities().filter_string)
    here, there = dpnp.ones(4, dtype="f2"), dpnp.ones(4, dtype="f2", sycl_queue=queue)
    assert lp.neg(there).sycl_queue == queue
    assert lp.neg(lp.asarray(np.ones(4, "f2"))).bits.sycl_queue == here.sycl_queue
    with pytest.raises(ValueError, match="out and x are on different queues"):
        lp.neg(here, out=there)
    with pytest.raises(ValueError, match="device= is for host input"):
        lp.neg(here, device=queue)
    assert lp.add(lp.asarray(here, device=there.device), there).bits.sycl_queue == queue


def test_mixed_kinds():
    host = normal(8)
    assert isinstance(lp.add(host, dpnp.asarray(host)), dpnp.ndarray)
    assert isinstance(lp.add(dpnp.asarray(host), lp.asarray(host)), lp.Array)
    assert isinstance(lp.cast(dpnp.asarray(host), "bfloat16"), lp.Array)
    assert lp.neg(dpnp.asarray(host, usm_type="shared")).usm_type == "shared"
    out = np.empty_like(host)
    assert_same(lp.neg(dpnp.asarray(host), out=out), -host)


@pytest.mark.parametrize("x", [np.ones(2), np.ones(2, "i4"), [1.0], np.ones(2, "float8_e8m0fnu")])
def test_other_types_are_sent_to_cast(x):
    with pytest.raises(TypeError, match=r"x: .*lp\.cast"):
        lp.silu(x)


@pytest.mark.parametrize("x", [None, "1.0", np.ones(2, "c8"), np.ma.ones(2, "f2"), [[1], [1, 2]]])
def test_what_is_no_array_of_ours(x):
    with pytest.raises(lp.LowpTypeError, match="x"):
        lp.silu(x)


def test_array_members(device):
    host = normal((4, 6), BF16)
    x = lp.asarray(host, device=device)
    assert (x.shape, x.dtype, x.ndim, x.size, x.nbytes, len(x)) == ((4, 6), BF16, 2, 24, 48, 4)
    assert_same(dpnp.asnumpy(x.bits), host.view("u2"))
    assert_same(x.T.reshape(3, -1)[1:, None, ::-2], host.T.reshape(3, -1)[1:, None, ::-2])
    assert_same(x.astype("float8_e4m3fn"), host.astype("float8_e4m3fn"))
    assert_same(dpnp.asnumpy(x[1:].to_dpnp()), host[1:].astype("f4"))
    assert_same(dpnp.asnumpy(x.to_dpnp("int32")), host.astype("i4"))
    assert [float(row[0]) for row in x] == host[:, 0].tolist()
    restored = pickle.loads(pickle.dumps(x[1:].T))
    assert_same(restored, host[1:].T)
    assert restored.device == x.device
    x[1], host[1] = 0.1, 0.1
    assert_same(x[lp.isfinite(x)], host.ravel())


def test_dpnp_never_takes_the_bits_for_integers():
    x = lp.full(3, 1.0, "bfloat16")
    for misuse in (dpnp.asarray, dpnp.sum, lambda x: dpnp.add(dpnp.ones(3), x), dpnp.from_dlpack):
        with pytest.raises((TypeError, ValueError, AttributeError)):
            misuse(x)
    with pytest.raises(TypeError, match="cannot hold bfloat16"):
        x.to_dpnp("bfloat16")
    assert dpnp.asnumpy(dpnp.asarray(lp.full(3, 1.5, "float16"))).tolist() == [1.5] * 3


def test_repr():
    assert repr(lp.asarray([1.5, -2], "float8_e4m3fn")).startswith(
        "Array([ 1.5, -2. ], shape=(2,), dtype=float8_e4m3fn"
    )
    assert "[   0,    1,    2, ..., 4997, 4998, 4999]" in repr(lp.asarray(np.arange(5000)))


def test_creation(device):
    assert_same(lp.zeros((2, 3), BF16, device=device), np.zeros((2, 3), BF16))
    assert_same(lp.full(3, 1 + 2**-8 + 2**-40, BF16, device=device), np.full(3, 1.0078125, BF16))
    assert_same(lp.full((), 300, "int8", device=device), np.array(127, "i1"))
    assert lp.empty((0, 5), "float4_e2m1fn", device=device).shape == (0, 5)
    with pytest.raises(ValueError, match="negative"):
        lp.empty((-1,), BF16, device=device)
    with pytest.raises(ValueError, match="no zero"):
        lp.zeros(1, "float8_e8m0fnu", device=device)


@pytest.mark.parametrize("dtype", ["bool", "int4", "float16", "float8_e8m0fnu", "float64"])
def test_every_type_of_array_can_be_copied(dtype):
    x = lp.full((2, 3), 1, dtype)
    copied = x.T.copy()
    x.bits[...] = 0
    assert_same(copied, np.ones((3, 2), dtype))


@pytest.mark.parametrize("sign", [1, -1])
def test_huge_integers_are_rounded_once(sign):
    def stored(value, dtype):
        x = lp.empty(1, dtype)
        x[0] = sign * value
        assert_same(x, lp.full(1, sign * value, dtype))
        return sign * x.item()

    assert stored(2**70 + 2**62 + 1, "bfloat16") == 2**70 + 2**63
    assert stored(2**70 + 2**62, "bfloat16") == 2**70
    assert stored(2**70 + 1, "float64") == 2**70
    assert stored(10**400, "float16") == stored(10**400, "float64") == np.inf
    above_a_tie = sign * (2**60 + 2**36 + 1)
    for y in lp.add(np.float32(0), above_a_tie), lp.scale(np.float32(1), above_a_tie):
        assert y.item() == sign * (2**60 + 2**37)


def test_a_mask_takes_numbers_and_one_element_takes_a_format():
    mask = lp.zeros(3, "bool")
    mask[1] = 1
    assert lp.asnumpy(mask).tolist() == [False, True, False]
    assert f"{lp.full(2, 1.5, 'bfloat16')[0]:.2f}" == "1.50"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.__setitem__(0, [1, 2]), ValueError, r"value: shape \(2,\)"),
        (lambda x: x.__setitem__(0, None), TypeError, "value must"),
        (lambda x: x.reshape(2.0, 3), TypeError, "shape must"),
        (lambda x: bool(x), ValueError, "not one number"),
        (lambda x: len(x[0, 0]), TypeError, "0-d"),
        (lambda x: lp.full(2, "a", "bool"), TypeError, "value"),
        (lambda x: lp.full(2, [1, [2]], "float16"), TypeError, "value"),
        (lambda x: lp.empty((0, 2**70), "float16"), MemoryError, "shape"),
        (lambda x: lp.scale(x, np.complex64(1 + 2j)), TypeError, "scale must be a real"),
        (lambda x: lp.scale(x, np.array("1")), TypeError, "scale must be a real"),
        (lambda x: lp.neg(x, out=np.ma.zeros((2, 3), "f4")), TypeError, "out is a masked"),
        (lambda x: x.astype(BF16, rounding="stochastic", seed=np.ones(2)), TypeError, "seed"),
    ],
)
def test_unusual_arguments_get_our_own_errors(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call(lp.zeros((2, 3), "float32"))
    assert isinstance(caught.value, lp.LowpError)


@pytest.mark.parametrize("dtype", ["float16", "int4", "bool"])
def test_unary_plus_is_a_copy(dtype):
    x = lp.full(3, 1, dtype)
    y = +x
    y[...] = 0
    assert (lp.asnumpy(x).tolist(), lp.asnumpy(y).tolist()) == ([1] * 3, [0] * 3)


@pytest.mark.parametrize("kind", [list, np.array, dpnp.asarray, lp.asarray])
def test_an_array_of_indices_is_checked(kind):
    values = np.arange(24, dtype="f4").reshape(2, 3, 4)
    x, mask = lp.asarray(values), np.ones((2, 3), bool)
    for bad in kind([0, 4]), kind([-5]):
        for key in (..., bad), (0, None, slice(None), bad), (mask, bad), bad:
            with pytest.raises(IndexError, match="out of range"):
                x[key] = 9
            with pytest.raises(lp.LowpIndexError):
                x[key]
    assert_same(lp.asnumpy(x), values)
    assert_same(lp.asnumpy(x[..., kind([3, -4])]), values[..., [3, -4]])


def test_transposes_are_views():
    values = np.arange(24, dtype="f4").reshape(2, 3, 4)
    x = lp.asarray(values, "bfloat16")
    views = [
        *(
            lambda a: a.transpose(),
            lambda a: a.transpose(1, 2, 0),
            lambda a: a.transpose((0, -1, 1)),
        ),
        *(lambda a: a.transpose(None), lambda a: a.swapaxes(0, -2), lambda a: a.swapaxes(1, 1)),
    ]
    for view in views:
        assert view(x).tolist() == view(values).tolist()
    x.mT[1, 3, 2] = -1
    assert float(x[1, 2, 3]) == -1
    for wrong in lambda: x.transpose(0, 1), lambda: x.transpose(0, 1, 1), lambda: x[0, 0].mT:
        with pytest.raises(lp.LowpValueError, match=r"ax[ei]s"):
            wrong()
