"""Opening a Hugging Face checkpoint: config.json says how its tensors make quantized weights."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lowp_sycl.dtypes.formats import DTYPES
from lowp_sycl.errors import LowpError, LowpValueError
from lowp_sycl.models.mapped import FileTensor, Model, by_name
from lowp_sycl.models.safetensors import compressed
from lowp_sycl.models.safetensors.coded import CodedTensor
from lowp_sycl.models.safetensors.file import open_safetensors, read_json
from lowp_sycl.models.safetensors.parts import Parts, Unreadable
from lowp_sycl.quant.format import checked_block_size
from lowp_sycl.quant.formats import FORMATS
from lowp_sycl.quant.grid import BlockSize

CONFIG = "config.json"
#: Where older releases of ModelOpt keep the scheme.
_MODELOPT_CONFIG = "hf_quant_config.json"

#: Tensors that mean nothing without a scheme, and without which a weight is wrong.
_SCHEME_PART = re.compile(
    r"""
    ( (\A|\.) weight_(scale\w*|packed|global_scale|zero_point|g_idx|codebook)
    | (\A|\.) (qweight|qzeros|pre_quant_scale|scale_weight|compressed|bitmask|SCB|absmax)
    | _scale_inv | (_proj|weight)[._](blocks|scales)
    )\Z
    """,
    re.VERBOSE,
)
#: For quantizing activations and the attention cache, which leaves the weights as they are.
_ACTIVATION_PART = re.compile(
    r"\.((input|output|activation)_(global_scale|scale|zero_point)|(k|v|kv|q)_(scale|zero_point))\Z"
)

Reader = Callable[[Parts], Iterator[CodedTensor]]


def _read_fp8(block_size: BlockSize | None, parts: Parts) -> Iterator[CodedTensor]:
    """Whatever its name, `weight_scale_inv` multiplies the codes."""
    for name in parts.stems("_scale_inv"):
        yield parts.float8(name, f"{name}_scale_inv", block_size)
    for module in parts.stems(".weight_scale"):
        yield parts.float8(f"{module}.weight", f"{module}.weight_scale", block_size)


def _read_modelopt_nvfp4(parts: Parts) -> Iterator[CodedTensor]:
    for module in parts.stems(".weight_scale"):
        name = f"{module}.weight"
        yield parts.nvfp4(name, name, f"{name}_scale_2", divides=False)


def _read_gpt_oss(parts: Parts) -> Iterator[CodedTensor]:
    """NAME_blocks has the shape (experts, rows, blocks, 16)."""
    for stem in parts.stems("_blocks"):
        *rows, blocks, _ = parts.take(f"{stem}_blocks", ["uint8"]).shape
        codes = parts.take(f"{stem}_blocks", ["uint8"], (*rows, blocks, 16))
        name = f"{stem.removesuffix('.weight')}.weight"
        yield parts.plain(
            name, codes, FORMATS["mxfp4"].layout((*rows, 32 * blocks)), f"{stem}_scales"
        )


def _reader(config: Mapping[str, Any], parts: Parts) -> Reader:
    method = str(config.get("quant_method") or "").lower()
    if method.startswith("modelopt") or (not method and "quant_algo" in config):
        config = config.get("quantization") or config
        algorithm, group = str(config.get("quant_algo")).upper(), config.get("group_size")
        if algorithm == "NVFP4" and group in (None, 16):
            return _read_modelopt_nvfp4
        if algorithm == "FP8":
            return functools.partial(_read_fp8, None)
        raise Unreadable(f"ModelOpt's {algorithm}" + (f" in groups of {group}" if group else ""))
    if method in (compressed.METHOD, "compressed_tensors", "sparseml"):
        return functools.partial(
            compressed.read, compressed.Config(config, [*parts.stems(".weight_scale")])
        )
    if method == "fp8":
        block = config.get("weight_block_size")
        return functools.partial(_read_fp8, checked_block_size(list(block)) if block else None)
    if method == "mxfp4":
        return _read_gpt_oss
    if not method:
        raise Unreadable("a scheme that has no quant_method, such as MLX's")
    raise Unreadable(f"{method.upper()} (quant_method {config['quant_method']!r})")


def read_config(path: Path) -> dict[str, Any]:
    config = read_json(path)
    if not isinstance(config, dict):
        raise LowpValueError(f"{path} is not a model's config: it holds no JSON object")
    return config


def find_scheme(folder: Path) -> tuple[Path, Any]:
    """The file that says how the model is quantized, and what it says; None if it is not."""
    path, other = folder / CONFIG, folder / _MODELOPT_CONFIG
    config = read_config(path) if path.exists() else {}
    for holder in config, config.get("text_config"):
        for key in "quantization_config", "compression_config", "quantization":
            if isinstance(holder, dict) and holder.get(key):
                return path, holder[key]
    if other.exists():
        return other, {"quant_method": "modelopt", **read_config(other)}
    return path, None


def is_scheme_part(tensor: FileTensor) -> bool:
    return bool(_SCHEME_PART.search(tensor.name))


def _is_codes(tensor: FileTensor) -> bool:
    """Whether a quantized model's tensor looks like a weight that still lacks its scales."""
    dtype = DTYPES.get(tensor.type)
    is_narrow = dtype is not None and (dtype.itemsize == 1 or not dtype.is_float)
    return is_narrow and len(tensor.shape) >= 2 and tensor.name.endswith(("weight", "_proj"))


def _decoded(model: Model, path: Path, config: Any) -> Model:
    parts = Parts(model.tensors, path)
    try:
        reader = _reader(config, parts)
    except (LowpError, TypeError, ValueError, KeyError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise LowpValueError(f"{path}: its quantization_config is malformed ({cause})") from error
    weights = {part: w for w in reader(parts) for part in w.parts}
    rest = [
        t for t in model.tensors.values() if t not in weights and not isinstance(t, CodedTensor)
    ]
    for tensor in rest:
        if is_scheme_part(tensor) or _is_codes(tensor):
            raise tensor.error(
                f"is part of a quantized weight, but the scheme in {path} has no place for it, or "
                "its scales are missing; lp.load_safetensors gives the tensors as they are stored"
            )
    dropped = {tensor for tensor in rest if _ACTIVATION_PART.search(tensor.name)}
    tensors = dict.fromkeys(weights.get(t, t) for t in model.tensors.values() if t not in dropped)
    return dataclasses.replace(model, files=[*model.files, path], tensors=by_name(tensors))


def open_checkpoint(path: Path, strict: bool = True) -> Model:
    """As open_safetensors, with each quantized weight as one CodedTensor. If no config says what
    the parts of such weights are, that is an error only if `strict`."""
    model = open_safetensors(path)
    part = next(filter(is_scheme_part, model.tensors.values()), None)
    # One file of floats may lie in the folder of a quantized model, as an adapter does.
    if not (path.is_dir() or part or any(map(_is_codes, model.tensors.values()))):
        return model
    config_path, config = find_scheme(path if path.is_dir() else path.parent)
    if config is None:
        if strict and part:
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
            "use the model that it was made from, or lp.load_safetensors for the stored tensors"
        ) from None
