"""The emulator's sub-groups: the devices that have them, their built-ins, and planted faults."""

import json
import sys

import numpy as np
import pytest
from launcher import FAULTED, NOT_BUILT, Launch, outcomes
from rig import build, translate
from rig.llvm import Llvm, TranslationError
from toolkit import run_python

pytestmark = pytest.mark.rig

WORDS = (np.arange(512, dtype=np.uint32) + 1) * np.uint32(0x9E3779B1)
FEW = [WORDS[:128]]
#: The words that block_reads gives each item.
BLOCK_WORDS = 46
#: A group whose last sub-group is partial in both widths.
UNEVEN = {"groups": 2, "group_size": 37}
FAULTS = {
    "product_in_some_lanes": "a sub-group call that only some lanes reach",
    "different_shuffles": "a sub-group call that only some lanes reach",
    "shuffle_or_barrier": "a sub-group call that only some lanes reach",
    "barrier_in_some_sub_groups": "a barrier that only some items reach",
    "block_read_in_some_lanes": "a block read that only some lanes reach",
    "different_block_reads": "a block read that only some lanes reach",
    "different_pointers": "a block read whose pointer differs between lanes",
    "misaligned_block_read": "a block read that is not aligned to 4 bytes",
    "block_read_past_the_end": "reaching 4 past the end",
    "block_read_before_the_start": "an access outside its array",
    "shuffle_from_no_lane": "a shuffle or broadcast from a lane that does not exist",
    "different_broadcasts": "a broadcast whose source differs between lanes",
    "other_form": "a matrix built-in whose operands are for units of another width",
}
PARTIAL = {
    "different_pointers": "a block read in a partial sub-group",
    "product_in_some_lanes": "a matrix built-in in a partial sub-group",
}
REFUSED = {
    "no_required_size": "a module with sub-group built-ins must require a sub-group size",
    "integer_product_xmx8": "intel_sub_group_i8_i8_matrix_mad_k32(<8 x i32>, <8 x i32>, <8 x i32>)",
    "wide_shuffle_xmx8": "the built-in i64 SubgroupShuffleINTEL(i64, i32) is unknown",
    "work_group_broadcast_xmx8": "the rig has broadcasts only within a sub-group",
}
#: Prints the default device's extensions, sub-group sizes and local memory.
DESCRIBE = """
import ctypes, json, lowp_sycl as lp
caps = lp.capabilities()
cl, text = ctypes.CDLL("libOpenCL.so.1"), ctypes.create_string_buffer(999)
platforms, gpu, GPU, EXTENSIONS = (ctypes.c_void_p * 8)(), ctypes.c_void_p(), 4, 0x1030
cl.clGetPlatformIDs(len(platforms), platforms, None)
for platform in map(ctypes.c_void_p, filter(None, platforms)):
    if cl.clGetDeviceIDs(platform, ctypes.c_uint64(GPU), 1, ctypes.byref(gpu), None) == 0:
        break
cl.clGetDeviceInfo(gpu, EXTENSIONS, ctypes.c_size_t(len(text)), text, None)
print(json.dumps([text.value.decode().split(), caps.sub_group_sizes, caps.local_memory_bytes]))
"""


@pytest.fixture(scope="module", params=[8, 16])
def width(request):
    return request.param


@pytest.fixture(scope="module")
def orders(sub_group_modules, width):
    """For each order, the outcome by kernel and case."""

    def launch(kernel, *arguments, **shape):
        return Launch(f"{kernel}_xmx{width}", *arguments, **shape)

    blocks = np.concatenate([WORDS, np.zeros(128 * BLOCK_WORDS, "u4")])
    launches = {
        "positions": launch("positions", [np.zeros((2, 37, 5), "u4")], **UNEVEN),
        "block_reads": launch("block_reads", [blocks], len(WORDS)),
        "exchanges": launch("exchanges", [WORDS], 3, group_size=256),
        "partial_shuffle": launch("shuffle_from_no_lane", FEW, **UNEVEN),
        "other_size": Launch("other_size_xmx32", FEW, width),
        "other_width": Launch(f"product_in_some_lanes_xmx{24 - width}", FEW),
    }
    for kernel in (*FAULTS, "race_between_sub_groups"):
        launches |= {(kernel, fault): launch(kernel, FEW, fault) for fault in (1, 0)}
    launches |= {(kernel, "partial"): launch(kernel, FEW, **UNEVEN) for kernel in PARTIAL}
    return [
        outcomes(sub_group_modules, launches, "--matrix-units", width, *flags)
        for flags in ([], ["--reversed"])
    ]


def assert_fails(outcome, how, message):
    assert str(outcome.result) == how and message in outcome.said


@pytest.mark.parametrize("idle", [[], ["--idle"]])
@pytest.mark.parametrize(
    ("units", "sizes", "local_kib"), [(0, [1], 48), (8, [8, 16, 32], 64), (16, [16, 32], 64)]
)
def test_the_device_tells_of_its_matrix_units(units, sizes, local_kib, idle):
    """SYCL gives a sub-group size of 1 for a device without cl_intel_required_subgroup_size."""
    flags = ["--matrix-units", units] if units else []
    done = run_python("tools/emulate.py", *flags, *idle, "--", sys.executable, "-c", DESCRIBE)
    extensions, *limits = json.loads(done.stdout)
    assert limits == [sizes, local_kib << 10] and "cl_khr_fp16" in extensions
    for name in "subgroup_matrix_multiply_accumulate", "subgroups", "subgroups_short":
        assert (f"cl_intel_{name}" in extensions) == bool(units)


@pytest.mark.parametrize("variable", ["LOWP_RIG_MATRIX_UNITS", "LOWP_RIG_MATRIX_FAULT"])
def test_an_unknown_setting_leaves_no_gpu(variable):
    script = "import lowp_sycl, dpctl; print(dpctl.has_gpu_devices())"
    done = run_python("-c", script, **build.variables("emulator"), **{variable: "12"})
    assert done.stdout == "False\n" and f"{variable} cannot be 12" in done.stderr


def test_items_know_their_sub_group(orders, width):
    sub_group, lane = np.divmod(np.arange(37), width)
    size = np.bincount(sub_group)[sub_group]
    right = np.stack(np.broadcast_arrays(sub_group, lane, size, width, sub_group[-1] + 1), axis=1)
    for found in orders:
        assert found["positions"].result.tolist() == [right.tolist()] * 2


def test_block_reads_are_strided_by_the_sub_group_size(orders, width):
    def read_by(item):
        sub_group, lane = divmod(item % 64, width)
        words, shorts = (WORDS[sub_group:].view(dtype)[lane::width] for dtype in ("u4", "u2"))
        blocks = [words[:n] for n in (1, 2, 4, 8)] + [shorts[:n] for n in (1, 2, 4, 8, 16)]
        return np.concatenate(blocks)

    right = np.concatenate([WORDS, *map(read_by, range(128))])
    for found in orders:
        assert found["block_reads"].result.tolist() == right.tolist()


def test_sub_groups_may_make_different_numbers_of_calls_between_barriers(orders, width):
    words = WORDS.reshape(2, -1, width)
    rotated = np.stack([np.roll(words[:, n], -n, axis=1) for n in range(256 // width)], axis=1)
    mirrored = rotated[:, ::-1, ::-1]
    for found in orders:
        assert (
            found["exchanges"].result.tolist() == (mirrored + mirrored[..., 3:4]).ravel().tolist()
        )


def test_a_partial_sub_group_may_shuffle(orders):
    for found in orders:
        assert found["partial_shuffle"].result[:74].tolist() == list(range(74))


@pytest.mark.parametrize("kernel", FAULTS)
def test_a_fault_fails_the_launch_and_is_described(orders, kernel):
    for found in orders:
        assert_fails(found[kernel, 1], FAULTED, FAULTS[kernel])
        assert isinstance(found[kernel, 0].result, np.ndarray)


@pytest.mark.parametrize("kernel", PARTIAL)
def test_block_reads_and_products_need_a_full_sub_group(orders, kernel):
    for found in orders:
        assert_fails(found[kernel, "partial"], FAULTED, PARTIAL[kernel])


def test_a_product_needs_the_width_of_the_device(orders, width):
    assert_fails(orders[0]["other_size"], FAULTED, "a sub-group size that is not the units' width")
    if width == 8:
        assert_fails(orders[0]["other_width"], FAULTED, "for units of another width")
    else:
        assert_fails(orders[0]["other_width"], NOT_BUILT, "the device has no sub-groups of 8")


def test_a_race_between_sub_groups_makes_the_orders_differ(orders, width):
    def words(fault):
        return [found["race_between_sub_groups", fault].result.tolist() for found in orders]

    assert words(0) == [[k - width * (k % 64 >= width) for k in range(128)]] * 2
    assert words(1)[0] != words(1)[1]


def test_without_matrix_units_no_such_module_builds(sub_group_modules):
    launches = {name: Launch(name, FEW) for name in ("positions_xmx16", "other_size_xmx32")}
    found = outcomes(sub_group_modules, launches)
    assert_fails(found["positions_xmx16"], NOT_BUILT, "the device has no sub-groups of 16")
    assert_fails(found["other_size_xmx32"], NOT_BUILT, "only a device with matrix units has")


def test_what_is_unknown_is_refused(sub_group_modules):
    launches = {name: Launch(name, FEW) for name in REFUSED}
    for name, outcome in outcomes(sub_group_modules, launches, "--matrix-units", 8).items():
        assert_fails(outcome, NOT_BUILT, REFUSED[name])


def test_the_ptx_target_refuses_sub_groups(sub_group_modules, tmp_path):
    spirv = (sub_group_modules / "float16_product_xmx16_gpu.spv").read_bytes()
    with pytest.raises(TranslationError, match="only the emulator has sub-group built-ins"):
        translate.translated("ptx", Llvm(build.conda_prefix("rig")), tmp_path, spirv)
