"""Runs a model's files in float32, with one layer in memory at a time."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch

from lowp_sycl.errors import LowpError, LowpValueError
from lowp_sycl.hf import skeleton
from lowp_sycl.hf.gguf import model as gguf
from lowp_sycl.hf.loading import check_shape, float_values
from lowp_sycl.hf.sources import Source, Sources
from lowp_sycl.models.gguf.file import open_gguf
from lowp_sycl.models.load import Tensors
from lowp_sycl.models.rules.modules import Place, tied_places
from lowp_sycl.models.safetensors.checkpoint import config_in, open_checkpoint
from lowp_sycl.nn.watching import Watcher
from lowp_sycl.runtime.devices import host_queue, queue_for

Value = TypeVar("Value")
#: A model that takes less than this share of the memory is read only once.
RESIDENT_SHARE = 0.2
CPU = torch.device("cpu")


def torch_device(queue: Any) -> torch.device:
    """PyTorch's name for the queue's GPU. Where it has none, its CPU."""
    own = queue.sycl_device
    for number in range(torch.xpu.device_count() if own.is_gpu else 0):
        theirs = queue_for(device := torch.device("xpu", number)).sycl_device
        # Level Zero and OpenCL each list the same cards, in the same order.
        ordinals = {each.filter_string.rpartition(":")[2] for each in (own, theirs)}
        if own.name == theirs.name and len(ordinals) == 1:
            return device
    return CPU


def on_best_device(work: Callable[[torch.device], Value], queue: Any, notices: list[str]) -> Value:
    """The result of `work` on the queue's GPU, or on the CPU if that has too little memory."""
    if (device := torch_device(queue)) != CPU:
        with contextlib.suppress(torch.OutOfMemoryError):
            return work(device)
        notices.append(f"{device} has too little memory for the model, so the CPU ran it")
    return work(CPU)


def memory_of(device: torch.device) -> int:
    if device.type == "xpu":
        return int(torch.xpu.get_device_properties(device).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _layers(module: torch.nn.Module, path: str = "") -> Iterator[tuple[str, torch.nn.Module]]:
    """The members of the outermost lists of modules, each with the prefix of its names."""
    for name, child in module.named_children():
        is_list = isinstance(child, torch.nn.ModuleList)
        if isinstance(module, torch.nn.ModuleList) and not is_list:
            # A list of single matrices is no stack of layers.
            yield from [(f"{path}{name}.", child)] * any(True for _ in child.children())
        else:
            yield from _layers(child, f"{path}{name}.")


@contextlib.contextmanager
def wrapped(module: torch.nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """In the block, the module's `forward` is `wrapper`, whose first argument is the real one."""
    forward = module.forward
    module.forward = functools.partial(wrapper, forward)
    try:
        yield
    finally:
        module.forward = forward


class Streamed:
    """A model of transformers, each of whose layers is read when it is called."""

    def __init__(
        self, model: Any, sources: Mapping[str, Source], where: Path, device: torch.device
    ) -> None:
        self.model, self._sources, self.where, self.device = model, sources, where, device
        self._on_move: Callable[[], None] = lambda: None
        #: By the prefix of their names.
        self.layers = dict(_layers(model))
        is_small = 4 * model.num_parameters() < RESIDENT_SHARE * memory_of(device)
        # RWKV would rescale its weights before they are there. Only float16 needs that.
        model.config.rescale_every = 0
        #: The tensors that stay in memory once the model runs, until they are there.
        self._resident = tied_places(model)
        #: Those of each layer that is not in memory.
        self._absent: dict[str, list[list[Place]]] = {}
        for prefix, layer in () if is_small else self.layers.items():
            groups = [g for g in self._resident if all(p.name.startswith(prefix) for p in g)]
            self._absent[prefix] = own = [places for places in groups if places[0].held.is_meta]
            taken = set(map(id, own))
            self._resident = [places for places in self._resident if id(places) not in taken]
            layer.forward = functools.partial(self._call_layer, prefix, layer.forward)

    def on(self, device: torch.device) -> Streamed:
        """The same model, to run on that device."""
        return self if device == self.device else open_streamed(self.where, device)

    @contextlib.contextmanager
    def watched(self, watcher: Watcher) -> Iterator[None]:
        """In the block, the watcher learns whenever weights come into memory, or leave it."""
        self._on_move = watcher.watch
        try:
            yield
        finally:
            self._on_move = lambda: None

    @property
    def predicts_tokens(self) -> bool:
        """Whether it predicts each next token from those before it, and from nothing else."""
        config = self.model.config
        is_paired = getattr(config, "is_encoder_decoder", False)
        # BERT's class for generating still sees the whole text, unless its config says otherwise.
        is_two_way = skeleton.has_masked_lm(config) and not getattr(config, "is_decoder", False)
        takes_text = self.model.main_input_name == "input_ids"
        return self.model.can_generate() and takes_text and not (is_paired or is_two_way)

    def read(self, places: list[Place]) -> torch.Tensor:
        """The values that the files have for a tensor of the model, on the host."""
        place = next((place for place in places if place.name in self._sources), places[0])
        if place.name in self._sources:
            check_shape(place, source := self._sources[place.name]())
            return float_values(place, source)
        if place.held.is_meta:
            raise LowpValueError(f"{self.where} has no values for {place.name}")
        return place.held

    def read_matrices(self, places: list[Place]) -> torch.Tensor:
        """The same, as (..., outputs, inputs)."""
        return self.read(places).mT if places[0].is_transposed else self.read(places)

    def _load(self, groups: list[list[Place]]) -> None:
        for places in groups:
            values, is_weight = self.read(places).to(self.device), places[0].held.is_meta
            _put(places, torch.nn.Parameter(values, False) if is_weight else values)
        if groups:
            self._on_move()

    @contextlib.contextmanager
    def holding(self, prefix: str) -> Iterator[None]:
        """In the block, that layer is in memory, and so is all that belongs to no layer."""
        resident, self._resident = self._resident, []
        self._load(resident)
        groups = self._absent.pop(prefix, [])
        empties = [places[0].held for places in groups]
        try:
            self._load(groups)
            yield
        finally:
            for places, empty in zip(groups, empties, strict=True):
                _put(places, empty)
            self._absent[prefix] = groups
            if groups:
                self._on_move()

    def _call_layer(self, prefix: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self.holding(prefix):
            return forward(*args, **kwargs)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around a call of the model, whose errors become ours."""
        try:
            with torch.inference_mode(False), torch.no_grad(), skeleton.quietly(), self.holding(""):
                yield
        except (LowpError, MemoryError, torch.OutOfMemoryError):
            raise
        except NotTheModels as carrier:
            raise carrier.__cause__ or carrier from None
        except Exception as error:
            raise CannotRun(
                f"{self.where} cannot be run on text ({skeleton.first_line(error)})"
            ) from error

    def __call__(self, tokens: torch.Tensor) -> Any:
        """The model's output for a batch of token ids."""
        inputs: dict[str, Any] = {"input_ids": tokens.to(self.device)}
        if getattr(self.model.config, "is_encoder_decoder", False):
            inputs["decoder_input_ids"] = inputs["input_ids"]
        with self.running():
            return self.model(**inputs, **{"use_cache": False} if self.model.can_generate() else {})


class CannotRun(LowpValueError):
    """The model's own code fails on token ids."""


class NotTheModels(Exception):
    """Carries the error of a caller's function out through the model's code."""


def _put(places: list[Place], tensor: torch.Tensor) -> None:
    for place in places:
        setattr(place.module, place.attribute, tensor)


def open_streamed(path: Path, device: torch.device = CPU) -> Streamed:
    """A folder or a GGUF, with its own settings. No weight is read yet."""
    if path.is_dir():
        model = skeleton.build(config_in(path), path, dtype=torch.float32)
        found = Sources(model, Tensors(open_checkpoint(path), host_queue())).found
    else:
        model, weights = gguf.build(open_gguf(path), torch.float32)
        found = weights.found
    # A file may hold tied weights twice, in different formats.
    for first, *others in tied_places(model):
        for place in others if first.name in found else ():
            if place.name in found:
                _put([place], torch.nn.Parameter(torch.empty_like(first.held)))
    return Streamed(model, found, path, device)
