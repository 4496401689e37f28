"""The table of kernel variants: what is chosen where, and who else reads it."""

import dataclasses
import json
import re

import pytest
from product_cases import normal

import lowp_sycl as lp
from lowp_sycl.cli.main import main
from lowp_sycl.dtypes.formats import BFLOAT16, FLOAT16, FLOAT32
from lowp_sycl.products import launch, table
from lowp_sycl.products.routes import routes
from lowp_sycl.products.variant import Family, Kernels, Strides, Work
from lowp_sycl.runtime.context import Context, context_for, overridden
from lowp_sycl.runtime.modules import manifest

HALVES = Family.FLOAT16_OR_BFLOAT16


def described(launch_shape, matrix_width=0, **settings):
    """A context that only answers the table's questions."""
    real = context_for()
    chosen = dataclasses.replace(real.settings, launch_shape=launch_shape, **settings)
    context = Context(real.queue, chosen)
    context.caps = dataclasses.replace(real.caps, matrix_width=matrix_width)
    return context


def choices(context, x, family, **more):
    """For 8, 9, 64, 128, 129 and 256 rows."""
    works = [
        Work(x, n, 4096, n << 24, family, Strides.ALIGNED_ROWS, **more)
        for n in (8, 9, 64, 128, 129, 256)
    ]
    return " ".join(next(table.candidates(context, table.PRODUCTS, w)).name for w in works)


@pytest.mark.parametrize(
    ("device", "x", "family", "expected"),
    [
        (("gpu", 16), FLOAT16, Family.GGML, "gemv xmx xmx xmx f16 f16"),
        (("gpu", 8), BFLOAT16, HALVES, "gemv xmx xmx xmx f16 f16"),
        (("gpu", 8), FLOAT32, Family.SMALL_INTEGERS, "gemv xmx xmx xmx xmx xmx"),
        (("gpu", 16), FLOAT16, Family.FLOAT32, "gemv gemv f32 f32 f32 f32"),
        (("gpu", 16), BFLOAT16, Family.BYTE_FLOATS, "gemv gemv f16 f16 f16 f16"),
        (("gpu", 0), BFLOAT16, Family.GGML, "gemv gemv f16 f16 f16 f16"),
        (("gpu", 0), FLOAT32, Family.GGML, "gemv gemv f32 f32 f32 f32"),
        (("cpu", 16), FLOAT16, Family.GGML, "gemv tiles tiles tiles tiles tiles"),
        (("cpu", 0), FLOAT16, HALVES, "gemv gemv tiles tiles tiles tiles"),
    ],
)
def test_the_choice_by_batch_size(device, x, family, expected):
    assert choices(described(*device), x, family).replace("onemkl_float", "f") == expected


def test_experts_and_invariant_calls_never_go_to_onemkl():
    context = described("gpu", 16)
    assert choices(context, FLOAT16, Family.GGML, has_experts=True) == "gemv" + " xmx" * 5
    assert choices(context, FLOAT16, Family.GGML, is_invariant=True) == "gemv" + " gemv" * 5


def test_a_cpu_takes_tiles_only_where_they_are_filled():
    context, work = described("cpu"), Work(FLOAT32, 100, 64, 100 * 64 * 64, Family.GGML)
    for changes, expected in [
        ({}, "tiles"),
        ({"products": 100 * 64 * 5}, "gemv"),
        ({"has_experts": True, "expert_rows": 7}, "gemv"),
        ({"has_experts": True, "expert_rows": 8}, "tiles"),
        ({"has_experts": True, "expert_rows": 8, "rows": 8}, "gemv"),
        ({"is_invariant": True}, "gemv"),
    ]:
        chosen = next(table.candidates(context, table.PRODUCTS, work._replace(**changes)))
        assert chosen.name == expected


def test_the_deterministic_setting_leaves_only_the_plain_variants():
    context = described("gpu", 16, deterministic=True)
    assert routes(context) == {"linear": {"gemv": 1}, "attention": {"float32": 1}}


@pytest.mark.parametrize(
    "setting", [{"matrix_units": False}, {"fp16": "emulated"}, {"max_work_group": 64}]
)
def test_settings_that_keep_off_the_matrix_units(setting):
    context = described("gpu", 16, **setting)
    assert context.lack_of_matrix_units() and "xmx" not in choices(context, FLOAT16, Family.GGML)


def test_every_module_of_a_product_or_of_attention_belongs_to_a_row():
    rows = [row for row in (*table.PRODUCTS, *table.ATTENTION) if isinstance(row, Kernels)]
    stems = "|".join(row.stem.format(tag=r"\w+", width="(8|16)") for row in rows)
    names = [name for name in manifest() if name.startswith("linear") or "xmx" in name]
    assert names and all(re.fullmatch(f"({stems})_[cg]pu", name) for name in names)
    # Each layout with a packed GEMV has both widths too.
    for name, module in manifest().items():
        if name.startswith("linear") and "digits" in module.names:
            assert {name.replace("_gpu", f"_xmx{n}_gpu") for n in (8, 16)} <= manifest().keys()


def test_supports_names_the_variants(pocl):
    assert lp.supports("linear", "float16", format="q4_k").variants == ("gemv", "tiles")
    assert lp.supports("matmul", "float32", device=pocl).variants == ("gemv", "tiles")
    assert lp.supports("matmul", "bfloat16", format="q4_k").variants == ("gemv", "tiles")
    assert lp.supports("attention", "float16").variants == ("float32",)
    assert lp.supports("silu", "float16").variants == ()
    with overridden(launch_shape="gpu"):
        assert "onemkl_float16" in lp.supports("linear", "bfloat16", format="int4:32").variants
        assert "onemkl_float16" not in lp.supports("linear", "float16", format="float32").variants


def test_a_forced_variant_is_taken_at_any_size_or_refused(by_onemkl):
    x = normal((2, 32))
    with overridden(variant="onemkl_float32", launch_shape="gpu"):
        lp.linear(x, x)
    assert len(by_onemkl) == 1
    with overridden(variant="xmx"), pytest.raises(lp.UnsupportedError, match="xmx cannot run"):
        lp.linear(x, x)


CASE = "MUL_MAT(type_a=q4_K,type_b=f16,m=19,n=35,k=512,bs=[1,1],nr=[1,1],per=[0,1,2,3],k_v=0,o=1)"


def test_perf_times_each_variant_that_applies(capsys, monkeypatch):
    used, launched = set(), launch.launch
    monkeypatch.setattr(launch, "launch", lambda *a: used.add(a[1].name) or launched(*a))
    flags = "--variants", "--log2-elements=12", "-o", f"{CASE},NEG", "-p", "q4_K|type=f32"
    assert main(["perf", *flags, "--output", "json"]) == 0
    timed = [(c["op"], c["backend"]) for c in json.loads(capsys.readouterr().out)["cases"]]
    variants = "lowp_sycl", "lowp_sycl:gemv", "lowp_sycl:tiles"
    assert timed == [*(("MUL_MAT", name) for name in variants), ("NEG", "lowp_sycl")]
    assert "gemv" in used


def test_the_report_has_the_time_of_each_variant(tmp_path):
    flags = "--log2-elements=12", "-o", "MUL_MAT", "-p", "type_a=q4_K,type_b=f16,m=4096,n=4,"
    assert main(["report", str(tmp_path / "r.html"), *flags]) == 0
    section = (tmp_path / "r.html").read_text().partition("<h2>Kernel variants</h2>")[2]
    assert "<th>As chosen</th><th>gemv</th><th>tiles</th><th>Fastest</th>" in section
    assert re.search(r"(<td>[\d.]+</td>){3}<td>(gemv|tiles)</td>", section)
