"""A quantized weight in a state dict: plain tensors of integers, which safetensors can store.

A module's `weight` is under NAME.packed., and another attribute under NAME.ATTRIBUTE.packed.
"""

from __future__ import annotations

import sys
import traceback
from typing import Any

import torch

from lowp_sycl.errors import LowpError, LowpTypeError
from lowp_sycl.nn.packed import DESCRIPTION_KEY, parsed, stored
from lowp_sycl.nn.weight import QuantizedWeight, frozen


def _quantized(module: torch.nn.Module, prefix: str) -> list[tuple[str, str, QuantizedWeight]]:
    """The usual key, the prefix of the packed keys, and the weight."""
    return [
        (prefix + name, f"{prefix}{'' if name == 'weight' else name + '.'}packed.", weight)
        for name, weight in module._parameters.items()
        if isinstance(weight, QuantizedWeight)
    ]


def _refuse_transformers() -> None:
    """It would write our keys, and later fill the layers at random for want of its own."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        caller = frame.f_globals.get("__name__"), frame.f_code.co_name
        if caller == ("transformers.modeling_utils", "save_pretrained"):
            raise LowpTypeError(
                "transformers cannot load lowp_sycl's quantized layers; save the model with "
                "nn.save_pretrained(model, folder), or write a checkpoint for transformers with "
                "`lowp-sycl quantize`"
            )


def _pack(module: torch.nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for key, own, weight in _quantized(module, prefix):
        # With keep_vars, tracers ask for the parameters themselves.
        if state[key] is not weight:
            _refuse_transformers()
            del state[key]
            fields = parsed(weight.description)[1]
            state.update({own + field: x for field, x in zip(fields, weight.bits(), strict=True)})
            text = list(weight.description.encode())
            state[own + DESCRIPTION_KEY] = torch.tensor(text, dtype=torch.uint8, device="cpu")


def _take(weight: QuantizedWeight, state: dict[str, Any], own: str, assigns: bool) -> None:
    """The weight takes the stored format. Some formats differ in nothing but its name."""
    description, bits = stored(state, own)
    shape, wanted = parsed(description)[0].shape, parsed(weight.description)[0].shape
    if shape != wanted:
        raise LowpTypeError(f"the shape of {own}* is {shape}, but the layer's is {wanted}")
    new = QuantizedWeight(description, list(bits.values()), weight.dtype, weight.is_transposed)
    if description == weight.description and not assigns:
        for target, source in zip(weight.bits(), new.bits(), strict=True):
            target.copy_(source)
    else:
        new = new if assigns else new.mapped(lambda x: x.to(weight.device, copy=True))
        # The object stays the same, and so do its ties.
        torch.utils.swap_tensors(weight, frozen(new))


def _unpack(
    module: torch.nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any
) -> None:
    for key, own, weight in _quantized(module, prefix):
        if keys := [name for name in state if name.startswith(own)]:
            try:
                _take(weight, state, own, metadata.get("assign_to_params_buffers", False))
            except LowpError as error:
                rest[-1].append(str(error))
            for name in keys:
                del state[name]
            state[key] = weight


def add_hooks(module: torch.nn.Module) -> None:
    """For a module that holds a quantized weight, or will."""
    if _pack not in module._state_dict_hooks.values():
        module._register_state_dict_hook(_pack)
        module.register_load_state_dict_pre_hook(_unpack)
