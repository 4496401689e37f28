"""A driver that fails, below the real SYCL runtime and dpctl."""

import subprocess

import numpy as np
import pytest
from toolkit import ROOT, run_python

import lowp_sycl as lp
from lowp_sycl.quant import faults
from lowp_sycl.runtime import submission

FAILING_WAITS = """if True:
    import os, numpy as np, lowp_sycl as lp
    host = np.ones(1 << 23, "f4")
    x = lp.asarray(host)
    lp.sin(x, out=x), lp.synchronize()
    def too_many():
        for _ in range(100):
            lp.sin(x, out=x)
    calls = lp.synchronize, lambda: lp.sin(host), lambda: lp.asnumpy(x), lp.release_memory, too_many
    for call in calls:
        # So that there is something to wait for.
        for _ in range(8):
            lp.sin(x, out=x)
        os.environ["FAIL_WAITS"] = "1"
        try:
            call()
        except lp.DeviceError as error:
            print("OUT_OF_RESOURCES" in str(error))
        del os.environ["FAIL_WAITS"]
        lp.synchronize()
    print(lp.neg(np.float32(1)))
"""


def test_an_error_during_a_wait_is_a_device_error(tmp_path):
    library = tmp_path / "failing_wait.so"
    source = ROOT / "tests/cpp/failing_wait.cpp"
    subprocess.run(["g++", "-shared", "-fPIC", source, "-o", library], check=True)
    done = run_python("-c", FAILING_WAITS, OPENCL_LAYERS=str(library), LOWP_SYCL_SHAPE="gpu")
    assert (done.returncode, done.stdout.split()) == (0, ["True"] * 5 + ["-1.0"]), done.stderr


def test_a_copy_that_the_driver_refuses_is_a_device_error():
    queue = lp.zeros(1, "uint8").device

    class Refusing:
        sycl_device = queue.sycl_device

        def memcpy_async(self, *arguments):
            raise RuntimeError("SyclQueue.memcpy operation encountered an error")

    with pytest.raises(lp.DeviceError, match="could not copy 64 bytes"):
        submission.copy(Refusing(), None, None, 64)


@pytest.mark.parametrize("word", [0, 7, 16, 1 << 20, (1 << 32) - 2])
@pytest.mark.parametrize("name", ["q8_0", "q4_k", "int8", "nvfp4"])
def test_any_finding_that_a_device_returns_is_an_error_of_ours(monkeypatch, name, word):
    def download(context, x, real=faults.download):
        return np.full(4, word, "u4") if x.dtype.name == "uint32" else real(context, x)

    monkeypatch.setattr(faults, "download", download)
    with pytest.raises(lp.LowpError) as caught:
        lp.quantize(np.ones((8, 256), "f4"), name)
    assert str(caught.value)
