"""Bitcast, and fused functions."""

import itertools
import operator

import dpnp
import ml_dtypes
import numpy as np
import pytest
from toolkit import assert_same, bits, every_value

import lowp_sycl as lp
from lowp_sycl.ops.table import OPS, PREDICATES

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

BF16, F32 = ml_dtypes.bfloat16, np.float32
PARAMETERS = {"scale": (0.3, 1.0), "xielu": (0.8, 0.8, 0.5, -1e-6), "clip": (-1.0, 2.0)}
rng = np.random.default_rng(4)


def normal(shape, dtype):
    return rng.normal(0, 3, shape).astype(dtype)


@pytest.mark.parametrize("make", [np.array, dpnp.asarray, lp.asarray])
@pytest.mark.parametrize("key", [np.s_[:], np.s_[1:, 3::2], np.s_[::-1, -1], np.s_[2, 5, ...]])
def test_bitcast_is_a_view(make, key):
    host = normal((4, 10), "f2")
    x = make(host)
    assert_same(lp.asnumpy(lp.bitcast(x[key], "bfloat16")), host[key].view(BF16))
    words = lp.bitcast(x[key], "int16")
    assert type(words) is type(x)
    words[...] = 0x3C00
    host[key] = 1
    assert_same(lp.asnumpy(x), host)


def test_bitcast_names_both_widths():
    with pytest.raises(TypeError, match="float16 has 16 bits and float32 has 32"):
        lp.bitcast(np.ones(2, "f2"), "float32")
    with pytest.raises(TypeError, match="uint8 has 8 bits and float4_e2m1fn has 4"):
        lp.bitcast(np.ones(2, "u1"), "float4_e2m1fn")


def test_each_op_in_float32_equals_the_plain_call(device):
    a, b = (np.r_[normal(1003, F32), F32([0, np.inf, np.nan, 1e9])] for _ in range(2))
    for name in [*OPS, *PREDICATES]:
        arrays = (a, b[::-1])[: OPS[name].inputs if name in OPS else 1]

        def call(*inputs, name=name, **where):
            return getattr(lp, name)(*inputs, *PARAMETERS.get(name, ()), **where)

        assert np.array_equal(bits(lp.fuse(call)(*arrays, device=device)), bits(call(*arrays))), (
            name
        )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float4_e2m1fn"])
def test_values_stay_in_float32_between_steps(dtype, device):
    x = every_value(dtype)
    y = x[::-1]
    expected = ((x.astype(F32) * F32(1000) + F32(0.1)) / F32(999) - y.astype(F32)).astype(dtype)
    actual = lp.fuse(lambda x, y: (x * 1000 + 0.1) / 999 - y)(x, y, device=device)
    assert_same(actual, expected, x)
    one_input = lp.fuse(lambda x: 1 - lp.sqr(x * 1000) / 999)(x, device=device)
    assert_same(one_input, (1 - np.square(x.astype(F32) * 1000) / F32(999)).astype(dtype), x)


def test_bitcast_reads_the_bits_of_the_logical_type(device):
    x = every_value("float16")
    x = x[~np.isnan(x)]
    expected = ((x + np.float16(1)).view(BF16).astype(F32) + 3).astype(BF16)
    assert_same(
        lp.fuse(lambda x: lp.bitcast(x + 1.0, "bfloat16") + 3.0)(x, device=device), expected
    )
    ones = np.ones_like(x)
    both = lp.fuse(lambda x, y: lp.bitcast(x + y, "bfloat16") + 3.0)
    assert_same(both(x, ones, device=device), expected)


def test_a_bitcast_straight_from_an_input_keeps_nan_payloads(device):
    x = every_value("float16")
    assert_same(lp.fuse(lambda x: lp.bitcast(x, "uint16"))(x, device=device), x.view("u2"))
    wide = np.array([0x7F800001, 0xFFC12345], "u4")
    assert_same(lp.fuse(lambda x: lp.bitcast(x, "uint32"))(wide.view(F32), device=device), wide)


def test_casts_round_as_the_plain_calls_do(device):
    def chain(x):
        small = lp.cast(lp.cast(lp.mul(x, 37.3), "int8"), "float8_e5m2", rounding="toward_zero")
        return lp.add(
            lp.cast(lp.add(x, 0.1), "float32"), lp.cast(small, "float8_e4m3fn", saturate=True)
        )

    for x in (every_value("float16"), normal(777, F32)):
        assert_same(lp.fuse(chain)(x, device=device), chain(x))

    def dither(x):
        return lp.cast(x, "float8_e4m3fn", rounding="stochastic", seed=2**40 + 5)

    x = normal((40, 700), "f2")[:, 3:]
    assert_same(lp.fuse(dither)(x, device=device), dither(x))
    assert_same(lp.fuse(lambda x: lp.cast(x, "int32"))(x, device=device), x.astype("i4"))


def test_four_inputs_broadcast_and_promote(device):
    a, b = normal((3, 5, 300), "f2"), normal((5, 1), "f2")
    c, d = normal((600,), F32)[::2], normal((), BF16)
    actual = lp.fuse(lambda a, b, c, d: (a + b) * c - d)(a, b, c, d, device=device)
    assert_same(actual, (a.astype(F32) + b) * c - d.astype(F32))


def test_a_gated_op_splits_a_traced_value():
    x, bias = normal((7, 64), F32), normal(64, F32)
    fused = lp.fuse(lambda x, bias: lp.swiglu(x + bias, swapped=True) * 2)
    assert_same(fused(x, bias), lp.swiglu(x + bias, swapped=True) * 2)
    assert_same(fused(x, bias[:1]), lp.swiglu(x + bias[:1], swapped=True) * 2)
    with pytest.raises(ValueError, match="even"):
        fused(x[:, :3], bias[:3])


def test_an_omitted_clip_bound_is_the_logical_types():
    assert lp.fuse(lambda x: lp.clip(x * 4) / 4)(np.float16(60000)) == 65504 / 4


def test_a_repeated_call_is_one_launch(launches):
    @lp.fuse
    def chain(x, y):
        return lp.fuse(lp.tanh)(x) * y

    x = dpnp.ones(100, dtype="f2")
    chain(x, x), chain(x, x.astype("f4"))
    launches.clear()
    assert chain(x, x, out=x) is x
    assert len(launches) == 1
    assert_same(lp.asnumpy(x), np.full(100, np.tanh(1), "f2"))


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_numbers_from_outside_are_read_at_each_call(dtype):
    settings, x = {"gain": 2.0}, np.ones(4, dtype)
    scaled = lp.fuse(lambda x: x * settings["gain"])
    for gain in 2.0, 3.0, 2.0:
        settings["gain"] = gain
        assert scaled(x).tolist() == [gain] * 4


def test_the_longest_chain_may_keep_every_value_alive():
    def chain(x, steps):
        parts = [x * float(k) for k in range(16)]
        total = parts.pop()
        for part in reversed(parts):
            total = part + total
        return total if steps == 31 else -total

    x = np.arange(50, dtype=F32)
    assert_same(lp.fuse(lambda x: chain(x, 31))(x), x * 120)
    with pytest.raises(ValueError, match="at most 31 steps"):
        lp.fuse(lambda x: chain(x, 32))(x)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x if x > 0 else -x, "cannot branch"),
        (lambda x: x if lp.isnan(x) else -x, "cannot branch"),
        (lambda x: np.asarray(x), "cannot branch"),
        (lambda x: x + np.ones(2, "f2"), "outside the fused function"),
        (lambda x: (x, x), "one value"),
        (lambda x: lp.cast(lp.cast(x, "int32"), "float32"), "only be the last step"),
        (lambda x: lp.cast(x, "float64"), "32 bits or fewer"),
        (lambda x: lp.bitcast(x, "int16") + 1, "lp.cast"),
        (lambda x: x + lp.cast(x, "bfloat16"), "lp.cast"),
        (lambda x: lp.relu(x, out=x), "out="),
    ],
)
def test_what_cannot_be_fused_is_named(fn, message):
    with pytest.raises(lp.LowpTypeError, match=message):
        lp.fuse(fn)(np.ones(2, "f2"))


def test_too_many_arrays_or_none():
    x = np.ones(2, "f2")
    with pytest.raises(TypeError, match="1 to 4 arrays, not 5"):
        lp.fuse(lambda *xs: xs[0])(*[x] * 5)
    with pytest.raises(TypeError, match="1 to 4 arrays, not 0"):
        lp.fuse(lp.add)(1.0, 2.0)


def test_one_element_with_two_inputs(shape):
    fused = lp.fuse(lambda x, y: x * y + 1.0)
    assert fused(np.float32(2), np.full(1, 3, "f4")).tolist() == [7]


def test_a_traced_value_has_no_shape():
    with pytest.raises(lp.LowpTypeError, match="no contents or shape"):
        lp.fuse(lambda x: x / x.shape[-1])(np.ones(2, "f4"))


def outcome(function, *arrays):
    try:
        return function(*arrays).tolist()
    except ValueError:
        return "an error"


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, b: lp.swiglu(a) * lp.swiglu(b),
        lambda a, b: lp.reglu(a + b),
        lambda a, b: lp.reglu(a) + b,
        lambda a, b: lp.reglu(a * b) - lp.reglu(a, swapped=True),
    ],
)
def test_split_values_broadcast_as_they_do_unfused(fn):
    shapes = [(4, 8), (4, 4), (4, 2), (4, 1), (4, 3), (8,), (), (4, 0)]
    outcomes = []
    for a, b in itertools.product(shapes, repeat=2):
        arrays = normal(a, F32), normal(b, F32)
        outcomes.append(outcome(fn, *arrays))
        assert outcome(lp.fuse(fn), *arrays) == outcomes[-1], (a, b)
    assert 0 < outcomes.count("an error") < len(outcomes)


@pytest.mark.parametrize("update", [operator.iadd, operator.isub, operator.imul, operator.itruediv])
def test_a_change_in_place_is_seen_under_every_name(update):
    def aliased(a):
        b = a * 1
        c, copy = b, +b
        update(b, 4)
        return c * 100 + copy

    x = lp.asarray(normal(9, F32))
    assert_same(lp.fuse(aliased)(x), aliased(x))


def test_a_fused_function_never_changes_its_arguments():
    @lp.fuse
    def bumped(a):
        a += 1
        return a

    x = np.zeros(3, F32)
    assert (bumped(x).tolist(), x.tolist()) == ([1] * 3, [0] * 3)
    assert lp.fuse(lambda a: bumped(a) + a)(x).tolist() == [1] * 3


def test_a_bitcast_that_a_change_in_place_would_alter_is_refused():
    def viewed(a):
        b = a * 1
        view = lp.bitcast(b, "bfloat16")
        b += 1
        return view

    with pytest.raises(lp.LowpTypeError, match="in place"):
        lp.fuse(viewed)(np.ones(2, "f2"))


def test_keywords_and_plain_numbers():
    def chain(x, gain=2.0, *, bias, slope=None, dtype="float32"):
        y = x * gain + bias
        return lp.cast(y if slope is None else lp.leaky_relu(y, slope), dtype)

    x, bias, fused = normal(20, F32), normal(20, F32), lp.fuse(chain)
    for positional, keywords in [
        ((x,), {"bias": bias}),
        ((), {"bias": bias, "x": x}),
        ((x, 3), {"bias": 0.5, "slope": 0.25}),
        ((x, 0.0), {"bias": -0.0}),
        ((x, -0.0), {"bias": -0.0}),
        ((x, bias), {"bias": x, "dtype": np.float16}),
    ]:
        arrays = {
            k: lp.asarray(v) if k in "x bias" and np.ndim(v) else v for k, v in keywords.items()
        }
        wanted = chain(*(lp.asarray(v) if np.ndim(v) else v for v in positional), **arrays)
        assert_same(fused(*positional, **keywords), wanted)


@pytest.mark.parametrize("saturate", [False, True])
@pytest.mark.parametrize(("dtype", "step"), [("bfloat16", 0.001), ("float8_e4m3fn", 0.02)])
def test_a_stochastic_cast_to_a_steps_own_type_rounds_its_float32_value(dtype, step, saturate):
    options = {"rounding": "stochastic", "seed": 1, "saturate": saturate}
    x = np.ones(1 << 16, dtype)
    y = lp.fuse(lambda x: lp.cast(lp.add(x, step), dtype, **options))(x)
    assert_same(y, lp.cast(x.astype(F32) + F32(step), dtype, **options))
    assert abs(y.astype("f8").mean() - (1 + step)) < step / 20
