"""The emulator catches each planted fault, and passes the same kernel without it."""

import json
import sys

import numpy as np
import pytest
from rig import build
from toolkit import run_python

pytestmark = pytest.mark.rig

WORDS = (np.arange(128, dtype=np.uint32) + 1) * np.uint32(0x9E3779B1)
OTHER = 0x7F80FF03
#: Prints what each kernel makes of WORDS with each argument, or null if it fails.
SCRIPT = f"""
import ctypes, json, pathlib, sys
import lowp_sycl, dpctl, dpctl.memory, dpctl.program, numpy as np

queue, found = dpctl.SyclQueue("opencl:gpu"), {{}}
for path in pathlib.Path(sys.argv[1]).glob("*.spv"):
    name = path.stem.removesuffix("_gpu")
    try:
        program = dpctl.program.create_program_from_spirv(queue, path.read_bytes())
        kernel = program.get_sycl_kernel("__sycl_kernel_" + path.stem)
    except dpctl.program.SyclProgramCompilationError:
        kernel = None
    for argument in ({OTHER},) if name == "packed_products" else (1, 0):
        memory = dpctl.memory.MemoryUSMDevice({WORDS.nbytes}, queue=queue)
        memory.copy_from_host(np.uint32({WORDS.tolist()}).view("u1"))
        values, words = [memory, ctypes.c_int64(0), ctypes.c_int32(argument)], None
        try:
            if kernel:
                queue.submit(kernel, values, [128], [64])
                words = memory.copy_to_host().view("u4").tolist()
        except dpctl.SyclKernelSubmitError:
            pass
        found.setdefault(name, {{}})[argument] = words
print(json.dumps(found))
"""


def emulated(*arguments, flags=()):
    return run_python("tools/emulate.py", *flags, "--", sys.executable, *arguments)


@pytest.fixture(scope="module")
def orders(planted):
    """For each order: the words by kernel and argument, and what the emulator said."""
    runs = [emulated("-c", SCRIPT, planted, flags=flags) for flags in ([], ["--reversed"])]
    assert [done.returncode for done in runs] == [0, 0], runs
    return [(json.loads(done.stdout), done.stderr) for done in runs]


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("misaligned_load", "a misaligned access: 4 bytes"),
        ("read_past_the_end", "63 of group 1: an access outside its array: 1 bytes, reaching 1 "),
        ("word_past_the_end", "an access outside its array: 4 bytes, reaching 4 past"),
        ("write_before_the_start", "item 0 of group 0: an access outside its array"),
        ("local_write_past_the_end", "an access outside its array: 4 bytes, reaching 4 past"),
        ("division_by_zero", "an integer division by zero"),
        ("early_return", "a barrier that only some items reach"),
        ("different_barriers", "a barrier that only some items reach"),
    ],
)
def test_a_fault_fails_the_launch_and_is_described(orders, kernel, message):
    for words, said in orders:
        assert words[kernel]["1"] is None and words[kernel]["0"] is not None
        (line,) = (line for line in said.splitlines() if line.startswith(f"emulator: {kernel}_gpu"))
        assert message in line


@pytest.mark.parametrize(
    ("kernel", "right"),
    [
        ("missing_barrier", [k - (k % 64 > 0) for k in range(128)]),
        ("race_between_groups", list(range(128))),
        ("unwritten_local_memory", [7] * 128),
    ],
)
def test_a_race_or_unwritten_memory_makes_the_orders_differ(orders, kernel, right):
    forwards, backwards = (words[kernel] for words, _ in orders)
    assert forwards["0"] == backwards["0"] == right
    assert forwards["1"] and backwards["1"] and forwards["1"] != backwards["1"]


def test_each_groups_local_memory_starts_as_nan(orders):
    words = np.uint32(orders[0][0]["unwritten_local_memory"]["1"])
    assert (words[:64] == 7).all() and np.isnan(words[64:].view("f4")).all()


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("unknown_built_in", "the built-in ocl_tgamma is unknown; define it in tools/rig/"),
        ("sub_group_barrier", "the rig has barriers only for a whole work-group"),
    ],
)
def test_what_cannot_be_translated_is_named(orders, kernel, message):
    words, said = orders[0]
    assert words[kernel]["0"] is None and f"{kernel}_gpu: {message}" in said


def test_packed_products_are_right(orders):
    def dot(words, dtype):
        return words.view(dtype).reshape(-1, 4) @ np.uint32([OTHER]).view("i1").astype("i8")

    right = dot(WORDS, "u1") * 256 + dot(WORDS * WORDS, "i1")
    assert orders[0][0]["packed_products"][str(OTHER)] == right.astype("u4").tolist()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], ["Emulated GPU", "passed", "native"]),
        (["--no-fp16"], ["Emulated GPU", "passed", "emulated"]),
        (["--idle"], ["Idle GPU", "skipped", "native"]),
    ],
)
def test_the_rig_is_the_default_device(flags, expected):
    default = json.loads(emulated("-m", "lowp_sycl", "devices", "--json", flags=flags).stdout)[0]
    assert [default[field] for field in ("name", "self_check", "float16_path")] == expected


def test_the_idle_gpu_accepts_a_launch_and_executes_nothing():
    script = """
import numpy as np, lowp_sycl as lp
x = lp.asarray(np.ones(64, "f4"))
print(set(lp.asnumpy(lp.neg(x, out=x)).tolist()))
"""
    assert emulated("-c", script, flags=["--idle"]).stdout == "{1.0}\n"


@pytest.mark.parametrize(("flags", "byte"), [([], 0xFF), (["--reversed"], 0x7B)])
def test_a_new_allocation_is_poisoned(flags, byte):
    script = "import lowp_sycl as lp; print(set(lp.asnumpy(lp.empty(999, 'uint8')).tolist()))"
    assert emulated("-c", script, flags=flags).stdout == f"{{{byte}}}\n"


def test_a_crash_outside_a_kernel_is_still_a_crash():
    script = "import ctypes, lowp_sycl as lp; lp.capabilities(); ctypes.string_at(8)"
    done = run_python("-c", script, **build.variables("emulator"))
    assert done.returncode == -11 and "emulator" not in done.stderr
