"""A setting or a tensor that might change a weight, and that we do not know, is refused by name."""

import json

import pytest
import torch
import transformers
from checkpoints import write_folder
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from gptq_layouts import packed_layer

import lowp_sycl as lp

_CODES = torch.ones(2, 32).to(torch.float8_e4m3fn)
_FP8 = {"a.weight": _CODES, "a.weight_scale": torch.ones(1)}
_GROUP = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float"}}
_GPTQ = packed_layer("a", "gptq", group=128)[0]
#: For each quant_method: tensors, and the least that its config needs.
MODELS = {
    "gptq": (_GPTQ, {}),
    "awq": (packed_layer("a", "awq", group=128)[0], {}),
    "auto-round": (_GPTQ, {}),
    "fp8": (_FP8, {}),
    "mxfp8": ({"a.weight": _CODES, "a.weight_scale_inv": torch.ones(2, 1).byte()}, {}),
    "mxfp4": (
        {
            "up_proj_blocks": torch.ones(1, 2, 1, 16).byte(),
            "up_proj_scales": torch.ones(1, 2, 1).byte(),
        },
        {},
    ),
    "modelopt": (_FP8, {"quant_algo": "FP8"}),
    "compressed-tensors": (_FP8, {"config_groups": {"g": _GROUP}}),
}


def load(folder, method, config, more_tensors=None):
    tensors, least = MODELS[method]
    config = {"quant_method": method, **least, **config}
    return lp.load_checkpoint(write_folder(folder, tensors | (more_tensors or {}), config))


@pytest.mark.parametrize("method", MODELS)
def test_an_unknown_key(tmp_path, method):
    assert len(load(tmp_path, method, {"rotation": None, "smoothed": False, "hooks": []})) == 1
    for value in "hadamard", True, 0, {"size": 32}:
        with pytest.raises(lp.LowpValueError, match=r"the setting 'rotation'.*delete it"):
            load(tmp_path, method, {"rotation": value})


def _group(**changes):
    return {"config_groups": {"g": _GROUP | changes}}


@pytest.mark.parametrize(
    ("method", "config", "named"),
    [
        ("gptq", {"dynamic": {"+:a": {"adapter": "eora"}}}, r"dynamic\.\+:a\.adapter"),
        ("gptq", {"dynamic": {"+:a": {"bits": 5}}}, "5 bits"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype int16"),
        ("gptq", {"format": "gptq_v2", "checkpoint_format": "gptq"}, "several layouts"),
        ("awq", {"version": "gemm", "format": "gemv"}, "several layouts"),
        ("awq", {"checkpoint_format": "gemv"}, "layout gemv"),
        ("awq", {"backend": "llm-awq"}, "layout llm-awq"),
        ("auto-round", {"extra_config": {"a": {"super_bits": 6}}}, "extra_config.a.super_bits"),
        ("auto-round", {"extra_config": {"a": {"data_type": "mx_int"}}}, "data_type mx_int"),
        ("auto-round", {"packing_format": "auto_round:mlx"}, "packing_format auto_round:mlx"),
        ("modelopt", {"quantization": {"quant_algo": "FP8", "lora_rank": 8}}, "lora_rank"),
        ("compressed-tensors", _group(shift=1), "config_groups.g.shift"),
        ("compressed-tensors", _group(weights={"shift": 1}), "config_groups.g.weights.shift"),
        ("compressed-tensors", _group(input_activations={"shift": 1}), "input_activations.shift"),
        ("compressed-tensors", {"moe_sparsity_config": {"method": "prune"}}, "moe_sparsity"),
    ],
)
def test_an_unknown_setting_further_in(tmp_path, method, config, named):
    with pytest.raises(lp.LowpValueError, match=named):
        load(tmp_path, method, config)


def test_comfyuis_settings_for_a_layer(tmp_path):
    def with_settings(**settings):
        text = json.dumps({"format": "float8_e4m3fn", **settings}).encode()
        tensors = _FP8 | {"a.comfy_quant": torch.tensor(list(text)).byte()}
        return lp.load_checkpoint(write_folder(tmp_path, tensors))

    assert list(with_settings(full_precision_matrix_mult=True)) == ["a.weight"]
    with pytest.raises(lp.LowpValueError, match=r"a\.comfy_quant\.convrot"):
        with_settings(convrot=True)


def _compressed_tensors():
    scheme = preset_name_to_scheme("FP8", ["Linear"])
    config = QuantizationConfig(config_groups={"g": scheme}, kv_cache_scheme=scheme.weights)
    return json.loads(config.model_dump_json()) | {"version": "0.21.0", "transform_config": {}}


@pytest.mark.parametrize(
    "config",
    [
        transformers.GPTQConfig(4, dataset="c4", model_seqlen=9, meta={"any": 1}).to_dict(),
        transformers.AwqConfig(modules_to_not_convert=["head"]).to_dict(),
        transformers.AutoRoundConfig(sym=True).to_dict(),
        transformers.FineGrainedFP8Config(weight_block_size=None, dequantize=True).to_dict(),
        transformers.Mxfp4Config(modules_to_not_convert=["head"]).to_dict(),
        _compressed_tensors(),
        # AutoGPTQ, and transformers 4.
        {"quant_method": "gptq", "model_file_base_name": "model", "model_name_or_path": "m"}
        | {"use_exllama": True, "exllama_config": {"version": 1}, "use_cuda_fp16": True},
        {"quant_method": "awq", "w_bit": 4, "q_group_size": 128, "zero_point": True},
        # GPTQModel.
        {"quant_method": "gptq", "format": "gptq", "checkpoint_format": "gptq"},
        {"quant_method": "awq", "version": "GEMM", "format": "gemm", "checkpoint_format": "gptq"},
        # auto-round's export to GPTQ.
        {"quant_method": "gptq", "autoround_version": "0.4.3", "iters": 1000, "lr": 0.001}
        | {"provider": "auto-round", "data_type": "int", "enable_minmax_tuning": True},
        # Its export without a model in memory, and that on Gaudi 2.
        {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "iters": 0}
        | {"model_free": True, "autoround_version": "0.16.1"},
        _compressed_tensors() | {"provider": "auto-round", "fp8_dtype_flavor": "float8_e4m3fnuz"},
    ],
    ids=lambda config: str(config["quant_method"]),
)
def test_what_the_libraries_write_is_taken(tmp_path, config):
    config = json.loads(json.dumps(config))
    (q,) = load(tmp_path, config["quant_method"], config).values()
    assert isinstance(q, lp.Quantized)


@pytest.mark.parametrize("method", MODELS)
def test_an_unknown_tensor_beside_a_weight(tmp_path, method):
    stem, one = "up_proj_" if method == "mxfp4" else "a.", torch.ones(2)
    assert len(load(tmp_path, method, {}, {f"{stem}bias": one, "a_norm.weight": 2 * one})) == 3
    for name in f"{stem}smooth", f"{stem}hadamard.weight":
        with pytest.raises(lp.LowpValueError, match=f"'{name}' beside"):
            load(tmp_path, method, {}, {name: one})


@pytest.mark.parametrize("name", ["mlp.act.scales", "mlp.gelu_impl.scales"])
def test_awqs_scales_of_an_activation(tmp_path, name):
    with pytest.raises(lp.LowpValueError, match=f"AutoAWQ's scaled activations .*{name}"):
        load(tmp_path, "awq", {}, {name: torch.ones(2)})
