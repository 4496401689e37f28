"""The self-check of the modules for the matrix units, on emulated hardware with a fault."""

import json
import sys
import textwrap

import pytest
from toolkit import run_python

pytestmark = pytest.mark.rig

#: It prints the warnings, and the modules for the matrix units that its calls have launched.
CALLS = """
import json, warnings, numpy as np, lowp_sycl as lp
from lowp_sycl.check import row_references
from lowp_sycl.runtime.context import Context, context_for

random, launched, submit = np.random.default_rng(0), set(), Context.submit
def spy(context, launches, *rest):
    for name in (launch.kernel.name for launch in launches):
        if context.queue == context_for().queue and "xmx" in name:
            launched.add(name.partition("_xmx")[0])
    return submit(context, launches, *rest)
Context.submit = spy

def assert_close(found, exact, bound):
    assert np.square(lp.asnumpy(found) - exact).sum() <= bound * np.square(exact).sum()

x, q = (random.standard_normal(shape).astype("f2") for shape in ((40, 256), (8, 200, 64)))
tiny = (random.standard_normal((300, 256)) * 1e-5).astype("f2")
stored = lp.quantize(random.standard_normal((300, 256), "f4"), "q4_k").to("gpu")
on_device = lp.asarray(x)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    # A first use may lie inside a recording.
    with lp.record() as step:
        y = lp.linear(on_device, stored, dtype="float32")
    step()
    assert_close(y, x.astype("f8") @ lp.asnumpy(lp.dequantize(stored)).T, 1e-8)
    for rows in 40, 20:
        y = lp.linear(x[:rows], tiny, dtype="float32")
        assert_close(y, x[:rows].astype("f8") @ tiny.T.astype("f8"), 1e-8)
    assert_close(lp.attention(q, q, q), row_references.attention(q, q, q), 1e-6)
print(json.dumps([[str(w.message) for w in caught], sorted(launched)]))
"""
ALL = ["attention_f16_64", "linear_f16", "linear_q4_k"]


def emulated(width, *command, **variables):
    done = run_python(
        "tools/emulate.py", "--matrix-units", width, "--", sys.executable, *command, **variables
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("width", [8, 16])
@pytest.mark.parametrize(
    ("fault", "failing"), [(None, []), ("late", ALL), ("build", ALL), ("flush", ALL[:2])]
)
def test_a_module_that_fails_leaves_the_plain_route_with_one_warning(width, fault, failing):
    variables = {"LOWP_RIG_MATRIX_FAULT": fault} if fault else {}
    warnings, launched = json.loads(emulated(width, "-c", textwrap.dedent(CALLS), **variables))
    assert sorted(text.partition("_xmx")[0] for text in warnings) == failing
    assert all("LOWP_SYCL_MATRIX_UNITS=0" in text for text in warnings)
    assert launched == [name for name in ALL if name not in failing]


def test_they_can_be_turned_off():
    variables = {"LOWP_SYCL_MATRIX_UNITS": "0", "LOWP_RIG_MATRIX_FAULT": "late"}
    assert json.loads(emulated(16, "-c", CALLS, **variables)) == [[], []]
    listing = emulated(16, "-m", "lowp_sycl", "devices", **variables)
    assert "turned off by LOWP_SYCL_MATRIX_UNITS=0" in listing and "xmx" not in listing


def test_devices_shows_the_route_that_is_taken():
    listing = emulated(8, "-m", "lowp_sycl", "devices")
    for line in "8 lanes wide", "gemv, xmx from 9 rows", "float32, xmx from 32 rows":
        assert f" {line}\n" in listing
    listed = emulated(16, "-m", "lowp_sycl", "devices", "--json", LOWP_RIG_MATRIX_FAULT="late")
    device = json.loads(listed)[0]
    assert (device["matrix_width"], device["self_check"]) == (16, "wrong matrix units")
    assert "linear_q4_k_xmx16: it gave" in device["self_check_fault"]
    assert device["routes"] == {"linear": {"gemv": 1}, "attention": {"float32": 1}}


def test_perf_times_each_variant_that_applies():
    cases = "-o", "MUL_MAT", "-p", "type_a=q4_K,type_b=f16,m=19,", "--log2-elements=12"
    name = emulated(16, "-m", "lowp_sycl", "support", *cases[:4], "--output", "json")
    name = json.loads(name)["cases"][0]["name"]
    command = "-m", "lowp_sycl", "perf", "--variants", "-o", name, cases[-1], "--output", "json"
    timed = json.loads(emulated(16, *command))["cases"]
    assert [case["backend"] for case in timed] == ["lowp_sycl", "lowp_sycl:gemv", "lowp_sycl:xmx"]
    assert all(case["seconds"] > 0 for case in timed)


def test_a_variant_that_failed_its_self_check_is_judged_but_not_timed():
    name = (
        "MUL_MAT(type_a=q4_K,type_b=f16,m=19,n=35,k=512,bs=[1,1],nr=[1,1],per=[0,1,2,3],k_v=0,o=1)"
    )

    def result(mode, **variables):
        emulator = "tools/emulate.py", "--matrix-units", 16, "--", sys.executable, "-m", "lowp_sycl"
        flags = "--backend", "lowp_sycl:xmx", "-o", name, "--output", "json"
        (case,) = json.loads(run_python(*emulator, mode, *flags, **variables).stdout)["cases"]
        return case

    assert result("test")["status"] == "ok"
    assert result("test", LOWP_RIG_MATRIX_FAULT="build")["status"] == "fail"
    assert "xmx failed its self-check" in result("perf", LOWP_RIG_MATRIX_FAULT="late")["reason"]
