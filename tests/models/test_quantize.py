"""lowp-sycl quantize writes the very file that llama-quantize writes."""

import filecmp
import os
import pty
import subprocess
import sys

import gguf
import numpy as np
import pytest
from model_files import (
    Type,
    assert_same_file,
    llama,
    lowp,
    read_tensors,
    refusal,
    tiny_llama,
    types_in,
    weights,
    write_gguf,
)
from toolkit import ROOT, run_python

import lowp_sycl as lp
from lowp_sycl.models import values

BLOCKS_OF_32 = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4"]
BLOCKS_OF_256 = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "TQ1_0", "TQ2_0"]


def same_as_llama(source, name, *options, device=None):
    """Converts `source` with both programs. Returns the types of the tensors."""
    ours, theirs = source.with_name("ours.gguf"), source.with_name("theirs.gguf")
    uniform = ["--tensor-type", f".*={name.lower()}"]
    llama("llama-quantize", *options, *uniform, source, theirs, name.replace("FP4", "FP4_MOE"))
    assert (
        lowp(
            "quantize", source, ours, name, "--pure", *options, *(["-b", device] if device else [])
        )
        == 0
    )
    assert_same_file(ours, theirs)
    return types_in(ours)


@pytest.fixture
def source(tmp_path):
    return write_gguf(tmp_path / "in.gguf", tiny_llama())


@pytest.mark.parametrize("name", [*BLOCKS_OF_32, *BLOCKS_OF_256, "F32", "F16", "BF16"])
def test_each_type_with_its_fallback(tmp_path, name):
    tensors = {**tiny_llama(), "blk.0.ffn_down.weight": weights(3, 96)}
    types = same_as_llama(write_gguf(tmp_path / "in.gguf", tensors), name)
    assert types["token_embd.weight"] == types["output.weight"] == name
    assert (types["blk.0.ffn_down.weight"] != name) == (name in BLOCKS_OF_256)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["Q8_0", "Q4_K", "F16", "BF16"])
def test_each_source_type(tmp_path, dtype, name):
    same_as_llama(write_gguf(tmp_path / "in.gguf", tiny_llama(dtype)), name)


def test_each_device(source, device):
    same_as_llama(source, "Q4_0", device=device)


@pytest.mark.parametrize("limit", [256, 512, 1024])
def test_chunks_leave_no_trace(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(values, "CHUNK_ELEMENTS", limit)
    tensors = {**tiny_llama(), "a.weight": weights(7, 96), "b.weight": weights(2, 1312)}
    same_as_llama(write_gguf(tmp_path / "in.gguf", {**tensors, "c.bias": weights(1001)}), "Q4_K")


def test_which_tensors_stay(tmp_path):
    rwkv = "first w0 w1 w2 v0 v1 v2 a0 a1 a2 g1 g2 decay_w1 decay_w2 lerp_fused"
    spared = """position_embd token_types altup_proj per_layer_model_proj blk.0.attn_q_norm
        blk.0.ffn_gate_inp blk.0.laurel_l blk.0.ssm_conv1d_q blk.0.shortconv.conv
        enc.blk.0.attn_rel_b v.position_embd v.sam.pos_embd v.sam.neck.0 v.sam.net_2
        v.blk.0.rel_pos_h v.patch_embd mm.patch_merger"""
    near_misses = """blk.0.time_mix_key blk.0.time_mix_g0 blk.0.ffn_gate_inp_shexp blk.0.norm
        a.conv1d a.conv.dw a.token_types"""
    stay = [f"blk.0.time_mix_{part}.weight" for part in rwkv.split()]
    stay += [*(f"{name}.weight" for name in spared.split()), "blk.0.ssm_a", "blk.0.up.bias"]
    change = [*(f"{name}.weight" for name in near_misses.split()), "in_proj_weight"]
    tensors = {name: weights(2, 32) for name in [*stay, *change]}
    tensors |= {"vector.weight": weights(32)}
    tensors |= {"tall.weight": weights(2, 1, 32), "ids": np.arange(64, dtype="i4").reshape(2, 32)}
    types = same_as_llama(write_gguf(tmp_path / "in.gguf", tensors), "Q8_0")
    assert {name for name in types if types[name] == "Q8_0"} == {*change, "tall.weight"}


@pytest.mark.parametrize("arch", ["llama", "glm5-next"])
def test_tensors_that_later_builds_of_llama_quantize_spare(tmp_path, arch):
    always = "blk.0.indexer.k_proj blk.0.indexer.q_proj a.rvq.codebook mm.a.code_embd.0"
    glm5 = "blk.0.hc_attn_fn blk.0.indexer.proj blk.0.ssm_f_a blk.0.attn_k_b"
    tensors = {f"{name}.weight": weights(2, 32) for name in f"{always} {glm5} x".split()}
    source = write_gguf(tmp_path / "in.gguf", tensors, arch=arch)
    assert lowp("quantize", source, tmp_path / "out.gguf", "Q8_0") == 0
    changed = {n[:-7] for n, kind in types_in(tmp_path / "out.gguf").items() if kind == "Q8_0"}
    assert changed == {"x", *(glm5.split() if arch == "llama" else [])}


def test_the_output_type_goes_to_tied_embeddings(tmp_path):
    tensors = {name: x for name, x in tiny_llama().items() if name != "output.weight"}
    source, target = write_gguf(tmp_path / "in.gguf", tensors), tmp_path / "out.gguf"
    assert lowp("quantize", source, target, "Q4_0", "--output-tensor-type", "q8_0") == 0
    assert [n for n, kind in types_in(target).items() if kind == "Q8_0"] == ["token_embd.weight"]


def test_shapes_are_kept(tmp_path):
    shapes = [(1, 16, 256), (1, 8, 3, 3), (), (1, 1, 32), (8, 4, 1, 2, 2), (2, 1, 1, 2, 32)]
    tensors = {f"t{k}.weight": weights(*shape) for k, shape in enumerate(shapes)}
    source, target = write_gguf(tmp_path / "in.gguf", tensors), tmp_path / "out.gguf"
    assert lowp("quantize", source, target, "Q8_0") == 0
    written = read_tensors(target).values()
    assert [tuple(tensor.shape[::-1]) for tensor in written] == shapes
    assert [t.name for t in written if t.tensor_type == Type.Q8_0] == ["t0.weight", "t5.weight"]
    assert [x.shape for x in lp.load_gguf(target).values()] == shapes


def test_a_tensor_that_fits_no_block_stays(tmp_path, capsys):
    tensors = {**tiny_llama(), "odd.weight": weights(3, 50)}
    assert same_as_llama(write_gguf(tmp_path / "in.gguf", tensors), "Q6_K")["odd.weight"] == "F16"
    assert "q6_k -> float16 for 1 tensor with rows of 50 (odd.weight)" in capsys.readouterr().out

    odd = weights(3, 50, dtype="float32")
    wide = write_gguf(tmp_path / "wide.gguf", {**tensors, "odd.weight": odd})
    for name in "Q8_0", "Q6_K":
        assert lowp("quantize", wide, tmp_path / name, name, "--pure") == 0
        assert read_tensors(tmp_path / name)["odd.weight"].data.tobytes() == odd.tobytes()


def test_the_first_match_wins(source):
    rules = [r"blk\.2\.attn_q=q8_0", "ATTN_Q=Q5_0", "attn=f16", "norm=q8_0"]
    types = same_as_llama(source, "Q4_0", *(a for r in rules for a in ("--tensor-type", r)))
    assert [types[f"blk.{n}.weight"] for n in ("2.attn_q", "10.attn_q", "2.attn_v")] == [
        "Q8_0",
        "Q5_0",
        "F16",
    ]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("flag", ["--token-embedding-type", "--output-tensor-type"])
def test_embedding_and_output_types(tmp_path, capsys, flag, tied):
    tensors = {**tiny_llama(), "per_layer_token_embd.weight": weights(2, 256)}
    if tied:
        del tensors["output.weight"]
    options = [flag, "q8_0", "--tensor-type", "embd|output=q5_0"]
    types = same_as_llama(write_gguf(tmp_path / "in.gguf", tensors), "Q4_0", *options)
    # As in llama-quantize, a rule comes before --output-tensor-type for tied embeddings.
    unused = tied and flag == "--output-tensor-type"
    assert ("Q8_0" not in types.values()) == unused
    assert ("q8_0 applies to no tensor" in capsys.readouterr().err) == unused


def test_pure(source):
    same_as_llama(source, "Q4_K", "--pure")


def test_requantizing_needs_its_flag(source, tmp_path, capsys):
    first = tmp_path / "q8.gguf"
    llama("llama-quantize", source, first, "Q8_0")
    line = refusal(capsys, "quantize", first, tmp_path / "out.gguf", "Q4_0")
    assert "'output.weight' is already q8_0" in line and "--allow-requantize" in line
    same_as_llama(first, "Q4_0", "--allow-requantize", "--tensor-type", "attn_v=q8_0")


@pytest.mark.parametrize("split", [[], ["--no-tensor-first-split"]])
def test_split_files(source, tmp_path, split):
    llama("llama-gguf-split", "--split", "--split-max-tensors", 3, *split, source, tmp_path / "m")
    parts = sorted(tmp_path.glob("m-*"))
    assert len(parts) >= 3
    assert len(same_as_llama(parts[0], "Q5_0")) == len(tiny_llama())
    assert lowp("quantize", parts[1], tmp_path / "again.gguf", "Q5_0", "--pure") == 0
    assert filecmp.cmp(tmp_path / "again.gguf", tmp_path / "theirs.gguf", shallow=False)


def test_every_kind_of_metadata_is_kept(tmp_path):
    def extra(writer):
        writer.add_quantization_version(1)
        for kind in gguf.GGUFReader.gguf_scalar_to_np:
            writer.add_key_value(f"one.{kind.name}", 1, kind)
            writer.add_key_value(f"many.{kind.name}", [1, 0], gguf.GGUFValueType.ARRAY, kind)
        writer.add_key_value("empty", "", gguf.GGUFValueType.STRING)

    same_as_llama(write_gguf(tmp_path / "in.gguf", tiny_llama(), extra), "Q8_0")


def test_the_files_own_alignment_is_kept(source, tmp_path):
    wide = write_gguf(tmp_path / "wide.gguf", tiny_llama(), lambda w: w.add_custom_alignment(256))
    assert lowp("quantize", wide, tmp_path / "out.gguf", "Q8_0") == 0
    same_as_llama(source, "Q8_0")
    expected = read_tensors(tmp_path / "theirs.gguf")
    for name, tensor in read_tensors(tmp_path / "out.gguf").items():
        assert tensor.data_offset % 256 == 0
        assert tensor.data.tobytes() == expected.pop(name).data.tobytes()
    assert not expected


def test_a_dry_run_foretells_the_summary(tmp_path, capsys):
    tensors = {"a.weight": weights(4096, 256), "b.weight": weights(4096, 96)}
    source, target = write_gguf(tmp_path / "in.gguf", tensors), tmp_path / "out.gguf"
    assert lowp("quantize", "--dry-run", source, target, "q4_k") == 0
    dry = capsys.readouterr()
    assert list(tmp_path.iterdir()) == [source]
    assert "float16 -> q5_0" in dry.out

    assert lowp("quantize", source, target, "q4_k") == 0
    real = capsys.readouterr()
    assert real.out in dry.out and real.err == dry.err
    assert f"{target.stat().st_size / 2**20:.2f} MiB" in real.out
    assert f"{(256 * 4.5 + 96 * 5.5) / 352:.2f} bits per weight" in real.out
    assert "fallback: q4_k -> q5_0 for 1 tensor with rows of 96 (b.weight)" in real.out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["Q4_K_XL"], "Q4_K_M, Q4_K_S"),
        (["Q8_K"], "not a type that lowp-sycl writes; use one of Q4_0"),
        ([], "give one of FORMAT"),
        (["Q8_0", "--bits", "4"], "give one of FORMAT"),
        (["--bits", "4,8"], "such as 4.8"),
        (["--size", "7G"], "such as 7.5GiB"),
        (["--bits", "4", "--pure"], "--pure asks for one type"),
        (["Q8_0", "--include-weights", "a"], "need --imatrix"),
        (["Q8_0", "--include-weights", "a", "--exclude-weights", "b"], "do not go together"),
        (["Q8_0", "--imatrix", "absent.dat"], "absent.dat"),
        (["Q8_0", "--tensor-type-file", "absent.txt"], "absent.txt"),
        (["Q8_0", "--override-kv", "general.alignment=int:64"], "the file's layout"),
        *(
            (["Q8_0", "--override-kv", text], "is not KEY=str:TEXT")
            for text in ("a", "a=str", "=int:1", "a=int:-1", "a=int:x", "a=bool:1", "a=float:1e39")
        ),
        (["int8"], "not a type that lowp-sycl writes"),
        (["mxfp8_e4m3"], "not a GGUF tensor type"),
        (["Q8_0", "--tensor-type", "attn"], "not REGEX=FORMAT"),
        (["Q8_0", "--tensor-type", "(=q4_0"], "bad regular expression"),
        (["Q8_0", "--tensor-type", "attn=Q4_K_M"], "Q4_K_M is not a GGUF tensor type"),
        (["Q8_0", "--output-tensor-type", "q9"], "--output-tensor-type: q9"),
        (["Q8_0", "-b", "no such device"], "nothing matches"),
    ],
)
def test_wrong_calls(source, tmp_path, capsys, arguments, words):
    assert words in refusal(capsys, "quantize", source, tmp_path / "out.gguf", *arguments)
    assert list(tmp_path.iterdir()) == [source]


def test_progress_shows_on_a_terminal_and_names_stay_text(tmp_path, capsys):
    source = write_gguf(tmp_path / "in.gguf", {"\x1b]0;x\x07\n.weight": weights(2, 96)})
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "lowp_sycl", "quantize", source, tmp_path / "out.gguf", "Q6_K"]
    subprocess.run(command, cwd=ROOT, stdout=terminal, stderr=terminal, check=True)
    shown = os.read(screen, 1 << 16).decode()
    os.close(screen)
    os.close(terminal)
    assert "writing 100%" in shown and "(\\x1b]0;x\\x07\\n.weight)" in shown
    assert "\x1b" not in shown
    assert read_tensors(tmp_path / "out.gguf")["\x1b]0;x\x07\n.weight"].tensor_type == Type.Q8_0

    assert lowp("quantize", source, tmp_path / "out.gguf", "Q6_K", "--dry-run") == 0
    assert all(line.isprintable() for line in capsys.readouterr().out.split("\n"))


@pytest.mark.slow
def test_smollm2_equals_llama_quantize_and_generates_text(tmp_path):
    done = run_python("examples/quantize_smollm2.py", tmp_path, timeout=900, PYTHONPATH=str(ROOT))
    assert done.returncode == 0, done.stderr
    assert "q4_k -> q5_0 for 166 tensors with rows of 576" in done.stdout
    f16, ours = (tmp_path / f"smollm2-135m-{name}.gguf" for name in ("f16", "q4_k_m"))
    theirs = tmp_path / "theirs.gguf"
    llama("llama-quantize", f16, theirs, "Q4_K_M")
    assert filecmp.cmp(ours, theirs, shallow=False)
    options = ["-no-cnv", "-n", 6, "-c", 64, "--temp", 0, "-t", 1, "--no-warmup"]
    text = llama("llama-completion", "-m", ours, *options, "-p", "The capital of France is")
    assert "Paris" in text
