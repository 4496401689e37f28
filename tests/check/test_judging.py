"""The judge, the inputs and the lists of cases, with no kernel."""

import ml_dtypes
import numpy as np
import pytest
from toolkit import bits

from lowp_sycl.check import cases, quant_references, references
from lowp_sycl.check.cases.elementwise import FUNCTIONS, expectation, op_name
from lowp_sycl.check.judge import Expectation, digest, judge, nmse
from lowp_sycl.dtypes.formats import COMPUTING
from lowp_sycl.quant.formats import FORMATS

STANDARD = {case.name: case for case in cases.standard()}
CPY = "ne_src=[256,4,4,4],permute_src=[0,0,0,0],permute_dst=[0,0,0,0],_src_transpose=0"


def nudged(x, ulps):
    return (bits(x).astype("i8") + ulps).astype(bits(x).dtype).view(x.dtype)


@pytest.mark.parametrize(
    "name",
    [
        "GELU(type=f16,ne_a=[128,2,2,2],v=0)",
        "TANH(type=f32,ne_a=[5,7,11,13],v=1)",
        "SQRT(type=f16,ne=[10,3,3,2])",
        "CLAMP(type=f32,ne=[10,5,4,3],min=-0.500000,max=0.500000)",
        "LEAKY_RELU(type=f32,ne_a=[10,5,4,3],negative_slope=0.100000)",
        "SCALE(type=f32,ne=[10,10,10,10],scale=2.000000,bias=1.000000,inplace=1)",
        "XIELU(type=f16,ne=[512,16,1,1])",
        "SWIGLU(type=f16,ne_a=[128,2,2,2],v=1,swapped=1)",
        "GEGLU(type=f32,ne_a=[5,7,11,13],v=0,split)",
        "SWIGLU_OAI(type=f32,ne_a=[128,2,2,2],v=0,alpha=1.702000,limit=7.000000)",
        "DIV(type=f16,ne=[10,5,4,3],nr=[2,2,2,2],nf=1,perm1=0,src_overlap=0)",
        f"CPY(type_src=f32,type_dst=bf16,{CPY})",
        f"CPY(type_src=i32,type_dst=f32,{CPY})",
    ],
)
def test_cases_have_ggmls_names(name):
    assert name in STANDARD


def test_names_are_distinct():
    for listed in (cases.standard() + cases.exhaustive(), cases.timed(1 << 20)):
        assert len({case.name for case in listed}) == len(listed)


def test_every_op_meets_every_type_and_every_format_has_cases():
    met = {(case.op, getattr(case, "dtype", None)) for case in STANDARD.values()}
    ops = [*map(op_name, FUNCTIONS), "CPY"]
    assert {(op, dtype) for op in ops for dtype in COMPUTING} <= met
    coded = {(case.op, case.fmt) for case in STANDARD.values() if hasattr(case, "fmt")}
    assert {("DEQUANTIZE", fmt) for fmt in FORMATS.values()} <= coded
    assert {("QUANTIZE", fmt) for fmt in FORMATS.values()} <= coded


def test_inputs_are_seeded_strided_and_special():
    case = STANDARD["TANH(type=f32,ne_a=[5,7,11,13],v=1)"]
    (x,) = case.inputs(3)
    assert x.shape == (13, 11, 7, 5) and x.strides[2] == 3 * 5 * 4
    assert digest([x]) == digest(case.inputs(3)) != digest(case.inputs(4))
    assert {0, 1, 0x80000000, 0x7F800000, 0xFF800000, 0x7FC00000} <= set(bits(x).flat)
    assert np.mean(np.abs(x) <= 150) > 0.9


def test_exhaustive_cases_hold_every_input():
    by_name = {case.name: case for case in cases.exhaustive()}
    assert len(set(bits(by_name["SILU(type=bf16,exhaustive)"].inputs(0)[0]))) == 1 << 16
    a, b = by_name["DIV(type=f8_e5m2,exhaustive)"].inputs(0)
    assert len(set(zip(bits(a), bits(b), strict=True))) == 1 << 16


@pytest.mark.parametrize(
    ("op", "dtype", "ulps", "passes"),
    [
        ("silu", "f2", 1, False),
        ("silu", "f4", 3, True),
        ("silu", "f4", 5, False),
        ("sqrt", "f4", 1, False),
        ("swiglu", "f2", 2, False),
    ],
)
def test_each_op_is_held_to_its_promise(op, dtype, ulps, passes):
    operands = [np.array([0.7, 1.3], dtype)] * (2 if op == "swiglu" else 1)
    wanted = expectation(op, operands, [])
    assert (not judge(nudged(wanted.expected, ulps), wanted).problem) == passes


@pytest.mark.parametrize("dtype", ["f2", "f4"])
@pytest.mark.parametrize(
    ("x", "wrong"), [(np.nan, 0), (1, np.nan), (1, np.inf), (np.inf, 6e4), (-np.inf, 0.0)]
)
def test_special_values_are_judged(dtype, x, wrong):
    wanted = expectation("silu", [np.array([x], dtype)], [])
    assert judge(np.array([wrong], dtype), wanted).problem
    assert not judge(wanted.expected, wanted).problem


def test_a_gated_op_is_judged_where_its_activation_underflows():
    wanted = expectation("swiglu", [np.float32([-120]), np.float32([100])], [])
    assert judge(np.float32([-1e-30]), wanted).problem


def test_the_worst_element_is_named():
    x = np.float16([1, 2, 3])
    verdict = judge(np.float16([1.001, 2.5, 3]), Expectation(x), [-x])
    assert verdict.problem == (
        "2 of 3 elements differ; the worst is at [1]: input -2 (0xC000), got 2.5 (0x4100), "
        "expected 2 (0x4000)"
    )
    assert verdict.max_ulp == 256


def test_nmse_and_hash():
    assert nmse(np.float32([1, 3, np.inf]), np.float32([1, 2, np.inf])) == pytest.approx(0.2)
    nans = np.uint16([0x7E00, 0xFC01]).view("f2")
    assert digest([nans[:1]]) == digest([nans[1:]])
    assert digest([np.float16([0.0])]) != digest([np.float16([-0.0])])


def test_rounding_to_nearest_does_not_pass_as_stochastic():
    case = STANDARD[f"CPY(type_src=f32,type_dst=bf16,{CPY},saturate=1,rounding=stochastic)"]
    (x,) = case.inputs(0)
    nearest = references.round_once(references.widen(x), ml_dtypes.bfloat16, saturate=True)
    assert "biased" in case.judge(None, [x], {"output": nearest}).problem


def test_quantization_references_give_the_known_values():
    def quantized(values, name, **options):
        return quant_references.quantize(np.float32(values), name, **options)

    assert quantized([1, -1], "int16")["codes"].tolist() == [32767, -32767]
    assert quantized([45.5], "int8", scale=7)["codes"].tolist() == [6]
    assert quantized([0, 0], "uint8")["scale"] == 1
    assert quantized([-1, 2], "uint8", symmetric=False)["zero_point"] == 85
    assert bits(quantized([1.999] * 32, "mxfp8_e4m3")["scale"]).tolist() == [119]
    assert quant_references.pack(np.array([1, -2, 3], ml_dtypes.int4)).tolist() == [0xE1, 0x03]
