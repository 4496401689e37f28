"""nn.quantize_model and nn.load_weights."""

import copy
import re
from collections import OrderedDict

import accelerate
import gguf
import pytest
import torch
import transformers
from toolkit import run_python
from torch.testing import assert_close
from torch_tools import assert_equal, normal

import lowp_sycl as lp
from lowp_sycl import nn
from lowp_sycl.cli.main import main

pytestmark = pytest.mark.filterwarnings("error:quantize_model", "error:load_weights")
IDS = torch.tensor([[3, 0, 9, 7]])
CLOSE = {"rtol": 1e-3, "atol": 1e-3}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def llama():
    sizes = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=2, tie_word_embeddings=True, initializer_range=0.2
    )
    return transformers.LlamaForCausalLM(config).eval()


def named(**modules):
    return torch.nn.Sequential(OrderedDict(modules))


def formats(model):
    layers = model.named_modules()
    weights = {name: getattr(module, "weight", None) for name, module in layers}
    return {name: w.format for name, w in weights.items() if isinstance(w, nn.QuantizedWeight)}


def decoded_twin(original, model):
    """`original` in floats, with the values of the quantized model's weights."""
    for name in formats(model):
        layer = original.get_submodule(name)
        layer.weight.data = lp.dequantize(model.get_submodule(name).weight)
    return original


def test_a_language_model_keeps_its_ties_and_generates():
    original = llama()
    model = copy.deepcopy(original)
    assert nn.quantize_model(model, "q8_0") is model
    assert len(formats(model)) == 9 and not model.lm_head.training
    assert_equal(
        model.lm_head.weight.quantized().data, lp.quantize(original.lm_head.weight, "q8_0").data
    )
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.get_memory_footprint() < original.get_memory_footprint() / 3
    twin = decoded_twin(original, model)
    assert_close(model(IDS).logits, twin(IDS).logits, **CLOSE)
    assert_equal(*(m.generate(IDS, max_new_tokens=4, do_sample=False) for m in (model, twin)))


def test_gpt2s_transposed_layers():
    config = transformers.GPT2Config(vocab_size=40, n_embd=32, n_layer=1, n_head=2, n_positions=8)
    original = transformers.GPT2LMHeadModel(config).eval()
    model = nn.quantize_model(copy.deepcopy(original), "q8_0")
    assert model.transformer.h[0].mlp.c_fc.weight.quantized().shape == (128, 32)
    assert_close(model(IDS).logits, decoded_twin(original, model)(IDS).logits, **CLOSE)


def test_skip():
    model = nn.quantize_model(llama(), "q8_0", skip=["*.mlp", "*.[qk]_proj"])
    kept = {name.rpartition(".")[2] for name in formats(model)}
    assert kept == {"embed_tokens", "v_proj", "o_proj", "lm_head"}
    with pytest.warns(
        UserWarning, match="tied to lm_head.weight, which is skipped.*embed_"
    ) as caught:
        model = nn.quantize_model(llama(), "q8_0", skip="lm_head")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert (len(formats(model)), caught[0].filename) == (7, __file__)
    with pytest.warns(UserWarning, match="matches skip: 'lmhead'"):
        nn.quantize_model(llama(), "q8_0", skip=["lmhead"])


def test_rows_that_fit_no_block():
    def model():
        return named(**{f"k{k}": torch.nn.Linear(k, 2) for k in (256, 96, 20)})

    with pytest.warns(UserWarning) as caught:
        assert formats(nn.quantize_model(model(), "Q4_K")) == {"k256": "q4_k", "k96": "q5_0"}
    assert str(caught[0].message).splitlines()[1:] == [
        "  in q5_0 (q4_k does not fit rows of 96): k96.weight",
        "  left in float32 (q4_k does not fit rows of 20): k20.weight",
    ]
    with pytest.warns(UserWarning, match="does not fit rows of 20"):
        quantized = nn.quantize_model(model(), "uint4:32")
    assert (formats(quantized).keys(), quantized.k96.weight.zero_point.shape) == (
        {"k256", "k96"},
        (2, 3),
    )


class Scaled(torch.nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 2


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.nn.Embedding(4, 32, max_norm=1), "max_norm"),
        (lambda: torch.nn.Conv2d(32, 4, 1), "a Conv2d cannot use"),
        (lambda: torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(32, 4)), "cannot use"),
        (lambda: torch.nn.LazyLinear(4), "lazy"),
        (lambda: nn.Linear(lp.quantize(normal(4, 32), "q4_0")), "quantized already"),
    ],
)
def test_what_is_left_is_named(make, cause):
    model = named(odd=(module := make()))
    with pytest.warns(UserWarning, match=rf"{cause}.*: odd\."):
        nn.quantize_model(model, "q8_0")
    assert model.odd is module


def test_a_module_with_its_own_forward_keeps_it():
    model = nn.quantize_model(Scaled(10, 32), "q8_0")
    assert_equal(model(IDS), 2 * lp.dequantize(model.weight)[IDS])


def test_torchs_own_encoder():
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    original, x = torch.nn.TransformerEncoder(layer, 1).eval(), normal(1, 3, 32)
    with pytest.warns(UserWarning, match="a MultiheadAttention cannot use"):
        model = nn.quantize_model(copy.deepcopy(original), "q8_0")
    mask, twin = torch.tensor([[False, False, True]]), decoded_twin(original, model)
    with torch.no_grad():
        y, expected = (m(x, src_key_padding_mask=mask) for m in (model, twin))
    assert_close(y[:, :2], expected[:, :2], **CLOSE)


def test_a_shared_module_keeps_its_bias_and_hooks():
    shared = torch.nn.Linear(32, 32).double()
    handle = shared.register_forward_hook(lambda module, x, y: y * 0)
    model, x = nn.quantize_model(named(a=shared, b=shared), "q8_0"), normal(32).double()
    assert model.a is model.b and model.a.bias is shared.bias
    assert not model(x).any()
    handle.remove()
    assert model(x).any()


def test_after_an_error_the_model_is_unchanged():
    model = named(good=torch.nn.Linear(32, 2), bad=torch.nn.Linear(32, 2))
    model.bad.weight.data[1, 5] = torch.nan
    for call, message in [
        (lambda: nn.quantize_model(model, "q8_0"), r"bad\.weight: .*(?i:nan)"),
        (lambda: nn.quantize_model(model, "q9"), "'q9' is unknown"),
        (lambda: nn.quantize_model(model, "q8_0", skip=[model.bad]), "skip must hold patterns"),
        (lambda: nn.quantize_model(model.state_dict(), "q8_0"), "model must be"),
        (lambda: nn.quantize_model(copy.deepcopy(model).to("meta"), "q8_0"), "nn.load_weights"),
    ]:
        with pytest.raises(lp.LowpError, match=message):
            call()
    assert formats(model) == {}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A quantized model, and a file of its weights that has the tied ones once."""
    model = nn.quantize_model(llama(), "int4:32", formats={"lm_head": "int4:32"})
    tensors = {f"{name}.weight": model.get_submodule(name).weight for name in formats(model)}
    del tensors["lm_head.weight"]
    path = tmp_path_factory.mktemp("saved") / "model.safetensors"
    lp.save_safetensors(path, dict(model.named_parameters()) | tensors)
    return model, lp.load_safetensors(path)


@pytest.mark.parametrize(
    "place",
    [lambda: torch.device("cpu"), lambda: torch.device("meta"), accelerate.init_empty_weights],
)
def test_loading_into_a_new_model(saved, place):
    source, tensors = saved
    with place():
        model = llama()
    assert nn.load_weights(model, tensors) is model
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_equal(model(IDS).logits.detach(), source(IDS).logits.detach())


def test_loading_a_quantized_models_state_dict(saved):
    source, state = saved[0], saved[0].state_dict()
    with torch.device("meta"):
        model = llama()
    with torch.inference_mode():
        nn.load_weights(model, state)
        assert_equal(model(IDS).logits, source(IDS).logits)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    del state["lm_head.packed.scale"]
    with pytest.raises(lp.LowpValueError, match=r"lm_head\.packed.*scale' is missing"):
        nn.load_weights(llama(), state)


def test_a_checkpoint_computes_what_it_does_in_transformers(tmp_path):
    llama().save_pretrained(tmp_path / "float")
    main(["quantize", str(tmp_path / "float"), str(tmp_path / "int8"), "int8"])
    with torch.device("meta"):
        model = llama()
    nn.load_weights(model, lp.load_checkpoint(tmp_path / "int8"))
    assert list(formats(model).values()) == ["int8"] * 7
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "int8")
    assert_close(model(IDS).logits, theirs(IDS).logits, **CLOSE)


def test_loading_floats_keeps_the_models_parameters_and_types():
    source, model = llama(), llama().bfloat16()
    head = model.lm_head.weight
    nn.load_weights(model, source.state_dict())
    assert model.model.embed_tokens.weight is model.lm_head.weight is head
    assert_equal(head.detach(), source.lm_head.weight.detach().bfloat16())


def test_tied_weights_whose_values_differ_are_untied():
    model, tensors = llama(), llama().state_dict()
    tensors["lm_head.weight"] = lp.quantize(normal(40, 32), "q8_0")
    with pytest.warns(UserWarning, match="untied"):
        nn.load_weights(model, tensors)
    assert formats(model) == {"lm_head": "q8_0"}
    assert_equal(model.model.embed_tokens.weight.detach(), tensors["model.embed_tokens.weight"])


def test_a_diffusion_models_gguf(tmp_path):
    def make():
        conv, norm = torch.nn.Conv2d(16, 4, 2), torch.nn.LayerNorm(4)
        return named(conv=conv, norm=norm, fc=torch.nn.Linear(64, 8), odd=torch.nn.Linear(16, 16))

    kind, expected = gguf.GGMLQuantizationType.Q8_0, {}
    writer = gguf.GGUFWriter(tmp_path / "unet.gguf", "sd1")
    for name, tensor in make().state_dict().items():
        if tensor.ndim == 1:
            writer.add_tensor(name, tensor.half().numpy())
            expected[name] = tensor.half().float()
            continue
        blocks = gguf.quantize(tensor.numpy().reshape(-1, 256), kind)
        writer.add_tensor(name, blocks, raw_dtype=kind)
        writer.add_array(f"comfy.gguf.orig_shape.{name}", list(tensor.shape))
        expected[name] = torch.from_numpy(gguf.dequantize(blocks, kind)).reshape(tensor.shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with torch.device("meta"):
        model = make()
    with pytest.warns(UserWarning, match=r"(?s)dequantized.*conv\.weight.*no block.*odd\.weight"):
        nn.load_weights(model, lp.load_gguf(tmp_path / "unet.gguf"))
    assert formats(model) == {"fc": "q8_0"}
    found = {"fc.weight": lp.dequantize(model.fc.weight), **dict(model.named_parameters())}
    assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"b.weight": None, "c.weight": normal(2, 32)}, r"lacks b\.weight, and has c\.weight"),
        ({"b.weight": normal(32, 2)}, r"b\.weight has shape \(32, 2\).*\(2, 32\)"),
        ({"b.weight": torch.ones(2, 32, dtype=torch.int8)}, "load_checkpoint"),
        ({"b.weight_scale": normal(2)}, "load_checkpoint"),
        ({"b.weight": "text"}, r"b\.weight"),
    ],
)
def test_tensors_that_do_not_fit_change_nothing(changes, message):
    model = named(a=torch.nn.Linear(32, 2), b=torch.nn.Linear(32, 2))
    before = copy.deepcopy(model.state_dict())
    tensors = {name: x + 1 for name, x in before.items()} | changes
    with pytest.raises(lp.LowpError, match=message):
        nn.load_weights(model, {name: x for name, x in tensors.items() if x is not None})
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_partial_load_says_what_it_left():
    with torch.device("meta"):
        model = named(fc=torch.nn.Linear(32, 2))
        model.register_buffer("table", torch.ones(2), persistent=False)
    tensors = {"fc.weight": lp.quantize(normal(2, 32), "q8_0"), "extra": normal(1)}
    with pytest.warns(UserWarning, match=r"(?s)tensors: fc\.bias.*model: extra.*meta dev.*table"):
        nn.load_weights(model, tensors, strict=False)
    assert formats(model) == {"fc": "q8_0"}
    with pytest.raises(lp.LowpTypeError, match="has not been quantized"):
        nn.load_weights(model, {"fc.weight": normal(2, 32), "fc.bias": normal(2)})
    with pytest.raises(lp.LowpTypeError, match=r"lp\.load_checkpoint or lp\.load_gguf"):
        nn.load_weights(model, "folder")


@pytest.mark.slow
def test_the_smollm2_example():
    done = run_python("examples/pytorch_smollm2.py", "q8_0", "q4_0", "--tokens=12", PYTHONPATH=".")
    assert done.returncode == 0, done.stderr
    rows = re.findall(r"^(\w+) +([\d.]+) +([\d.]+) +(.*)$", done.stdout, re.MULTILINE)
    names, megabytes, divergences, texts = zip(*rows, strict=True)
    assert names == ("float32", "q8_0", "q4_0")
    assert [round(float(size) / float(megabytes[0]) * 64) for size in megabytes] == [64, 17, 9]
    assert 0 < float(divergences[1]) < 0.02 < float(divergences[2]) < 1
    assert "Paris" in texts[1]
