"""A quantized model of transformers: its own code, PEFT, compilation, saving and loading."""

import copy
import json

import peft
import pytest
import torch
import transformers
from architectures import assert_same, output_of, quantized_names, through_pytorch, tiny_model
from checkpoints import save_with_tokenizer, tiny_llama, values_of
from model_files import lowp
from toolkit import run_python
from torch_tools import assert_equal, normal

import lowp_sycl as lp
from lowp_sycl import nn
from lowp_sycl.nn import operators

IDS = torch.tensor([[3, 0, 9, 7]])


@pytest.mark.parametrize("name", ["q4_0", "int8", "uint4:32", "nvfp4", "float8_e4m3fn:32x32"])
@pytest.mark.parametrize("kind", ["mixtral", "llama4_text"])
def test_experts_in_any_format_never_decode(tmp_path, monkeypatch, kind, name):
    model = through_pytorch(tiny_model(kind, tmp_path / "in"), tmp_path / "out", name)
    assert sum("experts." in name for name in quantized_names(model)) == 4
    expected = output_of(model)
    monkeypatch.setattr(operators, "decoded", None)
    for implementation in "eager", "batched_mm", "grouped_mm":
        model.config._experts_implementation = implementation
        with torch.inference_mode():
            assert_same(output_of(model), expected)


def test_the_command_compare_and_quantize_model_agree(tmp_path, capsys):
    model = nn.quantize_model(tiny_model("qwen3_moe", tmp_path / "in"), "int4:32")
    assert lowp("quantize", tmp_path / "in", tmp_path / "out", "int4:32") == 0
    written = capsys.readouterr().out
    assert lowp("compare", tmp_path / "in", "--formats", "int4:32", "--output", "json") == 0
    (row,) = json.loads(capsys.readouterr().out)["formats"]
    assert row["bytes"] == sum(x.nbytes for x in model.parameters())
    assert f"{row['bits_per_weight']:.2f} bits per weight" in written
    again = nn.from_pretrained(tmp_path / "out")
    assert quantized_names(again) == quantized_names(model)
    assert_equal(output_of(again), output_of(model))


def test_the_defaults_spare_routers_towers_embeddings_and_heads(tmp_path):
    names = quantized_names(nn.quantize_model(tiny_model("hunyuan_v1_moe", tmp_path), "int8"))
    assert names and not [k for k in names if any(s in k for s in (".gate.", "embed", "lm_head"))]
    model = nn.quantize_model(tiny_model("llava", tmp_path), "int8", formats={"*.mlp.fc1": "q8_0"})
    towers = [name for name in quantized_names(model) if "language_model" not in name]
    assert towers and all(name.endswith("fc1.weight") for name in towers)
    assert model.model.language_model.layers[0].mlp.up_proj.weight.scale.shape == (96,)


def test_small_weights_survive_ggml_nvfp4():
    original = torch.nn.Sequential(torch.nn.Embedding(4, 64))
    original[0].weight.data *= 0.002
    model = nn.quantize_model(copy.deepcopy(original), "ggml_nvfp4")
    assert lp.error(original[0].weight, model[0].weight).snr_db > 18


def test_ties_types_and_the_generation_config_come_back(tmp_path):
    tiny_model("t5", tmp_path / "in")
    model = transformers.T5ForConditionalGeneration.from_pretrained(
        tmp_path / "in", dtype="float16"
    )
    wide = model.encoder.block[0].layer[1].DenseReluDense.wo
    wide.weight.data *= 1e6
    expected = output_of(model)
    nn.quantize_model(model, "q8_0").tie_weights()
    assert_same(output_of(model), expected, 1e-3)
    model.generation_config.num_beams = 3
    nn.save_pretrained(model, tmp_path / "a" / "b")
    again = nn.from_pretrained(tmp_path / "a" / "b", model_class=transformers.AutoModelForSeq2SeqLM)
    assert again.shared.weight is again.encoder.embed_tokens.weight is again.lm_head.weight
    assert again.generation_config.num_beams == 3
    assert_equal(output_of(again), output_of(model))


def test_t5_compiles_in_one_graph(tmp_path):
    model = nn.quantize_model(tiny_model("t5", tmp_path, layers=1), "q8_0")
    inputs = {"input_ids": IDS, "decoder_input_ids": IDS, "use_cache": False}
    with torch.no_grad():
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        assert_same(compiled(**inputs).logits, model(**inputs).logits)


def test_saving_never_loses_a_model(tmp_path):
    model = tiny_model("bert", tmp_path / "floats")
    nn.quantize_model(model.bert, "int8")
    with pytest.raises(lp.LowpTypeError, match=r"nn\.save_pretrained"):
        model.save_pretrained(tmp_path / "theirs")
    with pytest.raises(lp.LowpValueError, match="holds another model"):
        nn.save_pretrained(model, tmp_path / "floats")
    nn.save_pretrained(nn.quantize_model(model, "q8_0"), tmp_path / "ours")
    with pytest.raises(OSError, match="no file named"):
        transformers.AutoModel.from_pretrained(tmp_path / "ours")


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("content", ['{"port": 80}', '{"model_type": "bert"}', "no JSON"])
def test_saving_never_loses_an_unrelated_config(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(lp.LowpValueError, match=f"{name} is not this model's"):
        nn.save_pretrained(tiny_llama(), tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: content}


def test_saving_replaces_the_models_own_config_and_an_earlier_save(tmp_path):
    model = nn.quantize_model(tiny_llama(), "int8")
    model.config.save_pretrained(tmp_path)
    nn.save_pretrained(model, tmp_path)
    nn.save_pretrained(tiny_llama(vocab_size=64), tmp_path)
    assert nn.from_pretrained(tmp_path).config.vocab_size == 64


def test_saving_never_replaces_another_architecture(tmp_path):
    nn.save_pretrained(nn.quantize_model(tiny_llama(), "int8"), out := tmp_path / "out")
    nn.save_pretrained(nn.from_pretrained(out), out)
    before = {path: path.read_bytes() for path in out.iterdir()}
    for other in tiny_model("gpt2", tmp_path / "gpt2"), tiny_llama(hidden_size=16):
        with pytest.raises(lp.LowpValueError, match="holds another model"):
            nn.save_pretrained(other, out)
    assert {path: path.read_bytes() for path in out.iterdir()} == before


def test_a_compiled_model_is_saved(tmp_path):
    model = nn.quantize_model(tiny_llama(torch.float32), "int8")
    expected = output_of(model)
    model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
    nn.save_pretrained(torch.compile(model, backend="eager"), tmp_path)
    assert_equal(output_of(nn.from_pretrained(tmp_path)), expected)


def test_a_loaded_model_knows_its_folder(tmp_path):
    save_with_tokenizer(tiny_llama(torch.float32), tmp_path / "in")
    out = tmp_path / "out"
    assert lowp("quantize", tmp_path / "in", out, "int8") == 0
    model = nn.from_pretrained(out)
    generate = transformers.pipeline("text-generation", model=model, tokenizer=model.name_or_path)
    assert generate("w1 w2", max_new_tokens=2)[0]["generated_text"].startswith("w1 w2")
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    for folder in tmp_path / "adapter", out:
        tuned.save_pretrained(folder)
    assert peft.PeftConfig.from_pretrained(tmp_path / "adapter").base_model_name_or_path == str(out)
    with pytest.raises(lp.LowpValueError, match="is an adapter"):
        nn.from_pretrained(tmp_path / "adapter")
    with pytest.warns(UserWarning, match="not applied"):
        nn.from_pretrained(out)


def test_a_model_that_its_config_does_not_build_is_not_saved(tmp_path):
    adapted, widened = (nn.quantize_model(tiny_llama(), "int8") for _ in range(2))
    adapted.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    widened.lm_head = torch.nn.Linear(widened.config.hidden_size, 3, bias=False)
    for model, name in (adapted, "q_proj"), (widened, "lm_head"):
        with pytest.raises(lp.LowpValueError, match=f"could not be loaded again.*{name}"):
            nn.save_pretrained(model, tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_a_weight_is_a_tensor_to_torch_and_a_quantized_to_lp():
    q, x = lp.quantize(normal(8, 64), "q4_0"), normal(3, 64).requires_grad_()
    w, values = nn.Linear(q).weight, lp.dequantize(q)
    for use in (
        (lambda w: x @ w.T),
        (lambda w: w @ x.T),
        (lambda w: w.sum(0) * x),
        (lambda w: w[2] + x),
    ):
        assert_same(use(w), use(values))
        assert_same(*(torch.autograd.grad(use(own).sum(), x)[0] for own in (w, values)))
    assert_equal(lp.get_rows(w, [1]), values[[1]])
    assert_equal(lp.linear(x.detach(), w), lp.linear(x.detach(), q))
    assert_equal(values_of(w.T.dequantize()), values.T)


def test_distributed_data_parallel_with_scales_of_16_bits(tmp_path):
    done = run_python(
        "-c",
        f"""if True:
        import torch, lowp_sycl.nn
        store = "file://{tmp_path}/store"
        torch.distributed.init_process_group("gloo", store, rank=0, world_size=1)
        model = torch.nn.Sequential(torch.nn.Linear(32, 4)).bfloat16()
        before = lowp_sycl.nn.quantize_model(model, "int4:16")[0].weight.dequantize()
        torch.nn.parallel.DistributedDataParallel(model)(torch.ones(32).bfloat16()).sum().backward()
        assert model[0].bias.grad.tolist() == [1] * 4 and model[0].weight.dequantize().equal(before)
        """,
        GLOO_SOCKET_IFNAME="lo",
    )
    assert done.returncode == 0, done.stderr
