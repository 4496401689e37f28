"""A quantized tensor whose codes and scales are separate tensors of a file."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from lowp_sycl.dtypes.formats import DTYPES
from lowp_sycl.models.mapped import FileTensor
from lowp_sycl.quant.api import dequantize_part
from lowp_sycl.quant.format import Layout
from lowp_sycl.quant.formats import spelled
from lowp_sycl.quant.quantized import Quantized, assemble
from lowp_sycl.runtime.devices import DeviceLike, queue_for

Host = npt.NDArray[Any]


@dataclass(frozen=True, eq=False)
class CodedTensor(FileTensor):
    """`data` is the codes as the file has them, and `type` describes the layout to a user."""

    layout: Layout
    #: The file's tensors that it is made of, with the codes first.
    parts: Sequence[FileTensor]
    #: Gives the arrays of a Quantized by attribute, in any shape, or their bytes.
    read_arrays: Callable[[], dict[str, Host]]

    @classmethod
    def of(
        cls,
        name: str,
        layout: Layout,
        parts: Sequence[FileTensor],
        read_arrays: Callable[[], dict[str, Host]],
    ) -> CodedTensor:
        codes, label = parts[0], layout.format.name
        if layout.format.block_size is None:
            label = (
                f"scaled {label}"
                if layout.block_size is None
                else spelled(label, layout.block_size)
            )
        return cls(name, label, layout.shape, codes.data, codes.path, layout, parts, read_arrays)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def load(self, device: DeviceLike) -> Quantized:
        """A copy on the device."""
        return self.on_host().to(device)

    def on_host(self) -> Quantized:
        """Its arrays may be views of the file."""
        found = self.read_arrays()
        wanted = self.layout.format.arrays(self.layout, "zero_point" in found)
        arrays = {
            field: found[field].reshape(-1).view(dtype.numpy).reshape(shape)
            for field, (shape, dtype) in wanted.items()
        }
        return assemble(self.layout, arrays, None)

    def values(self, first: int, shape: tuple[int, int], device: DeviceLike) -> Host:
        """A chunk's values in float32."""
        out = np.empty(shape, np.float32)
        dequantize_part(_loaded(self, queue_for(device)), first, out)
        return out


#: So that a tensor is loaded once for all its chunks, also when two models are read side by side.
_loaded = functools.lru_cache(maxsize=2)(CodedTensor.load)


def elements(tensor: FileTensor) -> Host:
    """A view of a tensor whose type takes whole bytes."""
    return tensor.data.view(DTYPES[tensor.type].numpy).reshape(tensor.shape)


def parts_of(tensor: FileTensor) -> Sequence[FileTensor]:
    """The tensors that its file holds for it."""
    return tensor.parts if isinstance(tensor, CodedTensor) else [tensor]
