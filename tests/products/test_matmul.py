"""lp.matmul and @, against NumPy in float64."""

import dpnp
import numpy as np
import pytest
from product_cases import nmse, normal
from toolkit import assert_same

import lowp_sycl as lp
from lowp_sycl.products import launch, planners
from lowp_sycl.runtime.context import Context, overridden

SHAPES = [
    *[((5,), (5,)), ((3, 40), (40,)), ((40,), (40, 3)), ((40,), (2, 40, 3)), ((2, 3, 9), (9,))],
    *[((7, 33), (33, 290)), ((2, 5, 17), (17, 4)), ((5, 17), (3, 17, 4))],
    *[((2, 3, 5, 17), (2, 3, 17, 20)), ((2, 3, 1, 64), (2, 1, 64, 9))],
    *[((1, 3, 2, 8), (2, 1, 8, 3)), ((2, 1, 3, 2, 2, 5), (2, 2, 1, 2, 5, 3))],
    *[((0, 2, 3), (1, 3, 4)), ((2, 0), (0, 3)), ((4, 2, 0), (4, 0, 3)), ((2, 3), (3, 0))],
]


def layouts(x):
    """The same values with other strides: as they are, the last axes swapped, and spread out."""
    yield x
    if x.ndim > 1:
        yield np.ascontiguousarray(x.swapaxes(-1, -2)).swapaxes(-1, -2)
    yield np.asfortranarray(np.repeat(x, 2, -1)[..., ::-1])[..., ::-2]


@pytest.mark.parametrize(("a_shape", "b_shape"), SHAPES)
def test_numpys_rules(a_shape, b_shape, device):
    a, b = normal(a_shape, "f2"), normal(b_shape, "f2", seed=1)
    exact = a.astype("f8") @ b.astype("f8")
    for left in layouts(a):
        for right in layouts(b):
            y = lp.matmul(left, right, dtype="float32", device=device)
            assert y.shape == exact.shape
            np.testing.assert_allclose(y, exact, rtol=1e-6, atol=1e-5)
    out = np.zeros(exact.shape[::-1], "f2").T
    assert lp.matmul(left, right, out=out, device=device) is out
    assert_same(out, y.astype("f2"))


def test_many_batches_in_several_launches(replan, shape):
    a, b = normal((5, 3, 9, 20)), normal((5, 3, 20, 7), seed=1)
    expected = lp.matmul(a, b)
    replan(launch, "LAUNCH_RESULTS", 30)
    assert_same(lp.matmul(a, b), expected)


def test_large_matrices():
    a, b = normal((2, 260, 256), "f2"), normal((2, 256, 270), "f2", seed=1)
    for right in layouts(b):
        assert nmse(lp.matmul(a, right, dtype="float32"), a.astype("f8") @ b.astype("f8")) < 1e-12


def test_attention_reads_views_of_a_cache_in_place(monkeypatch):
    cache, query = normal((50, 2, 64), "f2"), normal((2, 4, 64), "f2")
    there, q = dpnp.asarray(cache)[:37], dpnp.asarray(query)
    sizes, allocate = [], Context.allocate
    monkeypatch.setattr(Context, "allocate", lambda *a: sizes.append(a[1]) or allocate(*a))
    scores = lp.matmul(q, there.transpose(1, 2, 0))
    mixed = lp.matmul(scores, there.transpose(1, 0, 2))
    assert sizes == [scores.nbytes, mixed.nbytes]
    values = cache[:37].transpose(1, 0, 2).astype("f8")
    assert nmse(scores, query @ values.swapaxes(1, 2)) < 1e-7
    assert nmse(mixed, lp.asnumpy(scores) @ values) < 1e-7


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        ("bfloat16", "bfloat16", "bfloat16"),
        ("float16", "float32", "float32"),
        ("float32", "bfloat16", "float32"),
        ("bfloat16", "float8_e4m3fn", "bfloat16"),
    ],
)
def test_the_operator_and_the_results_type(a, b, result):
    left, right = np.array([[1, 2]], a), np.array([[3], [4]], b)
    there = lp.asarray(left), lp.asarray(right)
    for y in there[0] @ there[1], there[0] @ right, left @ there[1]:
        assert isinstance(y, lp.Array)
        assert_same(y, np.array([[11]], result))


def test_out_may_be_a_factor():
    x = normal((300, 300))
    expected = lp.matmul(x, x)
    assert_same(lp.matmul(x, x, out=x), expected)


@pytest.mark.parametrize("name", ["q4_k", "int4:32", "nvfp4", "int8:7", "float8_e4m3fn:8x32"])
def test_a_quantized_matrix(name, device, replan):
    replan(planners, "DECODED_WEIGHTS", 7 * 256)
    b = lp.quantize(normal((45, 256)), name, device=device)
    values = lp.dequantize(b).astype("f8")
    for shape in (45,), (3, 45), (2, 10, 45):
        a = normal(shape, "f2", seed=1)
        sums = lp.matmul(a, b, dtype="float32")
        assert nmse(sums, a.astype("f8") @ values) < 1e-12
        # The running sums are float32 whatever the result is.
        assert_same(lp.matmul(a, b), sums.astype("f2"))


def test_a_row_times_a_quantized_matrix_has_the_same_bits_in_any_batch(replan):
    replan(planners, "DECODED_WEIGHTS", 3 * 64)
    a, b = normal((20, 45)), lp.quantize(normal((45, 64), seed=1), "q8_0")
    alone = np.array([lp.matmul(row, b) for row in a])
    assert_same(lp.matmul(a[:8], b), alone[:8])
    with overridden(deterministic=True):
        assert_same(lp.matmul(a, b), alone)


def test_a_quantized_matrix_by_onemkl(in_gpu_shape, by_onemkl, replan):
    replan(planners, "DECODED_WEIGHTS", 1)
    a, b = normal((256, 512)), lp.quantize(normal((512, 256), seed=1), "q8_0")
    assert nmse(lp.matmul(a, b), a.astype("f8") @ lp.dequantize(b).astype("f8")) < 1e-12
    assert len(by_onemkl) == 2


def test_a_quantized_matrix_is_decoded_a_few_rows_at_a_time(monkeypatch):
    b = lp.Quantized.from_bytes(np.zeros((4096, 4096 // 32 * 18), "u1"), "q4_0", (4096, 4096))
    lp.release_memory()
    sizes, allocate = [], Context.allocate
    monkeypatch.setattr(Context, "allocate", lambda *a: sizes.append(a[1]) or allocate(*a))
    assert not lp.matmul(normal((16, 4096)), b).any()
    assert max(sizes) < 10 << 20


def test_a_quantized_matrix_that_is_empty_or_meets_its_own_result():
    b = lp.quantize(normal((32, 32)), "int8")
    assert lp.matmul(normal((0, 32)), b).shape == (0, 32)
    assert lp.matmul(normal((2, 0)), b[:0]).tolist() == [[0] * 32] * 2
    a = lp.asarray(normal((20, 32)))
    expected = lp.asnumpy(a @ b)
    assert_same(lp.asnumpy(lp.matmul(a, b, out=a)), expected)


X = normal((2, 3, 4))
ERRORS = {
    r"\(2, 3, 4\) and b has shape \(2, 3, 4\), but the rows": lambda: lp.matmul(X, X),
    r"a has shape \(\)": lambda: lp.matmul(X[0, 0, 0], X),
    r"b has shape \(\)": lambda: lp.matmul(X, X[0, 0, 0]),
    r"\(5, 4, 1\), but .* do not broadcast": lambda: lp.matmul(X, normal((5, 4, 1))),
    "with dtype=": lambda: lp.matmul(X.astype("f2"), normal(4, "bfloat16")),
    "b: ops take": lambda: lp.matmul(X, np.ones(4)),
    "a must be an array": lambda: lp.matmul(lp.quantize(X[0], "int8"), X[0].T),
    r"a row for each column of a": lambda: lp.matmul(X[0], lp.quantize(X[0], "int8")),
    r"lp\.linear": lambda: lp.matmul(X, lp.quantize(X, "int8")),
}


@pytest.mark.parametrize("message", ERRORS)
def test_bad_arguments(message):
    with pytest.raises(lp.LowpError, match=message):
        ERRORS[message]()
