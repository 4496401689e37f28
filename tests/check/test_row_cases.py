"""The runner's cases for the row ops, and their references."""

import json

import numpy as np
import pytest
import torch
from row_checks import normal
from toolkit import conda_prefix

import lowp_sycl as lp
from lowp_sycl.check import row_references as exact
from lowp_sycl.check import timing
from lowp_sycl.check.cases.rows import OPS
from lowp_sycl.cli.main import main
from lowp_sycl.ops.plan import Plan
from lowp_sycl.runtime.context import overridden
from lowp_sycl.runtime.modules import manifest

EVERY_OP = "-o", ",".join(OPS)


@pytest.fixture
def cases(capsys):
    def run(*arguments):
        main([*map(str, arguments), *EVERY_OP, "--output", "json"])
        return json.loads(capsys.readouterr().out)["cases"]

    return run


def test_the_references_agree_with_pytorch():
    x, weight, bias = (normal(shape, "f8", seed=k) for k, shape in enumerate([(3, 9), 9, 9]))
    tx, tw, tb = map(torch.from_numpy, (x, weight, bias))
    functional = torch.nn.functional
    for ours, theirs in (
        (exact.rms_norm(x, weight, 0.25), functional.rms_norm(tx, (9,), tw, 0.25)),
        (exact.layer_norm(x, weight, bias, 0.25), functional.layer_norm(tx, (9,), tw, tb, 0.25)),
        (exact.softmax(x, 0.5, bias), torch.softmax(tx * 0.5 + tb, -1)),
    ):
        np.testing.assert_allclose(ours, theirs.numpy(), rtol=1e-12)


def test_the_cases_pass_and_launch_every_module(cases, shape, replan):
    launched, launch = set(), Plan.launch

    def recorded(plan, stem, *arguments, **options):
        launched.add(f"{stem}_{shape}")
        launch(plan, stem, *arguments, **options)

    replan(Plan, "launch", recorded)
    found = cases("test")
    with overridden(fp16="emulated"):
        found += cases("test", "-p", "type=f16")
    assert [case for case in found if case["status"] != "ok"] == []
    ours = [m.name for m in manifest().values() if m.path.parent.name in ("row_ops", "rope")]
    assert {name for name in ours if name.endswith(shape)} <= launched


def test_against_ggml(cases):
    found = cases("test", "--against", "ggml", "--ggml-library", conda_prefix("llama"))
    assert [case for case in found if case["status"] == "fail"] == []
    assert {case["op"] for case in found if case["status"] == "ok"} == set(OPS)


@pytest.mark.parametrize(("dtype", "factor"), [("f32", 1 + 3e-6), ("bf16", 1.02)])
def test_a_slightly_wrong_result_fails(cases, monkeypatch, dtype, factor):
    def spoiled(function):
        return lambda *given, out, **others: lp.mul(
            function(*given, out=out, **others), factor, out=out
        )

    for name in "rms_norm", "layer_norm", "softmax", "rope":
        monkeypatch.setattr(lp, name, spoiled(getattr(lp, name)))
    found = cases("test", "-p", f"^type={dtype},")
    assert {case["status"] for case in found} == {"fail"}
    assert all("NMSE over" in case["reason"] or "ulp off" in case["reason"] for case in found)


def test_the_report_charts_them(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "_TOTAL_SECONDS", 0)
    path = tmp_path / "report.html"
    assert main(["report", str(path), *EVERY_OP, "-p", "^type=bf16", "--log2-elements", "12"]) == 0
    page = path.read_text()
    assert page.count("<svg") == 1 and "<h3>Row ops</h3>" in page
