"""A tiny random model of any architecture in transformers, and the routes that it must survive."""

import contextlib
import copy
import io
import re
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

import lowp_sycl as lp
from lowp_sycl import nn
from lowp_sycl.cli.main import main

_TASKS = [
    "FOR_IMAGE_TEXT_TO_TEXT_",
    "FOR_SEQ_TO_SEQ_CAUSAL_LM_",
    "FOR_CAUSAL_LM_",
    "FOR_MASKED_LM_",
    "",
]
CLASSES = {
    kind: name if isinstance(name, str) else name[0]
    for task in reversed(_TASKS)
    for kind, name in getattr(modeling_auto, f"MODEL_{task}MAPPING_NAMES").items()
}
MOST_WEIGHTS = 30e6
_SIZES = {
    64: """hidden_size d_model n_embd dim embed_dim emb_dim embedding_size projection_dim
        out_hidden_size
        word_embed_proj_dim attention_hidden_size lru_width true_hidden_size hidden_dim
        cross_attention_hidden_size mamba_d_ssm""",
    96: """intermediate_size d_ff n_inner dff ffn_dim encoder_ffn_dim decoder_ffn_dim
        ffn_hidden_size intermediate_size_mlp shared_expert_intermediate_size
        shared_intermediate_size dense_intermediate_size first_dense_intermediate_size dim_ff""",
    32: """moe_intermediate_size expert_ffn_hidden_size head_dim d_kv d_head kv_channels q_lora_rank
        kv_lora_rank v_head_dim qk_head_dim global_head_dim hidden_size_per_layer_input
        linear_key_head_dim linear_value_head_dim index_head_dim o_lora_rank""",
    16: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: """num_attention_heads num_heads n_head n_heads num_key_value_heads num_kv_heads
        encoder_attention_heads decoder_attention_heads num_experts_per_tok moe_k moe_topk
        linear_num_key_heads linear_num_value_heads index_n_heads o_groups""",
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups num_dense_layers",
    200: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = ["num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth"]
_DEPTHS += ["encoder_layers", "decoder_layers", "num_decoder_layers", "num_encoder_layers"]
_NEEDED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")
#: What some architectures need besides.
_OWN = {
    "mamba2": {"num_heads": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"mamba_n_heads": 4, "mamba_d_head": 32},
    "granitemoehybrid": {"mamba_n_heads": 4, "mamba_d_head": 32},
    "falcon_h1": {"mamba_n_heads": 2, "mamba_d_head": 32},
    "hunyuan_v1_moe": {"num_experts": 4},
    "dots1": {"n_shared_experts": 1},
    "kimi_linear": {"num_experts_per_token": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "mistral4": {"head_dim": 32},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
}


class CannotBeSmall(Exception):
    """transformers itself cannot build, run or reload the tiny model."""


def _shrunk(content, layers):
    old_depth = next((content[k] for k in _DEPTHS if isinstance(content.get(k), int)), None)
    small = {}
    for key, value in content.items():
        if key == "per_layer_config" and value:
            value = {k: _shrunk(own, layers) for k, own in value.items() if int(k) < layers}
        elif key in ("out_features", "out_indices", "_out_features", "_out_indices"):
            value = None
        elif isinstance(value, dict):
            value = _shrunk(value, layers)
        elif key in _DEPTHS and isinstance(value, int):
            value = min(value, layers)
        elif key in _SMALL and type(value) is int and value > 0:
            value = _SMALL[key] if value > 1 or _SMALL[key] > 4 else value
        elif value is None and key in _NEEDED:
            value = _SMALL[key]
        elif isinstance(key, str) and key.endswith(("token_id", "token_index")) and value:
            value = 190 + len(key) % 10
        elif isinstance(value, list) and len(value) == old_depth:
            kinds = list(dict.fromkeys(map(repr, value)))
            firsts = [next(x for x in value if repr(x) == kind) for kind in kinds]
            value = (firsts * layers)[: min(old_depth, layers)]
        small[key] = value
    if small.get("qk_rope_head_dim") and "head_dim" in small:
        small["head_dim"] = small["qk_rope_head_dim"]
    is_multimodal = re.search("qwen.*(vl|omni)|qwen3_5|glm4v|glm_ocr", str(small.get("model_type")))
    if is_multimodal and isinstance(rope := small.get("rope_parameters"), dict):
        rope |= {"mrope_section": [4, 6, 6], "partial_rotary_factor": 1.0}
        small["partial_rotary_factor"] = 1.0
    return small | _OWN.get(content.get("model_type"), {})


def inputs_for(model):
    random, config = torch.Generator().manual_seed(0), model.config
    name = model.main_input_name
    if name == "pixel_values":
        side = getattr(getattr(config, "vision_config", config), "image_size", 64)
        side = side if isinstance(side, int) else side[0]
        given = torch.randn(1, getattr(config, "num_channels", 3), side, side, generator=random)
    elif name == "input_values":
        given = torch.randn(1, 4000, generator=random)
    elif name == "input_features":
        shape = 1, config.num_mel_bins, 2 * config.max_source_positions
        given = torch.randn(shape, generator=random)
    else:
        given = torch.randint(3, 100, (1, 8), generator=random)
    found = {name: given.to(model.dtype) if given.is_floating_point() else given}
    if model.can_generate():
        found["use_cache"] = False
    if getattr(config, "is_encoder_decoder", False):
        found["decoder_input_ids"] = torch.randint(3, 100, (1, 8), generator=random)
    return found


def output_of(model):
    torch.manual_seed(0)
    with torch.no_grad():
        outputs = model(**inputs_for(model)).values()
        return next(x for x in outputs if isinstance(x, torch.Tensor) and x.ndim).float()


def _loaded(model_class, folder, **options):
    model, report = model_class.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def tiny_model(kind, folder, layers=2):
    """It is saved in `folder` too."""
    try:
        model_class = getattr(transformers, CLASSES[kind])
        config_class = transformers.CONFIG_MAPPING[kind]
        content = config_class().to_dict()
        if re.search(r"timm_|backbone': (True|')", str(content)):
            raise ValueError("it would fetch a backbone")
        content = _shrunk(content, layers)
        with torch.device("meta"):
            size = model_class(config_class.from_dict(copy.deepcopy(content))).num_parameters()
        if size > MOST_WEIGHTS:
            raise ValueError(f"it has {size:,} weights")
        torch.manual_seed(0)
        model = model_class(config_class.from_dict(content)).eval()
        with torch.no_grad():
            # Large enough that a wrong layer shows in the output.
            for weight in model.parameters():
                if weight.ndim > 1 and weight.is_floating_point():
                    weight.normal_(std=0.08)
        model.save_pretrained(folder)
        again = _loaded(model_class, folder)
        assert_same(output_of(again), output_of(model))
    except Exception as error:
        raise CannotBeSmall(f"{type(error).__name__}: {error}"[:200]) from error
    return again


def assert_same(actual, expected, nmse=1e-6):
    finite = expected.isfinite() & (expected.abs() < 1e30)
    found = (actual - expected)[finite].square().sum() / expected[finite].square().sum()
    assert found <= nmse, f"NMSE {found:.3g}"


def _floats_of(folder, original, model_class, dtype):
    """The model that transformers makes of our decoding of a checkpoint."""
    state = {
        name: torch.from_numpy(lp.asnumpy(lp.dequantize(x) if isinstance(x, lp.Quantized) else x))
        for name, x in lp.load_checkpoint(folder).items()
    }
    for name in [name for name in state if "llama4" in original.config.model_type]:
        if name.endswith(".experts.0.up_proj.weight"):
            stem, count = name.removesuffix(".0.up_proj.weight"), 4
            gate, up, down = (
                torch.stack([state.pop(f"{stem}.{k}.{part}_proj.weight").T for k in range(count)])
                for part in ("gate", "up", "down")
            )
            state |= {f"{stem}.gate_up_proj": torch.cat([gate, up], 2), f"{stem}.down_proj": down}
    return _loaded(model_class, None, config=original.config, state_dict=state, dtype=dtype)


def through_the_command(original, source, output, *arguments):
    """Returns the command's refusal, or "" after checking what it wrote."""
    errors, model_class = io.StringIO(), type(original)
    with contextlib.redirect_stderr(errors):
        status = main(["quantize", str(source), str(output), *arguments])
    if status:
        assert not output.exists()
        return errors.getvalue()
    theirs = _loaded(model_class, output)
    expected = output_of(_floats_of(output, original, model_class, theirs.dtype))
    nmse = 1e-6 if theirs.dtype == torch.float32 else 3e-3
    assert_same(output_of(theirs), expected, nmse)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", r"(?s)from_pretrained.*not in the model")
        assert_same(output_of(nn.from_pretrained(output)), expected, nmse)
    return ""


def quantized_names(model):
    return [name for name, x in model.named_parameters() if isinstance(x, nn.QuantizedWeight)]


def assert_same_weights(actual, expected):
    """Bit for bit, with their formats, types and ties."""

    def described(model):
        names = {id(x): name for name, x in model.named_parameters()}
        every = model.named_parameters(remove_duplicate=False)
        return {name: (names[id(x)], x.dtype, getattr(x, "format", None)) for name, x in every}

    assert described(actual) == described(expected)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def through_a_folder(model, folder, nmse=1e-6):
    """Returns what nn.save_pretrained does, after checking all who can load the folder."""
    saved, expected = nn.save_pretrained(model, folder), output_of(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "from_pretrained")
        again = nn.from_pretrained(folder)
    assert_same_weights(again, model)
    assert torch.equal(output_of(again), expected)
    if saved.layout == "compressed-tensors":
        assert_same(output_of(_loaded(type(model), folder)), expected, nmse)
    return saved


def while_loading(original, source, format, **options):
    """Returns the model that LowpConfig gives, after comparing it with quantize_model's."""
    config = nn.LowpConfig(format, **options)
    model = _loaded(type(original), source, dtype=original.dtype, quantization_config=config)
    assert_same_weights(model, nn.quantize_model(copy.deepcopy(original), format, **options))
    return model


def through_pytorch(original, folder, format):
    """Returns the quantized model, after checking it, and what comes back of it from the disk."""
    model, twin = nn.quantize_model(copy.deepcopy(original), format), copy.deepcopy(original)
    for name in quantized_names(model):
        twin.get_parameter(name).data = lp.dequantize(model.get_parameter(name)).contiguous()
    found = output_of(model)
    assert_same(found, output_of(twin))
    # compressed-tensors decodes fp4 to bfloat16, whose rounding has an NMSE of up to 2^-18 a layer.
    through_a_folder(model, folder, 1e-4 if format == "nvfp4" else 1e-6)
    assert torch.equal(output_of(nn.load_weights(twin, model.state_dict())), found)
    return model
