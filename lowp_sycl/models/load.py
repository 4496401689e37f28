"""lp.load_safetensors, lp.load_gguf and lp.load_imatrix."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from lowp_sycl._torch import uncompiled
from lowp_sycl.array.array import Array
from lowp_sycl.array.creation import asarray
from lowp_sycl.errors import LowpError, LowpMemoryError, LowpTypeError, warn
from lowp_sycl.models.gguf.file import open_gguf
from lowp_sycl.models.gguf.imatrix import read_imatrix
from lowp_sycl.models.mapped import Floats, Model
from lowp_sycl.models.resident import release
from lowp_sycl.models.safetensors import stored
from lowp_sycl.models.safetensors.checkpoint import open_checkpoint
from lowp_sycl.models.safetensors.coded import CodedTensor
from lowp_sycl.models.safetensors.file import open_safetensors
from lowp_sycl.models.values import on_host
from lowp_sycl.quant.quantized import Quantized, assemble
from lowp_sycl.runtime.devices import DeviceLike, queue_for

_Opened = TypeVar("_Opened")
_CACHE_LINE_BYTES = 64


class MissingFileError(LowpError, FileNotFoundError):
    """There is no file at a model's path."""


class MissingTensorError(LowpError, KeyError):
    """A model has no tensor of that name."""


class Tensors(Mapping[str, Array | Quantized]):
    """A model's tensors by name. Each look-up copies one from the mapped file to the device."""

    # Mapping's own == would load every tensor.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, model: Model, device: DeviceLike) -> None:
        self._model = model
        self._queue = queue_for(device)

    @functools.cached_property
    def metadata(self) -> Mapping[str, Any]:
        """The file's keys, with Python's numbers, strings and lists as values."""
        return self._model.read_metadata()

    def __getitem__(self, name: str) -> Array | Quantized:
        if name not in self:
            raise MissingTensorError(f"{self._model.path} has no tensor {name!r}")
        tensor = self._model.tensors[name]
        try:
            if isinstance(tensor, CodedTensor):
                return self._copied(tensor.on_host())
            shape = self._model.shape_of(tensor)
            return self._copied(on_host(tensor, tensor.data, shape, self._queue))
        except LowpMemoryError as error:
            raise LowpMemoryError(f"{tensor.path}: tensor '{name}': {error}") from error
        finally:
            release(tensor.data)

    def _copied(self, host: Any) -> Array | Quantized:
        if isinstance(host, Quantized):
            return host.to(self._queue)
        return asarray(host, device=self._queue)

    def __contains__(self, name: object) -> bool:
        return name in self._model.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._model.tensors)

    def __len__(self) -> int:
        return len(self._model.tensors)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors in {str(self._model.path)!r}>"


class HostTensors(Tensors):
    """Its copies are NumPy's arrays. An lp.Array would load dpnp, whose code takes 200 MB."""

    def _copied(self, host: Any) -> Any:
        if isinstance(host, Quantized):
            arrays = {field: self._copied(x) for field, x in host._arrays.items()}
            return assemble(host._layout, arrays, self._queue)
        memory = np.empty(host.nbytes + _CACHE_LINE_BYTES, np.uint8)
        start = -memory.ctypes.data % _CACHE_LINE_BYTES
        copy = memory[start : start + host.nbytes].view(host.dtype).reshape(host.shape)
        copy[...] = host
        return copy


def _checked_path(path: Any) -> Path:
    if not isinstance(path, str | bytes | os.PathLike):
        raise LowpTypeError(f"path must be a string or a Path, not {type(path).__name__}")
    return Path(os.fsdecode(path))


def _open(opener: Callable[[Path], _Opened], path: Any) -> _Opened:
    try:
        return opener(_checked_path(path))
    except FileNotFoundError as error:
        raise MissingFileError(error.errno, error.strerror, error.filename) from None


def load_safetensors(path: str | os.PathLike[str], *, device: DeviceLike = None) -> Tensors:
    """A lazy mapping from names to lp.Arrays. `path` is a file, a folder of shards or its index."""
    return Tensors(_open(open_safetensors, path), device)


def load_checkpoint(folder: str | os.PathLike[str], *, device: DeviceLike = None) -> Tensors:
    """A Hugging Face model as a lazy mapping, in which a quantized "NAME.weight" is one Quantized.

    config.json names the scheme: compressed-tensors, GPTQ, AWQ, auto-round, fp8, MXFP8, ModelOpt or
    gpt-oss's MXFP4. Any other is refused, and so is an unknown setting. One file of ComfyUI's
    scaled fp8 needs no config. The scales of activations are left out.
    """
    return Tensors(_open(open_checkpoint, folder), device)


@uncompiled
def save_safetensors(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Store arrays and Quantized, which load_safetensors returns bit for bit.

    The file appears whole or not at all, and replaces one of that name.
    """
    stored.save(_checked_path(path), tensors, metadata)


def load_gguf(path: str | os.PathLike[str], *, device: DeviceLike = None) -> Tensors:
    """A lazy mapping from names to lp.Arrays and lp.Quantized. `path` may be any part of a split
    model. Shapes are in NumPy's order, the reverse of ggml's, and are the ones from before
    ComfyUI's converter changed them. An NVFP4 weight includes its NAME.scale."""
    return Tensors(_open(open_gguf, path), device)


def load_imatrix(path: str | os.PathLike[str]) -> Mapping[str, Floats]:
    """What lp.quantize takes as `importance`, by tensor name, from a file of llama-imatrix.

    An array has the shape (columns,) or (experts, columns). Where the file does not record the
    experts, their rows follow each other in one axis.
    """
    imatrix, found = _open(lambda file: read_imatrix(str(file)), path), {}
    for name in imatrix.entries:
        means, had_zeros = imatrix.means(name)
        if had_zeros:
            message = f"{imatrix.path}: importance that is all zero is taken as ones, in {name!r}"
            warn(message)
        found[name] = means[0] if len(means) == 1 else means
    return found
