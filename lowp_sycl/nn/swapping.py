"""Finds a model's weights, and puts quantized layers in the place of torch's."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from lowp_sycl.errors import LowpTypeError, warn
from lowp_sycl.nn.layers import Embedding, Layer, Linear
from lowp_sycl.nn.packed import PackedWeight

_HOOKS = [name for name in vars(torch.nn.Module()) if "forward" in name or "backward" in name]


class Place(NamedTuple):
    """One name under which a model holds a tensor, or a quantized layer holds its weight."""

    #: The module's name in the model.
    path: str
    module: torch.nn.Module
    attribute: str

    @property
    def name(self) -> str:
        return f"{self.path}.{self.attribute}" if self.path else self.attribute

    @property
    def held(self) -> Any:
        """The tensor, or the PackedWeight."""
        is_packed = isinstance(self.module, Layer) and self.attribute == "weight"
        return self.module.packed if is_packed else getattr(self.module, self.attribute)


def tied_places(model: torch.nn.Module) -> list[list[Place]]:
    """For each parameter, buffer and quantized weight, all the places that hold it."""
    if not isinstance(model, torch.nn.Module):
        raise LowpTypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    groups = collections.defaultdict(list)
    for path, module in model.named_modules(remove_duplicate=False):
        if not isinstance(module, PackedWeight):
            names = [*module._parameters, *module._buffers]
            for attribute in ["weight", *names] if isinstance(module, Layer) else names:
                if (place := Place(path, module, attribute)).held is not None:
                    groups[id(place.held)].append(place)
    return list(groups.values())


def is_transposed(module: torch.nn.Module) -> bool:
    """Whether it is the Conv1D of transformers' GPT-2: a Linear whose weight is (in, out)."""
    return (type(module).__module__, type(module).__name__) == (
        "transformers.pytorch_utils",
        "Conv1D",
    )


def obstacle(place: Place) -> str | None:
    """Why a quantized layer cannot take the place of this module, if it cannot."""
    module, kind = place.module, type(place.module).__name__
    base = next((c for c in (torch.nn.Linear, torch.nn.Embedding) if isinstance(module, c)), None)
    if place.attribute == "weight" and isinstance(module, Layer):
        return None
    if place.attribute != "weight" or not (base or is_transposed(module)):
        return f"no quantized layer stands for a {kind}"
    if isinstance(module, NonDynamicallyQuantizableLinear):
        return "MultiheadAttention reads its weight directly"
    own = {*module._parameters, *module._buffers, *module._modules} - {"weight", "bias"}
    if own or "forward" in vars(module) or (base and type(module).forward is not base.forward):
        return f"a {kind} with a forward or tensors of its own"
    if getattr(module, "max_norm", None) is not None:
        return "max_norm changes the weight"
    if not place.path:
        raise LowpTypeError(
            f"model is itself a {kind}, which cannot be swapped in place; put it in a "
            "torch.nn.Sequential"
        )
    return None


def swap(model: torch.nn.Module, places: Iterable[Place], packed: PackedWeight) -> None:
    """Give each place, none of which has an obstacle, a layer on this one weight."""
    layers: dict[int, Layer] = {}
    for path, old, _ in places:
        if isinstance(old, Layer):
            old.packed = packed
            continue
        if id(old) not in layers:
            layers[id(old)] = _replacement(old, packed)
        parent, _, name = path.rpartition(".")
        setattr(model.get_submodule(parent), name, layers[id(old)])


def _replacement(old: torch.nn.Module, packed: PackedWeight) -> Layer:
    new: Layer
    if isinstance(old, torch.nn.Embedding):
        new = Embedding(packed, dtype=old.weight.dtype)
        new.padding_idx = old.padding_idx
    else:
        new = Linear(packed, old.bias)
    # The same dicts, so that the hooks' handles still remove them.
    for name in _HOOKS:
        setattr(new, name, getattr(old, name))
    new.train(old.training)
    return new


def leave_fused_paths(model: torch.nn.Module) -> None:
    """torch's encoder has a path for inference that reads its layers' weights directly."""
    for module in model.modules():
        is_encoder = isinstance(module, torch.nn.TransformerEncoder)
        is_layer = isinstance(module, torch.nn.TransformerEncoderLayer)
        if (is_encoder or is_layer) and any(isinstance(m, Layer) for m in module.modules()):
            setattr(module, "use_nested_tensor" if is_encoder else "activation_relu_or_gelu", False)


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def report(function: str, notes: Mapping[str, Sequence[str]]) -> None:
    """One warning at the user's call, with a line for each note and the names that it is about."""
    if notes:
        lines = "".join(f"\n  {note}: {listed(names)}" for note, names in notes.items())
        warn(f"{function}:{lines}")
