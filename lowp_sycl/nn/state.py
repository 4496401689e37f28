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


class _Form(enum.Enum):
    """How a state dict holds a quantized weight."""

    PACKED = enum.auto()
    #: Under the usual key, for callers that look a parameter up by its name and store nothing.
    AS_IT_IS = enum.auto()
    DECODED = enum.auto()


_ASSIGNS = "assign_to_params_buffers"
_BY_NAME = "accelerate.big_modeling", "transformers.integrations.peft"


def cannot_save(library: str) -> LowpTypeError:
    return LowpTypeError(
        f"{library} could not load lowp_sycl's quantized layers again. For a model of "
        "transformers, use nn.save_pretrained(model, folder). For another, store its state_dict() "
        "with lp.save_safetensors, for nn.load_weights"
    )


def _form(key: str) -> _Form:
    """The one that the caller can use. torch does not tell a hook, so this reads the stack."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("peft."):
            # An adapter must load on a float model too. Of the base model it may hold only
            # `modules_to_save`, and the embeddings and the head, which are in no numbered layer.
            is_stored = ".modules_to_save." in key or not any(map(str.isdigit, key.split(".")))
            return _Form.DECODED if is_stored else _Form.AS_IT_IS
        if module in _BY_NAME:
            return _Form.AS_IT_IS
        if frame.f_code.co_name == "save_pretrained":
            raise cannot_save(module.partition(".")[0])
    return _Form.PACKED


def storable_codes(place: Place) -> Codes | None:
    """Files do not say which way round the codes are, so it must be the module's own way."""
    codes = codes_of(place.held)
    return codes if codes and codes.is_transposed == place.is_transposed else None


def _parameters(module: torch.nn.Module, prefix: str) -> list[tuple[str, str, Place]]:
    """For each: the usual key, the prefix of its packed keys, and its place."""
    return [
        (prefix + k, f"{prefix}{'' if k == 'weight' else k + '.'}packed.", Place("", module, k))
        for k, held in module._parameters.items()
        if held is not None
    ]


def _pack(module: torch.nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for key, own, place in _parameters(module, prefix):
        # With keep_vars, tracers ask for the parameters themselves.
        if not isinstance(weight := place.held, QuantizedWeight) or state[key] is weight:
            continue
        if (form := _form(key)) is _Form.AS_IT_IS:
            continue
        if form is _Form.DECODED or (codes := storable_codes(place)) is None:
            state[key] = weight.dequantize()
            continue
        state[key] = torch.empty(0, dtype=weight.dtype, device="cpu")
        fields = parsed(codes.description)[1]
        state.update({own + field: x for field, x in zip(fields, codes.bits, strict=True)})
        text = list(codes.description.encode())
        state[own + DESCRIPTION_KEY] = torch.tensor(text, dtype=torch.uint8, device="cpu")


def _taken(place: Place, state: dict[str, Any], own: str, assigns: bool) -> torch.Tensor:
    """What torch is to load. A quantized weight takes the stored format, and stays the same
    object, with its ties. One that has turned into floats gets the values."""
    description, bits = stored(state, own)
    weight, codes = place.held, Codes(description, list(bits.values()), place.is_transposed)
    if codes.shape != (wanted := tuple(weight.shape)):
        raise LowpTypeError(f"the shape of {own}* is {codes.shape}, but the layer's is {wanted}")
    new = of_codes(codes, weight.dtype)
    if not isinstance(weight, QuantizedWeight):
        return new.dequantize()
    if assigns:
        weight.data = new
    else:
        weight.copy_(new)
    return weight


def _unpack(
    module: torch.nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any
) -> None:
    *_, missing_keys, _, errors = rest
    for key, own, place in _parameters(module, prefix):
        if not (keys := [name for name in state if name.startswith(own)]):
            continue
        # Floats that were put under the usual key win.
        if key not in state or not state[key].numel():
            state[key] = place.held
            if keys == [own + DESCRIPTION_KEY] and (codes := codes_of(place.held)):
                # Savers keep one copy of tied tensors, and their loaders forgive just these keys.
                missing_keys += [own + field for field in parsed(codes.description)[1]]
            else:
                try:
                    state[key] = _taken(place, state, own, metadata.get(_ASSIGNS, False))
                except LowpError as error:
                    errors.append(str(error))
        for name in keys:
            del state[name]


def add_hooks(module: torch.nn.Module) -> None:
    """For a module that holds a quantized weight, or will."""
    if _pack not in module._state_dict_hooks.values():
        module._register_state_dict_hook(_pack)
        module.register_load_state_dict_pre_hook(_unpack)
