"""Runs a model's files in float32, with one layer in memory at a time."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from lowp_sycl.errors import LowpError, LowpValueError
from lowp_sycl.hf import skeleton
from lowp_sycl.hf.gguf import model as gguf
from lowp_sycl.hf.loading import check_shape, float_values
from lowp_sycl.hf.sources import Source, Sources
from lowp_sycl.models.gguf.file import open_gguf
from lowp_sycl.models.load import Tensors
from lowp_sycl.models.rules.modules import Place, tied_places
from lowp_sycl.models.safetensors.checkpoint import CONFIG, open_checkpoint, read_config
from lowp_sycl.runtime.devices import capabilities, host_queue

#: A model that takes less than this share of the memory is read only once.
RESIDENT_SHARE = 0.2


def _layers(module: torch.nn.Module, path: str = "") -> Iterator[tuple[str, torch.nn.Module]]:
    """The members of the outermost lists of modules, each with the prefix of its names."""
    for name, child in module.named_children():
        is_list = isinstance(child, torch.nn.ModuleList)
        if isinstance(module, torch.nn.ModuleList) and not is_list:
            yield f"{path}{name}.", child
        else:
            yield from _layers(child, f"{path}{name}.")


class Streamed:
    """A model of transformers, each of whose layers is read when it is called."""

    def __init__(self, model: Any, sources: Mapping[str, Source], where: Path, queue: Any) -> None:
        """It runs on PyTorch's XPU if there is one, and `queue` is a GPU's."""
        self.model, self._sources, self._where = model, sources, where
        #: Called whenever weights have come into memory.
        self.on_load: Callable[[], None] = lambda: None
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._device = "cpu"
        if torch.xpu.is_available() and queue.sycl_device.is_gpu:
            self._device, memory = "xpu", capabilities(queue).global_memory_bytes
        is_small = 4 * model.num_parameters() < RESIDENT_SHARE * memory
        # RWKV would rescale its weights before they are there. Only float16 needs that.
        model.config.rescale_every = 0
        groups = tied_places(model)
        for prefix, layer in () if is_small else _layers(model):
            own = [
                g for g in groups if g[0].held.is_meta and all(p.name.startswith(prefix) for p in g)
            ]
            taken = set(map(id, own))
            groups = [places for places in groups if id(places) not in taken]
            empties = [places[0].held for places in own]
            layer.register_forward_pre_hook(functools.partial(self._enter, own))
            layer.register_forward_hook(functools.partial(self._leave, own, empties))
        for places in groups:
            self._load(places)

    def _load(self, places: list[Place]) -> None:
        place = next((place for place in places if place.name in self._sources), places[0])
        values = old = place.held
        if place.name in self._sources:
            check_shape(place, source := self._sources[place.name]())
            values = float_values(place, source)
        elif old.is_meta:
            raise LowpValueError(f"{self._where} has no values for {place.name}")
        values = values.to(self._device)
        _put(places, torch.nn.Parameter(values, False) if old.is_meta else values)

    def _enter(self, groups: list[list[Place]], *_: Any) -> None:
        for places in groups:
            self._load(places)
        self.on_load()

    def _leave(self, groups: list[list[Place]], empties: list[Any], *_: Any) -> None:
        for places, empty in zip(groups, empties, strict=True):
            _put(places, empty)

    def __call__(self, tokens: torch.Tensor) -> Any:
        """The model's output for a batch of token ids."""
        inputs = {"input_ids": tokens.to(self._device)}
        if getattr(self.model.config, "is_encoder_decoder", False):
            inputs["decoder_input_ids"] = inputs["input_ids"]
        try:
            with torch.no_grad(), skeleton.quietly():
                return self.model(
                    **inputs, **({"use_cache": False} if self.model.can_generate() else {})
                )
        except LowpError:
            raise
        except Exception as error:
            cause = skeleton.first_line(error)
            raise LowpValueError(f"{self._where} cannot be run on text ({cause})") from error


def _put(places: list[Place], tensor: torch.Tensor) -> None:
    for place in places:
        setattr(place.module, place.attribute, tensor)


def open_streamed(path: Path, queue: Any) -> Streamed:
    """A folder or a GGUF, with its own settings."""
    if path.is_dir():
        if not (path / CONFIG).exists():
            raise LowpValueError(f"{path} has no {CONFIG}; give a Hugging Face model's folder")
        model = skeleton.build(read_config(path / CONFIG), path, dtype=torch.float32)
        found = Sources(model, Tensors(open_checkpoint(path), host_queue())).found
    else:
        model, weights = gguf.build(open_gguf(path), torch.float32)
        found = weights.found
    # A file may hold tied weights twice, in different formats.
    for first, *others in tied_places(model):
        for place in others if first.name in found else ():
            if place.name in found:
                _put([place], torch.nn.Parameter(torch.empty_like(first.held)))
    return Streamed(model, found, path, queue)
