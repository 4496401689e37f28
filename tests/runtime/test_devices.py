"""Devices, the fp16 policy and lp.supports. PoCL is a real device without fp16."""

import json
from types import SimpleNamespace

import dpctl
import dpnp
import numpy as np
import pytest
from toolkit import assert_same, run_python

import lowp_sycl as lp
from lowp_sycl.runtime import modules
from lowp_sycl.runtime.context import context_for
from lowp_sycl.runtime.devices import _find

POLICY_SCRIPT = """if True:
    import json, numpy as np, lowp_sycl as lp
    from lowp_sycl.runtime import modules, context
    for device in None, "pocl":
        x = np.array([-1, 0.5, 70000], "f4").astype("f2")
        copied = lp.bitcast(lp.asarray(x.astype("f4"), "float16", device=device).copy(), "int16")
        assert lp.asnumpy(copied).tolist() == x.view("i2").tolist()
        try:
            result = lp.silu(lp.relu(x, device=device), device=device).view("u2").tolist()
        except lp.UnsupportedError as error:
            result = str(error)
        queue = context.context_for(device).queue
        names = modules.built(queue.sycl_context, queue.sycl_device)
        built = [modules.manifest()[k] for k in names]
        print(json.dumps({
            "path": lp.supports("silu", "float16", device=device).path,
            "other": lp.supports("silu", "bfloat16", device=device).path,
            "half": any(module.half for module in built),
            "ran": any(module.name.startswith("relu") for module in built),
            "result": result,
        }))
"""


@pytest.mark.parametrize(
    ("setting", "paths"),
    [
        ("", ["native", "emulated"]),
        ("auto", ["native", "emulated"]),
        ("native", ["native", None]),
        ("emulated", ["emulated", "emulated"]),
    ],
)
def test_each_row_of_the_fp16_table(setting, paths):
    done = run_python("-W", "ignore", "-c", POLICY_SCRIPT, LOWP_SYCL_FP16=setting)
    assert done.returncode == 0, done.stderr
    expected = np.array([0, 0.5 / (1 + np.exp(-0.5)), np.inf], "f2").view("u2").tolist()
    for line, path in zip(done.stdout.splitlines(), paths, strict=True):
        row = json.loads(line)
        assert (row["path"], row["other"]) == (path, "native")
        assert (row["half"], row["ran"]) == (path == "native", path is not None)
        assert row["result"] == expected if path else "LOWP_SYCL_FP16" in row["result"]


def test_a_half_module_is_never_built_without_the_aspect(pocl):
    context = context_for(pocl)
    with pytest.raises(lp.UnsupportedError, match="hardware half"):
        context.kernel("relu_f16_cpu")
    built = modules.built(context.queue.sycl_context, context.queue.sycl_device)
    assert not any(modules.manifest()[name].half for name in built)


def test_capabilities_are_the_devices_aspects(pocl):
    listed = lp.devices()
    assert listed[0] == lp.capabilities()
    assert pocl in [caps.filter_string for caps in listed]
    for caps in listed:
        device = dpctl.SyclDevice(caps.filter_string)
        assert (caps.fp16, caps.fp64) == (device.has_aspect_fp16, device.has_aspect_fp64)
        for way in (caps, caps.filter_string, caps.name, device, dpctl.SyclQueue(device)):
            assert lp.capabilities(way) == caps


def test_an_unknown_device_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'Voodoo'.*opencl:cpu:0"):
        lp.capabilities("Voodoo")
    with pytest.raises(ValueError, match="nothing matches"):
        lp.capabilities("opencl:cpu:99")
    with pytest.raises(TypeError, match="device must be"):
        lp.capabilities(1.5)


def test_the_cpu_device_is_found_with_no_variable_set():
    script = "import dpnp, lowp_sycl as lp; print(lp.capabilities('cpu').platform)"
    assert run_python("-c", script, OCL_ICD_FILENAMES="").stdout.startswith("Intel")


@pytest.mark.parametrize("selector", ["opencl:cpu", "opencl:*", "!level_zero:*"])
def test_the_cpu_device_is_found_without_level_zero(selector):
    script = "import lowp_sycl as lp; print(lp.capabilities('cpu').platform)"
    done = run_python("-c", script, OCL_ICD_FILENAMES="", ONEAPI_DEVICE_SELECTOR=selector)
    assert done.stdout.startswith("Intel"), done.stderr


def test_with_no_device_the_message_names_the_remedy():
    script = "import numpy, lowp_sycl as lp; print(lp.devices()); lp.relu(numpy.ones(1, 'f2'))"
    done = run_python("-c", script, ONEAPI_DEVICE_SELECTOR="!*:*")
    assert done.stdout == "[]\n"
    assert "DeviceError" in done.stderr and "pip install intel-opencl-rt" in done.stderr


def test_a_wrong_setting_is_named():
    done = run_python("-c", "import lowp_sycl as lp; lp.zeros(1, 'f2')", LOWP_SYCL_SHAPE="tpu")
    assert "LOWP_SYCL_SHAPE='tpu' is not one of auto, cpu, gpu" in done.stderr


def test_float16_results_come_as_arrays_where_dpnp_cannot_hold_them(pocl):
    y = lp.cast(dpnp.arange(3, dtype="f4", device=pocl), "float16")
    assert isinstance(y, lp.Array)
    assert_same(lp.asnumpy(y.to_dpnp()), np.arange(3, dtype="f4"))


def test_a_models_number_is_part_of_a_name(monkeypatch):
    arc = SimpleNamespace(name="Intel(R) Arc(TM) A770 Graphics")
    monkeypatch.setattr("lowp_sycl.runtime.devices._usable_devices", lambda: [arc])
    monkeypatch.setattr("lowp_sycl.runtime.devices.probe", lambda device: device)
    assert _find("770") is arc
