"""The recipe for a model in safetensors files. transformers says what each tensor is, if it can."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from lowp_sycl.hf import skeleton
from lowp_sycl.hf.folder_files import MODULES
from lowp_sycl.hf.skeleton import Destination
from lowp_sycl.models.mapped import FileTensor, MatrixView, Model
from lowp_sycl.models.recipe import FileStep, Role
from lowp_sycl.models.rules import modules, names
from lowp_sycl.models.rules.huggingface import ModuleRecipe
from lowp_sycl.models.safetensors.coded import elements
from lowp_sycl.models.safetensors.parts import WIDE_FLOATS

_STACKED = "transformers reads these experts only as one stack of floats"
#: In a compressed-tensors checkpoint, transformers gives this class a Linear for each matrix.
SPLIT_EXPERTS = "Llama4TextExperts"


def _view(tensor: FileTensor, name: str, matrix: Any, offset: int = 0) -> MatrixView:
    data = tensor.data[offset:][: matrix.nbytes]
    return MatrixView(name, tensor.type, matrix.shape, data, tensor.path, matrix)


class Survey(ModuleRecipe[FileTensor]):
    """Its tensors are the file's, but that each linear layer and expert is a matrix of (outputs,
    inputs) wherever transformers can load it so."""

    is_for_checkpoint = True

    def __init__(self, model: Model, config: Mapping[str, Any], built: Any = None) -> None:
        super().__init__({})
        self.model, self.config = model, config
        #: The model on the meta device, if transformers knows it.
        self.skeleton: Any = built
        #: Where transformers loads each tensor that it has a place for.
        self.destinations: dict[FileTensor, Destination] = {}
        #: The places and the role of each of the skeleton's tensors, under each of its names.
        self.places: dict[str, tuple[list[modules.Place], Role]] = {}
        if skeleton.is_known(config):
            self._ask_transformers()
        else:
            self.roles = names.roles(model.tensors.values(), "model_type" in config)
            stacks = (t for t, role in self.roles.items() if role is Role.EXPERT)
            self.checkpoint_obstacles = dict.fromkeys(stacks, _STACKED)
        self.require_matrices(model.path)

    def _ask_transformers(self) -> None:
        self.skeleton = self.skeleton or skeleton.build(self.config, self.model.path)
        self._renamer = skeleton.Renamer(self.skeleton)
        for places, role in modules.roles(self.skeleton):
            self.places |= {place.name: (places, role) for place in places}
        destinations = self._renamer.destinations(self.model.tensors)
        for tensor in self.model.tensors.values():
            destination = destinations.get(tensor.name)
            if destination is None or destination.name not in self.places:
                self.roles[tensor] = Role.BUFFER if names.is_buffer(tensor) else Role.OTHER
            else:
                for matrix, own in self._arranged(tensor, destination):
                    self.destinations[matrix] = own
                    self._classify(matrix, own)

    def is_run_without_hooks(self, steps: Iterable[FileStep]) -> bool:
        """Whether the output is for sentence-transformers, which calls a model's `forward` itself,
        and so skips the hook in which compressed-tensors decodes the weights. It takes any
        text encoder's folder too, so that counts if all its layers have one format."""
        is_encoder = self.skeleton is not None and skeleton.is_text_encoder(self.skeleton)
        is_uniform = len({step.target for step in steps} - {None}) == 1
        return (self.model.path / MODULES).exists() or (is_encoder and is_uniform)

    def place_of(self, tensor: FileTensor) -> modules.Place:
        name = self.destinations[tensor].name
        return next(place for place in self.places[name][0] if place.name == name)

    def place_in_stack(self, tensor: FileTensor) -> tuple[int, int]:
        """The number of its expert, and its position among the matrices that are joined there."""
        _, converter, pattern = self.destinations[tensor]
        number = re.search(r"\.(\d+)\.[^.]+\.weight\Z", tensor.name)
        is_one_expert = number and self.roles[tensor] is Role.EXPERT and tensor.experts == 1
        position = converter.source_patterns.index(pattern) if converter else 0
        return int(number[1]) if number and is_one_expert else 0, position

    def _arranged(
        self, tensor: FileTensor, destination: Destination
    ) -> Iterator[tuple[FileTensor, Destination]]:
        (place, *_), role = self.places[destination.name]
        is_as_held = tensor.type in WIDE_FLOATS and tensor.shape == tuple(place.held.shape)
        if is_as_held and place.is_conv1d and len(tensor.shape) == 2:
            yield _view(tensor, tensor.name, elements(tensor).T), destination
        elif is_as_held and role is Role.EXPERT and (split := self._split(tensor, destination)):
            yield from split
        else:
            yield from self._unfused(tensor, destination) or [(tensor, destination)]

    def _unfused(
        self, tensor: FileTensor, destination: Destination
    ) -> list[tuple[FileTensor, Destination]]:
        """The layers whose rows a matrix holds one after another, under the model's own names.
        transformers cuts such a matrix as it loads floats, but not in a quantized checkpoint."""
        converter = destination.converter
        is_floats = len(tensor.shape) == 2 and tensor.type in WIDE_FLOATS
        if not (is_floats and converter and skeleton.cuts_rows(converter)):
            return []
        wanted = skeleton.target_names(converter, destination.name)
        found = self._renamer.destinations(wanted)
        if len(found) < len(wanted) or any(found[name] != Destination(name) for name in wanted):
            return []
        rows = np.cumsum([len(self.places[name][0][0].held) for name in wanted])
        if rows[-1] != tensor.shape[0]:
            return []
        row_bytes, matrix = tensor.data.size // tensor.shape[0], elements(tensor)
        return [
            (_view(tensor, name, matrix[start:stop], start * row_bytes), found[name])
            for name, start, stop in zip(wanted, [0, *rows], rows, strict=False)
        ]

    def _split(
        self, tensor: FileTensor, destination: Destination
    ) -> list[tuple[FileTensor, Destination]]:
        """A stack as a matrix for each expert and projection, if transformers reads those."""
        place, stem = self.places[destination.name][0][0], tensor.name.rpartition(".")[0]
        if type(place.module).__name__ == SPLIT_EXPERTS:
            stack = elements(tensor).swapaxes(1, 2)
            ends = [f"{p}_proj.weight" for p in place.attribute.split("_")[:-1]]
            found = dict.fromkeys((f"{stem}.0.{end}" for end in ends), destination)
        else:
            stack, sources = (
                elements(tensor),
                filter(skeleton.stacks_experts, self._renamer.converters),
            )
            patterns = (p for converter in sources for p in converter.source_patterns)
            ends = [re.sub(r"[\\$]", "", pattern).rpartition("*.")[2] for pattern in patterns]
            found = self._renamer.destinations(f"{stem}.0.{end}" for end in ends)
            found = {k: own for k, own in found.items() if own.name == destination.name}
            ends = [end for end in dict.fromkeys(ends) if f"{stem}.0.{end}" in found]
        split: list[tuple[FileTensor, Destination]] = []
        for expert, whole in enumerate(stack if ends else ()):
            for end, matrix in zip(ends, np.split(whole, len(ends)), strict=True):
                view = _view(tensor, f"{stem}.{expert}.{end}", matrix, len(split) * matrix.nbytes)
                split.append((view, found[f"{stem}.0.{end}"]))
        return split

    def _classify(self, tensor: FileTensor, destination: Destination) -> None:
        places, role = self.places[destination.name]
        if not tensor.is_matrix and role is not Role.BUFFER:
            role = Role.BUFFER if names.is_buffer(tensor) else Role.OTHER
        self.roles[tensor], self.aliases[tensor] = role, [place.name for place in places]
        place, obstacle = places[0], ""
        if len(tensor.shape) != 2 or not tensor.name.endswith(".weight"):
            obstacle = _STACKED if role is Role.EXPERT else "it is no layer's weight in the file"
        elif destination.converter and not skeleton.stacks_experts(destination.converter):
            obstacle = "transformers rearranges it as it loads, which it does only in floats"
        elif len({id(place.module) for place in places}) > 1:
            obstacle = "transformers cannot tie packed weights"
        elif role is Role.ROUTER and not hasattr(place.module, "in_features"):
            obstacle = "this router is no Linear"
        if obstacle:
            self.checkpoint_obstacles[tensor] = obstacle
