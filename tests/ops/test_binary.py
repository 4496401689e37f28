"""Arithmetic, the predicates and the gated ops."""

import itertools
import operator

import ml_dtypes
import numpy as np
import pytest
from toolkit import assert_same, every_value, ulp_errors

import lowp_sycl as lp
from lowp_sycl.check import references
from lowp_sycl.dtypes.formats import COMPUTING

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
GATED = [*references.ACTIVATIONS, "swiglu_oai"]
NARROW = [dtype.name for dtype in COMPUTING if dtype.itemsize < 4]
ONE_OF_EACH_KERNEL = ["float16", "bfloat16", "float8_e4m3fn"]
BF16 = ml_dtypes.bfloat16
rng = np.random.default_rng(2)


def normal(shape, dtype):
    return rng.normal(0, 3, shape).astype(dtype)


@pytest.mark.parametrize("op", ARITHMETIC)
def test_equal_types_are_correctly_rounded(op, device):
    for dtype in NARROW:
        values = every_value(dtype)
        # All pairs of the byte formats; for the others, every value against the edges and a few.
        edges = np.array([0, -0.0, 1, 3, np.inf, np.nan]).astype(values.dtype)
        others = (
            values if values.itemsize == 1 else np.r_[edges, values[1:2], rng.choice(values, 9)]
        )
        a, b = values[None, :], others[:, None]
        assert_same(getattr(lp, op)(a, b, device=device), references.expected(op, a, b))
        assert_same(getattr(lp, op)(b, a, device=device), references.expected(op, b, a))


@pytest.mark.parametrize("op", ARITHMETIC)
def test_float32_and_mixed_types_give_float32(op, device):
    wide = normal(1000, "f4")
    for dtype in [*ONE_OF_EACH_KERNEL, "float32"]:
        x = normal(1000, dtype)
        assert_same(getattr(lp, op)(x, wide, device=device), ARITHMETIC[op](x.astype("f4"), wide))
        assert_same(getattr(lp, op)(wide, x, device=device), ARITHMETIC[op](wide, x.astype("f4")))


def hardest_quotients(count):
    """Integers n and d of 24 bits whose quotient is as near to a tie as any can be: n * 2**k
    differs from an odd multiple of d by at most 3."""
    for d in [(1 << 24) - 1, *(rng.integers(1 << 23, 1 << 24, count) | 1).tolist()]:
        for k, miss in itertools.product((24, 25), (-3, -1, 1, 3)):
            tie = miss * pow(d, -1, 1 << k) % (1 << k) | 1 << 24
            if (tie * d - miss) % (1 << k) == 0 and (n := (tie * d - miss) >> k) < 1 << 24:
                yield n, d


def test_float32_quotients_are_correctly_rounded(device):
    n, d = np.array(list(hardest_quotients(5000)), "f4").T
    for shift_n, shift_d in (0, 0), (-123, 0), (-140, -60), (-60, 24), (100, -70), (0, 100):
        a, b = np.ldexp(n, shift_n), -np.ldexp(d, shift_d)
        assert_same(lp.div(a, b, device=device), a / b)
    a, b = rng.integers(0, 1 << 32, (2, 1 << 16), np.uint32).view("f4")
    a[::5] *= 0
    assert_same(lp.div(a, b, device=device), a / b)


@pytest.mark.parametrize("op", ARITHMETIC)
@pytest.mark.parametrize("dtype", ONE_OF_EACH_KERNEL)
def test_python_scalars_are_float32_and_keep_the_type(op, dtype, device):
    x = every_value(dtype)
    for scalar in (0.1, 3, 1e6):
        wide, number = x.astype("f4"), np.float32(scalar)
        expected = ARITHMETIC[op](wide, number).astype(x.dtype)
        assert_same(getattr(lp, op)(x, scalar, device=device), expected)
        expected = ARITHMETIC[op](number, wide).astype(x.dtype)
        assert_same(getattr(lp, op)(scalar, x, device=device), expected)


@pytest.mark.parametrize(
    "shapes",
    [
        ((5, 33), (33,)),
        ((5, 33), (5, 1)),
        ((5, 1), (1, 33)),
        ((4, 1, 20), (4, 3, 20)),
        ((2, 1, 3, 1), (4, 1, 2)),
        ((), (7,)),
        ((), ()),
        ((0, 4), (1, 4)),
    ],
)
def test_broadcasting(shapes, device):
    a, b = (normal(shape, "f2") for shape in shapes)
    assert_same(lp.sub(a, b, device=device), a - b)
    assert_same(lp.sub(b, a, device=device), b - a)


def test_operators():
    a, b = normal(40, BF16), normal(40, BF16)
    x, y = lp.asarray(a), lp.asarray(b)
    for apply in (operator.add, operator.sub, operator.mul, operator.truediv):
        for result in (apply(x, y), apply(a, y), apply(x, b)):
            assert isinstance(result, lp.Array)
            assert_same(result, apply(a, b))
        assert_same(apply(2.0, y), apply(BF16(2), b))
    assert_same(-x, -a)
    assert_same(abs(x), abs(a))
    view = x[:20]
    view *= 2
    view -= y[:20]
    assert_same(x, np.r_[a[:20] * BF16(2) - b[:20], a[20:]])


def test_bad_operands_are_named():
    half, brain = np.ones(4, "f2"), np.ones(4, BF16)
    with pytest.raises(TypeError, match=r"float16 and b is bfloat16.*lp\.cast"):
        lp.add(half, brain)
    with pytest.raises(TypeError, match=r"b: .*not int32.*lp\.cast"):
        lp.add(half, np.ones(4, "i4"))
    with pytest.raises(TypeError, match="at least one must be an array"):
        lp.add(1.0, 2.0)
    with pytest.raises(ValueError, match=r"\(4,\) and \(3,\)"):
        lp.add(half, half[:3])
    with pytest.raises(ValueError, match=r"even.*\(3,\)"):
        lp.swiglu(half[:3])
    with pytest.raises(ValueError, match="overlaps b"):
        lp.add(np.ones(4, "f2"), half[:1], out=half)


@pytest.mark.parametrize("predicate", ["isnan", "isinf", "isfinite"])
def test_predicates(predicate, device):
    specials = np.array([0, 1, 0x7F7FFFFF, 0x7F800000, 0x7F800001, 0xFF800000, 0xFFFFFFFF], "u4")
    for x in [*map(every_value, NARROW), specials.view("f4")]:
        assert_same(getattr(lp, predicate)(x, device=device), getattr(np, predicate)(x))


@pytest.mark.parametrize("op", GATED)
def test_gated_ops_keep_their_bounds(op, device):
    parameters = (float(np.float32(1.702)), 7.0) if op == "swiglu_oai" else ()
    wide = np.concatenate([rng.uniform(-reach, reach, 100_000) for reach in (2, 14, 90)])
    for a, bound in [(wide.astype("f4"), 4), *((every_value(t), 1) for t in ONE_OF_EACH_KERNEL)]:
        b = normal(a.shape, a.dtype)
        exact = references.exact(op, a, b, *parameters)
        activation = references.exact(op, a, np.zeros(1) if parameters else np.ones(1), *parameters)
        y = getattr(lp, op)(a, b, device=device)
        finite = np.isfinite(exact.astype(a.dtype))
        judged = finite & (np.abs(activation) >= 2.0**-126) & (exact != 0)
        assert ulp_errors(y[judged], exact[judged]).max() <= bound
        assert np.array_equal(np.isfinite(y), finite)
        assert np.abs(y[finite & ~judged].astype("f8")).max(initial=0) < 2.0**-120


@pytest.mark.parametrize("op", GATED)
@pytest.mark.parametrize("shape", [(6,), (3, 64), (2, 3, 70), (0, 4)])
def test_one_array_is_split_in_halves(op, shape):
    x = normal(shape, "f2")
    first, second = (half.copy() for half in np.split(x, 2, axis=-1))
    function = getattr(lp, op)
    assert_same(function(x), function(first, second))
    assert_same(function(x, swapped=True), function(second, first))
    with pytest.raises(lp.LowpValueError, match="exchange a and b"):
        function(first, second, swapped=True)


def test_gated_ops_promote_and_take_parameters():
    a, b = normal((3, 50), "f2"), normal(50, "f4")
    assert_same(lp.swiglu(a, b), lp.swiglu(a.astype("f4"), b))
    y = lp.swiglu_oai(b, b[::-1], alpha=0.5, limit=2.0)
    assert ulp_errors(y, references.exact("swiglu_oai", b, b[::-1], 0.5, 2.0)).max() <= 4


@pytest.mark.parametrize("dims", [(), (1,), (1, 1)])
@pytest.mark.parametrize("dtype", ["float32", "float16", "float8_e4m3fn"])
def test_a_number_beside_one_element(dims, dtype, shape):
    x = np.full(dims, 6, dtype)
    for op, right, left in (
        (lp.add, 8, 8),
        (lp.sub, 4, -4),
        (lp.mul, 12, 12),
        (lp.div, 3, 1 / 3),
        (lp.reglu, 12, 12),
    ):
        assert_same(op(x, 2.0, out=np.zeros_like(x)), np.full(dims, right, dtype))
        assert_same(op(2.0, x, out=np.zeros_like(x)), np.full(dims, left, dtype))


def test_a_number_beside_a_last_part_of_one_element(replan, shape):
    replan("lowp_sycl.ops.staging.STAGED_ELEMENTS", 32)
    x = np.arange(66, dtype="f4")[::2]
    assert_same(lp.add(x, 100.0), x + 100)
