"""The runner's cases for products and caches pass, and fail on wrong kernels."""

import json

import pytest
from toolkit import conda_prefix

from lowp_sycl.cli.main import main
from lowp_sycl.ops.plan import Plan

SOME = r"type(_a)?=(f16|q4_K|q2_0|int4|nvfp4),"


@pytest.fixture
def run(capsys):
    def cases(*words, status=0):
        assert main([*words, "--output", "json"]) == status
        return json.loads(capsys.readouterr().out)["cases"]

    return cases


def test_they_pass(run, shape):
    cases = run("test", "-o", "MUL_MAT,GET_ROWS", "-p", SOME)
    assert len(cases) > 30 and {case["status"] for case in cases} == {"ok"}


def test_those_for_experts_and_caches_pass(run, device):
    chosen = "-p", r"type(_a|_K)?=(f16|q8_0),", *(("-b", device) if device else ())
    cases = run("test", "-o", "MUL_MAT_ID,FLASH_ATTN_EXT,SET_ROWS", *chosen)
    assert len({case["op"] for case in cases}) == 3
    assert {case["status"] for case in cases} == {"ok"}


def test_they_pass_against_ggml(run):
    against = "--against", "ggml", "--ggml-library", str(conda_prefix("llama"))
    cases = run("test", "-o", "MUL_MAT,GET_ROWS", "-p", "type(_a)?=(f16|q4_K),", *against)
    passed = [case for case in cases if case["status"] == "ok"]
    assert len(passed) > 12 and {case["reference"] for case in passed} == {"ggml"}


def test_a_kernel_that_reads_the_wrong_format_fails(run, replan):
    real = Plan.launch

    def launch(plan, stem, *arguments, **options):
        wrong = stem.replace("q4_0", "iq4_nl") if "quantize" not in stem else stem
        real(plan, wrong, *arguments, **options)

    replan(Plan, "launch", launch)
    cases = run("test", "-o", "MUL_MAT,GET_ROWS", "-p", "type(_a)?=q4_0,", status=1)
    assert {case["status"] for case in cases} == {"fail"}


def test_perf_has_ggmls_shapes(run):
    (case,) = run(
        "perf", "-o", "MUL_MAT", "-p", "q4_K,type_b=f32,m=4096,n=1,", "--log2-elements=12"
    )
    assert case["name"].startswith("MUL_MAT(type_a=q4_K,type_b=f32,m=4096,n=1,k=14336,bs=[1,1],")
    assert case["elements"] == 4096 * 14336 and case["seconds"] > 0
