"""Writing a GGUF model in other types."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from lowp_sycl.array.kinds import OfKind
from lowp_sycl.models import values
from lowp_sycl.models.gguf import nvfp4, types
from lowp_sycl.models.gguf.file import (
    SPLIT_COUNT,
    SPLIT_KEYS,
    SPLIT_NUMBER,
    SPLIT_TENSORS,
    GgufModel,
    part_name,
)
from lowp_sycl.models.gguf.header import Field, alignment_of, header_bytes, padded
from lowp_sycl.models.mapped import Chunk, Progress
from lowp_sycl.models.recipe import FileStep
from lowp_sycl.models.rules.mixtures import Mixture
from lowp_sycl.models.run import Quantizer, run
from lowp_sycl.models.safetensors.coded import parts_of
from lowp_sycl.models.sinks.writer import writing
from lowp_sycl.quant.quantized import Quantized
from lowp_sycl.quant.spec import FLOATS, Result

QUANTIZATION_VERSION = 2


def stored(step: FileStep) -> list[tuple[str, tuple[int, ...], str, int]]:
    """The name, shape, type and size of each tensor that a GGUF gets for the step."""
    tensor = step.tensor
    if step.target is None:
        return [(t.name, t.shape, t.type, t.nbytes) for t in parts_of(tensor)]
    own = tensor.name, tensor.shape, step.type, types.TYPES[step.type].bytes_for(tensor.size)
    scale = nvfp4.scale_name(tensor), (tensor.experts,), "float32", 4 * tensor.experts
    return [own, scale] if step.target.has_factor else [own]


def check_sources(steps: Sequence[FileStep], allow_requantize: bool) -> None:
    for step in steps:
        if step.target:
            values.check_readable(step.tensor)
            if step.tensor.type not in (*FLOATS, "float64") and not allow_requantize:
                raise step.tensor.error(
                    f"is already {step.tensor.type}, and quantizing twice loses more than once; "
                    "start from an F16, BF16 or F32 model, or pass --allow-requantize"
                )


def output_fields(
    model: GgufModel, mixture: Mixture, changes: Iterable[tuple[str, Field | None]]
) -> dict[str, Field]:
    """A change to None removes its key."""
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

    def __init__(self, path: Path, fields: Mapping[str, Field], steps: Sequence[FileStep]) -> None:
        self.path = path
        self.steps = steps
        self.alignment = alignment_of(fields)
        self._stored = [tensor for step in steps for tensor in stored(step)]
        self._header = header_bytes(fields, self._stored)

    @property
    def header_bytes(self) -> int:
        return padded(len(self._header), self.alignment)

    @property
    def nbytes(self) -> int:
        return self.header_bytes + sum(padded(size, self.alignment) for *_, size in self._stored)

    def write(self, file: BinaryIO, quantizer: Quantizer, progress: Progress) -> None:
        offsets, end = {}, self.header_bytes
        for name, *_, size in self._stored:
            offsets[name], end = end, end + padded(size, self.alignment)
        with writing(file, self._header, offsets, end) as self._put:
            run([self.steps], quantizer, self, progress)

    def take(self, step: FileStep, chunk: Chunk, x: OfKind, result: Result | None) -> None:
        tensor = step.tensor
        if result is None:
            data, once = chunk.data, {part.name: part.data for part in parts_of(tensor)[1:]}
        else:
            data = result.value.data if isinstance(result.value, Quantized) else result.value
            scales = np.full(tensor.experts, result.factor, np.float32) if result.factor else None
            once = {} if scales is None else {nvfp4.scale_name(tensor): scales.view(np.uint8)}
        self._put(lambda: {tensor.name: data, **(once if chunk.first == 0 else {})})


def split_like(
    model: GgufModel, path: Path, fields: Mapping[str, Field], steps: Sequence[FileStep]
) -> list[OutputFile]:
    """A file for each of the model's, with the same tensors. The first holds `fields`."""
    parts, count = [], len(model.files)
    for number, source in enumerate(model.files):
        own = {} if number else dict(fields)
        if count > 1:
            own[SPLIT_NUMBER] = Field.of(number, "u2")
            own[SPLIT_COUNT] = Field.of(count, "u2")
            own[SPLIT_TENSORS] = Field.of(sum(len(stored(s)) for s in steps), "i4")
        part = path.parent / part_name(path.name.removesuffix(".gguf"), number, count)
        parts.append(OutputFile(part, own, [s for s in steps if s.tensor.path == source]))
    return parts
