"""Reading and writing the header of a GGUF file, versions 2 and 3.

All numbers are little-endian, and a string is its length (uint64) and its UTF-8 bytes.

    "GGUF", the version (uint32), the count of tensors and that of keys (uint64)
    each key:     its name, the type of its value (uint32), the value
    each tensor:  its name, its count of axes (uint32), their sizes with the row's first (uint64),
                  its type (uint32), its offset in the data (uint64)
    the data, which like each tensor in it starts at a multiple of general.alignment
"""

from __future__ import annotations

import bisect
import io
import itertools
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lowp_sycl.errors import LowpValueError
from lowp_sycl.models.gguf import types
from lowp_sycl.models.mapped import INCOMPLETE, FileTensor

MAGIC = b"GGUF"
ALIGNMENT = "general.alignment"

# Far above any real model: they bound the time and memory that a damaged header can take.
MAX_HEADER_BYTES = 128 << 20
MAX_ENTRIES = 1 << 16
MAX_NESTING = 16
MAX_AXES = 32

#: The types of a key's value, in the order of their numbers. A scalar goes by its NumPy code.
#: An array is its items' type (uint32), their count (uint64) and the items.
FIELD_TYPES = ("u1", "i1", "u2", "i2", "u4", "i4", "f4", "?", "str", "array", "u8", "i8", "f8")

_LENGTH = struct.Struct("<Q")
#: The fewest bytes that a key with its value, and a tensor's description, can take.
_KEY_BYTES, _TENSOR_BYTES = 13, 24


def _string_bytes(text: str) -> bytes:
    encoded = text.encode(errors="surrogateescape")
    return _LENGTH.pack(len(encoded)) + encoded


def _decode(source: io.BytesIO, value_type: str, count: int = 1) -> list[Any]:
    if value_type == "str":
        strings = (source.read(*_LENGTH.unpack(source.read(8))) for _ in range(count))
        return [string.decode(errors="surrogateescape") for string in strings]
    if value_type == "array":
        heads = (struct.unpack("<IQ", source.read(12)) for _ in range(count))
        return [_decode(source, FIELD_TYPES[item_type], items) for item_type, items in heads]
    dtype = np.dtype(value_type)
    return list(np.frombuffer(source.read(count * dtype.itemsize), dtype).tolist())


class Field(NamedTuple):
    """A key's value. It stays encoded, since a vocabulary is slow to decode and is only copied."""

    type: str
    encoded: bytes | memoryview

    @classmethod
    def of(cls, value: float | str, value_type: str) -> Field:
        if isinstance(value, str):
            return cls(value_type, _string_bytes(value))
        return cls(value_type, np.array(value, value_type).tobytes())

    def decode(self) -> Any:
        return _decode(io.BytesIO(self.encoded), self.type)[0]


@dataclass(frozen=True, eq=False)
class Header:
    path: Path
    fields: dict[str, Field]
    tensors: list[FileTensor]

    def value(self, key: str, default: Any = None) -> Any:
        return self.fields[key].decode() if key in self.fields else default


class _Description(NamedTuple):
    """What a header says of a tensor."""

    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int


class _Reader:
    """Moves through a mapped file, and checks every count against its size before acting on it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = np.asarray(np.memmap(path, mode="r"))
        self.view = self.file.data[:MAX_HEADER_BYTES]
        self.place = len(MAGIC)

    def error(self, cause: str) -> LowpValueError:
        return LowpValueError(f"{self.path} {cause}")

    def expect(self, nbytes: int) -> None:
        if self.place + nbytes > self.file.size:
            raise self.error(
                f"has {self.file.size:,} bytes, but its header claims more; {INCOMPLETE}"
            )
        if self.place + nbytes > MAX_HEADER_BYTES:
            raise self.error(f"has a header past the limit of {MAX_HEADER_BYTES >> 20} MiB")

    def take(self, nbytes: int) -> memoryview:
        self.expect(nbytes)
        self.place += nbytes
        return self.view[self.place - nbytes : self.place]

    def number(self, nbytes: int) -> int:
        return int.from_bytes(self.take(nbytes), "little")

    def string(self) -> str:
        return str(self.take(self.number(8)), errors="surrogateescape")

    def count(self, what: str, least_bytes: int) -> int:
        count = self.number(8)
        self.expect(count * least_bytes)
        if count > MAX_ENTRIES:
            raise self.error(f"claims {count:,} {what}, past the limit of {MAX_ENTRIES:,}")
        return count

    def value_type(self) -> str:
        number = self.number(4)
        if number >= len(FIELD_TYPES):
            raise self.error(f"has a key of the unknown type {number}; {INCOMPLETE}")
        return FIELD_TYPES[number]

    def skip(self, value_type: str, count: int = 1, depth: int = 0) -> None:
        if value_type not in ("str", "array"):
            self.take(count * np.dtype(value_type).itemsize)
            return
        self.expect(count * _LENGTH.size)
        if value_type == "str":
            # This loop sees every token of a vocabulary, so it leaves the check to `take`.
            end, last = self.place, len(self.view) - 8
            for _ in range(count):
                end += 8 + (_LENGTH.unpack_from(self.view, end)[0] if end <= last else 0)
            self.take(end - self.place)
        elif depth == MAX_NESTING:
            raise self.error(f"nests arrays past the limit of {MAX_NESTING}")
        else:
            for _ in range(count):
                self.skip(self.value_type(), self.number(8), depth + 1)

    def fields(self, count: int) -> dict[str, Field]:
        fields = {}
        for _ in range(count):
            key, value_type, start = self.string(), self.value_type(), self.place
            if key in fields:
                raise self.error(f"has the key '{key}' twice; {INCOMPLETE}")
            self.skip(value_type)
            fields[key] = Field(value_type, self.view[start : self.place])
        return fields

    def description(self) -> _Description:
        name, axes = self.string(), self.number(4)
        if axes > MAX_AXES:
            raise self.error(f"holds tensor '{name}' with {axes} axes; the limit is {MAX_AXES}")
        shape = tuple(reversed([self.number(8) for _ in range(axes)]))
        return _Description(name, shape, self.number(4), self.number(8))

    def tensors(self, count: int, alignment: int) -> list[FileTensor]:
        described = [self.description() for _ in range(count)]
        base = padded(self.place, alignment)
        starts = sorted({base + entry.offset for entry in described} | {self.file.size})
        tensors, spans = [], []
        for name, shape, type_id, offset in described:
            kind, start = types.by_id(type_id), base + offset
            if kind.block_bytes:
                stop = start + kind.bytes_for(math.prod(shape))
            else:
                # A type of unknown size reaches to whatever comes next.
                stop = starts[min(bisect.bisect(starts, start), len(starts) - 1)]
            tensor = FileTensor(name, kind.name, shape, self.file[start:stop], self.path)
            if stop > self.file.size:
                raise self.error(
                    f"has {self.file.size:,} bytes, but tensor '{name}' ends at {stop:,}; "
                    + INCOMPLETE
                )
            # With an axis of 0 there are no bytes, however large the other axes are.
            if math.prod(filter(None, shape)) >> 56:
                raise tensor.error(f"has the impossible shape {shape}; {INCOMPLETE}")
            if tensor.row_size % kind.block_size:
                raise tensor.error(f"has rows of {tensor.row_size}, which {kind.name} cannot hold")
            tensors.append(tensor)
            if tensor.size:
                spans.append((start, stop, name))
        for (_, stop, name), (start, _, following) in itertools.pairwise(sorted(spans)):
            if start < stop:
                raise self.error(f"puts '{name}' and '{following}' in one place; {INCOMPLETE}")
        return tensors


def padded(nbytes: int, alignment: int) -> int:
    return nbytes + -nbytes % alignment


def alignment_of(fields: Mapping[str, Field]) -> int:
    """0 if the key is of the wrong type."""
    stated = fields.get(ALIGNMENT, Field.of(32, "u4"))
    return stated.decode() if stated.type == "u4" else 0


def read_header(path: Path) -> Header:
    """Map a file that starts with MAGIC."""
    reader = _Reader(path)
    version = reader.number(4)
    if version in (2 << 24, 3 << 24):
        raise reader.error("is big-endian; convert it with gguf-convert-endian")
    if version not in (2, 3):
        raise reader.error(f"is of GGUF version {version}, but only versions 2 and 3 are read")
    tensor_count = reader.count("tensors", _TENSOR_BYTES)
    fields = reader.fields(reader.count("keys", _KEY_BYTES))
    alignment = alignment_of(fields)
    if alignment.bit_count() != 1:
        raise reader.error(f"has a {ALIGNMENT} that is no uint32 power of 2; {INCOMPLETE}")
    return Header(path, fields, reader.tensors(tensor_count, alignment))


def header_bytes(
    fields: Mapping[str, Field], tensors: Sequence[tuple[str, tuple[int, ...], str, int]]
) -> bytes:
    """A header without its padding. Each tensor is its name, shape, type and size."""
    parts: list[bytes | memoryview] = [MAGIC, struct.pack("<IQQ", 3, len(tensors), len(fields))]
    for key, field in fields.items():
        parts += _string_bytes(key), struct.pack("<I", FIELD_TYPES.index(field.type)), field.encoded
    offset, alignment = 0, alignment_of(fields)
    for name, shape, type_name, nbytes in tensors:
        axes, type_id = len(shape), types.id_of(type_name)
        numbers = struct.pack(f"<I{axes}QIQ", axes, *reversed(shape), type_id, offset)
        parts += _string_bytes(name), numbers
        offset += padded(nbytes, alignment)
    return b"".join(parts)
