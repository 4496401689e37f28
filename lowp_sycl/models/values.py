"""From a file's bytes to values and on to another type, with errors that name the tensor."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from lowp_sycl.array.casts import cast
from lowp_sycl.array.creation import asnumpy
from lowp_sycl.array.functions import isfinite
from lowp_sycl.array.site import ArrayLike
from lowp_sycl.dtypes.formats import DTYPES
from lowp_sycl.errors import LowpValueError
from lowp_sycl.models.gguf_types import FLOATS
from lowp_sycl.models.safetensors_file import PACKED_FLOAT4
from lowp_sycl.models.stored import LARGEST_BLOCK, Bytes, Chunk, Stored
from lowp_sycl.quant import Quantized, dequantize, quantize
from lowp_sycl.quant.formats import FORMATS
from lowp_sycl.quant.ggml.faults import BadBlockError
from lowp_sycl.runtime.devices import DeviceLike, capabilities

#: 32 MiB as float32. A launch's overhead is lost in that, and malloc still reuses such buffers.
CHUNK_ELEMENTS = 1 << 23
_WIDEST_BYTES = 8


def chunks(tensor: Stored, device: DeviceLike) -> Iterator[Chunk]:
    allowed = capabilities(device).max_allocation_bytes // _WIDEST_BYTES
    return tensor.chunks(min(CHUNK_ELEMENTS, allowed - allowed % LARGEST_BLOCK))


def is_readable(tensor: Stored) -> bool:
    return tensor.type in DTYPES or tensor.type in FORMATS


def holds_reals(tensor: Stored) -> bool:
    return tensor.type not in DTYPES or DTYPES[tensor.type].is_float


def check_readable(tensor: Stored) -> None:
    if not is_readable(tensor):
        raise tensor.error(f"is {tensor.type}, a type that lowp_sycl does not read")


def on_host(tensor: Stored, data: Bytes, shape: tuple[int, ...], device: DeviceLike) -> Any:
    """`data`, which is all or part of `tensor`'s, as a NumPy array or a Quantized."""
    check_readable(tensor)
    if tensor.type not in DTYPES:
        return Quantized.from_bytes(data, tensor.type, shape, device=device)
    if tensor.type == PACKED_FLOAT4:
        data = np.stack([data & 15, data >> 4], axis=-1)
    return data.view(DTYPES[tensor.type].numpy).reshape(shape)


def read(chunk: Chunk, device: DeviceLike) -> ArrayLike:
    """A NumPy array that lp.quantize takes: the file's own memory, where its type allows."""
    host = on_host(chunk.tensor, chunk.data, chunk.shape, device)
    if isinstance(host, Quantized):
        return dequantize(host)
    return host if chunk.tensor.type in FLOATS else cast(host, "float32", device=device)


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


def check_kept(chunk: Chunk, device: DeviceLike) -> None:
    """A NaN ruins the model just as much in a tensor that is only copied."""
    if holds_reals(chunk.tensor) and is_readable(chunk.tensor):
        check_finite(chunk, read(chunk, device), device)


def convert(chunk: Chunk, values: ArrayLike, target: str, device: DeviceLike) -> Any:
    """The values of `chunk` in a GGUF type: an array for a float type, and else a Quantized."""
    if target in FLOATS:
        result = cast(values, target, device=device)
        if (index := _first_not_finite(result, device)) is not None:
            check_finite(chunk, values, device)
            raise _bad_value(chunk, values, index, target)
        return result
    try:
        return quantize(values, target, device=device)
    except BadBlockError as error:
        too_large_for = target if error.cause == "overflow" else ""
        raise _bad_value(chunk, values, error.index, too_large_for) from None
