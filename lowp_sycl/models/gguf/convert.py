"""Writing a GGUF model in other types."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import numpy as np

from lowp_sycl.models import values
from lowp_sycl.models.gguf import nvfp4
from lowp_sycl.models.gguf.file import (
    SPLIT_COUNT,
    SPLIT_KEYS,
    SPLIT_NUMBER,
    SPLIT_TENSORS,
    GgufModel,
    part_name,
)
from lowp_sycl.models.gguf.header import Field, alignment_of, header_bytes, padded
from lowp_sycl.models.gguf.imatrix import Imatrix
from lowp_sycl.models.gguf.mixtures import Mixture
from lowp_sycl.models.gguf.types import FLOATS
from lowp_sycl.models.mapped import Bytes, Progress
from lowp_sycl.models.plan import Step
from lowp_sycl.models.safetensors.coded import parts_of
from lowp_sycl.quant.quantized import Quantized
from lowp_sycl.runtime.devices import DeviceLike

QUANTIZATION_VERSION = 2


def check_sources(steps: Sequence[Step], allow_requantize: bool) -> None:
    for step in steps:
        if step.converts:
            values.check_readable(step.tensor)
            if step.tensor.type not in (*FLOATS, "float64") and not allow_requantize:
                raise step.tensor.error(
                    f"is already {step.tensor.type}, and quantizing twice loses more than once; "
                    "start from an F16, BF16 or F32 model, or pass --allow-requantize"
                )


def output_fields(
    model: GgufModel, mixture: Mixture, changes: Iterable[tuple[str, Field]]
) -> dict[str, Field]:
    fields = {key: field for key, field in model.header.fields.items() if key not in SPLIT_KEYS}
    file_type = fields.get("general.file_type")
    if mixture.file_type is not None:
        file_type = Field.of(mixture.file_type, "u4")
    version = "general.quantization_version", Field.of(QUANTIZATION_VERSION, "u4")
    for key, field in version, ("general.file_type", file_type), *changes:
        # A key that is set moves to the end, as it does in ggml.
        fields.pop(key, None)
        if field is not None:
            fields[key] = field
    return fields


class OutputFile:
    """Its size is known before anything is computed."""

    def __init__(self, path: Path, fields: Mapping[str, Field], steps: Sequence[Step]) -> None:
        self.path = path
        self.steps = steps
        self.alignment = alignment_of(fields)
        self._stored = [tensor for step in steps for tensor in step.stored]
        self._header = header_bytes(fields, self._stored)

    @property
    def header_bytes(self) -> int:
        return padded(len(self._header), self.alignment)

    @property
    def nbytes(self) -> int:
        return self.header_bytes + sum(padded(size, self.alignment) for *_, size in self._stored)

    def write(
        self, file: BinaryIO, imatrix: Imatrix, device: DeviceLike, progress: Progress
    ) -> None:
        """Each chunk is written while the next is computed, so two at most are in memory."""
        with ThreadPoolExecutor(1) as writer:
            writing: Future[int] = writer.submit(file.write, self._header)
            for piece in self._pieces(imatrix, device, progress):
                writing.result()
                writing = writer.submit(file.write, piece.data)
            writing.result()
        file.flush()

    def _padding(self, size: int) -> Iterator[Bytes]:
        if size % self.alignment:
            yield np.zeros(-size % self.alignment, np.uint8)

    def _pieces(self, imatrix: Imatrix, device: DeviceLike, progress: Progress) -> Iterator[Bytes]:
        yield from self._padding(len(self._header))
        for step in self.steps:
            importance = imatrix.of(step.tensor) if step.converts else None
            for chunk in values.chunks(step.tensor, device, importance):
                if step.converts:
                    result = values.convert(chunk, values.read(chunk, device), step.type, device)
                    yield result.data if isinstance(result, Quantized) else result.view(np.uint8)
                else:
                    values.check_kept(chunk, device)
                    yield chunk.data
                progress(chunk)
            yield from self._padding(step.stored[0][-1])
            for scales in _scales(step, device):
                yield scales
                yield from self._padding(scales.size)


def _scales(step: Step, device: DeviceLike) -> list[Bytes]:
    """The bytes of the tensors that follow an NVFP4 weight."""
    if not step.converts:
        return [part.data for part in parts_of(step.tensor)[1:]]
    if step.type != nvfp4.TYPE:
        return []
    scale = values.nvfp4_scale(step.tensor, device)
    return [np.full(step.tensor.experts, scale, np.float32).view(np.uint8)]


def split_like(
    model: GgufModel, path: Path, fields: Mapping[str, Field], steps: Sequence[Step]
) -> list[OutputFile]:
    """A file for each of the model's, with the same tensors. The first holds `fields`."""
    parts, count = [], len(model.files)
    for number, source in enumerate(model.files):
        own = {} if number else dict(fields)
        if count > 1:
            own[SPLIT_NUMBER] = Field.of(number, "u2")
            own[SPLIT_COUNT] = Field.of(count, "u2")
            own[SPLIT_TENSORS] = Field.of(sum(len(s.stored) for s in steps), "i4")
        part = path.parent / part_name(path.name.removesuffix(".gguf"), number, count)
        parts.append(OutputFile(part, own, [s for s in steps if s.tensor.path == source]))
    return parts
