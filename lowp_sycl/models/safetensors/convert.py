"""Writing a Hugging Face model as a compressed-tensors checkpoint."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from lowp_sycl.dtypes.limits import limits_of
from lowp_sycl.errors import LowpValueError
from lowp_sycl.models import values
from lowp_sycl.models.companions import Companions
from lowp_sycl.models.mapped import Chunk, FileTensor, Progress
from lowp_sycl.models.output import new_file
from lowp_sycl.models.safetensors import compressed, plan
from lowp_sycl.models.safetensors.checkpoint import (
    CONFIG,
    find_scheme,
    is_scheme_part,
    read_config,
)
from lowp_sycl.models.safetensors.coded import Host
from lowp_sycl.models.safetensors.compressed import Scheme
from lowp_sycl.models.safetensors.file import open_safetensors
from lowp_sycl.models.safetensors.header import FILE_TYPES, Header
from lowp_sycl.models.safetensors.parts import WIDE_FLOATS
from lowp_sycl.models.safetensors.plan import LayerStep
from lowp_sycl.quant.api import nvfp4_part, quantize
from lowp_sycl.quant.quantized import Quantized
from lowp_sycl.runtime.devices import DeviceLike

INDEX = "model.safetensors.index.json"
#: The files of an earlier output that a new one makes stale.
OWN_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_ORIGINAL = "quantizing twice loses more than once, so start from the model that it was made from"

#: What a chunk adds to the output's tensors, by name. It is called in the thread that writes.
_Pieces = Callable[[], dict[str, Host]]


class Shard:
    """Its size is known before anything is computed."""

    def __init__(self, path: Path, steps: Sequence[LayerStep]) -> None:
        self.path, self.steps = path, steps
        entries = {name: entry for step in steps for name, entry in step.entries.items()}
        self.header = Header(entries, {"format": "pt"})
        self.nbytes = self.header.file_size


class Conversion:
    """A shard for each of the model's, a config and an index, and copies of its other files."""

    def __init__(self, folder: Path, output: Path, scheme: Scheme) -> None:
        self.model = open_safetensors(folder)
        if not (folder / CONFIG).exists():
            raise LowpValueError(f"{folder} has no {CONFIG}; give a Hugging Face model's folder")
        self._config = read_config(folder / CONFIG)
        if find_scheme(folder)[1] is not None:
            raise LowpValueError(f"{folder} is already quantized; {_ORIGINAL}")
        for tensor in self.model.tensors.values():
            if tensor.type not in FILE_TYPES or is_scheme_part(tensor):
                raise tensor.error(f"is quantized, or part of a quantized weight; {_ORIGINAL}")
        self.steps = plan.plan(self.model, self._config, scheme)
        self.notices = list(plan.notices(self.model, self._config, self.steps))
        self._layers = {step.tensor.name: step.tensor for step in self.steps if step.converts}
        for tensor in self._layers.values():
            if tensor.type not in WIDE_FLOATS:
                raise tensor.error(f"is already {tensor.type}; {_ORIGINAL}")
        sources, self.shards = sorted({step.tensor.path for step in self.steps}), []
        for number, source in enumerate(sources, 1):
            part = f"-{number:05}-of-{len(sources):05}" if len(sources) > 1 else ""
            own = [step for step in self.steps if step.tensor.path == source]
            self.shards.append(Shard(output / f"model{part}.safetensors", own))
        self._output, self.companions = output, Companions(self.model)
        self.notices += [
            f"{path.name} links to a file outside the model, and is not copied"
            for path in self.companions.left
        ]
        #: The files that the output must not replace.
        self.inputs = [*self.model.files, folder / CONFIG, *self.companions.paths]

    def write(self, folder: Path, device: DeviceLike, progress: Progress) -> None:
        self.companions.copy(folder, self._output)
        config = plan.output_config(self._config, self.steps)
        if isinstance(origin := config.get("_name_or_path"), str) and Path(origin).is_absolute():
            config["_name_or_path"] = Path(origin).name
        _write_json(folder / CONFIG, config, self.model.path / CONFIG)
        if len(self.shards) > 1:
            places = {name: s.path.name for s in self.shards for name in s.header.offsets}
            total = sum(step.nbytes for step in self.steps)
            _write_json(
                folder / INDEX,
                {"metadata": {"total_size": total}, "weight_map": places},
                self.model.path / CONFIG,
            )
        peak = functools.cache(lambda tensor: values.peak(tensor, device))

        def shared_peak(tensor: FileTensor) -> float:
            return max(map(peak, plan.joined_with(tensor, self._layers)))

        for shard in self.shards:
            with new_file(folder / shard.path.name, self.model.files) as file:
                _write_shard(file, shard, shared_peak, device, progress)


def _write_json(path: Path, content: Any, source: Path) -> None:
    with new_file(path, [source]) as file:
        file.write(f"{json.dumps(content, indent=2)}\n".encode())


def _chunks(step: LayerStep, device: DeviceLike) -> Iterator[Chunk]:
    """A layer is cut only between rows that share no scale."""
    if step.scheme is None:
        return values.chunks(step.tensor, device)
    return values.bands(step.tensor, device, step.layout.block_rows)


def _quantized(
    chunk: Chunk, step: LayerStep, peak: Callable[[FileTensor], float], device: DeviceLike
) -> Quantized:
    x, layout = values.read(chunk, device), step.layout
    if "tensor_scale" in layout.format.takes:
        return nvfp4_part(x, peak(chunk.tensor), device)
    options: dict[str, Any] = {"axis": layout.axis, "block_size": layout.block_size}
    q = quantize(
        x, layout.format.name, **options, scale_dtype=layout.scale_dtype, check=False, device=device
    )
    # NaN or infinity gives a NaN scale, which as bits is larger than any other.
    dtype = layout.format.arrays(layout)["scale"][1]
    if q.scale.view(dtype.bits).max() > limits_of(dtype).bits["max"]:
        values.check_finite(chunk, x, device)
    return q


def _pieces(
    chunk: Chunk, step: LayerStep, peak: Callable[[FileTensor], float], device: DeviceLike
) -> _Pieces:
    name = chunk.tensor.name
    if step.scheme is None:
        values.check_kept(chunk, device)
        return lambda: {name: chunk.data}
    arrays = _quantized(chunk, step, peak, device)._arrays
    return lambda: {
        name + suffix: piece
        for suffix, piece in compressed.pieces(step.layout, arrays, chunk.first == 0).items()
    }


def _write_shard(
    file: BinaryIO,
    shard: Shard,
    peak: Callable[[FileTensor], float],
    device: DeviceLike,
    progress: Progress,
) -> None:
    """Each chunk is written while the next is computed."""
    places = dict(shard.header.offsets)

    def write(pieces: _Pieces) -> None:
        for name, piece in pieces().items():
            file.seek(places[name])
            places[name] += file.write(piece.reshape(-1).view(np.uint8).data)

    with ThreadPoolExecutor(1) as writer:
        file.write(shard.header.bytes)
        writing = writer.submit(write, dict)
        for step in shard.steps:
            for chunk in _chunks(step, device):
                pieces = _pieces(chunk, step, peak, device)
                writing.result()
                writing = writer.submit(write, pieces)
                progress(chunk)
        writing.result()
