"""lp.Kernel."""

import ctypes
import pickle
import subprocess

import dpctl.program
import dpnp
import ml_dtypes
import numpy as np
import pytest
import torch
from toolkit import ROOT, conda_prefix

import lowp_sycl as lp

TWO, HOST = np.float32(2), np.arange(100, dtype="f4")


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    path = tmp_path_factory.mktemp("kernel") / "launched_kernels.spv"
    flags = "-fsycl -fsycl-device-only -fsycl-device-obj=spirv -O2 -fno-sycl-instrument-device-code"
    source = ROOT / "tests/cpp/launched_kernels.cpp"
    command = [conda_prefix("icpx") / "bin/icpx", *flags.split(), "-I", lp.get_include(), source]
    subprocess.run([*command, "-o", path], check=True)
    return path


@pytest.fixture(scope="module")
def axpy(module):
    kernel = lp.Kernel(module, "axpy")
    return lambda y, x, **launch: kernel(
        y, x, TWO, np.uint32(len(y)), **{"items": len(y), "group": 32} | launch
    )


KINDS = [np.array, torch.tensor, dpnp.asarray, lp.asarray]


@pytest.mark.parametrize("make_y", KINDS)
@pytest.mark.parametrize("make_x", KINDS)
def test_dense_slices_of_any_kind(axpy, make_y, make_x):
    y, x = make_y(HOST), make_x(HOST)
    axpy(y[3:53], x[41:91])
    axpy(y[60:], y[60:])
    axpy(y[100:], x[100:])
    expected = HOST.copy()
    expected[3:53] += 2 * HOST[41:91]
    expected[60:] *= 3
    assert lp.asnumpy(y).tolist() == expected.tolist()


def test_a_pointer_takes_only_its_own_width_or_bytes(module):
    kernel = pickle.loads(pickle.dumps(lp.Kernel(module, "gather")))
    y, codes, index = np.zeros(1, "f4"), HOST.astype(ml_dtypes.float8_e4m3fn), np.array([3])
    for wrong in (HOST, index), (codes, index.astype("i4")):
        with pytest.raises(lp.LowpTypeError, match="uint8 view"):
            kernel(y, *wrong, items=1, group=1)
    kernel(y, codes, index.view("u1"), items=1, group=1)
    assert y[0] == 3


def test_each_device_builds_its_own(axpy, device):
    y, on_host = lp.asarray(HOST, device=device), HOST.copy()
    axpy(y[1:], y[1:]), axpy(on_host[1:], HOST[1:], device=device)
    assert y.tolist() == on_host.tolist() == (3 * HOST).tolist()


def test_scalars_of_every_width_are_passed_and_replayed(module):
    kernel, y = lp.Kernel(module.read_bytes(), "__sycl_kernel_scalars"), lp.zeros((5, 5), "float32")
    numbers = np.True_, np.int8(-3), np.int16(-300), np.int64(-(2**40)), ml_dtypes.bfloat16(1.5)
    with lp.record() as step:
        for row in y:
            kernel(row, *numbers, items=1, group=1)
    for _ in range(2):
        assert y.tolist() == [[1, -3, -300, -(2**40), 1.5]] * 5
        y[...] = 0
        step()


def test_it_is_in_order_with_our_calls_and_dpnps_and_is_recorded(axpy):
    y = dpnp.zeros(1 << 18, dtype="f4")
    with lp.record() as step:
        for _ in range(3):
            axpy(y[1:], lp.add(y, 1)[1:])
    expected = 26
    for _ in range(3):
        y -= 1
        step()
        expected = 27 * (expected - 1) + 26
    assert set(dpnp.asnumpy(y[1:])) == {expected}
    with pytest.raises(ValueError, match=r"argument 1.*cannot be recorded"), lp.record():
        axpy(y[:100], HOST)


@pytest.mark.parametrize("method", ["submit", "submit_async"])
def test_a_launch_through_dpctl_is_refused_in_a_recording(module, method):
    y = dpnp.ones(1, dtype="f4")
    queue, memory = y.sycl_queue, y.get_array().usm_data
    program = dpctl.program.create_program_from_spirv(queue, module.read_bytes())
    values = [memory, memory, ctypes.c_float(2), ctypes.c_uint32(1)]
    launch = program.get_sycl_kernel("__sycl_kernel_axpy"), values, [1], [1]
    with pytest.raises(lp.LowpValueError, match=r"lp\.Kernel"), lp.record():
        getattr(queue, method)(*launch)
    queue.wait()
    getattr(queue, method)(*launch).wait()
    assert float(y[0]) == 3


def test_only_what_the_kernel_writes_must_be_writable(axpy):
    y, locked = torch.zeros(100), np.frombuffer(HOST.tobytes(), "f4")
    axpy(y, locked)
    assert y.tolist() == (2 * HOST).tolist() and y._version == 1
    with pytest.raises(lp.LowpValueError, match="argument 0 is read-only"):
        axpy(locked, y)


def test_a_bad_module_or_name_is_refused(module):
    spirv = module.read_bytes()
    for given, name, message in [
        (spirv, "axpz", "no kernel 'axpz'; it has .*'axpy'"),
        (ROOT / "tests/cpp/launched_kernels.cpp", "axpy", "not a SPIR-V module"),
        (b"", "axpy", "not a SPIR-V module"),
        (spirv[:-1], "axpy", "cut short"),
        (spirv[:400], "axpy", "cut short"),
        (7, "axpy", "bytes or a path"),
        (spirv, "takes_struct", "parameter 1 of takes_struct"),
    ]:
        with pytest.raises(lp.LowpError, match=message):
            lp.Kernel(given, name)


def test_bad_arguments_are_refused_before_anything_is_written(module, axpy):
    kernel, y, size = lp.Kernel(str(module), "axpy"), HOST.copy(), np.uint32(50)
    x = lp.asarray(HOST)
    for arguments, message in [
        ((y, x, TWO), "takes 4 arguments, not 3"),
        ((y, x, 2.0, size), r"argument 2 is of type float.*np\.float32"),
        ((y, x, np.float64(2), size), "argument 2.*a float of 32 bits"),
        ((y, x, np.int32(2), size), "argument 2.*a float of 32 bits"),
        ((y, x, TWO, TWO), "argument 3.*an integer of 32 bits"),
        ((y, x, TWO, np.int64(50)), "argument 3.*an integer of 32 bits"),
        ((y, x, x, size), "argument 2 is of type Array"),
        ((y, TWO, TWO, size), "argument 1.*takes an array"),
        ((y, [1.0], TWO, size), "argument 1.*takes an array"),
        ((y, HOST.astype("f8"), TWO, size), "argument 1 has dtype float64"),
        ((y, x.astype("int32"), TWO, size), "argument 1 has dtype int32"),
        ((y, x.astype("bfloat16"), TWO, size), "argument 1 has dtype bfloat16"),
        ((y[::2], x, TWO, size), "argument 0 is strided"),
        ((y, x[::-1], TWO, size), "argument 1 is strided"),
        ((y, torch.ones(10, 10).T, TWO, size), "argument 1 is strided"),
        ((y, y[1:], TWO, size), "argument 0 overlaps argument 1"),
    ]:
        with pytest.raises(lp.LowpError, match=message):
            kernel(*arguments, items=50, group=1)
    for launch in (
        {"items": -1},
        {"items": 1 << 31},
        {"items": 1.5},
        {"group": 0},
        {"group": 1 << 20},
    ):
        with pytest.raises(lp.LowpError, match=next(iter(launch))):
            axpy(y, x, **launch)
    with pytest.raises(lp.LowpTypeError, match="argument 1 has dtype float32"):
        lp.Kernel(module, "widen")(y, x, items=1, group=1)
    assert y.tolist() == HOST.tolist()
