"""Opening a Hugging Face checkpoint: config.json says how its tensors make quantized weights."""

from __future__ import annotations

import dataclasses
import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lowp_sycl.dtypes.formats import DTYPES
from lowp_sycl.errors import LowpError, LowpValueError
from lowp_sycl.models.mapped import FileTensor, Model, by_name
from lowp_sycl.models.safetensors import auto_round, compressed, gptq, keys
from lowp_sycl.models.safetensors.coded import CodedTensor
from lowp_sycl.models.safetensors.file import open_safetensors, read_json
from lowp_sycl.models.safetensors.parts import (
    EXPONENTS,
    FLOAT8,
    CodedReader,
    Parts,
    Unreadable,
    unpacked_shape,
)
from lowp_sycl.quant.format import checked_block_size
from lowp_sycl.quant.formats import FORMATS
from lowp_sycl.quant.grid import BlockSize

CONFIG = "config.json"
_INSTEAD = "use the model that it was made from, or lp.load_safetensors for the stored tensors"
#: Where three quantizers keep the scheme. Exporters to ONNX use the second name too.
_OWN_CONFIGS = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}

#: Tensors that mean nothing without a scheme, and without which a weight is wrong.
_SCHEME_PART = re.compile(
    r"""
    ( (\A|\.) weight_(scale\w*|packed|global_scale|zero_point|g_idx|codebook)
    | (\A|\.) (qweight|qzeros|pre_quant_scale|q?scale_weight|compressed|bitmask|SCB|absmax)
    | _scale_inv | (_proj|weight)[._](blocks|scales)
    )\Z
    """,
    re.VERBOSE,
)
#: AutoAWQ divides an activation's output by these, having multiplied the next weight by them.
_SCALED_ACTIVATION = re.compile(r"\.(act|act_fn|activation_fn|gelu_impl)\.scales\Z")
#: For quantizing activations and the attention cache, which leaves the weights as they are.
_ACTIVATION_PART = re.compile(
    r"""
    ( \.(input|output|activation)_(global_scale|scale|zero_point) | \.(k|v|kv|q)_(scale|zero_point)
    | _proj_(input|activation)_scale                                    # of stacked experts
    | \.(scale_input|comfy_quant) | (\A|\.)scaled_fp8                   # ComfyUI's
    )\Z
    """,
    re.VERBOSE,
)
#: What a layer may hold beside its weight: biases, and what subclasses of Linear and Embedding add
#: in transformers.
_BESIDE_WEIGHT = re.compile(
    r"(e_score_correction_|[kv]_)?bias|logit_scale|eoi_embedding|(embed_norm|additional_\w+)\.\w+"
)

#: After a module's name, these name the scale of its weight in fp8.
FP8_SCALES = (".weight_scale", ".scale_weight", ".scale")
_MODELOPT = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8", "NVFP4", "W4A16_NVFP4")


def _read_fp8(block_size: BlockSize | None, parts: Parts) -> Iterator[CodedTensor]:
    """Whatever its name, `weight_scale_inv` multiplies the codes."""
    for name in parts.stems("_scale_inv"):
        yield parts.float8(name, f"{name}_scale_inv", block_size)
    for module in parts.stems(".weight"):
        name = f"{module}.weight"
        scale = next((module + end for end in FP8_SCALES if module + end in parts.tensors), None)
        if scale and parts.tensors[name].type in FLOAT8:
            yield parts.float8(name, scale, block_size)
        elif scale and block_size and parts.tensors[name].type == "int8":
            # DeepSeek-V4's experts.
            codes = parts.take(name, ["int8"])
            yield parts.plain(name, codes, FORMATS["mxfp4"].layout(unpacked_shape(codes)), scale)


def _read_modelopt(parts: Parts) -> Iterator[CodedTensor]:
    """Its layers may have different formats, which their tensors tell apart."""
    for module in parts.stems(".weight_scale"):
        name, scale = f"{module}.weight", f"{module}.weight_scale"
        if parts.take(name, ["uint8", *FLOAT8]).type == "uint8":
            yield parts.nvfp4(name, name, f"{name}_scale_2", divides=False)
        else:
            yield parts.float8(
                name, scale, (1, 32) if parts.tensors[scale].type in EXPONENTS else None
            )


def _read_gpt_oss(parts: Parts) -> Iterator[CodedTensor]:
    """NAME_blocks has the shape (experts, rows, blocks, 16)."""
    for stem in parts.stems("_blocks"):
        *rows, blocks, _ = parts.take(f"{stem}_blocks", ["uint8"]).shape
        codes = parts.take(f"{stem}_blocks", ["uint8"], (*rows, blocks, 16))
        name = f"{stem.removesuffix('.weight')}.weight"
        yield parts.plain(
            name, codes, FORMATS["mxfp4"].layout((*rows, 32 * blocks)), f"{stem}_scales"
        )


def _check_modelopt(config: Mapping[str, Any]) -> None:
    config = config.get("quantization") or config
    is_mixed = str(config.get("quant_algo")).upper() == "MIXED_PRECISION"
    for layer in (config.get("quantized_layers") or {}).values() if is_mixed else [config]:
        algorithm, group = str(layer.get("quant_algo")).upper(), layer.get("group_size")
        if algorithm not in _MODELOPT or ("NVFP4" in algorithm and group not in (None, 16)):
            raise Unreadable(f"ModelOpt's {algorithm}" + f" in groups of {group}" * bool(group))


def _fp8_reader(config: Mapping[str, Any]) -> CodedReader:
    block = config.get("weight_block_size")
    return functools.partial(_read_fp8, checked_block_size(list(block)) if block else None)


def _reader(config: Mapping[str, Any], parts: Parts) -> tuple[CodedReader, keys.Table]:
    """With the keys that its config may have."""
    method = str(config.get("quant_method") or "").lower()
    if method.startswith("modelopt") or (not method and "quant_algo" in config):
        _check_modelopt(config)
        return _read_modelopt, keys.MODELOPT
    if method in ("gptq", "awq"):
        return gptq.reader(method, config), keys.GPTQ
    if method in auto_round.METHODS:
        is_fp8 = auto_round.is_fp8(config)
        return _fp8_reader(config) if is_fp8 else auto_round.reader(config), keys.AUTO_ROUND
    if method == "mxfp8":
        return functools.partial(_read_fp8, (1, 32)), keys.FP8
    if method in (compressed.METHOD, "compressed_tensors", "sparseml"):
        parsed = compressed.Config(config, [*parts.stems(".weight_scale")])
        return functools.partial(compressed.read, parsed), keys.COMPRESSED_TENSORS
    if method == "fp8":
        return _fp8_reader(config), keys.FP8
    if method == "mxfp4":
        return _read_gpt_oss, keys.MXFP4
    if not method:
        raise Unreadable("a scheme that has no quant_method, such as MLX's")
    raise Unreadable(f"{method.upper()} (quant_method {config['quant_method']!r})")


def read_config(path: Path) -> dict[str, Any]:
    config = read_json(path)
    if not isinstance(config, dict):
        raise LowpValueError(f"{path} is not a model's config: it holds no JSON object")
    return config


def config_in(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).exists():
        raise LowpValueError(
            f"{folder} has no {CONFIG}; give a Hugging Face model's folder, or a GGUF"
        )
    return read_config(folder / CONFIG)


def find_scheme(folder: Path, model: Model) -> tuple[Path, Any]:
    """The file that says how the model is quantized, and what it says; None if it is not."""
    path = folder / CONFIG
    config = read_config(path) if path.exists() else {}
    # A quantizer's own file says nothing about a model in floats that lies beside it.
    names = [name for name in _OWN_CONFIGS if (folder / name).exists() and _has_codes(model)]
    own = {
        name: {"quant_method": _OWN_CONFIGS[name], **read_config(folder / name)} for name in names
    }
    for holder in config, config.get("text_config"):
        for key in "quantization_config", "compression_config", "quantization":
            if isinstance(holder, dict) and (scheme := holder.get(key)):
                is_gptq = isinstance(scheme, dict) and scheme.get("quant_method") == "gptq"
                if not (is_gptq and (beside := own.get("quantize_config.json"))):
                    return path, scheme
                # GPTQ's file may have keys that transformers left out of its copy.
                gptq.layout_in(f"{path}, with quantize_config.json,", "gptq", beside, scheme)
                return path, beside | scheme
    return (folder / names[0], own[names[0]]) if names else (path, None)


def is_scheme_part(tensor: FileTensor) -> bool:
    return bool(_SCHEME_PART.search(tensor.name) or _SCALED_ACTIVATION.search(tensor.name))


def _is_codes(tensor: FileTensor) -> bool:
    """Whether a quantized model's tensor looks like a weight that still lacks its scales."""
    dtype = DTYPES.get(tensor.type)
    is_narrow = dtype is not None and (dtype.itemsize == 1 or not dtype.is_float)
    return is_narrow and len(tensor.shape) >= 2 and tensor.name.endswith(("weight", "_proj"))


def _has_codes(model: Model) -> bool:
    return any(is_scheme_part(tensor) or _is_codes(tensor) for tensor in model.tensors.values())


def _has_scaled_fp8(model: Model) -> bool:
    codes = (name for name, tensor in model.tensors.items() if tensor.type in FLOAT8)
    modules = (name.removesuffix(".weight") for name in codes)
    return any(module + end in model.tensors for module in modules for end in FP8_SCALES)


def _check_neighbours(weights: Iterable[CodedTensor], others: Iterable[FileTensor]) -> None:
    """A tensor that we do not know in a quantized layer may rescale or rotate its weight."""
    # A layer's tensors are NAME.PART, and those of a stack of experts NAME_PART.
    stems = {weight.name.removesuffix(".weight"): weight for weight in weights}
    owners = {
        stem + ("." if weight.parts[0].name.startswith(f"{stem}.") else "_"): weight
        for stem, weight in stems.items()
    }
    for tensor in others:
        for separator in re.finditer("[._]", tensor.name):
            weight = owners.get(tensor.name[: separator.end()])
            if weight and not _BESIDE_WEIGHT.fullmatch(tensor.name, separator.end()):
                raise Unreadable(f"a tensor '{tensor.name}' beside '{weight.name}'")


def _decoded(model: Model, path: Path, config: Any) -> Model:
    parts = Parts(model.tensors, path)
    try:
        reader, known = _reader(config, parts)
        unknown = [*keys.unknown(config, known)]
        exact = dict(json.loads(model.read_metadata().get(compressed.EXACT_KEY, "{}")))
        for name in (f"{module}.comfy_quant" for module in parts.stems(".comfy_quant")):
            own = json.loads(parts.tensors[name].data.tobytes())
            unknown += keys.unknown(own, keys.COMFY_LAYER, f"{name}.")
    except (LowpError, TypeError, ValueError, KeyError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise LowpValueError(f"{path}: its quantization_config is malformed ({cause})") from error
    if unknown:
        raise LowpValueError(
            f"{path}: the setting {unknown[0]!r} may change the weights, and the scheme as "
            f"lowp_sycl knows it has no place for it; if you know it to be harmless, delete it "
            f"from the config, or else {_INSTEAD}"
        )
    found = (compressed.as_saved(w, exact.get(w.name)) for w in reader(parts))
    weights = {part: w for w in found for part in w.parts}
    rest = [
        t for t in model.tensors.values() if t not in weights and not isinstance(t, CodedTensor)
    ]
    for tensor in rest:
        if _SCALED_ACTIVATION.search(tensor.name):
            raise Unreadable(f"AutoAWQ's scaled activations ('{tensor.name}')")
        if is_scheme_part(tensor) or _is_codes(tensor):
            raise tensor.error(
                f"is part of a quantized weight, but the scheme in {path} has no place for it, or "
                "its scales are missing; lp.load_safetensors gives the tensors as they are stored"
            )
    dropped = {tensor for tensor in rest if _ACTIVATION_PART.search(tensor.name)}
    _check_neighbours(weights.values(), (tensor for tensor in rest if tensor not in dropped))
    tensors = dict.fromkeys(weights.get(t, t) for t in model.tensors.values() if t not in dropped)
    return dataclasses.replace(model, files=[*model.files, path], tensors=by_name(tensors))


def open_checkpoint(path: Path, strict: bool = True) -> Model:
    """As open_safetensors, with each quantized weight as one CodedTensor. If no config says what
    their parts are, that is an error if `strict`, or if codes could pass for values."""
    model = open_safetensors(path)
    part = next(filter(is_scheme_part, model.tensors.values()), None)
    # One file of floats may lie in the folder of a quantized model, as an adapter does.
    if not (path.is_dir() or _has_codes(model)):
        return model
    config_path, config = find_scheme(path if path.is_dir() else path.parent, model)
    if config is None and _has_scaled_fp8(model):
        # ComfyUI's files come alone, and need no config.
        config_path, config = path, {"quant_method": "fp8"}
    if config is None:
        if part and (strict or any(t.type in FLOAT8 for t in model.tensors.values())):
            raise part.error(
                f"is part of a quantized weight, but there is no quantization_config in "
                f"{config_path}; lp.load_safetensors gives the tensors as they are stored"
            )
        return model
    try:
        return _decoded(model, config_path, config)
    except Unreadable as scheme:
        raise LowpValueError(
            f"{config_path}: the model is quantized with {scheme}, which lowp_sycl does not read; "
            + _INSTEAD
        ) from None
