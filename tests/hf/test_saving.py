"""nn.save_pretrained: which layout it writes, what comes back, and the tokenizer."""

import copy
import json
import pickle
import shutil
import stat
import sys

import peft
import pytest
import torch
import transformers
from architectures import output_of, through_a_folder, tiny_model
from checkpoints import save_with_tokenizer, tiny_llama
from model_files import lowp
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import lowp_sycl as lp
from lowp_sycl import nn
from lowp_sycl.hf import export

pytestmark = pytest.mark.filterwarnings("error:save_pretrained")
PACKED = "compressed-tensors", ""
TOKENIZER = {"tokenizer.json", "tokenizer_config.json"}
CONFIGS = {"config.json", "generation_config.json"}


@pytest.fixture
def source(tmp_path):
    return save_with_tokenizer(tiny_llama(torch.float32), tmp_path / "in")


def quantized(folder, format="int8"):
    return nn.quantize_model(AutoModelForCausalLM.from_pretrained(folder), format)


def contents_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("uint4:32", {}),
        ("uint8", {}),
        ("int4:32", {"symmetric": False}),
        ("int4", {"scale_dtype": "float16"}),
        ("int4:64", {"formats": {"*.mlp": "int8"}, "skip": "*.o_proj"}),
        ("float8_e4m3fn:32x32", {}),
        ("mxfp4", {}),
    ],
)
def test_transformers_and_we_load_the_same_codes(tmp_path, format, options):
    model = tiny_llama(torch.float32, tie_word_embeddings=True)
    assert through_a_folder(nn.quantize_model(model, format, **options), tmp_path) == PACKED


def test_a_tensor_scale_that_its_reciprocal_loses(source, tmp_path):
    scales = torch.linspace(1.5e-4, 2e-4, 100)
    scale = float(scales[1 / (1 / scales) != scales][0])
    model = AutoModelForCausalLM.from_pretrained(source, dtype="bfloat16")
    nn.quantize_model(model, "nvfp4", tensor_scale=scale)
    # Both sides compute in bfloat16.
    assert through_a_folder(model, tmp_path / "out", 3e-3) == PACKED


@pytest.mark.parametrize(("kind", "format"), [("mixtral", "int4:32"), ("qwen3_moe", "int8")])
def test_the_tensors_are_those_of_the_command(tmp_path, kind, format):
    model = nn.quantize_model(tiny_model(kind, tmp_path / "in"), format)
    assert through_a_folder(model, tmp_path / "saved") == PACKED
    assert lowp("quantize", tmp_path / "in", tmp_path / "out", format) == 0
    saved, written = (load_file(tmp_path / name / "model.safetensors") for name in ("saved", "out"))
    torch.testing.assert_close(saved, written, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "format", "options", "words"),
    [
        ("llama", "q8_0", {}, "is in q8_0"),
        ("llama", "int8", {"axis": 1}, "scales"),
        ("llama", "float8_e4m3fn", {"scale": 0.01}, "scales"),
        ("gpt2", "int8", {}, "Conv1D"),
        ("t5", "int8", {"formats": {"shared": "int8"}}, "cannot tie"),
        ("mixtral", "uint4:32", {}, "decodes experts in uint4:32 wrongly"),
        ("mixtral", "mxfp4", {}, "bfloat16"),
    ],
)
def test_our_own_file_comes_with_its_reason(tmp_path, kind, format, options, words):
    model = nn.quantize_model(tiny_model(kind, tmp_path / "in", layers=1), format, **options)
    layout, reason = through_a_folder(model, tmp_path / "out")
    assert layout == "lowp_sycl" and words in reason
    assert contents_of(tmp_path / "out").keys() == {*CONFIGS, "lowp_sycl.safetensors"}


def test_our_own_file_serves_where_the_checkpoint_would_be_wrong(tmp_path, monkeypatch):
    model, arrays = nn.quantize_model(tiny_llama(torch.float32), "int8"), export._arrays
    with monkeypatch.context() as patch:
        patch.setattr(export, "_arrays", lambda *a: {k: ~x for k, x in arrays(*a).items()})
        assert "would not come back" in through_a_folder(model, tmp_path / "wrong").reason
    (tmp_path / "wrong" / "adapter_config.json").write_text("{}")
    assert "adapter" in nn.save_pretrained(model, tmp_path / "wrong").reason
    monkeypatch.setitem(sys.modules, "compressed_tensors", None)
    assert "pip install" in through_a_folder(model, tmp_path / "lacking").reason


def test_layers_that_vllm_could_not_fuse_are_named(tmp_path):
    with pytest.warns(UserWarning, match=r"vLLM.*self_attn\.\w_proj"):
        nn.save_pretrained(nn.quantize_model(tiny_llama(), "int8", skip="*.v_proj"), tmp_path)


def test_a_tie_that_the_config_lacks_is_refused(tmp_path):
    model = tiny_llama()
    model.lm_head.weight = model.model.embed_tokens.weight
    with pytest.raises(lp.LowpValueError, match=r"could not be loaded again.*lm_head"):
        nn.save_pretrained(model, tmp_path)


def test_saving_again_leaves_no_stale_weights(source, tmp_path):
    out = tmp_path / "out"
    for format, name in ("int8", "model"), ("q8_0", "lowp_sycl"), *[("int4:32", "model")] * 2:
        through_a_folder(quantized(source, format), out)
        assert contents_of(out).keys() == {*CONFIGS, *TOKENIZER, f"{name}.safetensors"}
    before, model = contents_of(out), nn.from_pretrained(out)
    with pytest.raises(lp.LowpTypeError, match=r"nn\.save_pretrained"):
        model.save_pretrained(out)
    assert contents_of(out) == before
    expected = output_of(model)
    assert through_a_folder(model, out) == PACKED and torch.equal(output_of(model), expected)


@pytest.mark.parametrize("name", ["model", "model.fp16", "consolidated", "command"])
def test_no_other_weights_are_replaced(source, tmp_path, name):
    model, folder = quantized(source), source
    if name == "command":
        folder = tmp_path / "out"
        assert lowp("quantize", source, folder, "int8") == 0
    else:
        (source / "model.safetensors").rename(source / f"{name}.safetensors")
    before = contents_of(folder)
    with pytest.raises(lp.LowpValueError, match="holds another model"):
        nn.save_pretrained(model, folder)
    assert contents_of(folder) == before


def test_the_tokenizer_travels_and_nothing_else(source, tmp_path):
    AutoTokenizer.from_pretrained(source, log_dir="/home/secret").save_pretrained(source)
    (source / "notes.txt").write_text("secret")
    (source / "tokenizer.json").chmod(0o600)
    nn.save_pretrained(quantized(source), out := tmp_path / "out")
    assert not any(b"secret" in content for content in contents_of(out).values())
    assert stat.S_IMODE((out / "tokenizer.json").stat().st_mode) == 0o600
    for options in {"model": str(out)}, {"model": nn.from_pretrained(out), "tokenizer": str(out)}:
        generate = transformers.pipeline("text-generation", **options)
        assert generate("w1 w2", max_new_tokens=2)[0]["generated_text"].startswith("w1 w2")


def test_only_our_own_copy_of_a_tokenizer_gives_way(source, tmp_path):
    def template():
        return AutoTokenizer.from_pretrained(out).chat_template

    tokenizer, out = AutoTokenizer.from_pretrained(source), tmp_path / "out"
    (source / "chat_template.jinja").write_text("first")
    nn.save_pretrained(model := quantized(source, "q8_0"), out)
    assert template() == "first"
    (source / "chat_template.jinja").write_text("second")
    nn.save_pretrained(model, out)
    assert template() == "second"
    (out / "chat_template.jinja").write_text("the user's")
    nn.save_pretrained(model, out)
    assert template() == "the user's"
    nn.save_pretrained(model, out, tokenizer=tokenizer)
    assert template() is None
    nn.save_pretrained(model, out)
    assert template() is None
    with pytest.raises(lp.LowpTypeError, match="tokenizer must be"):
        nn.save_pretrained(model, out, tokenizer=str(source))


def test_a_tokenizer_that_no_longer_fits(source, tmp_path):
    model, out = AutoModelForCausalLM.from_pretrained(source), tmp_path / "out"
    nn.save_pretrained(model, earlier := tmp_path / "earlier")
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens([f"new{k}" for k in range(10)])
    with pytest.warns(UserWarning, match="stored, though it has 100 tokens"):
        nn.save_pretrained(model, tmp_path / "small", tokenizer=tokenizer)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    with pytest.warns(UserWarning, match="stored, though it has 90 tokens"):
        nn.save_pretrained(model, out)
    assert contents_of(out).keys() >= TOKENIZER
    nn.save_pretrained(model, out, tokenizer=tokenizer)
    assert len(AutoTokenizer.from_pretrained(out)) == 100
    model.resize_token_embeddings(80)
    with pytest.warns(UserWarning, match="not stored, since it has 90 tokens"):
        nn.save_pretrained(model, cut := tmp_path / "cut")
    assert not TOKENIZER & contents_of(cut).keys()
    with pytest.warns(UserWarning, match="keeps its tokenizer, though it has 90"):
        nn.save_pretrained(model, earlier)


LOADERS = {
    "quantize_model": quantized,
    "from_pretrained": nn.from_pretrained,
    "LowpConfig": lambda name, **options: AutoModelForCausalLM.from_pretrained(
        name, quantization_config=nn.LowpConfig("int8"), **options
    ),
}


def with_other_ids(folder):
    """A model whose tokenizer has two tokens exchanged."""
    file = save_with_tokenizer(tiny_llama(torch.float32), folder) / "tokenizer.json"
    content = json.loads(file.read_bytes())
    ids = content["model"]["vocab"]
    ids["w3"], ids["w4"] = ids["w4"], ids["w3"]
    file.write_text(json.dumps(content))
    return folder


def is_private(folder):
    return not (folder / "model.safetensors").stat().st_mode & 0o077


@pytest.mark.parametrize("loader", LOADERS)
def test_its_source_is_remembered_from_loading(source, tmp_path, monkeypatch, loader):
    source.chmod(0o700)
    monkeypatch.chdir(tmp_path)
    model = copy.deepcopy(LOADERS[loader](source.name))
    assert bytes(tmp_path) not in pickle.dumps(model)
    monkeypatch.chdir(with_other_ids(tmp_path / "elsewhere" / source.name).parent)
    nn.save_pretrained(model, out := tmp_path / "out")
    assert is_private(out) and nn.load_tokenizer(out)("w3").input_ids == [3]
    shutil.rmtree(source)
    with pytest.warns(UserWarning, match="no tokenizer was found"):
        nn.save_pretrained(model, late := tmp_path / "late")
    assert is_private(late)


def test_a_subfolders_model_has_that_folders_tokenizer_and_access(source, tmp_path):
    with_other_ids(source / "sub").chmod(0o700)
    nn.save_pretrained(LOADERS["LowpConfig"](source, subfolder="sub"), out := tmp_path / "out")
    assert is_private(out) and nn.load_tokenizer(out)("w3").input_ids == [4]


def test_a_subfolder_that_transformers_did_not_note(source, tmp_path):
    def saved(root, out):
        model = AutoModelForCausalLM.from_pretrained(root, subfolder="sub")
        nn.save_pretrained(nn.quantize_model(model, "int8"), out)
        assert is_private(out)
        return out

    with_other_ids(tmp_path / "alone" / "sub").chmod(0o700)
    assert nn.load_tokenizer(saved(tmp_path / "alone", tmp_path / "a"))("w3").input_ids == [4]
    with_other_ids(source / "sub").chmod(0o700)
    with pytest.warns(UserWarning, match="no tokenizer was found"):
        assert not TOKENIZER & contents_of(saved(source, tmp_path / "b")).keys()


def test_saving_twice_inside_the_source(source):
    for _ in range(2):
        assert nn.save_pretrained(quantized(source), out := source / "out") == PACKED
        assert nn.load_tokenizer(out)("w3").input_ids == [3]


def test_a_kept_tokenizer_of_another_model_is_named(source, tmp_path):
    nn.save_pretrained(
        quantized(source), out := tmp_path / "out", tokenizer=nn.load_tokenizer(source)
    )
    with pytest.warns(UserWarning, match="which is not the model's"):
        nn.save_pretrained(quantized(with_other_ids(tmp_path / "other")), out)


def test_a_model_in_floats_gets_a_plain_checkpoint(source, tmp_path):
    model, out = LOADERS["LowpConfig"](source), tmp_path / "out"
    nn.save_pretrained(model, out)
    with pytest.raises(lp.LowpValueError, match=r"with nn\.from_pretrained"):
        nn.save_pretrained(AutoModelForCausalLM.from_pretrained(out), tmp_path / "again")
    weight = model.model.layers[0].mlp.up_proj.weight
    values = weight.dequantize()
    assert model.dequantize() is model
    assert type(weight) is torch.nn.Parameter and torch.equal(weight, values)
    for _ in range(2):
        assert nn.save_pretrained(model, out) == ("floats", "no weight is quantized")
    for load in AutoModelForCausalLM.from_pretrained, nn.from_pretrained:
        assert torch.equal(output_of(load(out)), output_of(model))


def test_usual_mistakes_are_named(source, tmp_path):
    with pytest.raises(lp.LowpValueError, match="Q4_K_M is a type of GGUF file"):
        nn.LowpConfig("Q4_K_M")
    with pytest.raises(lp.LowpTypeError, match="name_or_path"):
        nn.load_tokenizer(model := quantized(source))
    with pytest.raises(lp.LowpTypeError, match="merge_and_unload"):
        nn.save_pretrained(peft.get_peft_model(model, peft.LoraConfig()), tmp_path / "out")


def test_a_processor(source, tmp_path):
    images = transformers.CLIPImageProcessorPil(size=24)
    processor = transformers.CLIPProcessor(images, AutoTokenizer.from_pretrained(source))
    nn.save_pretrained(tiny_llama(), first := tmp_path / "first", tokenizer=processor)
    nn.save_pretrained(nn.from_pretrained(first), second := tmp_path / "second")
    assert "processor_config.json" in contents_of(second)
    assert contents_of(second) == contents_of(first)
    nn.save_pretrained(tiny_llama(), first, tokenizer=images)
    assert contents_of(first).keys() >= {*TOKENIZER, "preprocessor_config.json"}


def test_a_template_alone_is_no_tokenizer(source, tmp_path):
    (out := tmp_path / "out").mkdir()
    for folder in source, out:
        (folder / "chat_template.jinja").write_text(folder.name)
    nn.save_pretrained(quantized(source, "q8_0"), out)
    assert AutoTokenizer.from_pretrained(out).chat_template == "out"


@pytest.mark.slow
def test_a_real_model_from_the_hub(tmp_path):
    config = nn.LowpConfig("int4:64")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32", quantization_config=config)
    assert through_a_folder(model, tmp_path) == PACKED
    generate = transformers.pipeline("text-generation", str(tmp_path))
    answer = generate("The capital of France is", max_new_tokens=8, do_sample=False)
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    expected = tokenizer.decode(model.generate(**prompt, max_new_tokens=8, do_sample=False)[0])
    assert answer[0]["generated_text"] == expected
