"""Mixtures and their flags, against llama-quantize."""

import functools
import re

import pytest
from model_files import (
    assert_same_file,
    layered,
    llama,
    lowp,
    refusal,
    same_mixture,
    statistics,
    types_in,
    weights,
    write_gguf,
    write_imatrix,
)

import lowp_sycl as lp
from lowp_sycl.models import values
from lowp_sycl.models.gguf import types
from lowp_sycl.models.gguf.file import open_gguf
from lowp_sycl.models.gguf.imatrix import Imatrix, read_imatrix
from lowp_sycl.models.rules import mixtures
from lowp_sycl.models.rules.llama_cpp import GgufRecipe, lacks_importance

NAMES = """
    Q1_0 Q4_0 Q4_1 MXFP4_MOE Q5_0 Q5_1 IQ2_XXS IQ2_XS IQ2_S IQ2_M IQ1_S IQ1_M TQ1_0 TQ2_0 Q2_K
    Q2_K_S IQ3_XXS IQ3_S IQ3_M Q3_K IQ3_XS Q3_K_S Q3_K_M Q3_K_L IQ4_NL IQ4_XS Q4_K Q4_K_S Q4_K_M
    Q5_K Q5_K_S Q5_K_M Q6_K Q8_0 F16 BF16 F32 COPY
""".split()  # noqa: SIM905
NEED_IMPORTANCE = [
    n for n in NAMES if n[:3] in ("IQ1", "IQ2") or n in ("Q2_K_S", "IQ3_XXS", "IQ3_XS")
]
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def model(folder, layers=2, arch="llama", kv_heads=8, more=None, parts=0, **shape):
    """A model with 8 heads, and its importance matrix."""

    def keys(writer):
        writer.add_head_count_kv(kv_heads)
        writer.add_layer_norm_eps(1e-5)
        if shape.get("experts"):
            writer.add_expert_count(shape["experts"])
            writer.add_expert_used_count(2)

    tensors = layered(layers, **shape) | (more or {})
    write_gguf(folder / "in.gguf", tensors, keys, arch, layers, 8, split_max_tensors=parts)
    return min(folder.glob("in*")), write_imatrix(folder / "matrix.gguf", statistics(tensors))


MODELS = {
    "grouped, tied": dict(layers=9, kv_heads=2, tied=True),
    "8 experts": dict(layers=16, experts=8),
    "falcon": dict(layers=18, arch="falcon", fused=True),
    "70B": dict(layers=80, kv_heads=1, fused=True),
    "fallbacks": dict(layers=8, row=384, experts=4),
    "plain": dict(layers=17),
    "65B": dict(layers=80),
    "70B, hardly grouped": dict(layers=80, kv_heads=4),
    "80 layers, 8 experts": dict(layers=80, kv_heads=2, experts=8),
    "falcon, 8 experts": dict(layers=33, arch="falcon", experts=8),
    "heads by layer": dict(layers=3, kv_heads=[0, 2, 2]),
    "2 experts": dict(layers=24, experts=2, tied=True),
    "latent attention": dict(more={"blk.1.attn_kv_b.weight": weights(2, 256)}),
    "embeddings by layer": dict(tied=True, more={"per_layer_token_embd.weight": weights(2, 256)}),
    **{arch: dict(layers=80, arch=arch) for arch in ("qwen2", "olmo", "deci", "qwen3")},
    "llama-embed": dict(layers=80, arch="llama-embed", kv_heads=2),
    "jais2": dict(layers=68, arch="jais2"),
    **{f"{count} layers": dict(layers=count) for count in (1, 7, 15, 30, 32, 47)},
}


def test_the_names_are_llama_quantizes():
    table = llama("llama-quantize", "--help", status=1).partition("allowed quantization types")[2]
    listed = re.findall(r"(?m)^ +(?:(\d+)  or  )?(\w+) *: ", table)
    assert [name for _, name in listed] == NAMES
    for number, name in listed[:-1]:
        mixture = mixtures.parse(name.lower(), "FORMAT", pure=False)
        assert mixture == mixtures.parse(number, "FORMAT", pure=False)
        assert mixture.file_type == int(number)


@pytest.mark.parametrize("case", [*list(MODELS)[:4], *map(slow, list(MODELS)[4:])])
@pytest.mark.slow
def test_every_name_gives_llama_quantizes_types(tmp_path, case):
    source, matrix = model(tmp_path, **MODELS[case])
    for option in [], ["--imatrix", matrix]:
        recipe = GgufRecipe(open_gguf(source), read_imatrix(str(matrix)) if option else Imatrix())
        for name in NAMES:
            log = llama("llama-quantize", "--dry-run", *option, source, name, log=True)
            rows = re.findall(r"\] (\S+) +- \[.*type = +(\w+), size = [^(\n]*(?:\((\w+)\))?", log)
            mixture = mixtures.parse(name, "FORMAT", pure=False)
            steps = recipe.mixed(mixture)
            expected = {tensor: types.our_name(new or old) for tensor, old, new in rows}
            assert {step.tensor.name: step.type for step in steps} == expected, (name, option)
            lacks = any(lacks_importance(step, mixture, recipe.guide) for step in steps)
            assert lacks == (not option and "will require an imatrix" in log), name


# libggml takes seconds to set up each IQ1 and IQ2 type.
@pytest.mark.parametrize("name", [slow(n) if re.match("IQ[12]|IQ3_XXS", n) else n for n in NAMES])
def test_every_name_gives_llama_quantizes_file(tmp_path, capsys, name):
    odd = {"blk.0.ssm_in.weight": weights(3, 384)}
    source, matrix = model(tmp_path, experts=3, tied=True, more=odd)
    if name in NEED_IMPORTANCE:
        line = refusal(capsys, "quantize", source, tmp_path / "ours.gguf", name)
        assert "needs importance" in line and not (tmp_path / "ours.gguf").exists()
    else:
        same_mixture(source, name)
    same_mixture(source, name, "--imatrix", matrix)


@pytest.mark.parametrize("limit", [256, 768, 1 << 23])
def test_chunks_hold_whole_rows_of_one_expert(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(values, "CHUNK_ELEMENTS", limit)
    long_rows = {"blk.0.a.weight": weights(3, 1312), "blk.0.b.weight": weights(2, 5, 256)}
    source, matrix = model(tmp_path, layers=1, experts=3, more=long_rows)
    same_mixture(source, "Q4_0", "--imatrix", matrix)


def test_each_device(tmp_path, device):
    source, matrix = model(tmp_path, layers=1)
    same_mixture(source, "Q4_0", "--imatrix", matrix, "--output-tensor-type", "q4_0", device=device)


def test_rows_that_fit_no_block_become_float16(tmp_path):
    source, _ = model(tmp_path, more={"blk.0.odd.weight": weights(3, 50, dtype="f4")})
    assert same_mixture(source, "Q4_K_M")["blk.0.odd.weight"] == "F16"


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        "--pure",
        "--leave-output-tensor",
        "--output-tensor-type q5_0",
        "--output-tensor-type q5_0 --token-embedding-type q4_0",
        r"--tensor-type blk\.[02]\.(attn_v|ffn_down)=q8_0",
        "--imatrix MATRIX --include-weights attn_ --include-weights blk.1.ffn",
        "--imatrix MATRIX --include-weights nothing",
        "--imatrix MATRIX --exclude-weights ffn_down --override-kv a=str:b=c:d",
        "--override-kv llama.block_count=int:30 --override-kv b=bool:true --override-kv c=float:.1",
    ],
)
def test_flags(tmp_path, options, tied):
    source, matrix = model(tmp_path, layers=8, tied=tied)
    same_mixture(source, "Q4_K_M", *(matrix if o == "MATRIX" else o for o in options.split()))


@pytest.mark.parametrize("name", ["Q4_K", "iq4_xs"])
def test_a_types_name_is_a_mixture_unless_it_is_pure(tmp_path, name):
    source, _ = model(tmp_path)
    assert same_mixture(source, name)["output.weight"] == "Q6_K"
    assert set(same_mixture(source, name, "--pure").values()) == {name.upper()}


@pytest.mark.parametrize("name", ["IQ2_XS", "Q1_0", "Q2_0"])
def test_uniform_models_of_few_bits(tmp_path, name):
    """The embeddings have no importance, and Q2_0 is newer than llama-quantize 9222."""
    odd = {"blk.0.odd.weight": weights(2, 96)}
    (source, matrix), target = model(tmp_path, layers=1, more=odd), tmp_path / "out.gguf"
    assert lowp("quantize", source, target, name, "--pure", "--imatrix", matrix) == 0
    written, original = dict(lp.load_gguf(target)), lp.load_gguf(source)
    assert written.pop("blk.0.odd.weight").format == ("iq4_nl" if name == "IQ2_XS" else "q4_0")
    assert {q.format for q in written.values()} == {types.our_name(name)}
    assert all(lp.error(original[tensor], q).nmse < 0.8 for tensor, q in written.items())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_rules(tmp_path, capsys, encoding):
    (source, _), rules = model(tmp_path), tmp_path / "rules.txt"
    rules.write_text("attn_q=q8_0 \tattn_k=Q5_0\n\nattn=q4_1")
    options = "--tensor-type", "0.attn_q=f16", "--tensor-type-file", rules
    assert {"F16", "Q8_0", "Q5_0", "Q4_1"} <= set(same_mixture(source, "Q4_K_S", *options).values())
    rules.write_text(f"# a note\n{rules.read_text()} # ffn=q2_k\n", encoding, newline="\r\n")
    command = "quantize", source, tmp_path / "again.gguf", "Q4_K_S", *options
    assert lowp(*command) == 0
    assert_same_file(tmp_path / "again.gguf", tmp_path / "theirs.gguf")
    rules.write_text("a=q8_0\nb q8_0", encoding)
    assert "rules.txt, line 2: b is not REGEX=FORMAT" in refusal(capsys, *command)
    rules.write_text("", encoding)
    assert "holds no rule" in refusal(capsys, *command)


@pytest.mark.parametrize("parts", [0, 25])
def test_keep_split(tmp_path, capsys, parts):
    source, matrix = model(tmp_path, layers=9, parts=parts)
    options = "--keep-split", "--imatrix", matrix
    llama("llama-quantize", *options, source, tmp_path / "theirs.gguf", "Q4_K_M")
    command = "quantize", source, tmp_path / "ours.gguf", "Q4_K_M", *options
    assert lowp(*command) == 0
    ours, theirs = (sorted(tmp_path.glob(f"{name}*")) for name in ("ours", "theirs"))
    assert len(ours) == (3 if parts else 1)
    for pair in zip(ours, theirs, strict=True):
        assert pair[0].name == pair[1].name.replace("theirs", "ours")
        assert_same_file(*pair)
    assert "--force" in refusal(capsys, *command)


def test_no_part_appears_unless_all_do(tmp_path, capsys):
    source, _ = model(tmp_path, parts=5, more={"last.weight": weights(2, 32) + float("nan")})
    before = set(tmp_path.iterdir())
    assert "NaN" in refusal(capsys, "quantize", source, tmp_path / "o", "Q8_0", "--keep-split")
    assert set(tmp_path.iterdir()) == before


def test_the_rules_of_later_builds_that_protect_more(tmp_path):
    kept = ["v.conv2d_spatial.weight", "a.conv_dw.weight", "blk.0.engram_gate.weight"]
    tensors = {name: weights(4, 256) for name in (*kept, "blk.0.attn_q_a.weight")}
    tensors |= {f"blk.0.{name}.weight": weights(2, 4, 256) for name in ("attn_k_b", "ffn_up_exps")}
    source, target = write_gguf(tmp_path / "in.gguf", tensors), tmp_path / "out.gguf"
    assert lowp("quantize", source, target, "MXFP4_MOE") == 0
    found = types_in(target)
    assert {found[name] for name in kept} == {"F16"}
    assert (found["blk.0.attn_k_b.weight"], found["blk.0.ffn_up_exps.weight"]) == ("Q8_0", "MXFP4")
    glm5 = "--override-kv", "general.architecture=str:glm5-next"
    assert lowp("quantize", source, target, "Q4_K_M", "--force", *glm5) == 0
    assert types_in(target)["blk.0.attn_q_a.weight"] == "Q8_0"
