"""Python's limits, C++'s and ml_dtypes' agree; and the C++ types work in a user's own kernel."""

import ctypes
import dataclasses
import json
import math
import subprocess

import dpctl.program
import dpnp
import ml_dtypes
import numpy as np
import pytest
from toolkit import ROOT, assert_same, bits, conda_prefix, every_value, run_python

import lowp_sycl as lp
from lowp_sycl.dtypes.formats import DTYPES

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FLOATS = [dtype.name for dtype in DTYPES.values() if dtype.is_float]
NARROW = [name for name in FLOATS if DTYPES[name].itemsize < 4]
VALUES = ["max", "lowest", "min", "epsilon", "round_error", "denorm_min", "infinity"]
VALUES += ["quiet_nan", "signaling_nan"]
CPP = ROOT / "tests" / "cpp"


def test_float8_e5m2():
    limits = lp.limits("float8_e5m2")
    assert limits.bits == {
        **{"min": 0x04, "max": 0x7B, "lowest": 0xFB, "epsilon": 0x34, "round_error": 0x38},
        **{"infinity": 0x7C, "quiet_nan": 0x7F, "denorm_min": 0x01},
    }
    assert (limits.digits, limits.digits10, limits.max_digits10) == (3, 0, 2)
    assert (limits.min_exponent, limits.max_exponent) == (-13, 16)
    assert (limits.min_exponent10, limits.max_exponent10) == (-4, 4)
    assert limits.has_denorm_loss
    assert not (limits.has_signaling_nan or limits.is_iec559)
    assert limits.signaling_nan is None


@pytest.mark.parametrize("name", FLOATS)
def test_floats_agree_with_ml_dtypes(name):
    dtype = DTYPES[name].numpy
    limits, info = lp.limits(dtype), ml_dtypes.finfo(dtype)
    assert (limits.max, limits.lowest) == (float(info.max), float(info.min))
    assert (limits.min, limits.epsilon) == (float(info.smallest_normal), float(info.eps))
    assert (limits.denorm_min or limits.min) == float(info.smallest_subnormal)
    assert (limits.digits, limits.min_exponent) == (info.nmant + 1, info.minexp + 1)
    assert limits.max_exponent == info.maxexp
    assert limits.has_infinity == bool(np.isinf(np.float32("inf").astype(dtype)))
    assert limits.has_quiet_nan == bool(np.isnan(np.float32("nan").astype(dtype)))
    for member in VALUES:
        value = getattr(limits, member)
        assert (value is None) == (member not in limits.bits)
        if value is not None:
            decoded = np.array(limits.bits[member], DTYPES[name].bits).view(dtype).astype("f8")
            assert decoded == value or (math.isnan(value) and np.isnan(decoded))


@pytest.mark.parametrize("name", ["int4", "uint4", "int8", "uint16", "int32", "uint64"])
def test_integers_agree_with_ml_dtypes(name):
    limits, info = lp.limits(name), ml_dtypes.iinfo(DTYPES[name].numpy)
    assert (limits.lowest, limits.max, limits.epsilon) == (info.min, info.max, None)


@pytest.mark.parametrize("compiler", ["g++", "icpx"])
def test_host_cpp_agrees_with_python(compiler, tmp_path):
    command = ["g++"]
    if compiler == "icpx":
        command = [conda_prefix("icpx") / "bin/icpx", "-fp-model=precise", "-no-intel-lib"]
    program = tmp_path / "print_limits"
    flags = ["-std=c++17", "-Wall", "-Wextra", "-Werror", f"-I{lp.get_include()}"]
    subprocess.run([*command, *flags, CPP / "print_limits.cpp", "-o", program], check=True)
    lines = subprocess.run([program], check=True, capture_output=True).stdout.splitlines()
    printed = [{key.lower(): value for key, value in json.loads(line).items()} for line in lines]
    assert [row["dtype"] for row in printed] == NARROW
    for row in printed:
        values = np.array(row.pop("float32_bits"), "u4").view("f4")
        assert_same(values, every_value(row["dtype"]).astype("f4"))
        expected = dataclasses.asdict(lp.limits(row["dtype"]))
        codes = expected.pop("bits")
        assert row == {**expected, **{member: codes.get(member, 0) for member in VALUES}}


def test_a_users_kernel_compiles_and_runs(tmp_path, pocl):
    icpx = conda_prefix("icpx") / "bin/icpx"
    built = run_python("cmake/build_modules.py", icpx, CPP / "user_kernel.cpp", tmp_path / "out")
    assert built.returncode == 0, built.stderr  # The build refuses a kernel that holds a double.
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert len(manifest) == 5
    for name, facts in manifest.items():
        assert not facts["half"]
        a = every_value(name.removeprefix("user_"))
        b = np.random.default_rng(0).permutation(a)
        small = np.nan_to_num(a.astype("f4")).clip(-128, 127).astype("i1")
        flags = (a < b) + 2 * np.isnan(a) + 4 * np.isinf(a)
        columns = [a + b, -a * b, a / b, a.astype("f4") * np.float32(0.1), a * a.dtype.type(2) - b]
        columns += [small, flags, np.full(a.shape, float(ml_dtypes.finfo(a.dtype).max))]
        for device in (None, pocl):
            arrays = [lp.asarray(x, device=device).bits for x in (a, b)]
            queue = arrays[0].sycl_queue
            arrays.append(dpnp.empty((a.size, 8), dtype="f4", sycl_queue=queue))
            module = (tmp_path / "out" / f"{name}.spv").read_bytes()
            exact = "-cl-fp32-correctly-rounded-divide-sqrt" * (queue.backend.name == "opencl")
            program = dpctl.program.create_program_from_spirv(queue, module, exact)
            arguments = [v for x in arrays for v in (x.get_array().usm_data, ctypes.c_int64(0))]
            queue.submit(
                program.get_sycl_kernel(f"__sycl_kernel_{name}"), arguments, [a.size], [64]
            )
            assert_same(lp.asnumpy(arrays[2]), np.stack([c.astype("f4") for c in columns], axis=1))


def test_deterministic_mode_fills_empty_arrays():
    script = """if True:
        import lowp_sycl as lp
        for dtype in "float8_e5m2", "float8_e4m3fnuz", "bfloat16", "float4_e2m1fn", "int16":
            print(set(lp.asnumpy(lp.empty((3, 50), dtype).bits).ravel().tolist()))
    """
    done = run_python("-c", script, LOWP_SYCL_DETERMINISTIC="1")
    assert done.stdout.split() == [str({code}) for code in (0x7F, 0x80, 0x7FC0, 0x7, 0x7FFF)]


@pytest.mark.parametrize("name", [name for name in NARROW if lp.limits(name).has_quiet_nan])
def test_the_nan_that_is_written_is_the_documented_one(name):
    payload = np.array([0x7F800001, 0x7FFFFFFF], "u4").view("f4")
    assert set(bits(lp.cast(payload, name))) == {lp.limits(name).bits["quiet_nan"]}
