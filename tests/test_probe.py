"""Devices, the fp16 policy and lp.supports. PoCL is a real device without fp16."""

import itertools
import json
from types import SimpleNamespace

import dpctl
import dpnp
import numpy as np
import pytest
from toolkit import assert_same, run_python

import lowp_sycl as lp
from lowp_sycl.dtypes.formats import DTYPES
from lowp_sycl.ops.table import OPS, PREDICATES
from lowp_sycl.quant.formats import FORMATS
from lowp_sycl.runtime import modules
from lowp_sycl.runtime.context import Context, context_for, overridden
from lowp_sycl.runtime.devices import _find, preference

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
        built = modules.built_for(context.context_for(device).queue.sycl_device)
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
    assert not any(module.half for module in modules.built_for(context.queue.sycl_device))


def calls():
    """(op, keywords of supports, a function of the input and the device)."""
    for name in [*OPS, *PREDICATES]:
        given = {"scale": (2.0,), "xielu": (1.0,) * 4}.get(name, ())
        count = OPS[name].inputs if name in OPS else 1
        yield (
            name,
            {},
            lambda x, d, f=name, n=count, p=given: getattr(lp, f)(*[x] * n, *p, device=d),
        )
    for to in DTYPES:
        yield "cast", {"to": to}, lambda x, d, to=to: lp.cast(x, to, device=d)
        yield "bitcast", {"to": to}, lambda x, _, to=to: lp.bitcast(x, to)
    for name, found in FORMATS.items():
        yield "quantize", {"format": name}, lambda x, d, name=name: quantize(x, name, d)
        if found.writable:
            yield "dequantize", {"format": name}, lambda x, d, name=name: round_trip(x, name, d)


def quantize(x, name, device):
    return lp.quantize(x, name, check=False, device=device)


def round_trip(x, name, device):
    return lp.dequantize(quantize(np.ones(x.shape, "f4"), name, device), x.dtype)


@pytest.mark.parametrize("shape_name", ["cpu", "gpu"])
@pytest.mark.parametrize(("where", "fp16"), [(None, "auto"), ("pocl", "auto"), ("pocl", "native")])
def test_the_support_query_never_lies(where, fp16, shape_name, monkeypatch):
    """Everything reaches a module that fits its arguments and the device, or is reported and
    refused. Other tests run those modules; here the launch is only inspected."""

    def inspect(context, name, items, *arguments, group=None):
        module = modules.manifest()[name]
        assert len(arguments) == len(module.arguments)
        assert context.half_path == "native" or not module.half

    monkeypatch.setattr(Context, "launch", inspect)
    monkeypatch.setattr(Context, "group_for", lambda context, name: context.group_size)
    with overridden(fp16=fp16, shape=shape_name):
        for dtype, (op, keywords, call) in itertools.product(DTYPES.values(), calls()):
            support = lp.supports(op, dtype.numpy, device=where, **keywords)
            try:
                call(np.ones((2, 256), dtype.numpy), where)
            except (lp.LowpTypeError, lp.UnsupportedError, lp.LowpValueError):
                assert not support, (op, dtype, keywords)
            else:
                assert support, (op, dtype, keywords, support.reason)
            assert support.reason


def test_supports_refuses_wrong_questions():
    with pytest.raises(ValueError, match=r"'swish' is not one of.*silu"):
        lp.supports("swish", "float16")
    with pytest.raises(ValueError, match="to= is for"):
        lp.supports("silu", "float16", to="float32")
    with pytest.raises(ValueError, match="q9_0"):
        lp.supports("quantize", "float16", format="q9_0")


def test_capabilities_are_the_devices_aspects(pocl):
    listed = lp.devices()
    assert listed[0] == lp.capabilities()
    assert pocl in [caps.filter_string for caps in listed]
    for caps in listed:
        device = dpctl.SyclDevice(caps.filter_string)
        assert (caps.fp16, caps.fp64) == (device.has_aspect_fp16, device.has_aspect_fp64)
        for way in (caps, caps.filter_string, caps.name, device, dpctl.SyclQueue(device)):
            assert lp.capabilities(way) == caps


def test_a_gpu_is_preferred():
    gpu = SimpleNamespace(is_gpu=True, has_aspect_fp16=False, default_selector_score=0)
    assert all(preference(gpu) > preference(cpu) for cpu in dpctl.get_devices(device_type="cpu"))


def test_an_unknown_device_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'Voodoo'.*opencl:cpu:0"):
        lp.capabilities("Voodoo")
    with pytest.raises(ValueError, match="nothing matches"):
        lp.capabilities("opencl:cpu:99")
    with pytest.raises(TypeError, match="device must be"):
        lp.capabilities(1.5)


def test_the_cpu_device_is_found_with_no_variable_set():
    script = "import dpnp, lowp_sycl as lp; print(lp.capabilities('cpu').vendor)"
    assert "Intel" in run_python("-c", script, OCL_ICD_FILENAMES="").stdout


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
    assert _find.__wrapped__("770") is arc


def test_modules_with_32_bit_offsets_reach_4_gib():
    arc = SimpleNamespace(device_type="gpu", vendor="Intel", max_allocation_bytes=(1 << 32) - 8192)
    assert modules.reach_bytes(arc) == 1 << 32
    arc.max_allocation_bytes = 1 << 36
    assert modules.reach_bytes(arc) is modules.reach_bytes(lp.capabilities("cpu")) is None


def test_a_view_beyond_the_reach_of_the_modules_is_refused(monkeypatch):
    monkeypatch.setattr(modules, "reach_bytes", lambda caps: 4096)
    monkeypatch.setattr("lowp_sycl.array.shortcut._FAR", 512)
    with overridden():
        fits, large = dpnp.ones(1024, dtype="f4"), dpnp.ones(2048, dtype="f4")
        assert lp.asnumpy(lp.neg(fits[-4:])).tolist() == [-1] * 4
        for x, out in (large[-4:], None), (fits[:4], large[-4:]):
            with pytest.raises(lp.LowpMemoryError, match="8,192 bytes"):
                lp.neg(x, out=out)


def test_a_copy_that_the_driver_refuses_is_a_device_error():
    def memcpy(*arguments):
        raise RuntimeError("SyclQueue.memcpy operation encountered an error")

    context = SimpleNamespace(queue=SimpleNamespace(memcpy=memcpy), caps=lp.capabilities())
    with pytest.raises(lp.DeviceError, match="could not copy 64 bytes"):
        Context.copy_bytes(context, None, None, 64)


def test_several_gpus_in_one_opencl_context_get_a_warning(recwarn):
    gpu = SimpleNamespace(name="Max", backend="opencl", device_type="gpu")
    modules.warn_if_options_may_be_lost(gpu, 1)
    modules.warn_if_options_may_be_lost(lp.capabilities("cpu"), 2)
    assert not recwarn
    with pytest.warns(RuntimeWarning, match="ONEAPI_DEVICE_SELECTOR"):
        modules.warn_if_options_may_be_lost(gpu, 2)
