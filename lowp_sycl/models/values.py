"""From a file's bytes to values and on to another type, with errors that name the tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from lowp_sycl.array.casts import cast
from lowp_sycl.array.creation import asarray, asnumpy
from lowp_sycl.array.functions import isfinite
from lowp_sycl.array.kinds import OfKind
from lowp_sycl.dtypes.formats import DTYPES
from lowp_sycl.errors import LowpValueError
from lowp_sycl.models.mapped import LARGEST_BLOCK, Bytes, Chunk, FileTensor, Floats
from lowp_sycl.models.safetensors.coded import CodedTensor
from lowp_sycl.models.safetensors.header import PACKED_FLOAT4
from lowp_sycl.quant.api import dequantize, largest_magnitude
from lowp_sycl.quant.formats import FORMATS
from lowp_sycl.quant.measure import ErrorStats
from lowp_sycl.quant.quantized import Quantized, assemble
from lowp_sycl.quant.spec import FLOATS
from lowp_sycl.runtime.devices import DeviceLike, capabilities, queue_for

#: 32 MiB as float32: large enough that a launch's overhead does not count, and small enough that
#: malloc reuses the buffers rather than mapping new ones.
CHUNK_ELEMENTS = 1 << 23
_WIDEST_BYTES = 8

NO_ERROR = ErrorStats(0.0, 0.0, 0.0, 0)


def _chunk_limit(device: DeviceLike) -> int:
    allowed = capabilities(device).max_allocation_bytes // _WIDEST_BYTES
    return min(CHUNK_ELEMENTS, allowed - allowed % LARGEST_BLOCK)


def chunks(
    tensor: FileTensor, device: DeviceLike, importance: Floats | None = None, height: int = 0
) -> Iterator[Chunk]:
    """With a `height`, each is a multiple of so many whole rows, but for a matrix's last."""
    limit = _chunk_limit(device)
    if height and tensor.size:
        matrix_size = math.prod(tensor.shape[-2:])
        unit = math.lcm(LARGEST_BLOCK, min(height * tensor.row_size, matrix_size))
        limit = max(limit // unit, 1) * unit
    return tensor.chunks(limit, importance, by_matrix=height > 1)


def is_readable(tensor: FileTensor) -> bool:
    return isinstance(tensor, CodedTensor) or tensor.type in DTYPES or tensor.type in FORMATS


def check_readable(tensor: FileTensor) -> None:
    if not is_readable(tensor):
        raise tensor.error(f"is {tensor.type}, a type that lowp_sycl does not read")


def on_host(tensor: FileTensor, data: Bytes, shape: tuple[int, ...], device: DeviceLike) -> Any:
    """`data`, which is all or part of `tensor`'s, as a NumPy array or a Quantized."""
    check_readable(tensor)
    if tensor.type not in DTYPES:
        layout = FORMATS[tensor.type].stored_layout(shape)
        return assemble(layout, {"data": data.reshape(layout.data_shape)}, queue_for(device))
    if tensor.type == PACKED_FLOAT4 and tensor.nbytes < tensor.size:
        data = np.stack([data & 15, data >> 4], axis=-1)
    return data.view(DTYPES[tensor.type].numpy).reshape(shape)


def read(chunk: Chunk, device: DeviceLike) -> OfKind:
    """A NumPy array that lp.quantize takes: the file's own memory, where its type allows."""
    if isinstance(chunk.tensor, CodedTensor):
        return chunk.tensor.values(chunk.first, chunk.shape, device)
    host = on_host(chunk.tensor, chunk.data, chunk.shape, device)
    if isinstance(host, Quantized):
        return dequantize(host)
    return host if chunk.tensor.type in FLOATS else cast(host, "float32", device=device)


def resident(chunk: Chunk, device: DeviceLike) -> OfKind:
    """The values, checked to be finite, where several kernels can read them without a copy each."""
    values = read(chunk, device)
    if not (capabilities(device).shares_host_memory and values.flags.aligned):
        values = asarray(values, device=device)
    check_finite(chunk, values, device)
    return values


def first_not_finite(values: OfKind, device: DeviceLike) -> int | None:
    finite = asnumpy(isfinite(values, device=device))
    return None if finite.all() else int(finite.argmin())


def bad_value(chunk: Chunk, values: OfKind, index: int, too_large_for: str = "") -> LowpValueError:
    place = [int(k) for k in np.unravel_index(chunk.first + index, chunk.tensor.shape)]
    if too_large_for:
        return chunk.tensor.error(
            f"is too large for {too_large_for}, from {place} on; give it a wider type, such as BF16"
        )
    value = str(float(asnumpy(values).flat[index])).replace("nan", "NaN")
    return chunk.tensor.error(f"holds {value} at {place}; fetch or convert the model again")


def check_finite(chunk: Chunk, values: OfKind, device: DeviceLike) -> None:
    if (index := first_not_finite(values, device)) is not None:
        raise bad_value(chunk, values, index)


def peak(tensor: FileTensor, device: DeviceLike) -> float:
    """The largest magnitude among its values, which must be finite."""
    largest = 0.0
    for chunk in chunks(tensor, device):
        x = read(chunk, device)
        if not np.isfinite(own := largest_magnitude(x, device)):
            check_finite(chunk, x, device)
        largest = max(largest, own)
    return largest


def check_kept(chunk: Chunk, device: DeviceLike) -> None:
    """A NaN ruins the model just as much in a tensor that is only copied."""
    if chunk.tensor.holds_reals and is_readable(chunk.tensor):
        check_finite(chunk, read(chunk, device), device)
