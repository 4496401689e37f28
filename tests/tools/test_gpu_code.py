"""The measure of GPU code, on listings that are small enough to count by hand."""

from pathlib import Path

import gpu_budget
import matrix_budget
import product_budget
import pytest
from gpu_code import Compiled
from gpu_listing import Loop, Message, parse
from usual_path import FOLD_TURNS, UsualPath, Work

from lowp_sycl.runtime.modules import Module

ADD = "add (16|M0) r40.0<1>:d r40.0<1;1,0>:d 1:w {Compacted} // $7"
LOAD = "load.ugm.d32x4.a32.ca.ca (16|M0) r10:8 bti[1][r2:2] {A@1,$7} // ex_desc:0x1000000"
LOAD_ONE = "load.ugm.d16u32.a32.ca.ca (16|M0) r10:2 bti[1][r2:2]"
LOOK_UP = "load.ugm.d32.a32.ca.ca (16|M0) r20:2 bti[2][r10:2]"
STORE = "store.ugm.d32x4.a32.wb.wb (16|M0) bti[0][r4:2] r10:8"
STORE_ONE = "store.ugm.d16u32.a32.wb.wb (16|M0) bti[0][r4:2] r10:2"
LOAD_LOCAL = "load.slm.d32.a32 (16|M0) r30:2 [r6:2]"
#: Each is two instructions.
ON_DATA = "cmp (16|M0) (lt)f0.0 null<1>:f r12.0<1;1,0>:f 0x0:f\n(f0.0) goto (16|M0) _0 _1"
ON_PLACE = "cmp (16|M0) (lt)f0.0 null<1>:d r2.0<1;1,0>:d 8:w\n(~f0.0) goto (16|M0) _0 _1"


def listing(*blocks, simd=16, platform="DG2"):
    """Each block is its successors, then its lines."""
    lines = [f"//.platform {platform}"]
    for number, (successors, *body) in enumerate(blocks):
        names = ", ".join(f"B{successor:03}" for successor in successors)
        lines += [f"// B{number:03}: Preds:{{}},  Succs:{{{names}}}", f"_0_{number:03}:", *body]
    return parse("\n".join(lines), simd)


def work(*blocks, turns=1):
    return UsualPath(listing(*blocks), turns).work()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (LOAD, Message("load", "global", 16)),
        (STORE_ONE, Message("store", "global", 2)),
        (LOAD_LOCAL, Message("load", "local", 4)),
        ("load.ugm.d8u32.a64 (32|M0) r18:2 [r14:4]", Message("load", "global", 1)),
        (
            "(W) load.ugm.d32x16t.a32.ca.cc (1|M0) r1:1 bti[255][r7:1]",
            Message("load", "global", 64),
        ),
        ("(W) store.ugm.d32x8t.a32 (1|M0) ss[a0.2][r1:1] r9:1", Message("store", "scratch", 32)),
        (
            "(f1.0) atomic_umin.ugm.d32.a64 (16|M0) null:0 [r2:4] r6:2",
            Message("atomic", "global", 4),
        ),
        (ADD, None),
    ],
)
def test_a_message_has_its_kind_space_and_width(line, message):
    (instruction,) = listing(([], line)).blocks[0].instructions
    assert instruction.message == message


def test_an_instruction_counts_by_its_share_of_the_items_and_at_least_one_register():
    lines = [ADD.replace("(16|", f"({size}|") for size in (32, 16, 8, 1)] + ["sync.nop null"]
    for platform, costs in ("DG2", [1, 0.5, 0.25, 0.25, 0.25]), ("XE2", [1, 0.5, 0.5, 0.5, 0.5]):
        parsed = listing(([], *lines), simd=32, platform=platform)
        assert [parsed.cost(i) for i in parsed.blocks[0].instructions] == costs


def test_the_padding_after_the_end_is_dropped():
    end = "(W) send.gtwy (8|M0) null r127 null:0 0x0 0x02000010 {EOT,A@1}"
    assert len(listing(([], ADD, end, "L36:", "nop")).blocks[0].instructions) == 2


def test_loops_come_outermost_first():
    parsed = listing(([1],), ([2],), ([2, 3],), ([1, 4],), ([],))
    assert parsed.loops == [Loop(1, frozenset({1, 2, 3})), Loop(2, frozenset({2}))]
    assert [parsed.innermost(n) for n in (0, 2, 3)] == [None, *parsed.loops[::-1]]


def test_neither_an_early_exit_nor_a_ragged_end_is_usual():
    assert work(
        ([1, 4], ON_PLACE),
        ([2, 3], ON_PLACE),
        ([2, 4], LOAD_ONE, STORE_ONE, ON_PLACE),
        ([4], LOAD, ADD, ADD, STORE),
        ([], ADD),
    ) == Work(9, 16, 16)


def test_a_wide_message_goes_before_single_elements():
    blocks = ([1, 2], ON_PLACE), ([3], *[LOAD_ONE] * 8), ([3], LOAD), ([], STORE)
    assert work(*blocks) == Work(4, 16, 16)


def test_of_two_options_the_dearer_counts_and_on_data_both_do():
    sides = ([3], ADD), ([3], ADD, ADD, ADD), ([], STORE)
    assert work(([1, 2], LOAD, ON_PLACE), *sides).instructions == 7
    assert work(([1, 2], LOAD, ON_DATA), *sides).instructions == 8
    overwrite = "mov (16|M0) r12.0<1>:d 0:w"
    assert work(([1, 2], LOAD, overwrite, ON_DATA), *sides).instructions == 8


def test_a_fall_back_on_data_is_rare():
    end = ([], STORE)
    assert work(([1, 2], LOAD, ON_DATA), ([2], LOOK_UP, ADD), end) == Work(4, 16, 16)
    assert work(([1, 2], LOAD, ON_DATA), ([1, 2], ADD, ON_PLACE), end) == Work(4, 16, 16)


def test_the_drivers_division_is_a_fall_back_on_any_side_of_its_own_branches():
    division = "math.inv (16|M0) r42.0<1>:f r12.0<1;1,0>:f"
    blocks = ([1, 3], LOAD, ON_DATA), ([2, 3], ADD, ON_DATA), ([3], division), ([], STORE)
    assert work(*blocks) == Work(4, 16, 16)


def test_a_side_on_data_that_stores_no_words_is_rare():
    blocks = ([1, 2], LOAD, ON_DATA), ([1, 3], STORE, ON_PLACE), ([3], STORE_ONE), ([],)
    assert work(*blocks) == Work(6, 16, 16)


def test_a_look_up_moves_no_bytes():
    assert work(([], LOAD, LOOK_UP, STORE)) == Work(3, 16, 16)


def test_passes_and_folds_are_weighted_and_a_row_is_read_once():
    assert work(
        ([1, 2], ON_PLACE),
        ([1, 2], LOAD, ADD, ON_PLACE),
        ([2, 3], LOAD_LOCAL, ON_PLACE),
        ([3, 4], LOAD, STORE, ON_PLACE),
        ([],),
        turns=5,
    ) == Work(2 + 5 * 4 + FOLD_TURNS * 3 + 5 * 4, 5 * 16, 5 * 16)


def test_a_loop_that_is_left_at_its_top_is_gone_through():
    assert work(([1],), ([2, 3], ON_PLACE), ([1], LOAD, STORE), ([],), turns=2) == Work(8, 32, 32)


def test_ggml_dequantize_reads_only_the_bytes_of_its_values():
    parsed = listing(([], LOAD, LOAD, STORE))
    assert gpu_budget.instructions_per_byte("ggml_dequantize_q4_0_f16_gpu", parsed) == 3 / 20.5
    assert gpu_budget.instructions_per_byte("linear_q4_0_gpu", parsed) is None


def test_a_judged_module_fails_at_its_bound_or_with_no_figure():
    module = Module(
        "relu_f16_gpu", Path("unary/relu_f16_gpu.spv"), "", [], True, False, *[None] * 3, False
    )

    def is_sound(device, figure):
        bound = gpu_budget.bound_for(module, device)
        return Compiled(module.name, device, "", 16, 100, 0, figure, bound).is_sound

    assert [is_sound("bmg", figure) for figure in (11.9, 12.0, None)] == [True, False, False]
    assert is_sound("tgllp", None)


def product(*sizes):
    """A loop of each size, and after them one inside another."""
    loops = [([k + 1, k + 2], LOAD, *[ADD] * (size - 1)) for k, size in enumerate(sizes)]
    outer = len(sizes) + 1
    mending = ([outer + 1],), ([outer + 1, outer + 2], LOAD), ([outer, outer + 3],), ([],)
    return listing(([1],), *loops, *mending)


def test_a_products_loops_are_counted_for_each_weight_of_two_rows():
    assert product_budget.inner_loops("linear_q4_k_gpu", product(320, 640, 192)) == (3, 5, 10)
    assert product_budget.inner_loops("linear_f16_gpu", product(32, 48, 64)) == (2, 3, 4)
    assert product_budget.inner_loops("linear_q4_k_gpu", product(320, 640)) is None


@pytest.mark.parametrize(("branch", "count"), [("jmpi _0", 5), ("goto (16|M0) _0 _1", 6)])
def test_a_turn_takes_the_dearer_side_of_a_jump_and_both_of_a_goto(branch, count):
    parsed = listing(
        ([1],), ([2, 3], LOAD, branch), ([4], ADD), ([4], *[ADD] * 3), ([1, 5],), ([],)
    )
    jump = 0.5 if branch.startswith("jmpi") else 0
    assert product_budget.turn_cost(parsed, parsed.loops[0]) == count - jump


@pytest.mark.parametrize(
    ("tag", "bound"),
    [("q4_k", 4.5), ("q8_0", 8.5), ("q2_k", 6), ("float4_by32_mx", 4.25), ("bf16", 16)],
)
def test_a_product_gets_an_instruction_for_each_bit(tag, bound):
    def is_sound(one, device="bmg", spilled=0):
        loops = one and product_budget.InnerLoops(one, 9, 10)
        return Compiled(f"linear_{tag}_gpu", device, "", 16, 9, spilled, per_weight=loops).is_sound

    assert [is_sound(one) for one in (bound, bound + 0.01, None)] == [True, False, False]
    assert not is_sound(bound, spilled=64)
    assert is_sound(bound + 1, "lnl")


def test_four_rows_of_q4_k_have_a_bound():
    assert not product_budget.is_within_bounds(
        "linear_q4_k_gpu", product_budget.InnerLoops(3, 5, 11)
    )


DPAS = "dpas.8x8 (16|M0) r50:f null:f r60:hf r70.0:hf"


def test_a_product_on_the_matrix_units_is_counted_for_32_rows():
    # Eight DPAS take 32 weights of each lane through 32 rows.
    parsed = listing(([1],), ([1, 2], *[DPAS] * 8, *[ADD] * 152), ([],))
    assert matrix_budget.figure("linear_q4_k_xmx16_gpu", parsed) == 5

    def is_sound(figure, device, spilled=0):
        name = "linear_q4_k_xmx16_gpu"
        return Compiled(name, device, "", 16, 9, spilled, None, None, None, True, figure).is_sound

    assert [is_sound(figure, "bmg") for figure in (5, 5.01, None)] == [True, False, False]
    assert [is_sound(figure, "acm-g10") for figure in (7.5, 7.51)] == [True, False]
    assert not is_sound(4, "bmg", spilled=64)


def test_attention_is_counted_on_the_way_of_a_tile_that_all_queries_see():
    keys, values = [DPAS] * 8 + [ADD] * 8, [DPAS] * 64 + [ADD] * 500
    parsed = listing(
        ([1],),
        # A way round the loop over the columns of the keys lacks its products, and does not count.
        ([2, 3], ADD),
        ([2, 3], *keys),
        ([4, 5], ADD),
        ([6], *[ADD] * 1000),
        ([6], *[ADD] * 10),
        ([1, 7], *values),
        ([],),
    )
    assert matrix_budget.figure("attention_f16_128_xmx16_gpu", parsed) == (2 + 64 + 10 + 564) / 32
