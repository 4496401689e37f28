"""The keys that each quantizer writes into its config. Any other is refused, since it might change
what the stored tensors mean, as GPTQModel's `rotation` does.

A table maps each key to the table of the JSON object that it holds, or to None if its value needs
no check here: a reader checks it, or it only records how the model was made or is to be run.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

Table: TypeAlias = "dict[str, Table | None]"
#: In a table, this stands for every name, such as those of layers.
_EACH = "*"


def _table(words: str, **nested: Table) -> Table:
    return {**dict.fromkeys(words.split()), **nested}


#: Which layers are quantized, which the tensors tell too, and what transformers adds to any config.
_COMMON = """
    quant_method modules_to_not_convert modules_to_convert ignored_layers ignore dequantize
    transformers_version
"""
#: auto-round also exports to GPTQ, AWQ and fp8, and writes these keys there too.
_AUTO_ROUND_LAYER = """
    bits group_size sym data_type act_bits act_group_size act_sym act_data_type act_dynamic
"""
_AUTO_ROUND = f"""
    {_AUTO_ROUND_LAYER} autoround_version provider amp batch_size train_bs dataset iters lr
    minmax_lr nsamples n_samples seqlen gradient_accumulate_steps low_gpu_mem_usage scale_dtype
    enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input use_quant_input
    block_name_to_quantize to_quant_block_names quant_block_list static_kv_dtype
    static_kv_granularity static_attention_dtype static_attention_granularity model_free
    supported_types
"""
_EXTRA_CONFIG: Table = {_EACH: _table(_AUTO_ROUND_LAYER)}
#: How GPTQ searched for the codes. GPTQModel can set these for each layer.
_GPTQ_SEARCH = """
    desc_act static_groups true_sequential damp_percent damp_auto_increment mse act_group_aware
    group_aware_reordering hyb_act v2 v2_alpha v2_memory_device gptaq gptaq_alpha
    gptaq_memory_device foem hessian fallback failsafe smooth smoother
"""

#: Of AutoGPTQ, GPTQModel, AutoAWQ, optimum, transformers and auto-round.
GPTQ = _table(
    f"""{_COMMON} {_AUTO_ROUND} {_GPTQ_SEARCH}
    w_bit wbits q_group_size zero_point method version format checkpoint_format is_marlin_format
    pack_dtype pack_impl backend meta lm_head model_name_or_path model_file_base_name tokenizer
    pad_token_id model_seqlen max_input_length cache_block_outputs modules_in_block_to_quantize
    module_name_preceding_first_block use_cuda_fp16 use_exllama disable_exllama exllama_config
    disable_exllamav2 do_fuse fuse_max_seq_len modules_to_fuse""",
    dynamic={_EACH: _table(f"bits group_size sym {_GPTQ_SEARCH}")},
)
AUTO_ROUND = _table(
    f"{_COMMON} {_AUTO_ROUND} packing_format backend fmt activation_scheme weight_block_size",
    extra_config=_EXTRA_CONFIG,
)
FP8 = _table(
    f"""{_COMMON} {_AUTO_ROUND} fmt scale_fmt expert_dtype weight_block_size weight_per_tensor
    activation_scheme act_per_tensor kv_cache_scheme store_dtype""",
    extra_config=_EXTRA_CONFIG,
)
MXFP4 = _table(_COMMON)
#: What ComfyUI keeps for each layer, as JSON in the tensor NAME.comfy_quant.
COMFY_LAYER = _table("format full_precision_matrix_mult group_size orig_dtype")

_ARGUMENTS = _table(
    """num_bits type symmetric group_size strategy block_structure dynamic actorder scale_dtype
    zp_dtype observer observer_kwargs"""
)
_GROUP = _table(
    "targets format",
    weights=_ARGUMENTS,
    input_activations=_ARGUMENTS,
    output_activations=_ARGUMENTS,
)
COMPRESSED_TENSORS = _table(
    f"""{_COMMON} format version provider quantization_status global_compression_ratio
    run_compressed use_optimized_inference attention_input_activations fp8_dtype_flavor""",
    config_groups={_EACH: _GROUP},
    kv_cache_scheme=_ARGUMENTS,
    sparsity_config=_table(
        "format targets ignore global_sparsity sparsity_structure registry_requires_subclass"
    ),
)

_MODELOPT = _table(
    f"""{_COMMON} quant_algo group_size exclude_modules producer kv_cache_scheme kv_cache_quant_algo
    kv_cache_quantized_layers kv_cache_schema_version kv_cache_deployment_supported""",
    config_groups={_EACH: _GROUP},
    quantized_layers={_EACH: _table("quant_algo group_size")},
)
MODELOPT: Table = {**_MODELOPT, "quantization": _MODELOPT}


#: The settings that quantize what a model computes.
_OF_ACTIVATIONS = re.compile(
    r"(attention_)?(in|out)put_activations|activation_scheme|kv_cache_(scheme|quant_algo)|act_bits"
)
#: ModelOpt's names of formats do so too, except these.
_OF_WEIGHTS = re.compile(r"W\d+A16.*|.*_WO|MIXED_PRECISION", re.IGNORECASE)


def on_activations(config: Mapping[str, Any]) -> Iterator[str]:
    """The keys that have activations or the cache quantized too."""
    for key, value in config.items():
        if _OF_ACTIVATIONS.fullmatch(key) and value and value not in (16, 32):
            yield key
        elif key == "quant_algo" and value and not _OF_WEIGHTS.fullmatch(str(value)):
            yield f"{key} {value}"
        elif isinstance(value, Mapping):
            yield from on_activations(value)


def unknown(config: Mapping[str, Any], table: Table, within: str = "") -> Iterator[str]:
    """The paths of the keys that `table` lacks. One that is null, false or empty switches nothing
    on, and does not count."""
    for key, value in config.items():
        if value is False or value in (None, {}, []):
            continue
        if key not in table and _EACH not in table:
            yield within + key
        elif (nested := table.get(key, table.get(_EACH))) and isinstance(value, Mapping):
            yield from unknown(value, nested, f"{within}{key}.")
