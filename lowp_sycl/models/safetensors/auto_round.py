"""The checkpoints of Intel's auto-round, whose `packing_format` names another library's layout."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any

from lowp_sycl.models.safetensors import compressed
from lowp_sycl.models.safetensors.gptq import GptqReader
from lowp_sycl.models.safetensors.parts import CodedReader, Unreadable

METHODS = ("auto-round", "intel/auto-round")

#: The layout of integers for each packing format, in the names of today and of earlier releases.
_LAYOUTS = {
    r"auto|(auto_round:)?(auto_)?gptq(:exllamav2|:triton(v2)?)?": "gptq",
    r"auto_round(:gptqmodel|:exllamav2|:triton(v2)?)?": "gptq_v2",
    r"auto_round:(auto_)?awq": "gemm",
}
_MICROSCALED = "auto_round:llm_compressor"
#: For each family of data types in that format, what compressed-tensors says of its weights.
_WEIGHTS = {"nv": {"strategy": "tensor_group"}, "mx": {"strategy": "group", "scale_dtype": "uint8"}}


def _packing(config: Mapping[str, Any]) -> str:
    """Earlier releases call it the backend."""
    return str(config.get("packing_format") or config.get("backend") or "auto")


def _schemes(config: Mapping[str, Any], data_types: str) -> dict[str, dict[str, Any]]:
    """The settings of the whole model under "Linear", and those of each quantized layer or
    pattern in `extra_config`. The regular expression `data_types` must match their types."""
    layers = {"Linear": {}, **(config.get("extra_config") or {})}
    default = {"bits": 4, "group_size": 128, "data_type": "int", **config}
    schemes = {
        name: default | {key: value for key, value in own.items() if value is not None}
        for name, own in layers.items()
    }
    schemes = {name: own for name, own in schemes.items() if own["bits"] < 16}
    for own in schemes.values():
        if not re.fullmatch(data_types, own["data_type"]):
            raise Unreadable(f"auto-round's data_type {own['data_type']} in {_packing(config)}")
    return schemes


def is_fp8(config: Mapping[str, Any]) -> bool:
    """Whether its tensors are as those of the quant_method fp8."""
    return "fmt" in config and bool(_schemes(config, r"fp8?(_e4m3|_e5m2|_sym)?"))


def reader(config: Mapping[str, Any]) -> CodedReader:
    if _packing(config) == _MICROSCALED:
        groups = {}
        for name, own in _schemes(config, r"(nv|mx)_fp[48]?(_rceil)?").items():
            weights = {"type": "float", "num_bits": own["bits"], "group_size": own["group_size"]}
            groups[name] = {"targets": [name], "weights": weights | _WEIGHTS[own["data_type"][:2]]}
        return functools.partial(compressed.read, compressed.Config({"config_groups": groups}, []))
    for pattern, layout in _LAYOUTS.items():
        if re.fullmatch(pattern, _packing(config)):
            return GptqReader(layout, config, _schemes(config, r"int(_a?sym)?"))
    raise Unreadable(f"auto-round's packing_format {_packing(config)}")
