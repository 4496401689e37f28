"""evaluate runs each model as it is stored, or refuses."""

import json
import math
import re
import runpy
import shutil

import numpy as np
import pytest
import torch
from architectures import tiny_model
from checkpoints import loaded, save_with_tokenizer, tiny_llama, write_text
from gguf_models import MODELS, llama_logits, write_model
from model_files import Type, llama, lowp, refusal
from toolkit import ROOT

import lowp_sycl as lp
from lowp_sycl import jobs, nn
from lowp_sycl.jobs import chunks


@pytest.fixture
def evaluate(home, capsys):
    """The command's JSON, in the strict sense."""

    def evaluate(model, original=home / "model", text=home / "other", *flags):
        capsys.readouterr()
        command = "evaluate", model, "--against", original, "--text", text, "--output", "json"
        assert lowp(*command, *flags) == 0
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return evaluate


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


def test_the_function_gives_the_commands_figures(home, tmp_path, evaluate, capsys):
    output = jobs.quantize(home / "model", tmp_path / "out", "int4")
    capsys.readouterr()
    found = jobs.evaluate(output, against=home / "model", text=str(home / "other"))
    assert capsys.readouterr() == ("", "") and type(found.kl_divergence) is float
    assert found.as_json() == evaluate(tmp_path / "out")
    strings = jobs.evaluate(output, against=home / "model", text=[(home / "other").read_text()])
    assert (strings.perplexity, strings.text) == (found.perplexity, "")
    assert jobs.evaluate(output, against=home / "model", text=home / "other", chunks=2).tokens == 62


@pytest.mark.parametrize("name", MODELS)
def test_each_family_gives_llama_cpps_divergence(name, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_TOKENS", 32)
    text = "The quick brown fox jumps over a lazy dog."
    original = write_model(tmp_path / "original.gguf", name, decoded=True)
    (ids, p), (_, q) = (
        llama_logits(path, text)
        for path in (original, write_model(tmp_path / "a.gguf", name, kind=Type.Q4_0, decoded=True))
    )
    p, q = (torch.from_numpy(x[16:31]).double().log_softmax(-1) for x in (p, q))
    path = write_model(tmp_path / "blocks.gguf", name, kind=Type.Q4_0)
    found = jobs.evaluate(path, against=original, text=[text])
    assert found.kl_divergence == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=0.03)
    surprise = -q[np.arange(15), ids[17:32]].mean().item()
    assert math.log(found.perplexity) == pytest.approx(surprise, rel=1e-3)


def test_a_mistral_against_its_folder_and_an_unknown_family(tmp_path, capsys):
    path = write_model(tmp_path / "model.gguf", decoded=True)
    nn.save_pretrained(nn.from_pretrained(path), folder := tmp_path / "folder")
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    (text := tmp_path / "text").write_text("Some words. " * 50)
    assert abs(jobs.evaluate(path, against=folder, text=text).kl_divergence) < 1e-6
    other = write_model(tmp_path / "other.gguf", keys={"general.architecture": "grok"})
    line = refusal(capsys, "evaluate", other, "--against", folder, "--text", text)
    assert "only these can be run" in line


def test_rows_that_only_pad_the_vocabulary(home, tmp_path):
    model = loaded(home / "model")
    for rows in 90, 80:
        model.resize_token_embeddings(rows)
        save_with_tokenizer(model, tmp_path / str(rows))
    write_text(text := tmp_path / "text", 64, vocabulary=80)
    assert (
        abs(jobs.evaluate(tmp_path / "90", against=home / "model", text=text).kl_divergence) < 1e-6
    )
    with pytest.raises(lp.LowpValueError, match="another vocabulary"):
        jobs.evaluate(tmp_path / "80", against=home / "model", text=text)


FOUR_BITS = {"type": "int", "num_bits": 4, "strategy": "token", "dynamic": True}


@pytest.mark.parametrize("key", ["input_activations", "output_activations", "kv_cache_scheme"])
def test_quantized_activations_are_not_passed_over(home, tmp_path, evaluate, capsys, key):
    out = jobs.quantize(home / "model", tmp_path / "out", "int8").path
    expected, config = evaluate(out), json.loads((out / "config.json").read_text())
    scheme = config["quantization_config"]
    (scheme if "cache" in key else scheme["config_groups"]["group_0"])[key] = FOUR_BITS
    (out / "config.json").write_text(json.dumps(config))
    for pair in (out, home / "model"), (home / "model", out):
        command = "evaluate", pair[0], "--against", pair[1], "--text", home / "other"
        assert f"({key})" in refusal(capsys, *command)
    assert evaluate(out, home / "model", home / "other", "--weights-only") == expected


def test_our_fp8_blocks_are_measured_as_transformers_runs_them(home, tmp_path):
    out = jobs.quantize(home / "model", tmp_path / "out", "float8_e4m3fn:64x64")
    found = jobs.evaluate(out, against=home / "model", text=home / "other")
    assert found.kl_divergence > 0 and "weights alone" in found.notices[0]


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_model_that_gives_no_numbers(home, tmp_path, evaluate, value):
    model = loaded(home / "model")
    model.lm_head.weight.data[3] = value
    found = evaluate(broken := save_with_tokenizer(model, tmp_path / "broken"))
    assert found["kl_divergence"] is found["perplexity"] is found["same_top_token"] is None
    assert found["original_perplexity"] > 1
    found = jobs.evaluate(broken, against=home / "model", text=home / "other")
    assert math.isnan(found.kl_divergence) and found.notices == [f"{broken} gives NaN on this text"]


def test_one_judged_token_has_no_standard_error(home, tmp_path, evaluate):
    folder = save_with_tokenizer(tiny_llama(max_position_embeddings=4), tmp_path / "short")
    found = evaluate(folder, folder, home / "other", "--chunks", 1)
    assert (found["tokens"], found["kl_divergence"], found["kl_divergence_error"]) == (1, 0, None)


@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_a_model_that_predicts_no_next_token(home, tmp_path, capsys, kind):
    tiny_model(kind, tmp_path)
    shutil.copy(home / "model" / "tokenizer.json", tmp_path)
    for pair in (tmp_path, home / "model"), (home / "model", tmp_path):
        command = "evaluate", pair[0], "--against", pair[1], "--text", home / "other"
        assert "no language model" in refusal(capsys, *command)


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
