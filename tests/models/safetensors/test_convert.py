"""lowp-sycl quantize on a folder. transformers, with compressed-tensors, reads the result."""

import json
import os
import tracemalloc

import numpy as np
import pytest
import torch
import transformers
from checkpoints import tiny_llama, values_of, write_folder
from model_files import lowp, refusal
from quant_checks import assert_equal

import lowp_sycl as lp
from lowp_sycl.hf import compressed_tensors
from lowp_sycl.models import values

UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """In three shards, with tied embeddings. down_proj has rows of 192, and the others of 128."""
    folder = tmp_path_factory.mktemp("llama")
    model = tiny_llama(intermediate_size=192, tie_word_embeddings=True)
    model.save_pretrained(folder, max_shard_size="100KB")
    (folder / "tokenizer.json").write_text("{}")
    (folder / "pytorch_model.bin").write_text("the same weights")
    return folder


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def assert_transformers_agrees(folder, original):
    """It computes what the original does with our decoded weights in place of its own."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, report = load(folder, output_loading_info=True)
    assert not any(report.values())
    ours = {name: values_of(x) for name, x in lp.load_checkpoint(folder).items()}
    decoded = write_folder(folder.with_name("decoded"), ours)
    (decoded / "config.json").write_bytes((original / "config.json").read_bytes())
    plain, tokens = load(decoded, dtype=model.dtype), torch.tensor([[1, 5, 9]])
    text = model.generate(tokens, min_new_tokens=4, max_new_tokens=4, do_sample=False)
    assert text.shape == (1, 7)
    theirs = model.state_dict()
    for name, weight in plain.state_dict().items():
        # It decodes nvfp4 with two roundings to bfloat16, where we have one.
        rtol = 2**-7 if "nvfp4" in (folder / "config.json").read_text() else 0
        torch.testing.assert_close(theirs[name], weight, rtol=rtol, atol=0)


@pytest.mark.parametrize(
    ("name", "options", "snr_db"),
    [
        ("float8_e4m3fn", {"axis": 0, "scale_dtype": "bfloat16"}, 30),
        ("float8_e4m3fn:128x128", {"scale_dtype": "bfloat16"}, 30),
        ("int8", {"axis": 0, "scale_dtype": "bfloat16"}, 40),
        ("int4:128", {"scale_dtype": "bfloat16", "scale_mode": "signed"}, 18),
        ("int4:32", {"scale_dtype": "bfloat16", "scale_mode": "signed"}, 20),
        ("uint4:32", None, 21),
        ("uint8", None, 42),
        ("mxfp4", {}, 17),
        ("nvfp4", None, 19),
    ],
)
def test_transformers_runs_every_format(llama, tmp_path, monkeypatch, name, options, snr_db):
    monkeypatch.setattr(values, "CHUNK_ELEMENTS", 128 * 50)
    assert lowp("quantize", llama, f"{tmp_path}/out/", name) == 0
    before, after = lp.load_safetensors(llama), lp.load_checkpoint(tmp_path / "out")
    assert set(after) == set(before)
    for key, x in before.items():
        assert isinstance(after[key], lp.Quantized) == key.endswith("_proj.weight")
        assert lp.error(x, after[key]).snr_db > (snr_db if "_proj" in key else 1000)
    if options is not None:
        assert_equal(after[UP], lp.quantize(before[UP], name.replace("4:128", "4:64"), **options))
    assert_transformers_agrees(tmp_path / "out", llama)


def test_experts_are_quantized_and_routers_are_not(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "vocab_size": 32, "num_local_experts": 2}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads))
    model.half().save_pretrained(tmp_path / "in")
    assert lowp("quantize", tmp_path / "in", tmp_path / "out", "int4:32") == 0
    after = lp.load_checkpoint(tmp_path / "out")
    left = {
        name.split(".")[-2] for name, x in after.items() if isinstance(x, lp.Array) and x.ndim > 1
    }
    assert left == {"embed_tokens", "lm_head", "gate"}
    assert_transformers_agrees(tmp_path / "out", tmp_path / "in")


def test_a_head_that_transformers_renames_and_a_model_in_float32(tmp_path, capsys):
    sizes = {"hidden_size": 32, "intermediate_size": 40, "vocab_size": 32}
    config = transformers.GPTNeoXConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    transformers.GPTNeoXForCausalLM(config).save_pretrained(tmp_path / "in")
    assert lowp("quantize", tmp_path / "in", tmp_path / "out", "mxfp4") == 0
    out, err = capsys.readouterr()
    assert "fallback: mxfp4 -> float32 for 1 tensor with rows of 40" in out
    assert "dtype becomes bfloat16" in err
    assert_transformers_agrees(tmp_path / "out", tmp_path / "in")


def test_one_small_layer_does_not_shrink_every_group(tmp_path):
    write_folder(tmp_path, {"a.weight": torch.ones(64, 128), "b.weight": torch.ones(1, 96)})
    assert lowp("quantize", tmp_path, tmp_path / "out", "int4:128") == 0
    after = lp.load_checkpoint(tmp_path / "out")
    assert (after["a.weight"].block_size, type(after["b.weight"])) == (128, lp.Array)


def test_the_folder_and_the_summary(llama, tmp_path, capsys):
    assert lowp("quantize", llama, tmp_path / "out", "int4:128", "--dry-run") == 0
    planned = capsys.readouterr().out
    assert os.listdir(tmp_path) == []
    assert lowp("quantize", llama, tmp_path / "out", "int4:128") == 0
    summary = capsys.readouterr().out
    assert summary in planned
    assert "fallback: int4:128 -> int4:64 for 7 tensors with rows of 128, 192" in summary
    before, after = files_in(llama), files_in(tmp_path / "out")
    assert set(after) == {*before, "README.md"} - {"pytorch_model.bin"}
    assert after["tokenizer.json"] == before["tokenizer.json"]
    config = json.loads(after["config.json"])
    assert "lm_head" in config.pop("quantization_config")["ignore"]
    assert config == json.loads(before["config.json"])


def test_layers_that_vllm_joins_share_their_tensor_scale(tmp_path):
    peaks = {"a.q_proj": 1, "a.k_proj": 3, "a.v_proj": 2, "a.o_proj": 5, "b.q_proj": 4}
    write_folder(
        tmp_path, {f"{k}.weight": torch.full((2, 16), 2688.0 * p) for k, p in peaks.items()}
    )
    assert lowp("quantize", tmp_path, tmp_path / "out", "nvfp4") == 0
    after = lp.load_checkpoint(tmp_path / "out")
    found = [lp.asnumpy(after[f"{name}.weight"].tensor_scale) for name in peaks]
    assert found == pytest.approx([3, 3, 3, 5, 4])


@pytest.mark.parametrize(("name", "row_size"), [("int8", 30), ("int4", 10), ("int4:6", 18)])
def test_odd_sizes(tmp_path, capsys, name, row_size):
    tensors = {"a.weight": torch.randn(3, row_size), "b.weight": torch.randn(2, 7)}
    tensors |= {"c.experts.up_proj": torch.ones(2, 2, 4), "steps": torch.tensor(3)}
    write_folder(tmp_path, tensors | {"empty.weight": torch.ones(0, 4)})
    assert lowp("quantize", tmp_path, tmp_path / "out", name) == 0
    assert "c.experts.up_proj stays in floats" in capsys.readouterr().err
    after, per_row = lp.load_checkpoint(tmp_path / "out"), {} if ":" in name else {"axis": 0}
    per_row |= {"scale_mode": "signed"} if "int4" in name else {}
    assert_equal(after["a.weight"], lp.quantize(np.asarray(tensors["a.weight"]), name, **per_row))
    assert isinstance(after["b.weight"], lp.Quantized) == (name == "int8")
    assert (lp.asnumpy(after["steps"]), after["empty.weight"].shape) == (3, (0, 4))


@pytest.mark.parametrize("name", ["float8_e4m3fn:128x128", "nvfp4"])
def test_memory_holds_chunks_and_not_tensors(tmp_path, monkeypatch, name):
    monkeypatch.setattr(values, "CHUNK_ELEMENTS", 1 << 16)
    write_folder(tmp_path, {"a.weight": torch.ones(1 << 14, 512, dtype=torch.bfloat16)})
    assert lowp("quantize", tmp_path, tmp_path / "first", name) == 0
    tracemalloc.start()
    try:
        assert lowp("quantize", tmp_path, tmp_path / "out", name) == 0
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "out" / "model.safetensors").stat().st_size / 4


def test_a_device_that_shares_no_memory_writes_the_same(llama, tmp_path, pocl):
    assert lowp("quantize", llama, tmp_path / "a", "nvfp4") == 0
    assert lowp("quantize", llama, tmp_path / "b", "nvfp4", "--device", pocl) == 0
    assert files_in(tmp_path / "a") == files_in(tmp_path / "b")


@pytest.mark.parametrize("name", ["int8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("bad", ["b.weight", "norm.weight"])
def test_a_bad_value_leaves_no_output(tmp_path, capsys, name, bad):
    tensors = {key: torch.ones(2, 32) for key in ("a.weight", "b.weight", "norm.weight")}
    tensors[bad][1, 3] = -torch.inf
    write_folder(tmp_path / "in", tensors)
    message = refusal(capsys, "quantize", tmp_path / "in", tmp_path / "out", name)
    assert f"'{bad}' holds -inf at [1, 3]" in message
    assert os.listdir(tmp_path) == ["in"]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_failed_run_leaves_the_old_output(llama, tmp_path, monkeypatch, capsys, error):
    def fail(*_):
        raise error

    assert lowp("quantize", llama, tmp_path, "int8") == 0
    old, names = files_in(tmp_path), set(os.listdir(tmp_path))
    monkeypatch.setattr(compressed_tensors.Shard, "_pieces", fail)
    assert lowp("quantize", llama, tmp_path, "mxfp4", "--force") in (2, 130)
    assert f"{tmp_path} was not written" in capsys.readouterr().err
    assert (files_in(tmp_path), set(os.listdir(tmp_path))) == (old, names)


def test_force_replaces_the_model_and_nothing_else(llama, tmp_path, capsys):
    write_folder(tmp_path, {"old.weight": torch.ones(2, 2)})
    (tmp_path / "notes.txt").write_text("mine")
    assert "--force" in refusal(capsys, "quantize", llama, tmp_path, "int8")
    assert lowp("quantize", llama, tmp_path, "int8", "--force") == 0
    expected = {*os.listdir(llama), "notes.txt", "README.md"} - {"pytorch_model.bin"}
    assert set(os.listdir(tmp_path)) == expected
    assert lp.load_checkpoint(tmp_path)[UP].format == "int8"


def test_refusals(llama, tmp_path, capsys):
    def fails(source, *rest, output=tmp_path / "out"):
        return refusal(capsys, "quantize", source, output, *rest)

    for name in "q4_k", "int8:128x128", "float8_e5m2":
        assert "a folder cannot become" in fails(llama, name)
    assert "--pure is for a GGUF" in fails(llama, "int8", "--pure")
    assert "rows of 128, 192 do not fit int4:100" in fails(llama, "int4:100")
    assert "holds the input" in fails(llama, "int8", "--force", output=llama)
    assert "no folder" in fails(llama, "int8", output=tmp_path / "a" / "b")
    assert "is not a folder" in fails(llama, "int8", "--force", output=llama / "config.json")
    source, matrix = tmp_path / "in", {"a.weight": torch.ones(2, 32)}
    assert "already quantized" in fails(write_folder(source, matrix, {"bits": 4}), "int8")
    narrow = {"a.weight": matrix["a.weight"].to(torch.float8_e4m3fn)}
    assert "already float8_e4m3fn" in fails(write_folder(source, narrow), "int8")
    (source / "config.json").unlink()
    assert "has no config.json" in fails(source, "int8")
    assert os.listdir(tmp_path) == ["in"]
