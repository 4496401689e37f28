"""The batches that nn.calibrate takes, as a model's arguments without their padding.

A mask hides padding from attention, but all other layers still compute it, and experts or a second
stack of layers lose track of which rows it is. So it is cut out before the model runs.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from lowp_sycl.errors import LowpTypeError

MASK = "attention_mask"


def arguments_of(model: torch.nn.Module, batch: Any) -> tuple[list[Any], dict[str, Any]]:
    """The positional arguments and the named ones. Those with a mask among them are all named."""
    if isinstance(batch, Mapping):
        given, named = [], dict(batch)
    else:
        given, named = list(batch) if isinstance(batch, tuple | list) else [batch], {}
    if not isinstance(first := next(iter([*given, *named.values()]), None), Tensor):
        raise LowpTypeError(f"a batch must hold tensors, not {type(first).__name__}")
    names = list(inspect.signature(model.forward).parameters)[: len(given)]
    if len(names) == len(given) and any(name.endswith(MASK) for name in names):
        return [], dict(zip(names, given, strict=True))
    return given, named


def _masks(named: Mapping[str, Any]) -> dict[str, Tensor]:
    """For each argument with a row of tokens for each sequence, which of them are no padding.
    "decoder_attention_mask" is for the arguments that start with "decoder_", and so on."""
    found: dict[str, Tensor] = {}
    prefixes = sorted((name.removesuffix(MASK) for name in named if name.endswith(MASK)), key=len)
    for prefix in prefixes:
        mask = named[prefix + MASK]
        if not isinstance(mask, Tensor) or mask.ndim != 2 or (mask < 0).any():
            continue
        own = [
            name
            for name, x in named.items()
            if isinstance(x, Tensor) and x.shape[:2] == mask.shape and name.startswith(prefix)
            if prefix or not name.startswith(("decoder_", "encoder_"))
        ]
        # Whisper's mask, for one, is along another axis of its features, and is not used.
        if len(own) > 1:
            found |= dict.fromkeys(own, mask.bool())
    return found


def unpadded(named: dict[str, Any], is_encoder_decoder: bool) -> list[dict[str, Any]] | None:
    """A batch for each set of sequences with the same padding. None if the arguments cannot be
    dealt out to the sequences, such as the patches of several images."""
    if is_encoder_decoder and "labels" in named:
        # They are the decoder's tokens, and -100 marks their padding.
        named = {"decoder_" * (name == "labels") + name: x for name, x in named.items()}
        named.setdefault(f"decoder_{MASK}", named["decoder_labels"] != -100)
    masks = _masks(named)
    sizes = {len(x) for x in named.values() if isinstance(x, Tensor) and x.ndim}
    batches = [named]
    if not all(mask.all() for mask in masks.values()):
        is_single = all(len(mask) == 1 for mask in masks.values())
        if len(sizes) > 1 and not is_single:
            return None
        batches = list(_parts(named, masks, is_single))
    return [{k.replace("decoder_labels", "labels"): x for k, x in own.items()} for own in batches]


def _parts(
    named: dict[str, Any], masks: dict[str, Tensor], is_single: bool
) -> Iterator[dict[str, Any]]:
    kinds = torch.cat([*masks.values()], 1).unique(dim=0, return_inverse=True)[1]
    for kind in kinds.unique():
        rows, part = (kinds == kind).nonzero()[:, 0], {}
        for name, x in named.items():
            x = x[rows] if isinstance(x, Tensor) and x.ndim and not is_single else x
            part[name] = x[:, masks[name][rows[0]]] if name in masks else x
        if all(part[name].shape[1] for name in masks):
            yield part
