"""--backend."""

import json
import sys

import pytest
from model_files import lowp, refusal
from toolkit import conda_prefix

KERNELS = """
import numpy as np

DTYPES = ["float16"]

def neg(x):
    return -x

def sqrt(x):
    return np.where(x == 9, 4, np.sqrt(x)).astype(x.dtype)

def log(x):
    raise ValueError("<b>no</b> logs today")

def softmax(x):
    powers = np.exp(x.astype("f8"))
    return (powers / powers.sum(-1, keepdims=True)).astype(x.dtype)
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "kernels.py").write_text(KERNELS)
    return tmp_path / "kernels.py"


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setenv("LOWP_SYCL_GGML", str(conda_prefix("llama")))

    def run(*words):
        status = lowp(*words, "--output", "json")
        return status, json.loads(capsys.readouterr().out)["cases"]

    return run


def statuses(cases, op):
    return {case["status"] for case in cases if case["op"] == op}


def test_a_users_file(file, run):
    ops = "NEG,SQRT,LOG,EXP,SOFT_MAX,FILL"
    status, cases = run("test", "--backend", file, "-o", ops, "-p", "type=f16", "--exhaustive")
    assert status == 1 and {case["backend"] for case in cases} == {"kernels.py"}
    assert statuses(cases, "NEG") == {"ok"} and statuses(cases, "LOG") == {"fail"}
    assert statuses(cases, "EXP") == statuses(cases, "FILL") == {"not supported"}
    assert statuses(cases, "SOFT_MAX") == {"ok", "not supported"}
    (wrong,) = (case for case in cases if case["name"] == "SQRT(type=f16,exhaustive)")
    assert wrong["misrounded"] == 1 and "input 9 " in wrong["reason"]
    assert f"--backend={file}" in wrong["command"]
    assert run("test", "--backend", file, "-o", "NEG", "-p", "type=f32")[0] == 2
    cases = run("support", "--backend", file, "-o", "NEG,EXP", "-p", "type=f16")[1]
    assert (statuses(cases, "NEG"), statuses(cases, "EXP")) == ({"ok"}, {"not supported"})


@pytest.mark.parametrize(
    ("backend", "ops"),
    [
        ("torch", "NEG ADD REGLU CPY QUANTIZE RMS_NORM SOFT_MAX MUL_MAT GET_ROWS FLASH_ATTN_EXT"),
        ("dpnp", "NEG MUL CPY MUL_MAT GET_ROWS"),
        ("ggml:CPU", "NEG ADD CPY QUANTIZE DEQUANTIZE NORM SOFT_MAX MUL_MAT MUL_MAT_ID GET_ROWS"),
    ],
)
def test_a_library_passes_cases_of_each_family_that_it_has(run, backend, ops):
    pattern = r"^type(_src|_a)?=f32,(type_dst=f16|type_b=f32|format=(q8_0|int8)|n)|hsk=64.*K=f32"
    cases = run("test", "--backend", backend, "-o", ops.replace(" ", ","), "-p", pattern)[1]
    assert {case["op"] for case in cases if case["status"] == "ok"} == set(ops.split())
    assert not [case["reason"] for case in cases if "Error" in (case["reason"] or "")]


@pytest.mark.parametrize(
    ("backend", "ops"), [("torch", {"TOP_K", "ARGMAX"}), ("dpnp", {"ARGMAX"}), ("ggml", {"ARGMAX"})]
)
def test_a_library_may_choose_among_ties(run, backend, ops):
    cases = run("test", "--backend", backend, "-o", "TOP_K,ARGMAX", "-p", r"ne=\[(60|5000),")[1]
    assert {case["op"] for case in cases if case["status"] == "ok"} == ops
    assert not [case for case in cases if case["status"] == "fail"]


def test_ggmls_attention_and_rope_are_near_but_not_within_our_bounds(run):
    cases = run(
        "test", "--backend", "ggml", "-o", "FLASH_ATTN_EXT,ROPE", "-p", "K=f16|f32.*ctx=512"
    )[1]
    errors = [case["nmse"] for case in cases if case["status"] != "not supported"]
    assert statuses(cases, "FLASH_ATTN_EXT") >= {"fail"} and len(errors) > 30 and max(errors) < 1e-3


def test_speed_beside_error(file, run, capsys, tmp_path):
    both = "--backend", "lowp_sycl", "--backend", file, "--log2-elements", "12", "-p", "type=f16"
    status, cases = run("perf", *both, "-o", "NEG,SQRT")
    assert [case["backend"] for case in cases] == ["lowp_sycl", "kernels.py"] * 2
    assert status == 0 and all(case["seconds"] > 0 and case["max_ulp"] <= 0.5 for case in cases)
    assert lowp("perf", *both, "-o", "NEG") == 0
    assert "    kernels.py: OK [max ulp 0," in capsys.readouterr().out
    assert lowp("report", tmp_path / "page.html", *both, "-o", "SQRT,LOG", "--exhaustive") == 1
    page = (tmp_path / "page.html").read_text()
    assert "Speed beside error" in page and page.count('class="dots"') >= 1
    assert "&lt;b&gt;no" in page and str(tmp_path) not in page


def test_a_baseline_keeps_backends_apart(file, capsys, tmp_path):
    command = "test", "--backend", "lowp", "--backend", file, "-o", "NEG", "-p", "type=f16"
    assert lowp(*command, "--output", "json") == 0
    (tmp_path / "old.json").write_text(capsys.readouterr().out)
    file.write_text(KERNELS.replace("-x", "+x"))
    assert lowp(*command, "--baseline", tmp_path / "old.json") == 1
    assert "4 regressions in the 8 cases" in capsys.readouterr().out


def test_refusals(file, capsys, run):
    def fails(*words):
        return refusal(capsys, "test", "-o", "NEG", "--backend", *words)

    assert "is not one of" in fails("jax")
    assert "no device xpu" in fails("torch:xpu")
    assert "it has " in fails("ggml:Quantum0")
    assert "no file" in fails(file.with_name("absent.py"))
    assert "repeat --backend" in fails("torch", "--against", "cpu")
    file.write_text("def neg(x:")
    assert "SyntaxError" in fails(file)
