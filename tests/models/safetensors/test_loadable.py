"""What the command writes, transformers loads; and what it could not, is not written."""

import json
import re

import pytest
import torch
import transformers
from architectures import assert_same, output_of, through_the_command, tiny_model
from checkpoints import tiny_llama, values_of, write_folder
from compressed_tensors.quantization import QuantizationArgs, fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams
from model_files import lowp, refusal
from safetensors.torch import load_file, save_file

import lowp_sycl as lp
from lowp_sycl.models import values


@pytest.fixture
def through(tmp_path):
    def through(kind, *arguments):
        model = tiny_model(kind, tmp_path / "in")
        return through_the_command(model, tmp_path / "in", tmp_path / "out", *arguments)

    return through


def scheme_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *((kind, "float8_e4m3fn") for kind in ("modernbert", "distilbert", "t5gemma", "mixtral")),
        *((kind, "int8") for kind in ("t5", "falcon", "mamba", "llama4_text")),
        ("llama4_text", "nvfp4"),
        ("qwen3_moe", "mxfp4"),
        ("llama", "float8_e4m3fn:32x32"),
        ("bert", "nvfp4"),
    ],
)
def test_other_formats(through, tmp_path, kind, name):
    assert through(kind, name) == ""
    (group,) = scheme_in(tmp_path / "out")["config_groups"].values()
    assert ("input_activations" in group) == (kind == "mixtral" or "32x32" in name)
    if kind == "bert":
        tensors, stem = lp.load_checkpoint(tmp_path / "out"), "bert.encoder.layer.0.attention.self"
        scales = (
            tensors[f"{stem}.{part}.weight"].tensor_scale for part in ("query", "key", "value")
        )
        assert len({float(lp.asnumpy(scale)) for scale in scales}) == 1


@pytest.mark.parametrize("name", ["nvfp4", "uint4:32", "float8_e4m3fn:32x32"])
def test_experts_that_transformers_would_misread_are_refused(through, name):
    message = through("mixtral", name)
    assert f"decodes experts in {name} wrongly; use int4:128" in message


@pytest.mark.parametrize(
    ("kind", "name"), [("qwen3_moe", "int4:32"), ("qwen3_moe", "nvfp4"), ("mixtral", "int8")]
)
def test_experts_can_stay_in_floats(through, tmp_path, monkeypatch, kind, name):
    from compressed_tensors.utils import match

    warned = []
    monkeypatch.setattr(match._LOGGER, "warning", warned.append)
    assert through(kind, name, "--tensor-type=experts=keep") == ""
    packed = [k for k, x in lp.load_checkpoint(tmp_path / "out").items() if hasattr(x, "format")]
    assert len(packed) == 8
    assert all("self_attn" in k for k in packed)
    assert warned == []


def test_only_fp8_lets_some_experts_stay_in_floats(through):
    rule = r"--tensor-type=layers\.0\..*experts=keep"
    message = through("qwen3_moe", "int4:32", rule)
    assert message.endswith("in floats beside others in int4:32; use float8_e4m3fn\n")
    assert through("qwen3_moe", "float8_e4m3fn", rule) == ""


def drop_tensors(folder, pattern):
    tensors = load_file(folder / "model.safetensors")
    kept = {name: x.clone() for name, x in tensors.items() if not re.search(pattern, name)}
    assert len(kept) < len(tensors)
    save_file(kept, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("kind", "dropped", "named"),
    [
        ("llama", r"1\.mlp\.up_proj", "'model.layers.1.mlp.up_proj.weight'"),
        ("llama", r"model\.norm", "'model.norm.weight'"),
        ("llama", "lm_head", "'lm_head.weight'"),
        ("qwen3_moe", r"1\.mlp\.experts\.3", "part of 'model.layers.1.mlp.experts."),
    ],
)
def test_an_input_that_lacks_weights_is_refused(tmp_path, capsys, kind, dropped, named):
    tiny_model(kind, tmp_path / "in")
    drop_tensors(tmp_path / "in", dropped)
    capsys.readouterr()
    assert f"lacks {named}" in refusal(
        capsys, "quantize", tmp_path / "in", tmp_path / "out", "int8"
    )


def test_an_input_may_lack_its_pooler_or_be_a_base_model(tmp_path):
    transformers.BertModel(tiny_model("bert", tmp_path / "x").config).save_pretrained(
        tmp_path / "a"
    )
    drop_tensors(tmp_path / "a", "pooler")
    # As in models for embeddings, whose config still names the class with a head.
    model = tiny_model("llama", tmp_path / "y")
    model.model.save_pretrained(tmp_path / "b")
    (tmp_path / "b" / "config.json").write_text((tmp_path / "y" / "config.json").read_text())
    for name in "ab":
        assert lowp("quantize", tmp_path / name, tmp_path / "out", "int8", "--dry-run") == 0


def test_stacks_are_split_where_transformers_joins_them_again(tmp_path):
    model = tiny_model("qwen3_moe", tmp_path / "in")
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    assert through_the_command(model, tmp_path / "stacked", tmp_path / "out", "int8") == ""
    assert (
        lp.load_checkpoint(tmp_path / "out")["model.layers.1.mlp.experts.3.up_proj.weight"].axis
        == 0
    )


def test_the_config_ignores_all_that_stays_in_floats(tmp_path):
    tiny_model("gpt_oss", tmp_path / "in")
    save_file({"mtp.fc.weight": torch.ones(2, 32)}, tmp_path / "in" / "mtp.safetensors")
    assert lowp("quantize", tmp_path / "in", tmp_path / "out", "int8") == 0
    assert {"mtp.fc", "model.layers.0.mlp.experts", "lm_head"} <= {
        *scheme_in(tmp_path / "out")["ignore"]
    }


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_format_for_each_pattern(through, tmp_path, kind):
    rules = "o_proj=uint8", "[qk]_proj=keep", "lm_head=float8_e4m3fn"
    assert through(kind, "int4:32", *(f"--tensor-type={rule}" for rule in rules)) == ""
    tensors = lp.load_checkpoint(tmp_path / "out")
    found = {name.split(".")[-2]: getattr(x, "format", None) for name, x in tensors.items()}
    wanted = {"o_proj": "int8", "q_proj": None, "v_proj": None, "lm_head": "float8_e4m3fn"}
    assert found.items() >= wanted.items()


def formats_in(folder):
    """By the last part of each layer's name."""
    tensors = lp.load_checkpoint(folder).items()
    return {name.split(".")[-2]: getattr(x, "format", None) for name, x in tensors}


@pytest.mark.parametrize(
    ("rule", "wanted"),
    [
        ("v_proj=int8", {"q_proj": "int8", "k_proj": "int8", "o_proj": "int4", "up_proj": "int4"}),
        ("up_proj=keep", {"gate_proj": None, "down_proj": "int4", "q_proj": "int4"}),
    ],
)
def test_a_rule_applies_to_all_layers_that_vllm_fuses(tmp_path, capsys, rule, wanted):
    tiny_llama().save_pretrained(tmp_path / "in")
    assert (
        lowp("quantize", tmp_path / "in", tmp_path / "out", "int4:32", "--tensor-type", rule) == 0
    )
    assert f"{rule} also applies to the layers that vLLM fuses" in capsys.readouterr().err
    assert formats_in(tmp_path / "out").items() >= wanted.items()


@pytest.mark.parametrize(
    ("kind", "rules"),
    [
        ("llama", ["v_proj=int8", "q_proj=keep"]),
        ("mixtral", ["w2=keep"]),
        ("mixtral", [r"experts\.1\.=keep"]),
    ],
)
def test_rules_that_split_a_fused_set_are_refused(through, kind, rules):
    message = through(kind, "int4:32", *(f"--tensor-type={rule}" for rule in rules))
    assert rules[0] in message or rules[-1] in message
    assert "vLLM fuses them" in message


def test_experts_stay_in_floats_together(tmp_path, capsys):
    shapes = {"q_proj": (64, 64), "experts.0.up_proj": (40, 64), "experts.0.down_proj": (64, 40)}
    write_folder(tmp_path, {f"a.{name}.weight": torch.ones(own) for name, own in shapes.items()})
    assert lowp("quantize", tmp_path, tmp_path / "out", "int4:32") == 0
    assert "up_proj.weight stays in floats: vLLM fuses" in capsys.readouterr().err
    assert formats_in(tmp_path / "out") == {"q_proj": "int4", "up_proj": None, "down_proj": None}


@pytest.mark.parametrize(
    ("kind", "rule"),
    [
        ("llama", "down_proj=int8"),
        ("llama", r"layers\.1\.mlp=int8"),
        ("mixtral", "o_proj=int8"),
        ("qwen2_moe", r"shared_expert\.=int8"),
        ("deepseek_v3", "shared_experts|o_proj=int8"),
    ],
)
def test_mixed_formats_load_without_warnings(through, tmp_path, monkeypatch, kind, rule):
    from compressed_tensors.utils import match

    warned = []
    monkeypatch.setattr(match._LOGGER, "warning", warned.append)
    assert through(kind, "int4:32", f"--tensor-type={rule}") == ""
    # The base model has other names for the same layers.
    base = transformers.AutoModel.from_pretrained(tmp_path / "out")
    whole = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    output_of(whole)
    assert_same(output_of(base), output_of(whole.model))
    assert warned == []
    # vLLM looks up the file's names, under a prefix of its own.
    groups = scheme_in(tmp_path / "out")["config_groups"].values()
    for name, q in lp.load_checkpoint(tmp_path / "out").items():
        if isinstance(q, lp.Quantized):
            module = f"language_model.{name.removesuffix('.weight')}"
            (own,) = (g for g in groups if re.match(g["targets"][0].removeprefix("re:"), module))
            assert q.format == f"int{own['weights']['num_bits']}"


def test_a_float_model_beside_the_config_of_an_onnx_export(tmp_path):
    write_folder(tmp_path, {"a.weight": torch.ones(2, 32)})
    (tmp_path / "quantize_config.json").write_text('{"per_channel": true, "reduce_range": true}')
    assert values_of(lp.load_checkpoint(tmp_path)["a.weight"]).eq(1).all()
    assert lowp("quantize", tmp_path, tmp_path / "out", "int8") == 0
    assert lp.load_checkpoint(tmp_path / "out")["a.weight"].format == "int8"


def test_an_embedding_can_be_asked_for(through, tmp_path):
    assert through("llama", "int8", "--tensor-type=embed_tokens=int8") == ""
    assert lp.load_checkpoint(tmp_path / "out")["model.embed_tokens.weight"].format == "int8"


def test_an_unknown_architecture_lists_its_well_known_layers(tmp_path):
    names = "h.0.attn.q_proj.weight", "h.0.mystery.weight"
    remote = {"model_type": "novel", "auto_map": {"AutoModel": "code.Model"}}
    write_folder(tmp_path / "in", {name: torch.ones(4, 32) for name in names}, **remote)
    (tmp_path / "in" / "code.py").write_text("raise SystemExit('remote code ran')")
    assert lowp("quantize", tmp_path / "in", tmp_path / "out", "int8") == 0
    assert scheme_in(tmp_path / "out")["config_groups"]["group_0"]["targets"] == ["h.0.attn.q_proj"]
    assert isinstance(lp.load_checkpoint(tmp_path / "out")[names[1]], lp.Array)


def test_plain_int4_is_as_good_as_llm_compressors(tmp_path):
    w = torch.randn(256, 128, generator=torch.Generator().manual_seed(0))
    assert (
        lowp("quantize", write_folder(tmp_path, {"a.weight": w}), tmp_path / "out", "int4:128") == 0
    )
    arguments = QuantizationArgs(num_bits=4, strategy="channel")
    scales = calculate_qparams(w.amin(1, True), w.amax(1, True), arguments)
    ours, theirs = (
        values_of(lp.load_checkpoint(tmp_path / "out")["a.weight"]),
        fake_quantize(w, *scales, arguments),
    )
    assert (ours - w).square().sum() < (theirs - w).square().sum()


def test_zero_points_span_the_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(values, "CHUNK_ELEMENTS", 256 * 3)
    model = tiny_llama(torch.float32)
    model.save_pretrained(tmp_path / "in")
    assert through_the_command(model, tmp_path / "in", tmp_path / "out", "uint4:32") == ""


def test_a_name_on_the_hub(tmp_path, capsys, monkeypatch):
    def download(name, **_):
        if name != "Some/Model":
            raise OSError("404")
        return write_folder(tmp_path / "cache", {"a.weight": torch.ones(2, 32)})

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert lowp("quantize", "Some/Model", tmp_path / "out", "int8") == 0
    assert lowp("compare", "Some/Model", "--formats", "int8") == 0
    assert "the hub does not give" in refusal(
        capsys, "quantize", "No/Model", tmp_path / "b", "int8"
    )
    assert "no such file or folder" in refusal(
        capsys, "quantize", tmp_path / "x", tmp_path / "b", "int8"
    )
