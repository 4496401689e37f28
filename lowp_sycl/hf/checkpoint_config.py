"""The config.json of a compressed-tensors checkpoint, and what its readers cannot load."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from lowp_sycl._extras import require
from lowp_sycl.errors import LowpValueError
from lowp_sycl.hf.survey import SPLIT_EXPERTS, Survey
from lowp_sycl.models.mapped import FileTensor
from lowp_sycl.models.recipe import FileStep, Role
from lowp_sycl.models.safetensors import compressed
from lowp_sycl.quant.spec import Spec

#: Each format that can be written, as the package names it: its type, bits and storage.
WRITTEN = {
    "float8_e4m3fn": ("float", 8, "float-quantized"),
    **{f"{u}int{bits}": ("int", bits, "pack-quantized") for u in ("", "u") for bits in (4, 8)},
    "nvfp4": ("float", 4, "nvfp4-pack-quantized"),
    "mxfp4": ("float", 4, "mxfp4-pack-quantized"),
}
_EXPERTS = r"experts\.\d+\..*"


class Unloadable(Exception):
    """Why transformers would not load a checkpoint, or would load it wrongly."""


def parse_spec(text: str, argument: str) -> Spec:
    if text.lower().partition(":")[0] in WRITTEN:
        spec = Spec.parse(text, argument)
        if not isinstance(spec.block_size, tuple) or spec.name == "float8_e4m3fn":
            return spec
    raise LowpValueError(
        f"{argument}: the input is not a GGUF file, and a folder cannot become {text}; use "
        "float8_e4m3fn, float8_e4m3fn:128x128, int8, int4:128 (or another group size), uint4:128, "
        "nvfp4 or mxfp4. For a GGUF type, first convert the model with llama.cpp's "
        "convert_hf_to_gguf.py"
    )


def _group(spec: Spec, targets: list[str]) -> dict[str, Any]:
    kind, bits, storage = WRITTEN[spec.name]
    weights = {"type": kind, "num_bits": bits, "symmetric": spec.name[0] != "u", "dynamic": False}
    if spec.name == "nvfp4":
        weights |= {"strategy": "tensor_group", "group_size": 16}
        weights["scale_dtype"] = "torch.float8_e4m3fn"
    elif spec.name == "mxfp4":
        weights |= {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
    elif isinstance(spec.block_size, tuple):
        weights |= {"strategy": "block", "block_structure": spec.block_size}
    elif spec.block_size:
        weights |= {"strategy": "group", "group_size": spec.block_size}
    else:
        weights["strategy"] = "channel"
    return {"targets": targets, "weights": weights, "format": storage}


def _fp8_activations(spec: Spec, has_experts: bool) -> dict[str, Any] | None:
    """vLLM runs fp8 experts, and on an XPU blocks of fp8, only with activations in fp8 too. Their
    scales are found as the model runs, so the files need nothing more."""
    dynamic = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": True}
    if isinstance(spec.block_size, tuple):
        return {**dynamic, "strategy": "group", "group_size": spec.block_size[1]}
    return (
        {**dynamic, "strategy": "token"} if has_experts and spec == Spec("float8_e4m3fn") else None
    )


def _module_names(survey: Survey, tensor: FileTensor) -> Iterator[str]:
    """vLLM goes by the file's names, and transformers by its own, which depend on the class."""
    yield tensor.name.rpartition(".")[0]
    if tensor in survey.destinations:
        yield from _with_and_without_base(survey, survey.place_of(tensor).path)


def _with_and_without_base(survey: Survey, path: str) -> Iterator[str]:
    model = survey.skeleton
    yield path
    if prefix := model.base_model_prefix:
        yield f"{prefix}.{path}" if model.base_model is model else path.removeprefix(f"{prefix}.")


def _ignored(survey: Survey, steps: Sequence[FileStep], further: Iterable[str]) -> list[str]:
    packed = {name for s in steps if s.target for name in _module_names(survey, s.tensor)}
    found = [name.rpartition(".")[0] for name in further]
    for step in steps:
        if not step.target and step.tensor.is_matrix:
            found += _module_names(survey, step.tensor)
            if len(step.tensor.shape) > 2 and survey.roles[step.tensor] is Role.EXPERT:
                # vLLM asks about a stack under the names that single experts would have.
                found.append(f"re:{re.escape(step.tensor.name.rpartition('.')[0])}\\..*")
    # A tied layer, or one that is to be trained, is in the model and in no file.
    linear = require("torch").nn.Linear if survey.skeleton else ()
    for path, module in survey.skeleton.named_modules() if survey.skeleton else ():
        if isinstance(module, linear) and path not in packed:
            found += _with_and_without_base(survey, path)
    return [name for name in dict.fromkeys([*found, "lm_head"]) if name and name not in packed]


def _is_merged(survey: Survey, tensor: FileTensor) -> bool:
    """Whether transformers decodes it into a stack of experts as it loads."""
    if survey.roles[tensor] is not Role.EXPERT or tensor not in survey.destinations:
        return False
    return type(survey.place_of(tensor).module).__name__ != SPLIT_EXPERTS


def _has_float_experts(survey: Survey, steps: Iterable[FileStep]) -> bool:
    """Whether transformers has to stack some experts' matrices that stay in floats."""
    kept = (step.tensor for step in steps if not step.target)
    return any(
        _is_merged(survey, t) and t.name.endswith(".weight") and survey.destinations[t].converter
        for t in kept
    )


def _endings(name: str) -> list[str]:
    """Its last part, its last two, and so on up to the whole name."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in reversed(range(len(parts)))]


def _target(survey: Survey, own: Collection[FileTensor], others: Iterable[FileTensor]) -> str:
    """A pattern for the modules of `own`, and for none of `others`.

    transformers warns of each target that matches nothing, and a layer's name depends on the class
    that loads it. So there is one pattern, of the shortest endings that tell the layers apart.
    """
    names = dict.fromkeys(name for tensor in own for name in _module_names(survey, tensor))
    rivals = [name for tensor in others for name in _module_names(survey, tensor)]
    # Linear layers that stay in floats are no rivals, since `ignore` lists them.
    linear = require("torch").nn.Linear
    rivals += [path for path, m in survey.skeleton.named_modules() if not isinstance(m, linear)]
    taken = {ending for name in rivals if name not in names for ending in _endings(name)}
    shortest = {name: next((e for e in _endings(name) if e not in taken), None) for name in names}
    endings = [re.escape(ending) for ending in dict.fromkeys(shortest.values()) if ending]
    has_experts = any(_is_merged(survey, tensor) for tensor in own)
    anywhere = rf"(.*\.)?({'|'.join(endings + [_EXPERTS] * has_experts)})"
    whole = [re.escape(name) for name, ending in shortest.items() if not ending]
    pattern = f"re:({'|'.join([anywhere, *whole])})$" if whole else f"re:{anywhere}$"
    # transformers decodes experts in the format of the first pattern that has this word.
    return pattern if has_experts else pattern.replace("experts", "expert[s]")


def _check_layers(survey: Survey, steps: Sequence[FileStep]) -> None:
    merged = {step.target for step in steps if step.target and _is_merged(survey, step.tensor)}
    if len(merged) > 1:
        raise Unloadable("it decodes all experts in one format")
    for spec in merged:
        is_fp8_by_blocks = spec.name == "float8_e4m3fn" and spec.block_size is not None
        if is_fp8_by_blocks or spec.name in ("nvfp4", "uint4", "uint8"):
            raise Unloadable(f"it decodes experts in {spec} wrongly")
        if spec.name != "float8_e4m3fn" and _has_float_experts(survey, steps):
            raise Unloadable(f"it cannot load some experts in floats beside others in {spec}")
    for step in steps:
        if step.target and survey.skeleton and survey.place_of(step.tensor).is_conv1d:
            raise Unloadable("its layers are Conv1D, and only Linear layers can be packed")


def reads_weights_directly(survey: Survey, steps: Sequence[FileStep]) -> bool:
    """Whether the model may need its weights in floats before compressed-tensors decodes them,
    which is at the first call of the whole model."""
    layers, config = require("torch").nn, survey.skeleton.config
    dense = [s.tensor for s in steps if s.target and survey.roles[s.tensor] is not Role.EXPERT]
    kinds = {type(survey.place_of(tensor).module) for tensor in dense}
    # To generate, such a model calls its encoder alone first.
    return bool(getattr(config, "is_encoder_decoder", False)) or not kinds <= {
        layers.Linear,
        layers.Embedding,
    }


def quantization_config(
    survey: Survey, steps: Sequence[FileStep], further: Iterable[str], dequantize: bool
) -> dict[str, Any]:
    """`further` names the tensors in the model's other files. With `dequantize`, transformers
    decodes every weight as it loads, which it can do only if all have one format."""
    _check_layers(survey, steps)
    members: dict[Spec, list[FileTensor]] = {}
    for step in steps:
        if step.target:
            members.setdefault(step.target, []).append(step.tensor)
    if dequantize and len(members) > 1:
        raise Unloadable("it loads this architecture only with one format for all layers")
    groups = []
    for spec, tensors in members.items():
        roles = {survey.roles[tensor] for tensor in tensors}
        is_unknown = survey.skeleton is None and "model_type" in survey.config
        if len(members) == 1 and Role.EMBEDDING not in roles and not is_unknown:
            targets = ["Linear"]
        elif survey.skeleton is None:
            targets = [tensor.name.rpartition(".")[0] for tensor in tensors]
        else:
            others = (step.tensor for step in steps if step.target not in (None, spec))
            targets = [_target(survey, tensors, others)]
        groups.append(_group(spec, targets))
        has_experts = any(".experts." in tensor.name for tensor in tensors)
        if len(members) == 1 and (activations := _fp8_activations(spec, has_experts)):
            # transformers would otherwise round the activations too.
            groups[0]["input_activations"], dequantize = activations, True
    storages = {group["format"] for group in groups}
    has_packed_experts = any(s.target and _is_merged(survey, s.tensor) for s in steps)
    is_all_fp8 = all(spec.name == "float8_e4m3fn" for spec in members)
    if _has_float_experts(survey, steps) and not (has_packed_experts or is_all_fp8):
        # transformers sends experts through some group's decoder even if `ignore` lists them, and
        # only that of fp8 lets floats pass. This group applies to nothing else.
        groups.append(_group(Spec("float8_e4m3fn"), [r"re:.*\.experts$"]))
    return {
        "quant_method": compressed.METHOD,
        "format": storages.pop() if len(storages) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": _ignored(survey, steps, further),
        **({"dequantize": True} if dequantize else {}),
    }


def other_changes(config: Mapping[str, Any], steps: Sequence[FileStep]) -> dict[str, Any]:
    changes = {}
    # compressed-tensors decodes fp4 to bfloat16, so a model of another type could not run.
    if any(step.target and step.target.format.block_size for step in steps):
        keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"]
        changes = {key: "bfloat16" for key in keys if config.get(key) != "bfloat16"}
    return changes
