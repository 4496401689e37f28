"""lp.load_safetensors and lp.load_gguf."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lowp_sycl.array.array import Array
from lowp_sycl.array.creation import asarray
from lowp_sycl.errors import LowpError, LowpMemoryError, LowpTypeError
from lowp_sycl.models.gguf_file import open_gguf
from lowp_sycl.models.safetensors_file import open_safetensors
from lowp_sycl.models.stored import Model
from lowp_sycl.models.values import on_host
from lowp_sycl.quant import Quantized
from lowp_sycl.runtime.devices import DeviceLike, queue_for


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
        host = on_host(tensor, tensor.data, tensor.shape, self._queue)
        try:
            if isinstance(host, Quantized):
                return host.to(self._queue)
            return asarray(host, device=self._queue)
        except LowpMemoryError as error:
            raise LowpMemoryError(f"{tensor.path}: tensor '{name}': {error}") from error

    def __contains__(self, name: object) -> bool:
        return name in self._model.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._model.tensors)

    def __len__(self) -> int:
        return len(self._model.tensors)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors in {str(self._model.path)!r}>"


def _load(opener: Callable[[Path], Model], path: Any, device: DeviceLike) -> Tensors:
    if not isinstance(path, str | bytes | os.PathLike):
        raise LowpTypeError(f"path must be a string or a Path, not {type(path).__name__}")
    try:
        return Tensors(opener(Path(os.fsdecode(path))), device)
    except FileNotFoundError as error:
        raise MissingFileError(error.errno, error.strerror, error.filename) from None


def load_safetensors(path: str | os.PathLike[str], *, device: DeviceLike = None) -> Tensors:
    """A lazy mapping from names to lp.Arrays. `path` is a file, a folder of shards or its index."""
    return _load(open_safetensors, path, device)


def load_gguf(path: str | os.PathLike[str], *, device: DeviceLike = None) -> Tensors:
    """A lazy mapping from names to lp.Arrays and lp.Quantized. `path` may be any part of a split
    model. Shapes are in NumPy's order, the reverse of ggml's."""
    return _load(open_gguf, path, device)
