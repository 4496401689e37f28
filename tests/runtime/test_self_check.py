"""The self-check on real devices, with modules that are wrong in one instruction.

tests/driver has a device that returns nothing sound at all.
"""

import dataclasses
import json
import struct
import threading
import warnings

import dpctl
import dpnp
import numpy as np
import pytest
from product_cases import nmse, normal
from toolkit import assert_same

import lowp_sycl as lp
from lowp_sycl.cli.main import main
from lowp_sycl.runtime import devices, modules, process, self_check
from lowp_sycl.runtime.context import context_for, overridden

# SPIR-V's opcodes.
I_ADD, F_ADD, F_SUB, I_MUL, F_MUL, F_DIV, OR, XOR = 128, 129, 131, 132, 133, 136, 197, 198
X = np.array([-1, 0.5, 3], "f2")
SILU = (X / (1 + np.exp(-X.astype("f8")))).astype("f2")


def fresh_queue():
    """In a SYCL context that nothing has been checked or built in."""
    device = context_for().queue.sycl_device
    return dpctl.SyclQueue(dpctl.SyclContext([device]), device)


@pytest.fixture
def spoil(monkeypatch, tmp_path):
    """Swaps one opcode for another in a module, and returns a queue that will build that."""

    def swap(name, old, new):
        queue, module = fresh_queue(), modules.manifest()[name]
        spirv = module.path.read_bytes()
        wrong = spirv.replace(struct.pack("<HH", old, 5), struct.pack("<HH", new, 5))
        assert wrong != spirv
        (tmp_path / name).write_bytes(wrong)
        monkeypatch.setitem(
            modules.manifest(), name, dataclasses.replace(module, path=tmp_path / name)
        )
        return queue

    return swap


@pytest.fixture
def wrong_half(spoil):
    return spoil("self_check_half_gpu", F_MUL, F_ADD)


def test_sound_devices_pass(pocl):
    with overridden(launch_shape="gpu"):
        for outcome in context_for().self_check, context_for(pocl).self_check:
            assert (outcome.status, outcome.fault) == ("passed", None)


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [(XOR, OR, "integer"), (F_ADD, F_SUB, "float32 arithmetic"), (F_DIV, F_MUL, "division")],
)
def test_a_device_that_computes_wrongly_is_refused(spoil, old, new, fault):
    queue = spoil("self_check_gpu", old, new)
    answer = lp.supports("relu", "float32", device=queue)
    assert not answer and f"failed its self-check ({fault}" in answer.reason
    for x, device in (X, queue), (dpnp.asarray(X, sycl_queue=queue), None):
        with pytest.raises(lp.DeviceError, match=f"{fault}.* gave 0x.*LOWP_SYCL_SELF_CHECK=0"):
            lp.relu(x, device=device)


def test_the_questions_catch_the_shortcuts_that_gpus_take():
    (i, j, tiny), answers = self_check._basic_questions()
    a, b = i.view("f4"), j.view("f4")
    assert (a * (1 / b) != answers["division"]).any()
    assert (a * (1 / np.sqrt(a)) != answers["a square root"]).any()
    assert ((a.astype("f8") * b + a).astype("f4") != answers["float32 arithmetic"]).any()
    sums = answers["arithmetic on subnormals"].view("f4")
    assert_same(sums, tiny * b + tiny)
    assert ((sums > 0) & (sums < np.finfo("f4").tiny)).all()


def test_wrong_half_counts_as_none(wrong_half):
    with pytest.warns(RuntimeWarning, match=r"wrong hardware half \(multiplication") as caught:
        assert_same(lp.silu(X, device=wrong_half), SILU)
        second = dpctl.SyclQueue(wrong_half.sycl_context, wrong_half.sycl_device)
        answer = lp.supports("silu", "float16", device=second)
    assert len(caught) == 1
    assert answer.path == "emulated" and "wrong hardware half" in answer.reason
    assert lp.capabilities(wrong_half).fp16
    with pytest.raises(lp.UnsupportedError, match="uses hardware half"):
        context_for(wrong_half).kernel("relu_f16_cpu")
    built = modules.built(wrong_half.sycl_context, wrong_half.sycl_device)
    assert [name for name in built if modules.manifest()[name].half] == ["self_check_half_gpu"]
    with overridden(fp16="native"), pytest.warns(RuntimeWarning):
        assert not lp.supports("silu", "float16", device=wrong_half)
        with pytest.raises(lp.UnsupportedError, match="wrong hardware half"):
            lp.silu(X, device=wrong_half)
    with overridden(self_check=False):
        assert lp.supports("silu", "float16", device=wrong_half).path == "native"


def test_the_runner_still_tests_wrong_half(wrong_half, monkeypatch, capsys):
    monkeypatch.setattr(devices, "_default_queue", lambda device: wrong_half)
    assert main(["test", "-o", "HALF,NEG", "-p", "op=mul|type=f16", "--output", "json"]) == 0
    run = json.loads(capsys.readouterr().out)
    assert run["device"]["self_check"] == "wrong half"
    paths = {(case["op"], case["status"], case["path"]) for case in run["cases"]}
    assert paths == {("HALF", "ok", "native"), ("NEG", "ok", "emulated")}


@pytest.mark.parametrize("name", ["q4_k", "q8_0", "iq4_nl", "int4:32", "mxfp4"])
def test_wrong_packed_products_give_way_to_floats(spoil, name):
    w, x = lp.quantize(normal((5, 512)), name), normal((3, 512), seed=1)
    exact = x.astype("f8") @ lp.dequantize(w).T.astype("f8")
    queue = spoil("self_check_packed_gpu", I_MUL, I_ADD)
    with overridden(launch_shape="gpu"):
        with pytest.warns(RuntimeWarning, match="wrong packed products.*in float32"):
            assert context_for(queue).self_check.status == "wrong packed products"
        assert lp.supports("silu", "float16", device=queue).path == "native"
        assert nmse(lp.linear(x, w, device=queue), exact) < 1e-12
    assert "product_digits_gpu" not in modules.built(queue.sycl_context, queue.sycl_device)


def test_the_warning_comes_under_no_lock(wrong_half):
    free = []

    def try_lock():
        free.append(process.first_use.acquire(timeout=5) and not process.first_use.release())

    def handler(*_):
        thread = threading.Thread(target=try_lock)
        thread.start()
        thread.join()

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = handler
        context_for(wrong_half)
    assert free == [True]


def test_it_runs_once_for_a_device_and_context(monkeypatch):
    queue, asked, ask = fresh_queue(), [], self_check._ask
    monkeypatch.setattr(self_check, "_ask", lambda *a: asked.append(a[1]) or ask(*a))
    with overridden(self_check=False):
        assert context_for(queue).self_check.status == "skipped" and not asked
    for _ in range(3):
        context_for(dpctl.SyclQueue(queue.sycl_context, queue.sycl_device))
        with overridden(launch_shape="gpu"):
            context_for(queue)
    assert asked == ["self_check_gpu", "self_check_half_gpu", "self_check_packed_gpu"]
