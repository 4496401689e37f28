"""lowp_sycl.testing.check: right functions pass, and planted faults are caught."""

import functools

import dpnp
import numpy as np
import pytest
import torch
from torch.nn import functional

import lowp_sycl as lp
from lowp_sycl import testing


def exp(x):
    return np.exp(x.astype("f8")).astype(x.dtype)


def test_a_correctly_rounded_function():
    report = testing.check(exp, "exp")
    assert report and (report.misrounded, report.max_ulp <= 0.5) == (0, True)
    assert "EXP(type=f16,exhaustive): OK" in str(report)


@pytest.mark.parametrize(("ulps", "passes"), [(1, True), (3, False)])
def test_one_wrong_input_in_65536(ulps, passes):
    def faulty(x):
        y = exp(x)
        y.view("u2")[x == 1.5] += ulps
        return y

    report = testing.check(faulty, "exp")
    assert (bool(report), report.misrounded) == (passes, 1)
    assert "input 1.5 (0x3E00)" in report.worst and ulps - 0.5 < report.max_ulp < ulps + 0.5
    assert ("input 1.5 (0x3E00)" in repr(report)) != passes
    assert not testing.check(faulty, "exp", max_ulp=0.5)
    assert testing.check(faulty, "exp", max_ulp=4)


def ragged_end(x):
    y = exp(x)
    y.reshape(-1)[x.size // 8 * 8 :] = 0
    return y


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (ragged_end, "ne=[1]"),
        (lambda x: exp(np.lib.stride_tricks.as_strided(x, x.shape, x.copy().strides)), "v=1"),
        (lambda x: np.nan_to_num(exp(x)), "ulp off"),
        (lambda x: 1 / 0, "ZeroDivisionError"),
        (lambda x: exp(x).ravel(), "must be float16 of shape (13, 11, 7, 5)"),
        (lambda x: exp(x).astype("f4"), "its output is float32"),
        (lambda x: None, "NoneType, and no array"),
        (lambda x, y: x, "TypeError"),
    ],
)
def test_a_fault_is_a_failed_case_with_its_reason(function, reason):
    report = testing.check(function, "exp")
    assert not report and reason in repr(report)


def test_what_is_not_implemented_is_no_pass():
    def absent(x):
        raise NotImplementedError

    report = testing.check(absent, "exp")
    assert not report and "0/0 tests passed, 6 not supported" in str(report)


def test_a_function_may_write_to_its_input_and_give_the_other_zero():
    assert testing.check(lambda x: np.negative(x, out=x), "neg")
    assert testing.check(lambda x: x.abs_(), "abs", kind="torch", dtype="bfloat16")
    assert testing.check(torch.relu, "relu", kind="torch")


def test_each_kind_of_array():
    for kind, array in ("numpy", np.ndarray), ("torch", torch.Tensor), ("dpnp", dpnp.ndarray):
        seen = set()
        assert testing.check(lambda a, b, seen=seen: seen.add(type(a)) or a + b, "add", kind=kind)
        assert seen == {array}


def test_parameters_are_passed_if_they_are_taken():
    options = {"kind": "torch", "negative_slope": 0.25}
    assert testing.check(functional.leaky_relu, "leaky_relu", **options)
    assert testing.check(lambda x: functional.leaky_relu(x, 0.25), "leaky_relu", **options)
    assert not testing.check(lambda x: functional.leaky_relu(x, 0.2), "leaky_relu", **options)


CALLS = [
    ("swiglu", {}),
    ("isnan", {"dtype": "float8_e5m2"}),
    ("clip", {"max": 2}),
    ("tanh", {"dtype": "float32"}),
    ("cast", {"to": "float8_e4m3fn", "saturate": True}),
    ("cast", {"dtype": "float32", "to": "bfloat16"}),
    ("quantize", {"format": "q4_k"}),
    ("quantize", {"format": "uint4:32", "symmetric": False}),
    ("dequantize", {"format": "nvfp4"}),
    ("dequantize", {"format": "q8_0", "dtype": "float32"}),
    ("rms_norm", {"eps": 1e-5, "weight": np.arange(9, dtype="f2")}),
    ("layer_norm", {"dtype": "float32", "weight": True, "bias": True}),
    ("softmax", {"scale": 0.5, "mask": True}),
    ("rope", {"neox": True, "dims": 32, "base": 5e5}),
    ("linear", {"format": "q4_0"}),
    ("linear", {"format": "int4:32", "dtype": "float32"}),
    ("matmul", {"dtype": "bfloat16"}),
    ("get_rows", {"format": "int8"}),
    ("attention", {"causal": True, "scale": 0.1}),
    ("attention", {"causal": True, "window": 9, "softcap": 2.0, "sinks": True}),
    ("attention", {"dtype": "float32", "format": "q8_0", "mask": True}),
]


@pytest.mark.parametrize(("op", "parameters"), CALLS)
def test_every_family_passes_our_kernel_and_catches_a_fault(op, parameters):
    function = getattr(lp, op)
    report = testing.check(function, op, **parameters)
    assert report and "0 not supported" in str(report)

    @functools.wraps(function)
    def faulty(*arguments, **keywords):
        result = function(*arguments, **keywords)
        data = result.data if isinstance(result, lp.Quantized) else result
        # The last element's sign, or its first bit.
        data.reshape(-1).view("u1")[-1] ^= 1 if data.dtype == bool else 0xC0
        return result

    assert not testing.check(faulty, op, **parameters)


def test_a_product_may_round_its_result_but_not_its_sums():
    assert testing.check(functional.linear, "linear", kind="torch", dtype="bfloat16")
    narrow = testing.check(lambda x, w: np.cumsum(x[:, None] * w, axis=2)[..., -1], "linear")
    assert not narrow and "NMSE" in repr(narrow)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((exp, "exq"), {}, "'exq' is not one of"),
        ((3, "exp"), {}, "must be callable"),
        ((exp, "exp"), {"kind": "jax"}, "not one of numpy"),
        ((exp, "exp"), {"slope": 1}, "takes no parameter, not slope"),
        ((exp, "exp"), {"dtype": "int8"}, "not defined for int8"),
        ((exp, "exp"), {"max_ulp": -1}, "at least 0"),
        ((exp, "scale"), {}, "needs scale="),
        ((exp, "cast"), {}, "needs to="),
        ((exp, "exp"), {"kind": "torch", "device": "xpu"}, "no device xpu"),
    ],
)
def test_bad_arguments(arguments, keywords, message):
    with pytest.raises(lp.LowpError, match=message):
        testing.check(*arguments, **keywords)
