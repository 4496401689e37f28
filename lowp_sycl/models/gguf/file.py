"""Opening a GGUF model, whole or split."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path

from lowp_sycl.errors import LowpValueError
from lowp_sycl.models.gguf import nvfp4
from lowp_sycl.models.gguf.header import MAGIC, MAX_AXES, Header, read_header
from lowp_sycl.models.mapped import INCOMPLETE, FileTensor, Model, by_name, leading_bytes

SPLIT_KEYS = SPLIT_NUMBER, SPLIT_COUNT, SPLIT_TENSORS = (
    "split.no",
    "split.count",
    "split.tensors.count",
)


@dataclass(frozen=True, eq=False)
class GgufModel(Model):
    #: The header of the first file, which holds the metadata.
    header: Header

    def shape_of(self, tensor: FileTensor) -> tuple[int, ...]:
        """ComfyUI's converter reshapes tensors to fit ggml's blocks, and records their shapes."""
        key = f"comfy.gguf.orig_shape.{tensor.name}"
        shape = self.header.value(key, list(tensor.shape))
        is_shape = isinstance(shape, list) and all(type(n) is int and n >= 0 for n in shape)
        if not is_shape or len(shape) > MAX_AXES or math.prod(shape) != tensor.size:
            raise tensor.error(f"has {tensor.size:,} elements, but {key} is {shape}")
        return tuple(shape)


def is_gguf(path: Path) -> bool:
    """Whether it is one, or is meant to be."""
    return not path.is_dir() and (leading_bytes(path).startswith(MAGIC) or path.suffix == ".gguf")


def _read(path: Path) -> Header:
    if path.is_dir() or not leading_bytes(path).startswith(MAGIC):
        raise LowpValueError(
            f"{path} is not a GGUF file; llama.cpp's convert_hf_to_gguf.py makes one from "
            "safetensors or PyTorch weights"
        )
    return read_header(path)


def _number(header: Header, key: str) -> int:
    value = header.value(key, 0)
    if not isinstance(value, int):
        raise LowpValueError(f"{header.path} has a {key} that is no integer; {INCOMPLETE}")
    return value


def part_name(stem: str, number: int, count: int) -> str:
    return f"{stem}-{number + 1:05}-of-{count:05}.gguf"


def _parts(given: Header) -> list[Header]:
    """All the files of the model that `given` is part of, in order."""
    path, count = given.path, _number(given, SPLIT_COUNT)
    if count <= 1:
        return [given]
    named = re.fullmatch(rf"(.*)-\d{{5}}-of-{count:05}\.gguf", path.name, re.DOTALL)
    if named is None:
        raise LowpValueError(
            f"{path} is one of {count} parts, but its name does not lead to the others; name them "
            f"NAME-00001-of-{count:05}.gguf and so on"
        )
    parts = []
    for number in range(count):
        part = path.with_name(part_name(named[1], number, count))
        if not part.exists():
            raise LowpValueError(f"{part} is missing; put all {count} parts in one folder")
        header = given if part == path else _read(part)
        if (_number(header, SPLIT_NUMBER), _number(header, SPLIT_COUNT)) != (number, count):
            raise LowpValueError(f"{part} is not part {number + 1} of {count}, as its name says")
        parts.append(header)
    claimed, found = _number(parts[0], SPLIT_TENSORS), sum(len(part.tensors) for part in parts)
    if claimed != found:
        raise LowpValueError(
            f"{parts[0].path} claims {claimed} tensors, but its parts hold {found}; they are not "
            "of one model"
        )
    return parts


def open_gguf(path: Path) -> GgufModel:
    """Map the model that `path` holds, or is any part of."""
    parts = _parts(_read(path))
    header = parts[0]
    return GgufModel(
        path,
        [part.path for part in parts],
        nvfp4.joined(by_name(tensor for part in parts for tensor in part.tensors)),
        lambda: {key: header.value(key) for key in header.fields},
        header,
    )
