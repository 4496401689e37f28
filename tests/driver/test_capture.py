"""The runtime on Intel's real GPU driver, in its capture mode (tools/capture.py)."""

import json
import textwrap

import capture
import gpu_driver
import pytest
from toolkit import run_python
from unavailable import Unavailable

pytestmark = pytest.mark.driver

UNCHECKED = {"LOWP_SYCL_SELF_CHECK": "0"}
PRELUDE = """
import json, os, pathlib, re, pytest, lowp_sycl as lp, dpctl, dpnp, numpy as np
from lowp_sycl.cli.main import main
from lowp_sycl.runtime.context import context_for
x = np.ones(64, "f4")

def build_options(kind="options"):
    "Those of each build since the last call, which the compiler writes down when asked."
    dumps = list(pathlib.Path(os.environ["IGC_DumpToCustomDir"]).iterdir())
    found = [p.read_text() for p in dumps if re.fullmatch(f"OCL_[^_]+_{kind}.txt", p.name)]
    for dump in dumps:
        dump.unlink()
    return found
"""


@pytest.fixture(autouse=True)
def driver():
    try:
        capture.variables("arc")
    except Unavailable as error:
        pytest.skip(f"NOT RUN ON A GPU'S DRIVER: {error}")


def run_as(gpu, script, level_zero=True, **more):
    """The script makes its own assertions. Returns what it printed."""
    variables = {**capture.variables(gpu, level_zero), **more}
    done = run_python("-c", PRELUDE + textwrap.dedent(script), **variables)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def dumping(tmp_path):
    """The variables that `build_options` needs."""
    return {**UNCHECKED, "IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": str(tmp_path)}


def test_a_gpu_that_returns_garbage_is_passed_over_and_refused():
    script = """
        with pytest.warns(RuntimeWarning, match="default device, because.*self-check") as caught:
            assert lp.neg(x).tolist() == [-1] * 64
            assert lp.devices()[0] == lp.capabilities() == lp.capabilities("cpu")
        assert len(caught) == 2
        for device in "level_zero:gpu", "opencl:gpu":
            answer = lp.supports("silu", "float16", device=device)
            assert not answer and "failed its self-check" in answer.reason
            for call in (
                lambda: lp.silu(x, device=device),
                lambda: lp.silu(dpnp.empty(4, dtype="f4", device=device)),
                lambda: lp.zeros(4, "float16", device=device),
                lambda: lp.quantize(x, "q8_0", device=device),
            ):
                with pytest.raises(lp.DeviceError, match="failed its self-check"):
                    call()
        main(["devices", "--json"])
    """
    # By platform, because PoCL's vendor is the processor's, which may be "GenuineIntel".
    listed = [d for d in json.loads(run_as("arc", script)) if d["platform"].startswith("Intel")]
    outcomes = [(d["device_type"], d["self_check"], d["default"]) for d in listed]
    assert outcomes == [("cpu", "passed", True), *[("gpu", "failed", False)] * 2]


def test_a_gpu_that_never_answers_fails_too():
    """As Max, the driver's OpenCL side hangs."""
    script = """
        from lowp_sycl.runtime import self_check
        lp.neg(x, device="cpu")
        self_check.PATIENCE_SECONDS = 3
        main(["devices"])
        assert lp.capabilities().device_type == "cpu"
    """
    assert "FAILED: it gave no answer in 3 s" in run_as("max", script)


def test_the_runner_runs_on_a_gpu_that_failed(tmp_path):
    script = f"""
        with pytest.raises(lp.DeviceError, match="failed its self-check"):
            lp.neg(x)
        assert not lp.supports("neg", "float32")
        chosen = "-o", "NEG,QUANTIZE,DEQUANTIZE", "-p", "=f32,(ne|format=(q8_0|int8|mxfp4),)"
        assert main(["devices"]) == 0
        assert main(["test", *chosen]) == 1
        assert main(["support", *chosen]) == 0
        assert main(["report", "{tmp_path}/r.html", "-o", "NEG", "--log2-elements=12"]) == 1
    """
    out = run_as("arc", script, ONEAPI_DEVICE_SELECTOR="level_zero:*")
    assert "self-check        FAILED: " in out and "self-check FAILED" in out
    assert "\n0/" in out and ": SUPPORTED" not in out and ": OK" not in out
    assert "IndexError" not in out and "  ValueError" not in out
    page = (tmp_path / "r.html").read_text()
    assert "Faults were found" in page and "Self-check: FAILED" in page


@pytest.mark.parametrize(("gpu", "backend"), [("arc", "level_zero"), ("xe", "opencl")])
def test_the_compiler_is_asked_for_exact_division_where_a_module_divides(dumping, gpu, backend):
    script = f"""
        context = context_for("{backend}:gpu")
        for name, divides in ("div_f32_f32_gpu", True), ("sum_or_product_f32_f32_gpu", False):
            build_options()
            context.kernel(name)
            assert ("-fp32-correctly-rounded-divide-sqrt" in "".join(build_options())) == divides
    """
    run_as(gpu, script, **dumping)


def test_arc_is_preferred_and_has_a_limit_of_4_gib():
    script = """
        assert lp.capabilities().filter_string == "level_zero:gpu:0"
        assert lp.capabilities("56a0").device_type == "gpu"
        assert context_for().reach_bytes == 1 << 32 and context_for("cpu").reach_bytes is None
        with pytest.raises(lp.LowpMemoryError, match="in one allocation"):
            lp.empty(1 << 32, "uint8")
        large = dpnp.empty((1 << 30) + 1024, dtype="f4", device="level_zero:gpu")
        small = dpnp.empty(4, dtype="f4", device="level_zero:gpu")
        lp.neg(small)
        for given, out in (large[-4:], None), (small, large[-4:]):
            with pytest.raises(lp.LowpMemoryError, match="4,294,971,392 bytes"):
                lp.neg(given, out=out)
    """
    # This makes the driver grant more than the limit that it reports.
    run_as("arc", script, **UNCHECKED, AllowUnrestrictedSize="1")


def test_max_has_no_such_limit_and_its_compiler_is_told(dumping):
    script = """
        from lowp_sycl.runtime import modules
        def wide_addresses(name):
            "The driver moves the option among its own, where it may stand already."
            build_options()
            context_for().kernel(name)
            return "".join(build_options("internal_options")).count("greater-than-4GB")
        assert context_for().reach_bytes is None
        lp.neg(lp.empty((1 << 30) + 1024, "float32")[-4:])
        lp.synchronize()
        asked = wide_addresses("abs_f32_gpu")
        modules.reach_bytes = lambda caps: 1 << 32
        assert asked == wide_addresses("relu_f32_gpu") + 1
    """
    run_as("max", script, **dumping)


@pytest.mark.parametrize(("module", "items"), [("linear_q5_k_gpu", 16), ("attention_f16_gpu", 32)])
def test_max_is_given_what_keeps_a_kernel_from_spilling(dumping, module, items):
    script = f"""
        context_for().kernel("{module}")
        listings = pathlib.Path(os.environ["IGC_DumpToCustomDir"]).glob("*_entry_*.asm")
        last = max((p for p in listings if "{module}" in p.read_text()[:200]), key=os.path.getmtime)
        assert "_simd{items}_" in last.name
        assert "numGRF=256" in last.read_text() and "spill size" not in last.read_text()
    """
    run_as("max", script, **dumping)


def test_two_opencl_gpus_never_share_a_context(dumping):
    script = """
        shared = dpnp.empty(4, dtype="f4", device="opencl:gpu:1")
        assert shared.sycl_context.device_count == 2
        assert not lp.supports("div", "float32", device=shared.sycl_queue)
        with pytest.raises(lp.DeviceError, match="loses exact division") as caught:
            lp.div(shared, shared)
        advised = eval(str(caught.value).split("device=", 1)[1].split(", whose")[0])
        own = dpnp.empty(4, dtype="f4", device=advised)
        assert own.sycl_device == shared.sycl_device and own.sycl_context.device_count == 1
        context_for(advised)
        build_options()
        lp.div(own, own), lp.div(x, x, device="opencl:gpu:1")
        found = build_options()
        assert len(found) == 1 and "correctly-rounded" in found[0], found
    """
    run_as("xe", script, level_zero=False, CreateMultipleRootDevices="2", **dumping)


def test_a_files_mapping_never_reaches_a_gpus_driver(tmp_path):
    script = f"""
        from lowp_sycl.runtime import submission
        mapped = np.memmap("{tmp_path}/file", "f4", "w+", shape=64)
        hosts, copy = [], submission.copy
        def noted(queue, *ends):
            hosts.extend(end for end in ends if isinstance(end, np.ndarray))
            copy(queue, *ends)
        submission.copy = noted
        for view in mapped, np.frombuffer(memoryview(mapped.base), "f4")[:], np.from_dlpack(mapped):
            lp.asarray(view)
        lp.neg(x, out=mapped)
        assert len(hosts) == 5 and not any(np.shares_memory(host, mapped) for host in hosts)
        assert np.shares_memory(hosts[3], x)
    """
    run_as("max", script, **UNCHECKED)


def test_a_wait_that_dpctl_would_abort_in():
    """This driver cannot wait for a queue of immediate command lists, which are Max's default."""
    script = "print(lp.neg(x).shape); lp.synchronize()"
    assert run_as("max", script, **UNCHECKED, UR_L0_USE_IMMEDIATE_COMMANDLISTS="1") == "(64,)\n"


def test_the_tool_reports_an_error_and_a_crash():
    found = gpu_driver.launch("xe", "opencl", ["build absent", "build self_check_gpu"])
    assert found.errors == ["build absent: KeyError: 'absent'"]
    found = gpu_driver.launch("xe", "cuda", ["self_check"])
    assert found.errors[0] == "the process ended with status 1, in self_check"


@pytest.mark.parametrize(("gpu", "width"), [("xe", 0), ("arc", 8), ("max", 16)])
def test_the_probe_finds_the_matrix_units_on_both_backends(gpu, width):
    script = """
        from lowp_sycl.runtime.devices import probed
        print([caps.matrix_width for caps in probed() if caps.device_type == "gpu"])
    """
    assert json.loads(run_as(gpu, script, **UNCHECKED)) == [width, width]


@pytest.mark.parametrize(("gpu", "width"), [("arc", 8), ("max", 16)])
def test_a_batch_takes_the_matrix_units_with_their_registers(dumping, gpu, width):
    script = f"""
        from lowp_sycl.runtime import modules
        context, w = context_for(), lp.zeros((256, 256), "bfloat16")
        lp.linear(lp.zeros((32, 256), "bfloat16"), w), lp.synchronize()
        built = modules.built(context.queue.sycl_context, context.queue.sycl_device)
        assert "linear_bf16_xmx{width}_gpu" in built
        assert "256-GRF-per-thread" in "".join(build_options() + build_options("internal_options"))
    """
    run_as(gpu, script, **dumping)
