"""A Quantized in the only terms that torch keeps, moves and traces: tensors and a string.

The tensors are the bits of its arrays, as integers, so that no change of a model's dtype rounds
them. The string is its description, in JSON. Both are stored in state dicts, so they must go on
loading.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lowp_sycl.array.kinds import adapter_of, viewed_as
from lowp_sycl.array.tensors import to_torch
from lowp_sycl.dtypes.formats import DTYPES, UINT8, DType
from lowp_sycl.errors import LowpError, LowpValueError
from lowp_sycl.ops.operand import Shape
from lowp_sycl.quant import spec
from lowp_sycl.quant.format import Layout
from lowp_sycl.quant.quantized import Quantized, assemble
from lowp_sycl.runtime.devices import host_queue

VERSION = 1
#: In a state dict, the description has this name beside those of the arrays.
DESCRIPTION_KEY = "_extra_state"
#: The arrays that all the matrices of a stack share.
SHARED = ("tensor_scale", "order")


def describe(layout: Layout, has_zero_point: bool) -> str:
    scale_dtype = layout.scale_dtype and layout.scale_dtype.name
    content = {"version": VERSION, **spec.to_dict(layout), "scale_dtype": scale_dtype}
    return json.dumps({**content, "zero_point": has_zero_point})


@functools.lru_cache(maxsize=1024)
def parsed(description: str) -> tuple[Layout, dict[str, tuple[Shape, DType]]]:
    """The layout, and the shape and type of each array."""
    content = json.loads(description)
    if content["version"] != VERSION:
        raise LowpValueError(f"it is in version {content['version']!r}; upgrade lowp_sycl")
    layout = spec.from_dict(content).with_scale_dtype(content["scale_dtype"])
    return layout, layout.format.arrays(layout, content["zero_point"])


def with_shape(description: str, shape: Shape) -> str:
    """Of some matrices of a stack in which each has scales of its own."""
    layout, fields = parsed(description)
    axis = None if layout.axis is None else len(shape) - 1
    return describe(layout._replace(shape=shape, axis=axis), "zero_point" in fields)


def _integer(dtype: DType) -> DType:
    return UINT8 if dtype.itemsize == 1 else DTYPES[f"int{8 * dtype.itemsize}"]


def packed(q: Quantized) -> tuple[str, list[torch.Tensor]]:
    """The description and the bits, which are views where torch can view `q`."""
    q._layout.require_whole_rows()
    description = describe(q._layout, "zero_point" in q._arrays)
    fields = parsed(description)[1].items()
    return description, [to_torch(viewed_as(q._arrays[k], _integer(own))) for k, (_, own) in fields]


def unpacked(description: str, bits: Sequence[torch.Tensor]) -> Quantized:
    """A view. Zero points of 4 bits stay in their bytes, since torch lacks their type."""
    layout, fields = parsed(description)
    pairs = zip(fields.items(), bits, strict=True)
    arrays = {
        field: x.contiguous() if dtype.width == 4 else viewed_as(x.contiguous(), dtype)
        for (field, (_, dtype)), x in pairs
    }
    queue = host_queue() if bits[0].is_cpu else adapter_of(bits[0]).read(bits[0], "w").queue
    return assemble(layout, arrays, queue)


def stored(state: Mapping[str, Any], prefix: str) -> tuple[str, dict[str, torch.Tensor]]:
    """The description and the bits that a state dict has under `prefix`, checked."""
    bits = {}
    try:
        description = bytes(to_torch(state[prefix + DESCRIPTION_KEY]).tolist()).decode()
        for field, (shape, dtype) in parsed(description)[1].items():
            bits[field], integer = to_torch(state[prefix + field]), _integer(dtype).name
            if (bits[field].shape, bits[field].dtype) != (shape, getattr(torch, integer)):
                raise LowpValueError(f"{field} must be torch.{integer} of shape {shape}")
    except (LowpError, ValueError, TypeError, KeyError) as error:
        cause = f"{error} is missing" if type(error) is KeyError else error
        raise LowpValueError(f"{prefix}* is not the state of a quantized layer: {cause}") from error
    return description, bits


class PackedWeight(torch.nn.Module):
    """Pickled models of earlier releases name this class. Their layers held their weights in its
    buffers, and take them out as they are unpickled."""
