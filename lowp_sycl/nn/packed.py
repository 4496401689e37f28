"""A Quantized in the only terms that torch keeps, moves and traces: tensors and a string.

The tensors are the bits of its arrays, as integers, so that no change of a model's dtype rounds
them. The string is its description, in JSON. Both are stored in state dicts, so they must go on
loading.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from lowp_sycl.array.kinds import storage_of, viewed_as
from lowp_sycl.array.tensors import to_torch
from lowp_sycl.dtypes.formats import DTYPES, UINT8, DType
from lowp_sycl.errors import LowpError, LowpTypeError, LowpValueError
from lowp_sycl.ops.operand import Shape
from lowp_sycl.quant.format import Layout
from lowp_sycl.quant.formats import lookup
from lowp_sycl.quant.quantized import Quantized, assemble
from lowp_sycl.runtime.devices import devices, queue_for

VERSION = 1
#: torch's name for what `get_extra_state` returns.
DESCRIPTION_KEY = "_extra_state"


def _describe(q: Quantized) -> str:
    scale_dtype = q._layout.scale_dtype
    content = {"version": VERSION, "format": q.format, "shape": q.shape, "axis": q.axis}
    content |= {"block_size": q.block_size, "scale_dtype": scale_dtype and scale_dtype.name}
    return json.dumps({**content, "zero_point": q.zero_point is not None})


@functools.lru_cache(maxsize=1024)
def parsed(description: str) -> tuple[Layout, dict[str, tuple[Shape, DType]]]:
    """The layout, and the shape and type of each array."""
    content = json.loads(description)
    if content["version"] != VERSION:
        raise LowpValueError(f"it is in version {content['version']!r}; upgrade lowp_sycl")
    fmt = lookup(content["format"])
    layout = fmt.layout(tuple(content["shape"]), content["axis"], content["block_size"])
    layout = layout.with_scale_dtype(content["scale_dtype"])
    return layout, fmt.arrays(layout, content["zero_point"])


def _integer(dtype: DType) -> DType:
    return UINT8 if dtype.itemsize == 1 else DTYPES[f"int{8 * dtype.itemsize}"]


@functools.cache
def _host_queue() -> Any:
    """Where weights in host memory are worked on. Any other device would copy them in each call."""
    return queue_for(next((caps for caps in devices() if caps.shares_host_memory), None))


def unpacked(description: str, bits: Sequence[torch.Tensor]) -> Quantized:
    """A view. Zero points of 4 bits stay in their bytes, since torch lacks their type."""
    layout, fields = parsed(description)
    pairs = zip(fields.items(), bits, strict=True)
    arrays = {
        field: x.contiguous() if dtype.width == 4 else viewed_as(x.contiguous(), dtype)
        for (field, (_, dtype)), x in pairs
    }
    queue = _host_queue() if bits[0].is_cpu else storage_of(bits[0], "weight").queue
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
    """Holds a Quantized matrix as buffers. Layers whose weights are tied share one."""

    def __init__(self, weight: Quantized) -> None:
        super().__init__()
        if not isinstance(weight, Quantized):
            raise LowpTypeError(
                f"weight must be an lp.Quantized, not {type(weight).__name__}; make one with "
                "lp.quantize"
            )
        if weight.ndim != 2:
            raise LowpValueError(f"weight must be a matrix, but its shape is {weight.shape}")
        weight._layout.require_whole_rows()
        self.description, self.shape = _describe(weight), weight.shape
        self._hold(
            {
                field: to_torch(viewed_as(weight._arrays[field], _integer(dtype)))
                for field, (_, dtype) in parsed(self.description)[1].items()
            }
        )

    def _hold(self, bits: dict[str, torch.Tensor]) -> None:
        self._buffers.clear()
        for field, tensor in bits.items():
            self.register_buffer(field, tensor)
        self._fields = tuple(bits)
        self._view: tuple[list[int], Quantized] | None = None

    def bits(self) -> list[torch.Tensor]:
        return [getattr(self, field) for field in self._fields]

    def quantized(self) -> Quantized:
        """A view of the buffers: the same object, for as long as they stay where they are."""
        addresses = [x.data_ptr() for x in self.bits()]
        if self._view is None or self._view[0] != addresses:
            self._view = addresses, unpacked(self.description, self.bits())
        return self._view[1]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_view": None}

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        # Module.type converts integers too.
        def keeping_type(x: torch.Tensor) -> torch.Tensor:
            changed = fn(x)
            return changed if changed.dtype == x.dtype else x.to(changed.device)

        self._view = None
        return super()._apply(keeping_type, recurse)

    def get_extra_state(self) -> torch.Tensor:
        """A tensor, because safetensors stores nothing else."""
        return torch.tensor(list(self.description.encode()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: torch.Tensor) -> None:
        """`_load_from_state_dict` has read it, since the buffers' shapes follow from it."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """The weight takes the stored format. Some formats differ in nothing but its name."""
        errors = rest[-1]
        if any(key.startswith(prefix) for key in state):
            try:
                description, bits = stored(state, prefix)
            except LowpError as error:
                errors.append(str(error))
                return
            if (shape := parsed(description)[0].shape) != self.shape:
                errors.append(f"the shape of {prefix}* is {shape}, but the layer's is {self.shape}")
                return
            if description != self.description:
                device, self.description = self.data.device, description
                self._hold({field: torch.empty_like(x, device=device) for field, x in bits.items()})
        super()._load_from_state_dict(state, prefix, *rest)

    def extra_repr(self) -> str:
        return str(parsed(self.description)[0])
