"""nn.calibrate, quantize --calibrate, and evaluate."""

import copy
import json
import os
import re
import runpy

import numpy as np
import pytest
import torch
import transformers
from architectures import tiny_model
from checkpoints import save_with_tokenizer, tiny_llama, values_of, write_f16, write_text
from model_files import llama, lowp, refusal
from toolkit import ROOT
from torch.testing import assert_close

import lowp_sycl as lp
from lowp_sycl import nn
from lowp_sycl.hf import streaming

LAYER = "model.layers.1."


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A Llama with a tokenizer, a text to calibrate on, and one to judge by."""
    home = tmp_path_factory.mktemp("calibration")
    model = tiny_llama(torch.float32, num_hidden_layers=2, max_position_embeddings=64)
    save_with_tokenizer(model, home / "model")
    write_text(home / "text", 64 * 40)
    write_text(home / "other", 64 * 6 + 5, seed=1)
    return home


@pytest.fixture
def evaluate(home, capsys):
    def evaluate(model, original=home / "model", text=home / "other"):
        capsys.readouterr()
        assert (
            lowp("evaluate", model, "--against", original, "--text", text, "--output", "json") == 0
        )
        return json.loads(capsys.readouterr().out)

    return evaluate


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def hessian(statistics, name, expert=0):
    return torch.from_numpy(np.array(statistics.matrices[statistics.slots[name][expert]]))


def test_the_statistics_are_means_over_the_tokens_that_count(home, tmp_path):
    model, seen = loaded(home / "model").train(), []
    layer = model.get_submodule(f"{LAYER}mlp.down_proj")
    layer.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
    ids, mask = torch.randint(90, (2, 9)), torch.ones(2, 9, dtype=torch.long)
    mask[1, 4:] = 0
    nn.calibrate(model, [ids, {"input_ids": ids, "attention_mask": mask}]).save(tmp_path / "file")
    statistics, x = nn.Statistics.load(tmp_path / "file"), torch.cat([*seen[0], seen[1][mask > 0]])
    assert statistics.tokens == len(x) == 31 and model.training
    assert_close(hessian(statistics, f"{LAYER}mlp.down_proj.weight"), x.T @ x / 31)
    assert len({statistics.slots[f"{LAYER}self_attn.{p}_proj.weight"][0] for p in "qkv"}) == 1
    assert "lm_head.weight" in statistics.slots and len(statistics.matrices) == 9


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_each_expert_has_its_own_tokens(tmp_path, implementation):
    model, seen = tiny_model("mixtral", tmp_path), []
    model.config._experts_implementation = implementation
    model.model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, x: seen.append(x))
    statistics = nn.calibrate(model, [torch.tensor([[5]])])
    (x, chosen, _), name = seen[0], "model.layers.0.mlp.experts.gate_up_proj"
    used = [k for k, slot in enumerate(statistics.slots[name]) if slot is not None]
    assert used == sorted(chosen[0].tolist())
    assert_close(hessian(statistics, name, used[0]), x.T @ x)
    unused, plain = min({0, 1, 2, 3} - set(used)), nn.quantize_model(copy.deepcopy(model), "nvfp4")
    with pytest.warns(UserWarning, match=rf"no token reached it.*{name}\[{unused}\]"):
        nn.quantize_model(model, "nvfp4", calibration=statistics)
    ours, theirs = (m.get_parameter(name).dequantize() for m in (model, plain))
    assert torch.equal(ours[unused], theirs[unused]) and not torch.equal(ours, theirs)


def test_the_command_reports_an_expert_that_saw_no_token(tmp_path, capsys):
    save_with_tokenizer(tiny_model("mixtral", tmp_path / "in"), tmp_path / "in")
    write_text(tmp_path / "text", 512, vocabulary=1)
    command = "quantize", tmp_path / "in", tmp_path / "out", "int4:32"
    assert lowp(*command, "--calibrate", tmp_path / "text") == 0
    assert re.search(r"no token reached \S+experts\.\d", capsys.readouterr().err)


@pytest.mark.parametrize("name", ["int4:32", "nvfp4"])
def test_calibration_lowers_the_divergence(home, tmp_path, evaluate, monkeypatch, name):
    def quantized(folder, *options):
        assert lowp("quantize", home / "model", tmp_path / folder, name, *options) == 0
        return (tmp_path / folder / "model.safetensors").read_bytes()

    saving = "--calibrate", home / "text", "--save-statistics", tmp_path / "saved"
    assert quantized("a", *saving) == quantized("b", "--statistics", tmp_path / "saved")
    monkeypatch.setattr(streaming, "RESIDENT_SHARE", 0)
    assert quantized("c", *saving[:2]) == quantized("a", "--statistics", saving[3], "--force")
    quantized("plain")
    divergences = [evaluate(tmp_path / folder)["kl_divergence"] for folder in ("a", "plain")]
    assert divergences[0] < 0.6 * divergences[1]
    assert set(os.listdir(tmp_path)) == {"a", "b", "c", "plain", "saved"}
    model = loaded(home / "model")
    nn.quantize_model(model, name, calibration=nn.Statistics.load(tmp_path / "saved"))
    key = f"{LAYER}self_attn.k_proj.weight"
    assert_close(
        model.get_parameter(key).dequantize(), values_of(lp.load_checkpoint(tmp_path / "a")[key])
    )


def test_one_layer_at_a_time_is_in_memory(home, monkeypatch):
    monkeypatch.setattr(streaming, "RESIDENT_SHARE", 0)
    streamed, held = (
        streaming.open_streamed(home / "model", lp.empty(1, "uint8").device.sycl_queue),
        [],
    )
    layers, ids = streamed.model.model.layers, torch.tensor([[1, 2, 3]])
    streamed.on_move = lambda: held.append(
        [not layer.mlp.up_proj.weight.is_meta for layer in layers]
    )
    assert_close(streamed(ids).logits, loaded(home / "model")(ids).logits)
    assert held == [[True, False], [False, True]]


def test_the_figures_of_evaluate(home, tmp_path, evaluate, capsys):
    assert lowp("quantize", home / "model", tmp_path / "out", "int4") == 0
    found, ids = evaluate(tmp_path / "out"), write_text(tmp_path / "same", 64 * 6 + 5, seed=1)
    chunks = ids[: 64 * 6].view(6, 64)
    with torch.no_grad():
        q, p = (
            loaded(f)(chunks).logits[:, 32:-1].double().softmax(-1)
            for f in (tmp_path / "out", home / "model")
        )
    divergence, truth = (p * (p / q).log()).sum(-1), chunks[:, 33:, None]
    expected = {"tokens": 186, "kl_divergence": divergence.mean()}
    expected["kl_divergence_error"] = divergence.std() / 186**0.5
    expected["perplexity"] = q.gather(-1, truth).log().mean().neg().exp()
    expected["original_perplexity"] = p.gather(-1, truth).log().mean().neg().exp()
    expected["same_top_token"] = (p.argmax(-1) == q.argmax(-1)).double().mean()
    assert {k: found[k] for k in expected} == pytest.approx(
        {k: float(x) for k, x in expected.items()}, 1e-3
    )
    assert (
        lowp("evaluate", home / "model", "--against", home / "model", "--text", home / "other") == 0
    )
    assert re.search(r"KL divergence +0.00000 \+- 0.00000", capsys.readouterr().out)


def test_a_gguf(home, tmp_path, evaluate, capsys):
    source = write_f16(home / "model", tmp_path / "f16.gguf")
    assert evaluate(source)["kl_divergence"] < 1e-6
    calibrating = "--calibrate", home / "text", "--original", home / "model"
    assert lowp("quantize", source, tmp_path / "plain.gguf", "Q4_0", "--pure") == 0
    assert lowp("quantize", source, tmp_path / "ours.gguf", "Q4_0", "--pure", *calibrating) == 0
    assert lowp("quantize", source, tmp_path / "bits.gguf", "--bits", "4.6", *calibrating) == 0
    assert "no token reached" not in capsys.readouterr().err
    plain, ours, bits = (
        evaluate(tmp_path / f"{k}.gguf")["kl_divergence"] for k in ("plain", "ours", "bits")
    )
    assert max(ours, bits) < 0.8 * plain
    command = "quantize", source, tmp_path / "out.gguf", "Q4_0", *calibrating[:2]
    assert "give --original" in refusal(capsys, *command)
    tiny_llama(num_hidden_layers=2, hidden_size=64).save_pretrained(tmp_path / "else")
    assert "the model that it was converted from" in refusal(
        capsys, *command, "--original", tmp_path / "else"
    )


def test_refusals(home, tmp_path, capsys):
    def fails(*options, model=home / "model"):
        return refusal(capsys, "quantize", model, tmp_path / "out", "int8", *options)

    text = tmp_path / "text"
    for content, words in (
        (b"", "0 tokens, and 64 are needed"),
        (b"w1 w2", "has 2 tokens"),
        (b"\xe9", "UTF-8"),
    ):
        text.write_bytes(content)
        assert words in fails("--calibrate", text)
    assert "only one of" in fails("--calibrate", text, "--statistics", text)
    assert "is the input" in fails("--calibrate", text, "--save-statistics", text, "--force")
    assert "no calibration statistics" in fails(
        "--statistics", home / "model" / "model.safetensors"
    )
    tiny_llama(hidden_size=64).save_pretrained(small := tmp_path / "small")
    assert "has no tokenizer" in fails("--calibrate", home / "text", model=small)
    nn.calibrate(loaded(small), torch.tensor([[1, 2]])).save(tmp_path / "saved")
    assert "calibrate this model" in fails("--statistics", tmp_path / "saved")
    assert not (tmp_path / "out").exists()
    with pytest.raises(lp.LowpValueError, match="batches is empty"):
        nn.calibrate(loaded(small), [])


@pytest.mark.slow
def test_evaluate_is_within_a_tenth_of_llama_perplexity(tmp_path, evaluate):
    f16, ours, text = tmp_path / "f16.gguf", tmp_path / "ours.gguf", tmp_path / "text"
    runpy.run_path(str(ROOT / "examples" / "quantize_smollm2.py"))["make_f16"](f16)
    text.write_text((ROOT / "docs" / "architecture.md").read_text()[:5000])
    assert lowp("quantize", f16, ours, "Q4_0") == 0
    base = "--kl-divergence-base", tmp_path / "logits"
    llama("llama-perplexity", "-m", f16, "-f", text, *base)
    printed = llama("llama-perplexity", "-m", ours, *base, "--kl-divergence")
    theirs = float(re.search(r"Mean +KLD: +([\d.]+)", printed)[1])
    assert evaluate(ours, f16, text)["kl_divergence"] == pytest.approx(theirs, rel=0.1)
