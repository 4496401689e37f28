"""A quantized weight in a state dict: plain tensors of integers, which safetensors can store.

A module's `weight` is under NAME.packed., and another attribute under NAME.ATTRIBUTE.packed.
The usual key holds an empty tensor. A loader that knows nothing of ours then fails on its shape,
where it would take a missing key as leave to fill the layer at random.
"""

from __future__ import annotations

import enum
import sys
import traceback
from typing import Any

import torch

from lowp_sycl.errors import LowpError, LowpTypeError
from lowp_sycl.models.rules.modules import Place
from lowp_sycl.nn.codes import Codes
from lowp_sycl.nn.packed import DESCRIPTION_KEY, parsed, stored
from lowp_sycl.nn.weight import QuantizedWeight, codes_of, of_codes


class _Use(enum.Enum):
    """What a state dict is wanted for."""

    STORING = enum.auto()
    #: PEFT picks its own keys. An adapter that holds a base layer must also load on a float model.
    ADAPTER = enum.auto()
    #: accelerate looks each parameter up by its name, and puts it back as it is.
    OFFLOADING = enum.auto()
    #: PEFT's `modules_to_save` must have the same keys whether they are trained or frozen.
    FLOATS = enum.auto()


def _use(key: str) -> _Use:
    """torch passes a hook nothing about its caller, so this reads the call stack."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("peft."):
            is_copy = module == "peft.utils.other" or ".modules_to_save." in key
            return _Use.FLOATS if is_copy else _Use.ADAPTER
        if module == "accelerate.big_modeling":
            return _Use.OFFLOADING
        if frame.f_code.co_name == "save_pretrained":
            raise LowpTypeError(
                f"{module.partition('.')[0]} could not load lowp_sycl's quantized layers again. "
                "For a model of transformers, use nn.save_pretrained(model, folder). For another, "
                "store its state_dict() with lp.save_safetensors, for nn.load_weights"
            )
    return _Use.STORING


def storable_codes(place: Place) -> Codes | None:
    """Files do not say which way round the codes are, so it must be the module's own way."""
    codes = codes_of(place.held)
    return codes if codes and codes.is_transposed == place.is_transposed else None


def _quantized(module: torch.nn.Module, prefix: str) -> list[tuple[str, str, Place]]:
    """The usual key, the prefix of the packed keys, and the weight's place."""
    return [
        (prefix + k, f"{prefix}{'' if k == 'weight' else k + '.'}packed.", Place("", module, k))
        for k, weight in module._parameters.items()
        if isinstance(weight, QuantizedWeight)
    ]


def _pack(module: torch.nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for key, own, place in _quantized(module, prefix):
        # With keep_vars, tracers ask for the parameters themselves.
        if state[key] is place.held or (use := _use(key)) is _Use.OFFLOADING:
            continue
        if use is _Use.FLOATS or (codes := storable_codes(place)) is None:
            state[key] = place.held.dequantize()
            continue
        state[key] = torch.empty(0, dtype=torch.uint8, device="cpu")
        if use is _Use.ADAPTER:
            del state[key]
        fields = parsed(codes.description)[1]
        state.update({own + field: x for field, x in zip(fields, codes.bits, strict=True)})
        text = list(codes.description.encode())
        state[own + DESCRIPTION_KEY] = torch.tensor(text, dtype=torch.uint8, device="cpu")


def _take(place: Place, state: dict[str, Any], own: str, assigns: bool) -> None:
    """The weight takes the stored format. The object stays the same, and so do its ties."""
    description, bits = stored(state, own)
    weight, codes = place.held, Codes(description, list(bits.values()), place.is_transposed)
    if codes.shape != (wanted := tuple(weight.shape)):
        raise LowpTypeError(f"the shape of {own}* is {codes.shape}, but the layer's is {wanted}")
    if assigns:
        weight.data = of_codes(codes, weight.dtype)
    else:
        weight.copy_(of_codes(codes, weight.dtype))


def _unpack(
    module: torch.nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any
) -> None:
    for key, own, place in _quantized(module, prefix):
        if keys := [name for name in state if name.startswith(own)]:
            try:
                _take(place, state, own, metadata.get("assign_to_params_buffers", False))
            except LowpError as error:
                rest[-1].append(str(error))
            for name in keys:
                del state[name]
            state[key] = place.held


def add_hooks(module: torch.nn.Module) -> None:
    """For a module that holds a quantized weight, or will."""
    if _pack not in module._state_dict_hooks.values():
        module._register_state_dict_hook(_pack)
        module.register_load_state_dict_pre_hook(_unpack)
