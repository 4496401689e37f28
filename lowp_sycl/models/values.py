"""From a file's bytes to values and on to another type, with errors that name the tensor."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from lowp_sycl.array.casts import cast
from lowp_sycl.array.creation import asarray, asnumpy
from lowp_sycl.array.functions import isfinite, scale
from lowp_sycl.array.kinds import ArrayLike
from lowp_sycl.dtypes.formats import DTYPES
from lowp_sycl.errors import LowpValueError
from lowp_sycl.models.gguf import nvfp4
from lowp_sycl.models.gguf.types import FLOATS
from lowp_sycl.models.mapped import LARGEST_BLOCK, Bytes, Chunk, FileTensor, Floats
from lowp_sycl.models.safetensors.coded import CodedTensor
from lowp_sycl.models.safetensors.header import PACKED_FLOAT4
from lowp_sycl.quant.api import dequantize, largest_magnitude, quantize
from lowp_sycl.quant.formats import FORMATS
from lowp_sycl.quant.ggml.faults import BadBlockError
from lowp_sycl.quant.measure import ErrorStats
from lowp_sycl.quant.quantized import Quantized, assemble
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
    tensor: FileTensor, device: DeviceLike, importance: Floats | None = None
) -> Iterator[Chunk]:
    return tensor.chunks(_chunk_limit(device), importance)


def bands(tensor: FileTensor, device: DeviceLike, height: int) -> Iterator[Chunk]:
    """The chunks of a matrix, each a multiple of `height` whole rows but for the last."""
    unit = math.lcm(LARGEST_BLOCK, min(height * tensor.row_size, tensor.size))
    return tensor.chunks(max(_chunk_limit(device) // unit, 1) * unit)


def is_readable(tensor: FileTensor) -> bool:
    return isinstance(tensor, CodedTensor) or tensor.type in DTYPES or tensor.type in FORMATS


def holds_reals(tensor: FileTensor) -> bool:
    return tensor.type not in DTYPES or DTYPES[tensor.type].is_float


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


def read(chunk: Chunk, device: DeviceLike) -> ArrayLike:
    """A NumPy array that lp.quantize takes: the file's own memory, where its type allows."""
    if isinstance(chunk.tensor, CodedTensor):
        return chunk.tensor.values(chunk.first, chunk.shape, device)
    host = on_host(chunk.tensor, chunk.data, chunk.shape, device)
    if isinstance(host, Quantized):
        return dequantize(host)
    return host if chunk.tensor.type in FLOATS else cast(host, "float32", device=device)


def resident(chunk: Chunk, device: DeviceLike) -> ArrayLike:
    """The values, checked to be finite, where several kernels can read them without a copy each."""
    values = read(chunk, device)
    if not (capabilities(device).shares_host_memory and values.flags.aligned):
        values = asarray(values, device=device)
    check_finite(chunk, values, device)
    return values


def _first_not_finite(values: ArrayLike, device: DeviceLike) -> int | None:
    finite = asnumpy(isfinite(values, device=device))
    return None if finite.all() else int(finite.argmin())


def _bad_value(
    chunk: Chunk, values: ArrayLike, index: int, too_large_for: str = ""
) -> LowpValueError:
    place = [int(k) for k in np.unravel_index(chunk.first + index, chunk.tensor.shape)]
    if too_large_for:
        return chunk.tensor.error(
            f"is too large for {too_large_for}, from {place} on; give it a wider type, such as BF16"
        )
    value = str(float(asnumpy(values).flat[index])).replace("nan", "NaN")
    return chunk.tensor.error(f"holds {value} at {place}; fetch or convert the model again")


def check_finite(chunk: Chunk, values: ArrayLike, device: DeviceLike) -> None:
    if (index := _first_not_finite(values, device)) is not None:
        raise _bad_value(chunk, values, index)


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
    if holds_reals(chunk.tensor) and is_readable(chunk.tensor):
        check_finite(chunk, read(chunk, device), device)


@functools.lru_cache(maxsize=1)
def nvfp4_scale(tensor: FileTensor, device: DeviceLike) -> float:
    """What goes into its NAME.scale."""
    return nvfp4.scale_for(peak(tensor, device))


def convert(chunk: Chunk, values: ArrayLike, target: str, device: DeviceLike) -> Any:
    """The values of `chunk` in a GGUF type: an array for a float type, and else a Quantized. For
    NVFP4 they are divided by the tensor's scale."""
    if target == nvfp4.TYPE:
        values = cast(values, "float32", device=device)
        scale(values, 1 / nvfp4_scale(chunk.tensor, device), out=values, device=device)
    if target in FLOATS:
        result = cast(values, target, device=device)
        if (index := _first_not_finite(result, device)) is not None:
            check_finite(chunk, values, device)
            raise _bad_value(chunk, values, index, target)
        return result
    importance = chunk.importance
    if importance is None and FORMATS[target].needs_importance:
        # Plans let only the embeddings and the output come here. Their columns count alike.
        importance = np.ones(chunk.shape[1], np.float32)
    try:
        return quantize(values, target, importance=importance, device=device)
    except BadBlockError as error:
        too_large_for = target if error.cause == "overflow" else ""
        raise _bad_value(chunk, values, error.index, too_large_for) from None


def converted_back(chunk: Chunk, values: ArrayLike, target: str, device: DeviceLike) -> Any:
    """What a reader gets from the result of `convert`, as lp.error takes it."""
    result = convert(chunk, values, target, device)
    if target != nvfp4.TYPE:
        return result
    return scale(dequantize(result), nvfp4_scale(chunk.tensor, device), device=device)
