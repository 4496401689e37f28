"""The architectures whose logits have been checked against llama.cpp's, and the config of each.

A family reads every key that it can honour. A key that it leaves unread is refused.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from lowp_sycl.hf.gguf.settings import FULL, LAYER_EPS, RMS_EPS, SLIDING, Config, Settings

_ATTENTION_BIAS = r"attn_(q|k|v|qkv|output)\.bias"


def _biases(s: Settings) -> Config:
    return {
        "attention_bias": s.has(_ATTENTION_BIAS),
        "mlp_bias": s.has(r"ffn_(gate|up|down)\.bias"),
    }


def _llama(s: Settings) -> Config:
    config = s.decoder()
    if 0 < s.get("attention.sliding_window", int, 0) < s.context:
        raise s.refusal("attention.sliding_window")
    if s.get("expert_count", int, 0):
        return config | _mixtral(s, config) | {"model_type": "mixtral"}
    if s.width % config["num_attention_heads"]:
        # transformers' Llama refuses such a width, and its Mistral is the same model.
        return config | {"model_type": "mistral", "sliding_window": None}
    return config | _biases(s)


def _mixtral(s: Settings, config: Config) -> Config:
    """The experts of a family that has no other feed-forward layers."""
    experts = s.experts(config["intermediate_size"])
    experts["num_local_experts"] = experts.pop("num_experts")
    return {"intermediate_size": experts.pop("moe_intermediate_size"), **experts}


def _mistral3(s: Settings) -> Config:
    config, beta = s.decoder(), s.get("attention.temperature_scale", float, 0.0)
    rope = config["rope_parameters"]
    s.expect("rope.scaling.yarn_log_multiplier", 0, 1)
    if s.get("rope.scaling.yarn_log_multiplier", float, 0) and rope["rope_type"] == "yarn":
        rope["attention_factor"] = s.get("rope.scaling.attn_factor", float, 1.0)
    original = s.positive("rope.scaling.original_context_length", s.context)
    rope |= {"llama_4_scaling_beta": beta, "original_max_position_embeddings": original}
    return config


def _granite(s: Settings) -> Config:
    s.expect("rope.scaling.finetuned", True)
    # The dense Granite 4 has the keys of its hybrid siblings, and none of their tensors.
    s.unread -= {key for key in s.unread if ".ssm." in key or ".expert_shared_" in key}
    config = s.decoder() | _biases(s)
    return config | {
        "logits_scaling": s.positive("logit_scale", kind=float),
        "embedding_multiplier": s.get("embedding_scale", float, 0) or 1.0,
        "residual_multiplier": s.get("residual_scale", float, 0) or 1.0,
        "attention_multiplier": s.get("attention.scale", float, 0) or config["head_dim"] ** -0.5,
    }


def _qwen3(s: Settings) -> Config:
    return s.decoder() | {"attention_bias": s.has(_ATTENTION_BIAS)}


def _qwen3moe(s: Settings) -> Config:
    size = s.positive("feed_forward_length") // s.positive("expert_used_count")
    return _qwen3(s) | s.experts(size) | {"norm_topk_prob": True}


def _qwen2moe(s: Settings) -> Config:
    size = s.positive("feed_forward_length")
    shared = {
        "shared_expert_intermediate_size": s.positive("expert_shared_feed_forward_length", size)
    }
    return s.decoder() | s.experts(size // s.positive("expert_used_count")) | shared


def _gemma_scale(s: Settings, layers_of_27b: int) -> Config:
    """No key says that the 27B models scale their queries otherwise. llama.cpp counts layers."""
    is_27b, heads = s.layers == layers_of_27b, s.positive("attention.head_count")
    return {"query_pre_attn_scalar": s.width // heads if is_27b else s.head_size()}


def _gemma2(s: Settings) -> Config:
    caps = {
        key: s.positive(key, default, float)
        for key, default in (("attn_logit_softcapping", 50.0), ("final_logit_softcapping", 30.0))
    }
    return s.decoder() | s.window(2, 4096) | _gemma_scale(s, 46) | caps


def _two_ropes(s: Settings, full: Config) -> Config:
    """What Gemma 3 and 4 share. Their sliding layers have a base of their own, and no scaling."""
    s.expect("rope.scaling.attn_factor", 1)
    sliding = {"rope_type": "default", "rope_theta": s.positive("rope.freq_base_swa", 1e4, float)}
    return s.window(6, 0) | {
        "rope_parameters": {FULL: full, SLIDING: sliding},
        "final_logit_softcapping": s.get("final_logit_softcapping", float, 0) or None,
    }


def _gemma3(s: Settings) -> Config:
    config = s.decoder()
    # Early converters wrote this key, which Gemma 3 does not use.
    s.ignore("attn_logit_softcapping")
    return config | _two_ropes(s, config["rope_parameters"]) | _gemma_scale(s, 62)


def _gemma4(s: Settings) -> Config:
    size, sliding_size = s.head_size(), s.head_size("_swa")
    s.expect("rope.dimension_count", size)
    s.expect("rope.dimension_count_swa", sliding_size)
    # The full layers rotate their first pairs. A huge divisor stops each of the others.
    factors = s.factors("rope_freqs", size // 2) or []
    rotated = factors.count(1)
    if not factors or min(factors[rotated:], default=1e30) < 1e20:
        raise s.error("the tensor rope_freqs.weight must hold ones, and then huge numbers")
    rope = {"rope_type": "proportional", "partial_rotary_factor": 2 * rotated / size}
    config = _two_ropes(s, rope | {"rope_theta": s.positive("rope.freq_base", 1e4, float)})
    if config["layer_types"][-1] != FULL:
        raise s.refusal("attention.sliding_window_pattern")
    shared = s.get("attention.shared_kv_layers", int, 0)
    # The layers that read another's keys and values may still have weights for their own.
    spare = re.compile(r"blk\.(\d+)\.attn_(k|v|k_norm)\.weight")
    s.weights -= {
        m[0] for m in map(spare.fullmatch, s.weights) if m and int(m[1]) >= s.layers - shared
    }
    heads, widths = s.each("attention.head_count_kv", int), s.each("feed_forward_length", int)
    first_full = config["layer_types"].index(FULL)
    if s.has(r"ffn_gate_inp\.weight"):
        experts = s.experts()
        config |= {"enable_moe_block": True, "top_k_experts": experts.pop("num_experts_per_tok")}
        config |= experts
    return config | {
        "num_attention_heads": s.positive("attention.head_count"),
        "num_key_value_heads": heads[0],
        "num_global_key_value_heads": heads[-1],
        "head_dim": sliding_size,
        "global_head_dim": size,
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in s.weights,
        "num_kv_shared_layers": shared,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": s.get("embedding_length_per_layer_input", int),
        "vocab_size_per_layer_input": s.vocabulary,
        "rms_norm_eps": s.get(RMS_EPS, float),
    }


def _phi3(s: Settings) -> Config:
    # llama.cpp runs Phi-3 without its window.
    s.ignore("attention.sliding_window")
    original = s.positive("rope.scaling.original_context_length", s.context)
    return s.decoder(partial=True, longrope=True) | {"original_max_position_embeddings": original}


def _gpt_oss(s: Settings) -> Config:
    config = s.decoder()
    return config | _mixtral(s, config) | s.window(2)


def _minimax_m2(s: Settings) -> Config:
    # 2 is the sigmoid, and llama.cpp has no default.
    if s.get("expert_gating_func", int) != 2:
        raise s.refusal("expert_gating_func")
    config = s.decoder(partial=True)
    return config | _mixtral(s, config)


def _stablelm(s: Settings) -> Config:
    return s.decoder("layer_norm_eps", LAYER_EPS, partial=True) | {
        "use_qkv_bias": s.has(_ATTENTION_BIAS),
        "use_parallel_residual": not s.has(r"ffn_norm\.weight"),
    }


def _nemotron(s: Settings) -> Config:
    return s.decoder("norm_eps", LAYER_EPS, partial=True) | _biases(s)


def _starcoder2(s: Settings) -> Config:
    return s.decoder("norm_epsilon", LAYER_EPS)


def _lfm2(s: Settings) -> Config:
    heads = s.each("attention.head_count_kv", int)
    s.expect("attention.sliding_window", 0)
    if len(heads) != s.layers:
        raise s.refusal("attention.head_count_kv", "but it must list every layer")
    return {
        "num_attention_heads": s.positive("attention.head_count"),
        "num_key_value_heads": max(heads),
        "layer_types": [FULL if count else "conv" for count in heads],
        "intermediate_size": s.positive("feed_forward_length"),
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": s.positive("shortconv.l_cache"),
        "norm_eps": s.get(RMS_EPS, float),
        "rope_parameters": s.rope(s.head_size(is_free=False)),
    }


def _bloom(s: Settings) -> Config:
    s.head_size(is_free=False)
    s.expect("attention.head_count_kv", heads := s.positive("attention.head_count"))
    s.ignore("feed_forward_length")
    return {"num_attention_heads": heads, "layer_norm_epsilon": s.get(LAYER_EPS, float)}


def _gpt2(s: Settings) -> Config:
    return _bloom(s) | {"n_inner": s.positive("feed_forward_length")}


def _falcon(s: Settings) -> Config:
    heads, norms = s.heads(), 1 + s.has(r"attn_norm_2\.weight")
    return {
        "num_attention_heads": heads["num_attention_heads"],
        "num_kv_heads": heads["num_key_value_heads"],
        "new_decoder_architecture": heads["num_key_value_heads"] > 1 or norms > 1,
        "num_ln_in_parallel_attn": norms,
        "ffn_hidden_size": s.positive("feed_forward_length"),
        "layer_norm_epsilon": s.get(LAYER_EPS, float),
        "rope_parameters": s.rope(s.head_size(is_free=False)),
    }


def _mamba(s: Settings) -> Config:
    s.ignore("feed_forward_length", "attention.head_count")
    s.expect("ssm.inner_size", 2 * s.width)
    names = "conv_kernel", "state_size", "time_step_rank"
    kind = "falcon_mamba" if s.get("ssm.dt_b_c_rms", bool, False) else "mamba"
    eps = s.get(RMS_EPS, float)
    config = {"model_type": kind, "layer_norm_epsilon": eps, "mixer_rms_eps": eps}
    return config | {name: s.positive(f"ssm.{name}") for name in names}


class Family(NamedTuple):
    #: transformers' name, unless `config` gives another.
    model_type: str
    config: Callable[[Settings], Config] = Settings.decoder
    #: What llama.cpp's converter did to the tensors; weights.py undoes each.
    #: The rows of q and k that rotate together are neighbours.
    pairs_rows: bool = False
    #: The fused q, k and v each have their rows together, where the original alternates by head.
    sorts_qkv: bool = False
    #: The norms' weights include the 1 that the model adds.
    offsets_norms: bool = False


#: By general.architecture.
FAMILIES = {
    "bloom": Family("bloom", _bloom, sorts_qkv=True),
    "falcon": Family("falcon", _falcon, sorts_qkv=True),
    "gemma": Family("gemma", offsets_norms=True),
    "gemma2": Family("gemma2", _gemma2, offsets_norms=True),
    "gemma3": Family("gemma3_text", _gemma3, offsets_norms=True),
    "gemma4": Family("gemma4_text", _gemma4),
    "gpt-oss": Family("gpt_oss", _gpt_oss),
    "gpt2": Family("gpt2", _gpt2),
    "granite": Family("granite", _granite, pairs_rows=True),
    "lfm2": Family("lfm2", _lfm2),
    "llama": Family("llama", _llama, pairs_rows=True),
    "mamba": Family("mamba", _mamba),
    "minimax-m2": Family("minimax_m2", _minimax_m2),
    "mistral3": Family("ministral3", _mistral3, pairs_rows=True),
    "nemotron": Family("nemotron", _nemotron, offsets_norms=True),
    "olmo2": Family("olmo2"),
    "phi3": Family("phi3", _phi3),
    "qwen2": Family("qwen2"),
    "qwen2moe": Family("qwen2_moe", _qwen2moe),
    "qwen3": Family("qwen3", _qwen3),
    "qwen3moe": Family("qwen3_moe", _qwen3moe),
    "smollm3": Family("smollm3", pairs_rows=True),
    "stablelm": Family("stablelm", _stablelm),
    "starcoder2": Family("starcoder2", _starcoder2),
}
