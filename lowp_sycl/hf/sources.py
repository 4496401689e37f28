"""Finds the values for a model's tensors in a checkpoint, whose names and layouts may be others."""

from __future__ import annotations

import collections
import copy
import functools
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol

import torch

from lowp_sycl._text import listed
from lowp_sycl.array.tensors import to_torch
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.hf import skeleton
from lowp_sycl.hf.survey import SPLIT_EXPERTS
from lowp_sycl.models.rules.modules import Place, tied_places
from lowp_sycl.models.safetensors.checkpoint import FP8_SCALES
from lowp_sycl.nn.packed import DESCRIPTION_KEY, stored, unpacked
from lowp_sycl.nn.stacking import stacked
from lowp_sycl.quant.api import dequantize
from lowp_sycl.quant.quantized import Quantized, unwrapped

#: After a module's name, these name the scales of codes that nothing has decoded.
_SCALES = (*FP8_SCALES, ".weight_scale_inv", ".weight_scale_2", ".weight.absmax")
_DESCRIPTION = f"packed.{DESCRIPTION_KEY}"
_SPLIT_EXPERT = re.compile(r"(.*)\.(\d+)\.(gate|up|down)_proj\.weight")

#: Gives a Quantized, whose matrices are (outputs, inputs), or an array as the model holds it.
Source = Callable[[], Any]


class Found(Protocol):
    """What `Sources` finds in a checkpoint, and `gguf.weights.Weights` in a GGUF."""

    found: dict[str, Source]
    decoded: list[str]


def as_floats(x: Any) -> torch.Tensor:
    return to_torch(dequantize(x) if isinstance(x, Quantized) else x)


def _stack(experts: list[list[Source]], is_transposed: bool = False) -> Any:
    matrices = [[source() for source in own] for own in experts]
    is_quantized = all(isinstance(x, Quantized) for own in matrices for x in own)
    if is_quantized and (stack := stacked(matrices)) is not None:
        return stack
    floats = torch.stack([torch.cat([as_floats(x) for x in own]) for own in matrices])
    return floats.mT if is_transposed else floats


def _scaled(name: str, codes: Source, scale: Source) -> Any:
    """A weight of fp8 whose scale is a tensor beside it, as in ComfyUI's files."""
    weight, factor = to_torch(codes()), to_torch(scale()).squeeze()
    is_fp8 = weight.is_floating_point() and weight.element_size() == 1
    if not is_fp8 or factor.shape not in ((), weight.shape[:1]):
        raise LowpValueError(
            f"tensors has a scale for {name}, so its weights are codes and not values; read the "
            "folder with lp.load_checkpoint"
        )
    return Quantized.from_codes(weight, weight.dtype, factor, axis=0 if factor.ndim else None)


class Sources:
    def __init__(self, model: torch.nn.Module, tensors: Any) -> None:
        if not isinstance(tensors, Mapping):
            raise LowpTypeError(
                f"tensors must be a mapping by name, not {type(tensors).__name__}; open a model "
                "with lp.load_checkpoint or lp.load_gguf"
            )
        self._model = model
        self._places = {place.name: place for places in tied_places(model) for place in places}
        #: By the name in the model.
        self.found: dict[str, Source] = {}
        #: By the name in `tensors`.
        self.unused: dict[str, Source] = {
            name: lambda name=name: unwrapped(tensors[name])  # type: ignore[misc]
            for name in tensors
        }
        #: The model's tensors whose Quantized had to be decoded on their way.
        self.decoded: list[str] = []
        self._last: tuple[str, dict[str, Any]] = "", {}
        self._join_packed(tensors)
        self._join_scales()
        is_complete = all(
            any(place.name in self.unused for place in places)
            for places in tied_places(model)
            if isinstance(places[0].held, torch.nn.Parameter)
        )
        if hasattr(model, "base_model_prefix") and not is_complete:
            self._rename()
        for name in [name for name in self.unused if name in self._places]:
            self.found.setdefault(name, self.unused.pop(name))

    def _join_packed(self, tensors: Mapping[str, Any]) -> None:
        """The entries that a state dict has for a quantized weight become one."""
        for key in [key for key in self.unused if key.endswith(_DESCRIPTION)]:
            owner = key.removesuffix(_DESCRIPTION)
            fields = [name for name in self.unused if name.startswith(f"{owner}packed.")]
            usual = [name for name in (f"{owner}weight", owner[:-1]) if name in self.unused]
            has_floats = any(0 not in tensors[name].shape for name in usual)
            for name in fields if has_floats else fields + usual:
                del self.unused[name]
            # A saver that keeps one copy of tied tensors leaves the other only its description.
            if not has_floats and fields != [key]:
                description, bits = stored(tensors, f"{owner}packed.")
                source = functools.partial(unpacked, description, list(bits.values()))
                self.unused[f"{owner}weight"] = source
        # gpt-oss's stacks, and those of a state dict, are named as a module's weight would be.
        for name in [name for name in self.unused if name not in self._places]:
            if name.removesuffix(".weight") in self._places:
                self.unused[name.removesuffix(".weight")] = self.unused.pop(name)

    def _join_scales(self) -> None:
        for name in [name for name in self.unused if name.endswith(".weight")]:
            for scale in (name.removesuffix(".weight") + end for end in _SCALES):
                is_foreign = scale in self.unused and scale not in self._places
                if is_foreign and (name in self._places or not scale.endswith(".scale")):
                    parts = self.unused[name], self.unused.pop(scale)
                    self.unused[name] = functools.partial(_scaled, name, *parts)

    def _rename(self) -> None:
        """By the rules of transformers."""
        renamer = skeleton.Renamer(self._model)
        converted = collections.defaultdict(list)
        for key, destination in renamer.destinations(self.unused).items():
            source = self.unused.pop(key)
            if destination.converter is None:
                self.found[destination.name] = source
            else:
                converted[destination.name].append((key, destination, source))
        for name, inputs in converted.items():
            converter = inputs[0][1].converter
            if skeleton.stacks_experts(converter):
                self.found[name] = self._stacker(name, converter.source_patterns, inputs)
                continue
            for target in skeleton.target_names(converter, name):
                self.found[target] = functools.partial(self._converted, name, inputs, target)
        self._join_split_experts(renamer)

    def _stacker(self, name: str, patterns: Collection[str], inputs: list[Any]) -> Source:
        parts = [[source for _, own, source in inputs if own.pattern == p] for p in patterns]
        if len(set(map(len, parts))) > 1:
            raise LowpValueError(f"tensors lacks some of the experts' matrices for {name}")
        return functools.partial(_stack, [list(own) for own in zip(*parts, strict=True)])

    def _converted(self, name: str, inputs: list[Any], target: str) -> Any:
        if self._last[0] != name or target not in self._last[1]:
            converter = copy.deepcopy(inputs[0][1].converter)
            for key, destination, source in inputs:
                x = source()
                self.decoded += [key] * isinstance(x, Quantized)
                converter.add_tensor(name, key, destination.pattern, as_floats(x))
            self._last = name, converter.convert(name, model=self._model, config=self._model.config)
        result = self._last[1].pop(target)
        return result[0] if isinstance(result, list) else result

    def _join_split_experts(self, renamer: skeleton.Renamer) -> None:
        """Llama 4's, which compressed-tensors holds one by one."""
        stacks: dict[str, list[tuple[int, str, str]]] = collections.defaultdict(list)
        for found in filter(None, map(_SPLIT_EXPERT.fullmatch, self.unused)):
            stack = f"{found[1]}.{'down' if found[3] == 'down' else 'gate_up'}_proj"
            stacks[stack].append((int(found[2]), found[3], found[0]))
        for stack, destination in renamer.destinations(stacks).items():
            if type(self._places[destination.name].module).__name__ == SPLIT_EXPERTS:
                experts = collections.defaultdict(list)
                for number, _, key in sorted(stacks[stack]):
                    experts[number].append(self.unused.pop(key))
                self.found[destination.name] = functools.partial(_stack, [*experts.values()], True)

    def check_complete(self, needed: list[list[Place]]) -> None:
        if absent := self.absent(needed):
            has = f", and has {listed([*self.unused])}, which the model lacks" * bool(self.unused)
            raise LowpValueError(
                f"tensors lacks {listed(absent)}{has}; the names must be those of the float "
                "model's state_dict, and nn.load_weights with strict=False loads those that are"
            )

    def absent(self, needed: list[list[Place]]) -> list[str]:
        return [
            places[0].name for places in needed if not any(p.name in self.found for p in places)
        ]
