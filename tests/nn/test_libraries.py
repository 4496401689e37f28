"""A quantized model in the libraries that its users hand it to: PEFT, accelerate and diffusers."""

import copy

import accelerate
import diffusers
import peft
import pytest
import safetensors.torch
import sentence_transformers.models
import torch
import transformers
from torch.testing import assert_close
from torch_tools import assert_equal, normal

import lowp_sycl as lp
from lowp_sycl import nn

pytestmark = pytest.mark.filterwarnings("ignore:.*now holds floats", "ignore:fan_in_fan_out")
IDS = torch.tensor([[3, 0, 9, 7, 5, 1]])
CLOSE = {"rtol": 2e-3, "atol": 2e-3}


def llama():
    sizes = {"vocab_size": 40, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, initializer_range=0.2)
    return transformers.LlamaForCausalLM(config).eval()


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=40, n_embd=64, n_layer=1, n_head=2, n_positions=8, initializer_range=0.2
    )
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def logits(model):
    with torch.no_grad():
        return model.eval()(IDS).logits


def quantized_names(model):
    return {name for name, x in model.named_parameters() if isinstance(x, nn.QuantizedWeight)}


def train(model):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        model(IDS, labels=IDS).loss.backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("make", "format", "options", "is_safe"),
    [
        (llama, "int4:32", {}, False),
        (llama, "q4_0", {"target_modules": ["v_proj", "embed_tokens", "lm_head"]}, True),
        (llama, "nvfp4", {"use_dora": True}, False),
        (gpt2, "q4_0", {"target_modules": ["c_attn", "c_proj"]}, False),
        (gpt2, "int8", {"target_modules": ["c_attn"], "use_dora": True}, False),
    ],
)
def test_lora_from_preparing_to_quantizing_again(make, format, options, is_safe, tmp_path):
    floats = make().bfloat16()
    base = nn.quantize_model(copy.deepcopy(floats), format)
    names = quantized_names(base)
    values = {name: lp.dequantize(base.get_parameter(name)) for name in names}
    peft.prepare_model_for_kbit_training(base)
    for name in names:
        assert_equal(base.get_parameter(name).dequantize(), values[name].contiguous())
    untrained = logits(base)

    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=4, **options))
    train(model)
    trained = logits(model)
    assert (trained - untrained).abs().max() > 0.1 and len(quantized_names(model)) == len(names)

    model.save_pretrained(tmp_path / "adapter")
    peft.PeftModel.from_pretrained(floats, tmp_path / "adapter")
    model = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert_close(logits(model), trained)

    with pytest.warns(UserWarning, match="now holds floats"):
        model.merge_adapter(safe_merge=is_safe)
    assert_close(logits(model), trained, **CLOSE)
    model.unmerge_adapter()
    with model.disable_adapter():
        assert_close(logits(model), untrained, **CLOSE)

    merged = model.merge_and_unload()
    assert_close(logits(merged), trained, **CLOSE)
    assert set() < quantized_names(merged) < names
    nn.save_pretrained(merged, tmp_path / "merged")
    assert_close(logits(nn.from_pretrained(tmp_path / "merged")), trained, **CLOSE)
    with pytest.warns(UserWarning, match="quantized already"):
        nn.quantize_model(merged, "q8_0")
    assert quantized_names(merged) >= names
    assert (logits(merged) - trained).abs().max() < 0.3 * (untrained - trained).abs().max()


def test_a_module_to_save_trains_and_is_saved(tmp_path):
    base = nn.quantize_model(llama(), "q8_0")
    before, config = base.lm_head.weight.dequantize(), peft.LoraConfig(modules_to_save=["lm_head"])
    model = peft.get_peft_model(copy.deepcopy(base), config)
    train(model)
    head = model.base_model.model.lm_head
    assert (head.modules_to_save["default"].weight - before).abs().max() > 0.01
    assert_equal(head.original_module.weight.dequantize(), before)
    model.save_pretrained(tmp_path)
    assert_close(logits(peft.PeftModel.from_pretrained(base, tmp_path)), logits(model))


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("is_from_floats", [False, True])
@pytest.mark.parametrize(
    "options", [{"target_modules": ["embed_tokens", "lm_head"]}, {"modules_to_save": ["lm_head"]}]
)
def test_transformers_loads_an_adapter_that_holds_base_layers(options, is_from_floats, tmp_path):
    floats = llama()
    base = nn.quantize_model(copy.deepcopy(floats), "q8_0")
    config = peft.LoraConfig(init_lora_weights=False, **options)
    peft.get_peft_model(floats if is_from_floats else copy.deepcopy(base), config).save_pretrained(
        tmp_path
    )
    expected = logits(peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path))
    base.load_adapter(str(tmp_path))
    assert_close(logits(base), expected, **CLOSE)


def test_a_saver_that_keeps_one_copy_of_tied_tensors(tmp_path):
    source, path = nn.quantize_model(gpt2(), "q8_0"), tmp_path / "model.safetensors"
    safetensors.torch.save_model(source, path)
    model = nn.quantize_model(gpt2(), "q8_0")
    safetensors.torch.load_model(model, path)
    for loaded in model, nn.load_weights(gpt2(), lp.load_safetensors(path)):
        assert_equal(logits(loaded), logits(source))
    accelerator, other = accelerate.Accelerator(cpu=True), nn.quantize_model(gpt2(), "q8_0")
    accelerator.prepare(model)
    accelerator.save_state(tmp_path / "state")
    model.load_state_dict(other.state_dict())
    accelerator.load_state(tmp_path / "state")
    assert_equal(logits(model), logits(source))


def test_safetensors_refuses_the_parameters_themselves(tmp_path):
    weight = nn.quantize_model(llama(), "q8_0").lm_head.weight
    with pytest.raises((RuntimeError, lp.LowpError)):
        safetensors.torch.save_file({"weight": weight}, tmp_path / "model.safetensors")


def test_floats_in_a_state_dict_win_and_an_earlier_state_comes_back():
    model, floats = nn.quantize_model(llama(), "q4_0"), llama()
    expected, earlier = logits(model), copy.deepcopy(model.state_dict())
    model.load_state_dict(earlier | floats.state_dict())
    for loaded in model, nn.load_weights(llama(), earlier | floats.state_dict()):
        assert_equal(logits(loaded), logits(floats))
    model.load_state_dict(earlier)
    assert_close(logits(model), expected, **CLOSE)


def test_a_frozen_module_to_save_is_saved_in_floats(tmp_path):
    base = nn.quantize_model(llama(), "q8_0")
    config = peft.LoraConfig(modules_to_save=["lm_head"], inference_mode=True)
    peft.get_peft_model(copy.deepcopy(base), config).save_pretrained(tmp_path)
    head = peft.PeftModel.from_pretrained(llama(), tmp_path).base_model.model.lm_head
    assert_equal(head.modules_to_save["default"].weight.data, base.lm_head.weight.dequantize())


@pytest.mark.parametrize("make", [llama, gpt2])
def test_more_tokens(make):
    model = nn.quantize_model(make(), "q8_0")
    expected = logits(model)
    model.resize_token_embeddings(48, mean_resizing=False)
    assert_close(logits(model)[..., :40], expected, **CLOSE)


OFFLOADS = {
    "cpu": lambda model, folder: accelerate.cpu_offload(model, torch.device("cpu")),
    "disk": lambda model, folder: accelerate.disk_offload(model, folder, torch.device("cpu")),
    "dispatch": lambda model, folder: accelerate.dispatch_model(
        model,
        {name: "disk" if name == "lm_head" else "cpu" for name, _ in model.named_children()},
        offload_dir=folder,
    ),
}


@pytest.mark.parametrize("make", [llama, gpt2])
@pytest.mark.parametrize("offload", OFFLOADS)
def test_offloading(make, offload, tmp_path):
    model = nn.quantize_model(make(), "q8_0")
    expected = logits(model)
    OFFLOADS[offload](model, tmp_path)
    for _ in range(2):
        assert_close(logits(model), expected, **CLOSE)
    assert model.lm_head.weight.is_meta


def diffusion_transformer():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1, "sample_size": 4}
    return diffusers.DiTTransformer2DModel(**sizes, num_embeds_ada_norm=4).eval()


@pytest.mark.filterwarnings("ignore:quantize_model")
def test_a_diffusion_model_is_saved_by_the_route_that_the_error_names(tmp_path):
    model = nn.quantize_model(diffusion_transformer(), "int8")
    with pytest.raises(lp.LowpTypeError, match=r"diffusers could not load.*nn\.load_weights"):
        model.save_pretrained(tmp_path / "theirs")
    assert not list(tmp_path.rglob("*.safetensors"))
    lp.save_safetensors(tmp_path / "ours.safetensors", model.state_dict())
    again = diffusion_transformer()
    nn.load_weights(again, lp.load_safetensors(tmp_path / "ours.safetensors"))
    inputs = normal(1, 4, 4, 4), torch.tensor([1]), torch.tensor([2])
    assert quantized_names(again) == quantized_names(model) != set()
    assert_close(again(*inputs).sample, model(*inputs).sample, rtol=0, atol=0)


def test_a_loader_that_forgives_missing_keys_fails_too(tmp_path):
    model = nn.quantize_model(llama(), "int8")
    model.config.save_pretrained(tmp_path)
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="size mismatch"):
        llama().load_state_dict(model.state_dict(), strict=False)
    assert_equal(logits(nn.from_pretrained(tmp_path, model_class=type(model))), logits(model))


@pytest.mark.parametrize("make", [llama, gpt2])
def test_a_state_dict_of_floats_loads_unrounded(make):
    source, model = make(), nn.quantize_model(make(), "q4_0")
    with pytest.warns(UserWarning, match="now holds floats"):
        model.load_state_dict(source.state_dict())
    assert_equal(logits(model), logits(source))


def test_a_router_of_sentence_transformers_is_not_taken_for_one_of_experts():
    modules = sentence_transformers.models
    routes = {name: [modules.Dense(32, 32)] for name in ("query", "document")}
    assert len(quantized_names(nn.quantize_model(modules.Router(routes), "int8"))) == 2
