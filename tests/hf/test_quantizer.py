"""LowpConfig: transformers quantizes a model as it loads it."""

import copy
import json
import mmap
import pickle
import re
import warnings
import weakref
from pathlib import Path

import peft
import pytest
import torch
import transformers
from architectures import assert_same_weights, output_of, quantized_names, tiny_model, while_loading
from checkpoints import save_with_tokenizer, tiny_llama
from safetensors.torch import load_file, save_file
from toolkit import run_python
from torch_tools import assert_equal
from transformers import AutoModelForCausalLM

import lowp_sycl as lp
from lowp_sycl import nn
from lowp_sycl.models.resident import LaterMappings
from lowp_sycl.nn import conversion

IDS = torch.tensor([[3, 0, 9, 7]])


@pytest.fixture
def folder(tmp_path):
    return save_with_tokenizer(tiny_llama(tie_word_embeddings=True), tmp_path / "in")


def loaded(folder, format="int4:32", auto=AutoModelForCausalLM, **options):
    return auto.from_pretrained(folder, quantization_config=nn.LowpConfig(format), **options)


def change(folder, function):
    function(state := load_file(folder / "model.safetensors"))
    save_file({k: x.clone() for k, x in state.items()}, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("kind", "dtype", "format", "options"),
    [
        ("llama", "bfloat16", "nvfp4", {"skip": "*.1.self_attn.k_proj"}),
        ("mixtral", "float32", "uint4:32", {"formats": {"*.o_proj": "q8_0"}}),
        ("gpt2", "float16", "q4_0", {}),
        ("t5", "float16", "int8", {"scale_dtype": "float32"}),
    ],
)
def test_the_bits_are_those_of_quantize_model(tmp_path, kind, dtype, format, options):
    original = type(tiny_model(kind, tmp_path)).from_pretrained(tmp_path, dtype=dtype)
    model = while_loading(original, tmp_path, format, **options)
    assert quantized_names(model)
    assert_equal(output_of(model), output_of(nn.quantize_model(original, format, **options)))


def test_calibration_is_used_and_never_copied(folder):
    original = AutoModelForCausalLM.from_pretrained(folder)
    statistics = nn.calibrate(original, [torch.arange(64).view(2, 32)])
    model = while_loading(original, folder, "int4:32", calibration=statistics)
    assert not torch.equal(output_of(model), output_of(loaded(folder)))
    config = nn.LowpConfig("int4:32", calibration=statistics)
    assert copy.deepcopy(config).calibration is statistics and "Statistics" in repr(config)


def test_one_warning_with_the_same_notes(folder):
    options, texts = {"skip": ["lm_head", "nothing"]}, []
    for load in (
        lambda: nn.quantize_model(AutoModelForCausalLM.from_pretrained(folder), "q4_k", **options),
        lambda: AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=nn.LowpConfig("q4_k", **options)
        ),
    ):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            load()
        texts += [str(w.message).partition(":")[2] for w in caught if "q4_k" in str(w.message)]
    assert len(texts) == 2 and texts[0] == texts[1] and "tied to lm_head" in texts[0]


@pytest.mark.parametrize("factor", [1, 2])
def test_a_checkpoint_that_stores_both_tied_weights(folder, factor):
    change(folder, lambda s: s.update({"lm_head.weight": s["model.embed_tokens.weight"] * factor}))
    model = while_loading(AutoModelForCausalLM.from_pretrained(folder), folder, "q8_0")
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (factor == 1)


@pytest.mark.parametrize("format", ["q8_0", "nvfp4"])
def test_weights_that_are_new_or_of_another_shape(folder, format):
    def damage(state):
        del state["model.layers.0.self_attn.k_proj.weight"]
        state["model.layers.0.mlp.down_proj.weight"] = torch.ones(32, 32)

    change(folder, damage)
    auto, options = transformers.AutoModelForSequenceClassification, {"num_labels": 3}
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        loaded(folder, format, auto, **options)
    torch.manual_seed(0)
    model = loaded(folder, format, auto, ignore_mismatched_sizes=True, **options)
    torch.manual_seed(0)
    floats = auto.from_pretrained(folder, ignore_mismatched_sizes=True, **options)
    assert_same_weights(model, nn.quantize_model(floats, format))


def test_floats_are_dropped_as_they_are_quantized(tmp_path, monkeypatch):
    tiny_llama(num_hidden_layers=3).save_pretrained(tmp_path)
    seen, alive, quantized = [], [], conversion._quantized

    def watched(place, *rest):
        seen.append(weakref.ref(place.held))
        layers = (x for x in model_parameters() if x.ndim == 2 and not x.is_meta)
        alive.append(sum(type(x) is torch.nn.Parameter for x in layers))
        return quantized(place, *rest)

    def built(self, *arguments):
        nonlocal model_parameters
        initialize(self, *arguments)
        model_parameters = self.model.layers.parameters

    initialize, model_parameters = transformers.LlamaForCausalLM.__init__, None
    monkeypatch.setattr(transformers.LlamaForCausalLM, "__init__", built)
    monkeypatch.setattr(conversion, "_quantized", watched)
    model = loaded(tmp_path, "nvfp4", dtype="float32")
    # q, k and v share a scale, so they wait for each other.
    assert len(alive) == len(quantized_names(model)) == 21 and max(alive) == 3
    assert not any(reference() is not None for reference in seen)


def test_only_unwritten_mappings_are_released(tmp_path):
    def resident_kib():
        entries = re.findall(rf"{path}\n(?:.*\n)*?Rss: +(\d+)", smaps.read_text())
        return sorted(map(int, entries))

    smaps, path = Path("/proc/self/smaps"), tmp_path / "file"
    path.write_bytes(b"a" * (1 << 20))
    later = LaterMappings([path])
    with open(path, "rb") as file:
        written = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        read = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    written[0] = ord("b")
    assert written[1:] == read[1:] and resident_kib() == [1024, 1024]
    later.release()
    assert resident_kib() == [0, 1024] and (written[:2], read[:2]) == (b"ba", b"aa")


def test_small_tensors_keep_no_piece_of_the_file_in_memory(tmp_path):
    def mapped(model):
        found = re.findall(rf"(?m)^(\w+)-(\w+) .*{tmp_path}/", Path("/proc/self/maps").read_text())
        spans = [range(int(start, 16), int(stop, 16)) for start, stop in found]
        return {n for n, x in model.named_parameters() if any(x.data_ptr() in s for s in spans)}

    tiny_llama(vocab_size=4096).save_pretrained(tmp_path)
    assert "model.norm.weight" in mapped(AutoModelForCausalLM.from_pretrained(tmp_path))
    assert mapped(loaded(tmp_path, "int4:32")) == {"model.embed_tokens.weight", "lm_head.weight"}


def test_it_is_an_ordinary_model_afterwards(folder, tmp_path):
    model = loaded(folder, device_map="auto")
    for again in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_same_weights(again, model)
    assert model.float().dtype == torch.float32 and "quantization" not in repr(model.config)
    with pytest.raises(lp.LowpTypeError, match=r"nn\.save_pretrained"):
        model.save_pretrained(tmp_path / "out")
    assert not any((tmp_path / "out").iterdir())


def test_a_pipeline_and_a_dict(folder):
    config = json.loads(nn.LowpConfig("int4:32", skip="*.mlp", symmetric=False).to_json_string())
    for given in config, nn.LowpConfig.from_dict(config):
        options = {"model_kwargs": {"quantization_config": given}}
        generate = transformers.pipeline("text-generation", str(folder), **options)
        assert len(quantized_names(generate.model)) == 4
        assert generate.model.model.layers[0].self_attn.q_proj.weight.zero_point is not None
    assert generate("w1 w2", max_new_tokens=2)[0]["generated_text"].startswith("w1 w2")


def test_lora_in_a_trainer_and_its_adapter_by_name(folder, tmp_path):
    model = loaded(folder, "q8_0", dtype="float32")
    before = output_of(model)
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    settings = transformers.TrainingArguments(
        str(tmp_path / "run"), max_steps=2, learning_rate=0.1, use_cpu=True
    )
    data = [{"input_ids": IDS[0], "labels": IDS[0]}]
    transformers.Trainer(model, settings, train_dataset=data).train()
    again = loaded(tmp_path / "run" / "checkpoint-2", "q8_0", dtype="float32")
    assert not torch.equal(output_of(model.eval()), before)
    assert_equal(output_of(again), output_of(model))


@pytest.mark.parametrize(
    ("format", "options", "words"),
    [
        ("q4_x", {}, "q4_x"),
        ("q4_0", {"formats": {"*": "int3x"}}, "int3x"),
        ("q4_0", {"bits": 4}, "no option 'bits'"),
        ("q4_0", {"skip": [1]}, "patterns"),
        ("q4_0", {"calibration": "text"}, "nn.calibrate"),
    ],
)
def test_a_bad_argument_fails_at_once(format, options, words):
    with pytest.raises(lp.LowpError, match=words):
        nn.LowpConfig(format, **options)


def test_what_cannot_be_loaded(folder, tmp_path):
    with pytest.raises(lp.LowpValueError, match="one device"):
        loaded(folder, device_map={"model": "cpu", "lm_head": "disk"})
    nn.save_pretrained(loaded(folder, "q8_0"), tmp_path / "own")
    with pytest.raises(lp.LowpValueError, match=r"nn\.from_pretrained"):
        loaded(tmp_path / "own")
    nn.save_pretrained(loaded(folder, "int8"), packed := tmp_path / "packed")
    with pytest.raises(ValueError, match="is quantized with CompressedTensorsConfig"):
        loaded(packed)
    config = json.loads((packed / "config.json").read_text())
    for scheme in {"quant_method": "unheard_of"}, None:
        (packed / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
        with pytest.raises(lp.LowpValueError, match="quantizing twice"):
            loaded(packed)
    change(folder, lambda state: state["model.layers.0.mlp.up_proj.weight"].fill_(torch.nan))
    with pytest.raises(lp.LowpValueError, match=r"mlp\.up_proj\.weight: "):
        loaded(folder)


def test_nn_imports_without_transformers():
    code = """if True:
        import sys
        sys.modules["transformers"] = None
        from lowp_sycl.nn import *
        LowpConfig("q4_0")
    """
    assert run_python("-c", code).stderr.endswith("pip install transformers\n")


@pytest.mark.slow
@pytest.mark.parametrize("format", ["q4_0", "int4:64"])
def test_the_peak_memory_is_under_that_of_bfloat16(format, tmp_path):
    def peak(model, then=""):
        code = f"""if True:
            import re, torch
            from transformers import AutoModelForCausalLM as Auto
            name = "HuggingFaceTB/SmolLM2-360M-Instruct"
            {"from lowp_sycl import nn" * ("nn." in model)}
            model = {model}
            model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=8)
            print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
            {then}
        """
        done = run_python("-c", code, CL_CONFIG_USE_VECTORIZER="True")
        assert done.returncode == 0, done.stderr
        return int(done.stdout)

    limit = 0.85 * peak("Auto.from_pretrained(name, dtype='bfloat16')")
    model = f"Auto.from_pretrained(name, quantization_config=nn.LowpConfig({format!r}))"
    assert peak(model, f"nn.save_pretrained(model, {str(tmp_path)!r})") < limit
    assert peak(f"nn.from_pretrained({str(tmp_path)!r})") < limit
