"""GPTQ, AWQ and auto-round."""

import json
import subprocess
import sys

import pytest
import torch
from architectures import assert_same
from checkpoints import save_with_tokenizer, tiny_llama, values_of, write_folder
from gptq_layouts import gptq_folder, packed_layer

import lowp_sycl as lp
from lowp_sycl import nn


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_read(folder, config, layers):
    """`layers` maps modules to their tensors and weights."""
    tensors = {name: x for own, _ in layers.values() for name, x in own.items()}
    model = lp.load_checkpoint(write_folder(folder, tensors, config))
    assert set(model) == {f"{module}.weight" for module in layers}
    for module, (_, weight) in layers.items():
        assert torch.equal(values_of(model[f"{module}.weight"]), weight)


@pytest.mark.parametrize("storage", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(("group", "shuffled"), [(32, False), (32, True), (64, True), (-1, False)])
def test_gptq(tmp_path, storage, bits, group, shuffled):
    weight = gptq_folder(tmp_path, bits, group, shuffled, storage)
    (q,) = lp.load_checkpoint(tmp_path).values()
    assert (q.order is not None) == shuffled
    assert torch.equal(values_of(q), weight)


@pytest.mark.parametrize("release", ["1.7.4", "6.0.3", "7.0.0"])
def test_three_bits_of_each_gptqmodel(tmp_path, release):
    is_early = release != "7.0.0"
    tensors, weight = packed_layer("a", "gptq_v2" if is_early else "gptq", bits=3)
    if is_early:
        offsets = [int(digits * 11, 2) >> 1 for digits in ("001", "100", "010")]
        tensors["a.qzeros"] = (tensors["a.qzeros"] - torch.tensor(offsets)).int()
    config = {"quant_method": "gptq", "bits": 3, "group_size": 32, "sym": False}
    config["meta"] = {"quantizer": [f"gptqmodel:{release}"]}
    assert_read(tmp_path, config, {"a": (tensors, weight)})


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("stored", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("named", ["gptq", "gptq_v2"])
def test_a_symmetric_zero_point_is_the_middle_code(tmp_path, bits, stored, named):
    config = {"quant_method": "gptq", "bits": bits, "group_size": 32, "sym": True, "format": named}
    assert_read(tmp_path, config, {"a": packed_layer("a", stored, bits, symmetric=True)})


def test_gptq_with_a_scheme_for_each_layer(tmp_path):
    """Groups of 64 do not divide the rows, so their count does not tell their size."""
    dynamic = {"+:.*b": {"bits": 8, "group_size": 64}, "-:c": {}}
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "dynamic": dynamic}
    layers = {"a": packed_layer("a", "gptq"), "b": packed_layer("b", "gptq", 8, 64)}
    assert_read(tmp_path, config, layers | {"d": packed_layer("d", "gptq", 2, 16, shuffled=True)})
    dynamic["+:e"] = {"bits": 8, "group_size": 48}
    with pytest.raises(lp.LowpValueError, match="shapes of 'b' do not tell apart"):
        assert_read(tmp_path, config, layers)


def test_awq(tmp_path):
    config = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
    assert_read(tmp_path, config, {"a": packed_layer("a", "awq")})


def test_desc_act_needs_the_order(tmp_path):
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
    layers = {"a": packed_layer("a", "gptq")}
    with pytest.raises(lp.LowpValueError, match=r"'a\.g_idx' is missing"):
        assert_read(tmp_path, config, layers)
    assert_read(tmp_path, config | {"static_groups": True}, layers)
    assert_read(tmp_path, config | {"group_size": -1}, {"a": packed_layer("a", "gptq", group=-1)})
    assert_read(tmp_path, config | {"quant_method": "awq"}, {"a": packed_layer("a", "awq")})


def test_two_files_that_name_different_layouts(tmp_path):
    gptq_folder(tmp_path)
    (tmp_path / "quantize_config.json").write_text(json.dumps({"checkpoint_format": "gptq_v2"}))
    with pytest.raises(lp.LowpValueError, match=r"quantize_config\.json, names several layouts"):
        lp.load_checkpoint(tmp_path)


def test_gptqs_own_file_counts_beside_config_json(tmp_path):
    (tmp_path / "quantize_config.json").write_text(json.dumps({"checkpoint_format": "gptq_v2"}))
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    assert_read(tmp_path, config, {"a": packed_layer("a", "gptq_v2")})
    (tmp_path / "quantize_config.json").write_text(json.dumps({"rotation": "hadamard"}))
    with pytest.raises(lp.LowpValueError, match="rotation"):
        lp.load_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("names", "storage"),
    [
        ({"packing_format": "auto_round:auto_gptq"}, "gptq"),
        ({"packing_format": "auto_round"}, "gptq_v2"),
        ({"packing_format": "auto_round:gptqmodel"}, "gptq_v2"),
        ({"packing_format": "auto_round:auto_awq"}, "awq"),
        ({"quant_method": "intel/auto-round", "backend": "auto_round:gptq:exllamav2"}, "gptq"),
        ({"quant_method": "intel/auto-round", "backend": "auto_round:exllamav2"}, "gptq_v2"),
    ],
)
def test_auto_round(tmp_path, names, storage):
    bits = 4 if storage == "awq" else 8
    extra = {"b": {"bits": bits, "group_size": 64, "super_bits": None}, ".*c.*": {"group_size": -1}}
    extra["head"] = {"bits": 16, "data_type": "float"}
    config = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": False, **names}
    sizes = {"a": (4, 32), "b": (bits, 64), "c": (4, -1)}
    layers = {module: packed_layer(module, storage, *own) for module, own in sizes.items()}
    assert_read(tmp_path, config | {"extra_config": extra}, layers)


def test_auto_rounds_floats(tmp_path):
    codes, exponents = torch.randn(3, 64).to(torch.float8_e4m3fn), torch.randint(120, 130, (3, 2))
    weight = codes.float() * torch.exp2(exponents - 127.0).repeat_interleave(32, 1)
    layers = {"a": ({"a.weight": codes, "a.weight_scale": exponents.byte()}, weight)}
    # The byte 0x32 holds 1 and 1.5.
    nvfp4 = {"packed": torch.full((3, 8), 0x32).byte(), "global_scale": torch.tensor([4.0])}
    nvfp4["scale"] = torch.full((3, 1), 2.0).to(torch.float8_e4m3fn)
    tensors = {f"b.weight_{name}": x for name, x in nvfp4.items()}
    layers["b"] = tensors, torch.tensor([0.5, 0.75]).repeat(3, 8)
    config = {"quant_method": "auto-round", "bits": 8, "group_size": 32, "data_type": "mx_fp"}
    extra = {".*b.*": {"bits": 4, "group_size": 16, "data_type": "nv_fp"}}
    packing = {"packing_format": "auto_round:llm_compressor", "extra_config": extra}
    assert_read(tmp_path, config | packing, layers)
    layer = {"a.weight": codes, "a.weight_scale": torch.tensor([0.5])}, codes.float() / 2
    assert_read(
        tmp_path, config | {"data_type": "fp", "group_size": 0, "fmt": "e4m3"}, {"a": layer}
    )


# Importing auto-round patches transformers, so it runs in a process of its own.
_AUTO_ROUND = """
import sys, torch, transformers
from pathlib import Path
from auto_round import AutoRound

folder = Path(sys.argv[1])
own = {"model.layers.0.mlp.down_proj": {"bits": 8, "group_size": 64}, "o_proj": {"bits": 2}}
own["up_proj"] = {"bits": 16}
cases = {"mixed": {"layer_config": own}, "asym": {"bits": 3, "sym": False}}
cases["model_free"] = {}
for name, options in cases.items():
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "in")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "in")
    # Given a path, it rounds the files without building the model.
    model = str(folder / "in") if name == "model_free" else model
    options["enable_torch_compile"] = False
    job = AutoRound(
        model, tokenizer, group_size=32, iters=0, disable_opt_rtn=True, device_map="cpu", **options
    )
    job.quantize_and_save(str(folder / name), format="auto_round")
    output = next((folder / name).rglob("config.json")).parent
    model = transformers.AutoModelForCausalLM.from_pretrained(output, device_map="cpu")
    layers = {k: layer for k, layer in model.named_modules() if hasattr(layer, "qweight")}
    with torch.no_grad():
        weights = {k: layer(torch.eye(layer.infeatures)).T for k, layer in layers.items()}
        torch.save((weights, model(torch.arange(40)[None]).logits), output / "theirs.pt")
"""


@pytest.mark.slow
def test_what_auto_round_writes(tmp_path):
    save_with_tokenizer(tiny_llama(torch.float32), tmp_path / "in")
    subprocess.run([sys.executable, "-c", _AUTO_ROUND, tmp_path], check=True, cwd=tmp_path)
    for name, count in ("mixed", 6), ("asym", 7), ("model_free", 7):
        (path,) = (tmp_path / name).rglob("theirs.pt")
        (weights, logits), ours = torch.load(path), lp.load_checkpoint(path.parent)
        assert len(weights) == count
        # auto-round computes in float16.
        for module, weight in weights.items():
            assert_same(values_of(ours[f"{module}.weight"]), weight.float(), nmse=2e-7)
        found = nn.from_pretrained(path.parent)(torch.arange(40)[None]).logits
        assert_same(found.detach(), logits.float(), nmse=1e-5)
