"""GGUFs as models of transformers, with llama.cpp as the oracle."""

import json
import re
import runpy

import gguf
import numpy as np
import pytest
import torch
import transformers
from checkpoints import save_with_tokenizer, tiny_llama, write_f16, write_text
from gguf_models import (
    LINEAR,
    MODELS,
    PROMPT,
    RMS_EPS,
    WIDTH,
    YARN,
    factors,
    llama_logits,
    write_model,
)
from model_files import Type, llama, lowp, read_tensors, refusal
from toolkit import ROOT, run_python

import lowp_sycl as lp
from lowp_sycl import nn
from lowp_sycl.hf import streaming
from lowp_sycl.hf.gguf.families import FAMILIES

IDS = list(range(3, 40))
CHAT = [{"role": "user", "content": "What is the capital of France?"}]


def logits(model, ids=IDS):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].float().numpy()


def nmse(ours, theirs):
    return np.square(ours - theirs).sum() / np.square(theirs).sum()


def formats(model):
    weights = model.named_parameters()
    return {n: x.quantized().format for n, x in weights if isinstance(x, nn.QuantizedWeight)}


@pytest.mark.filterwarnings("error:from_pretrained")
@pytest.mark.parametrize("name", MODELS)
def test_the_logits_are_llama_cpps(name, tmp_path):
    # llama.cpp would round the activations for a quantized matrix, so it gets the blocks' values.
    ids, expected = llama_logits(write_model(tmp_path / "floats.gguf", name, decoded=True))
    path = write_model(tmp_path / "blocks.gguf", name)
    model = nn.from_pretrained(path)
    # llama.cpp looks GELU up in float16, which gives up to 4e-6. Without GELU it is under 3e-8.
    assert nmse(logits(model, ids), expected) < 1e-5
    stored = [t for t in read_tensors(path).values() if t.tensor_type == Type.Q8_0]
    held = [x for x in model.parameters() if isinstance(x, nn.QuantizedWeight)]
    assert sum(x.nbytes for x in held) == sum(t.n_bytes for t in stored)


def test_every_family_is_checked_and_documented():
    assert {name.split()[0] for name in MODELS} == set(FAMILIES)
    page = (ROOT / "docs" / "pytorch.md").read_text()
    assert [name for name in FAMILIES if f"`{name}`" not in page] == []


@pytest.mark.parametrize("name", ["llama 3", "gemma4", "gpt-oss", "gpt2", "mamba"])
def test_a_layer_at_a_time_and_a_saved_copy_are_the_same_model(name, tmp_path, monkeypatch):
    path = write_model(tmp_path / "model.gguf", name)
    model = nn.from_pretrained(path)
    monkeypatch.setattr(streaming, "RESIDENT_SHARE", 0)
    streamed = streaming.open_streamed(path)
    assert nmse(streamed(torch.tensor([IDS])).logits[0].numpy(), logits(model)) < 1e-7
    nn.save_pretrained(model, tmp_path / "saved")
    saved = nn.from_pretrained(tmp_path / "saved")
    assert np.array_equal(logits(saved), logits(model))
    assert saved.generation_config.eos_token_id == [0, 2]


def test_a_split_file_of_mixed_types(tmp_path):
    kinds = {"attn_q": Type.Q4_0, "attn_k": Type.BF16, "ffn_up": Type.F16, "ffn_down": Type.F32}

    def kind(name):
        return kinds.get(name.split(".")[-2], Type.Q5_1)

    ids, expected = llama_logits(write_model(tmp_path / "floats.gguf", kind=kind, decoded=True))
    (folder := tmp_path / "parts").mkdir()
    write_model(folder / "model.gguf", kind=kind, split_max_tensors=8)
    (folder / "mmproj-f16.gguf").touch()
    for path in folder, folder / "model-00002-of-00003.gguf":
        model = nn.from_pretrained(path)
        assert nmse(logits(model, ids), expected) < 1e-7
        assert model.name_or_path == str(path)
        assert nn.load_tokenizer(model.name_or_path)(PROMPT).input_ids == ids
    assert formats(model)["model.layers.1.self_attn.q_proj.weight"] == "q4_0"
    write_model(folder / "other.gguf")
    with pytest.raises(lp.LowpValueError, match=r"'model-00001-of-00003\.gguf', 'other\.gguf'$"):
        nn.from_pretrained(folder)


@pytest.mark.parametrize("name", ["llama", "llama mixtral"])
def test_nvfp4_keeps_its_tensor_scales(name, tmp_path):
    source = write_model(tmp_path / "floats.gguf", name, decoded=True)
    assert lowp("quantize", source, tmp_path / "fp4.gguf", "NVFP4", "--pure") == 0
    tensors = lp.load_gguf(tmp_path / "fp4.gguf")
    values = {
        k: lp.asnumpy(lp.dequantize(x) if isinstance(x, lp.Quantized) else x).astype("f4")
        for k, x in tensors.items()
    }
    ids, expected = llama_logits(write_model(source, name, tensors=values, kind=Type.F32))
    model = nn.from_pretrained(tmp_path / "fp4.gguf")
    assert formats(model)["model.layers.0.self_attn.k_proj.weight"] == "nvfp4"
    assert nmse(logits(model, ids), expected) < 1e-7


def test_experts_of_two_types_are_decoded_and_named(tmp_path):
    def kind(name):
        return Type.Q4_0 if "0.ffn_gate_exps" in name else Type.Q8_0

    floats = write_model(tmp_path / "floats.gguf", "qwen3moe", kind=kind, decoded=True)
    ids, expected = llama_logits(floats)
    with pytest.warns(UserWarning, match=r"dequantized.*layers\.0\.mlp\.experts\.gate_up_proj$"):
        model = nn.from_pretrained(write_model(tmp_path / "blocks.gguf", "qwen3moe", kind=kind))
    assert nmse(logits(model, ids), expected) < 1e-7


def test_dtype_and_model_class(tmp_path):
    path = write_model(tmp_path / "model.gguf")
    wide, narrow = nn.from_pretrained(path), nn.from_pretrained(path, dtype="bfloat16")
    assert (wide.dtype, narrow.dtype) == (torch.float32, torch.bfloat16)
    assert formats(narrow) == formats(wide) and nmse(logits(narrow), logits(wide)) < 1e-3
    nn.save_pretrained(narrow, tmp_path / "saved")
    assert nn.from_pretrained(tmp_path / "saved", dtype="auto").dtype == torch.bfloat16
    widened = nn.from_pretrained(tmp_path / "saved", dtype=torch.float32)
    assert {x.dtype for x in widened.parameters()} == {torch.float32}
    with pytest.raises(lp.LowpTypeError, match="dtype must be a float"):
        nn.from_pretrained(path, dtype="int8")
    body, ids = nn.from_pretrained(path, model_class=transformers.AutoModel), torch.tensor([IDS])
    assert torch.equal(body(ids).last_hidden_state, wide.model(ids).last_hidden_state)
    with pytest.raises(lp.LowpValueError, match=r"needs score\.weight"):
        tied = write_model(tmp_path / "tied.gguf", "qwen2")
        nn.from_pretrained(tied, model_class=transformers.AutoModelForSequenceClassification)
    with pytest.raises(lp.LowpValueError, match="GemmaForCausalLM"):
        nn.from_pretrained(path, model_class=transformers.GemmaForCausalLM)


@pytest.mark.parametrize(
    ("name", "keys", "tensors", "words"),
    [
        ("llama", {"attention.clamp_kqv": 8.0}, {}, "'llama.attention.clamp_kqv' is 8.0"),
        ("llama", {"new\x1b[2J": "\x1b[2J"}, {}, r"'llama.new\x1b[2J' is '\x1b[2J'"),
        ("llama", {"attention.causal": False}, {}, "attention.causal"),
        ("llama", {"attention.sliding_window": 8}, {}, "attention.sliding_window"),
        ("llama", {"rope.dimension_count": 8}, {}, "rope.dimension_count"),
        ("llama", {"rope.scaling.type": "dynamic"}, {}, "'dynamic'"),
        ("llama", YARN | {"rope.scaling.yarn_beta_fast": 8.0}, {}, "yarn_beta_fast"),
        ("llama", YARN, factors("freqs"), "no place for 'rope_freqs.weight'"),
        ("llama", {}, factors("freqs", pairs=3), "rope_freqs.weight must hold 8 positive"),
        ("llama", {"attention.value_length": 8}, {}, "attention.value_length"),
        ("llama", {"attention.head_count_kv": [2, 1]}, {}, "the same in every layer"),
        ("llama", {"attention.head_count_kv": 3}, {}, "does not divide 4 heads"),
        ("llama", {"attention.head_count_kv": 4}, {}, "k_proj.weight has shape (32, 64)"),
        ("llama", {"attention.head_count": 0}, {}, "must be positive"),
        ("llama", {"rope.freq_base": "high"}, {}, "its type must be float"),
        ("llama", {"block_count": 1 << 30}, {}, "tensors for 2 layers"),
        ("llama", {RMS_EPS: None}, {}, f"llama.{RMS_EPS} is missing"),
        ("llama", {"general.type": "adapter"}, {}, "only a whole model"),
        ("llama", {}, {"blk.1.ffn_up.weight": None}, "needs blk.1.ffn_up.weight"),
        ("llama", {}, {"blk.0.attn_q.bias": (WIDTH,)}, "needs blk.1.attn_q.bias"),
        ("qwen2", {}, {"blk.0.attn_output.bias": (WIDTH,)}, "'blk.0.attn_output.bias'"),
        ("qwen3moe", {"expert_weights_scale": 2.5}, {}, "expert_weights_scale"),
        ("qwen3moe", {"expert_used_count": 5}, {}, "there are 4 experts"),
        ("phi3", YARN, {}, "'yarn'"),
        ("gpt2", LINEAR, {}, "gpt2.rope.scaling.factor"),
    ],
)
def test_what_cannot_be_run_as_stored_is_refused_by_name(name, keys, tensors, words, tmp_path):
    path = write_model(tmp_path / "model.gguf", name, keys, tensors)
    with pytest.raises(lp.LowpValueError, match=re.escape(words)):
        nn.from_pretrained(path)


def test_an_unknown_family_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS, "rwkv7", MODELS["llama"])
    with pytest.raises(lp.LowpValueError, match=r"'rwkv7', but only these can be run: .*qwen3"):
        nn.from_pretrained(write_model(tmp_path / "model.gguf", "rwkv7"))


def test_the_generation_config_is_the_files(tmp_path):
    def config(**sampling):
        keys = {f"general.sampling.{key}": value for key, value in sampling.items()}
        return nn.from_pretrained(write_model(tmp_path / "m.gguf", keys=keys)).generation_config

    found = config(temp=0.6, top_k=20, top_p=0.95, min_p=0.1, penalty_repeat=1.1, mirostat=0)
    assert (found.do_sample, found.temperature, found.top_k, found.top_p) == (True, 0.6, 20, 0.95)
    assert (found.min_p, found.repetition_penalty) == (0.1, 1.1)
    assert not config().do_sample and not config(temp=0.0, top_k=20).do_sample
    with pytest.warns(UserWarning, match=r"general\.sampling\.mirostat"):
        config(mirostat=2)


def test_a_chat_stops_at_the_end_of_a_turn(tmp_path):
    """The file's EOS is the end of a text, and it does not name <|im_end|>."""
    path = write_model(tmp_path / "model.gguf")
    model, tokenizer = nn.from_pretrained(path), nn.load_tokenizer(path)
    inputs = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    h, i, end = tokenizer.convert_tokens_to_ids(["H", "i", "<|im_end|>"])
    script = [[[h], 100.0], [[h, i], 200.0], [[i, end], 200.0]]
    options = {"max_new_tokens": 9, "do_sample": True, "sequence_bias": script}
    streamer = transformers.TextIteratorStreamer(tokenizer, True, skip_special_tokens=True)
    output = model.generate(**inputs, **options, streamer=streamer)
    assert output[0, inputs.input_ids.shape[1] :].tolist() == [h, i, end]
    assert "".join(streamer) == "Hi"
    pipeline = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer)
    assert pipeline(CHAT, **options)[0]["generated_text"][-1]["content"] == "Hi"


def test_evaluate_runs_a_gguf_with_its_own_settings(tmp_path, capsys):
    model = tiny_llama(
        torch.float32, num_hidden_layers=2, max_position_embeddings=64, initializer_range=0.1
    )
    folder = save_with_tokenizer(model, tmp_path / "model")
    ids, path = write_text(tmp_path / "text", 64).tolist(), write_f16(folder, tmp_path / "f16.gguf")
    command = "evaluate", path, "--against", folder, "--text", tmp_path / "text"
    base = gguf.GGUFReader(path, "r+").fields["llama.rope.freq_base"]
    base.parts[-1][0] = 100
    capsys.readouterr()
    assert lowp(*command, "--output", "json") == 0
    found = json.loads(capsys.readouterr().out)["kl_divergence"]
    rope = {"rope_type": "default", "rope_theta": 100.0}
    changed = transformers.AutoModelForCausalLM.from_pretrained(folder, rope_parameters=rope)
    p, q = (torch.from_numpy(logits(m, ids)[32:-1]).log_softmax(-1) for m in (model, changed))
    assert found > 0.01 and found == pytest.approx(
        (p.exp() * (p - q)).sum(-1).mean().item(), rel=0.01
    )
    tokens = folder / "tokenizer.json"
    content = json.loads(tokens.read_text())
    content["model"]["vocab"] = {f"w{k}": 89 - k for k in range(90)}
    tokens.write_text(json.dumps(content))
    assert "has another tokenizer" in refusal(capsys, *command)


@pytest.mark.slow
def test_a_chat_with_smollm2(tmp_path):
    f16, path = tmp_path / "f16.gguf", tmp_path / "q4.gguf"
    runpy.run_path(str(ROOT / "examples" / "quantize_smollm2.py"))["make_f16"](f16)
    llama("llama-quantize", f16, path, "Q4_K_M")
    model, tokenizer = nn.from_pretrained(path), nn.load_tokenizer(path)
    inputs = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**inputs, max_new_tokens=200)[0, inputs.input_ids.shape[1] :]
    assert re.fullmatch(r"(?s).*Paris.*<\|im_end\|>", tokenizer.decode(answer))
    llama("llama-quantize", "--allow-requantize", path, f16, "F32")
    ids, expected = llama_logits(f16)
    assert ids == tokenizer(PROMPT).input_ids
    assert nmse(logits(model, ids), expected) < 1e-7


@pytest.mark.slow
def test_loading_takes_about_the_files_size(tmp_path):
    large = {f"blk.{k}.ffn_{n}.weight": (1 << 19, WIDTH) for k in (0, 1) for n in ("gate", "up")}
    large |= {f"blk.{k}.ffn_down.weight": (WIDTH, 1 << 19) for k in (0, 1)}
    path = write_model(tmp_path / "large.gguf", "llama", {"feed_forward_length": 1 << 19}, large)
    (script := tmp_path / "load.py").write_text(f"""if True:
        import re
        from lowp_sycl import nn
        def size(name):
            return 1024 * int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
        nn.from_pretrained({str(write_model(tmp_path / "small.gguf"))!r})
        before = size("VmRSS")
        nn.from_pretrained({str(path)!r})
        print(size("VmHWM") - before)""")
    done = run_python(str(script))
    # The tensor that is being copied, a sixth of the file, is there twice.
    assert int(done.stdout) < 1.3 * path.stat().st_size, done.stderr


@pytest.mark.parametrize("is_folder", [False, True])
def test_it_is_saved_with_its_tokenizer_and_no_wider_access(is_folder, tmp_path):
    (tmp_path / "in").mkdir()
    (path := write_model(tmp_path / "in" / "private.gguf")).chmod(0o600)
    model = nn.from_pretrained(path.parent if is_folder else path)
    nn.save_pretrained(model, saved := tmp_path / "saved")
    assert np.array_equal(logits(nn.from_pretrained(saved)), logits(model))
    for tokenize in lambda t: t("Hello, 42 worlds").input_ids, lambda t: t.chat_template:
        assert tokenize(nn.load_tokenizer(saved)) == tokenize(nn.load_tokenizer(path))
    for file in saved.iterdir():
        assert not file.stat().st_mode & 0o077
        assert bytes(tmp_path) not in file.read_bytes()
