"""The gguf package's reader and writer, adapted to headers that are large or untrue.

Importing this module needs the package, so it is imported on first use.
"""

from __future__ import annotations

import io
import itertools
import math
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from lowp_sycl._extras import require
from lowp_sycl.errors import LowpValueError
from lowp_sycl.models.gguf_types import TensorType, tensor_types
from lowp_sycl.models.stored import INCOMPLETE, Stored

gguf = require("gguf")
ValueType = gguf.GGUFValueType

# Far above any real model: they bound the time and memory that a damaged header can take.
MAX_HEADER_BYTES = 128 << 20
MAX_ENTRIES = 1 << 16
MAX_NESTING = 16

MAX_AXES = 4

_LENGTH = struct.Struct("<Q")
_ARRAY_HEAD = struct.Struct("<IQ")
#: The fewest bytes that a key with its value, and a tensor's description, can take.
_KEY_BYTES, _TENSOR_BYTES = 13, 24


class Reader(gguf.GGUFReader):  # type: ignore[name-defined, misc]
    """Checks every count against the file's size before it acts on it.

    A value stays one run of bytes until `value` decodes it. The base class makes two NumPy arrays
    for each token, which takes seconds for a vocabulary.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.stored: list[Stored] = []
        try:
            super().__init__(path)
        except LowpValueError:
            raise
        except struct.error:
            raise self._overrun(len(self.data) + 1) from None
        except (ValueError, KeyError) as error:
            raise self._error(f"has a GGUF header that cannot be read ({error})") from error

    def value(self, key: str, default: Any = None) -> Any:
        field = self.fields.get(key)
        if field is None:
            return default
        return self._decode(io.BytesIO(field.parts[-1]), field.types[0])[0]

    def _error(self, cause: str) -> LowpValueError:
        return LowpValueError(f"{self.path} {cause}")

    def _overrun(self, end: int) -> LowpValueError:
        if end > len(self.data):
            return self._error(
                f"has {len(self.data):,} bytes, but its header claims more; {INCOMPLETE}"
            )
        return self._error(f"has a header past the limit of {MAX_HEADER_BYTES >> 20} MiB")

    def _reach(self, end: int) -> int:
        if end > min(len(self.data), MAX_HEADER_BYTES):
            raise self._overrun(end)
        return end

    def _get(
        self, offset: int, dtype: npt.DTypeLike, count: int = 1, override_order: Any = None
    ) -> npt.NDArray[Any]:
        if self.byte_order != "I":
            raise self._error("is big-endian; convert it with gguf-convert-endian")
        self._reach(offset + np.dtype(dtype).itemsize * int(count))
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _skip(self, offset: int, value_type: int, count: int = 1, depth: int = 0) -> int:
        """The offset after `count` values."""
        scalar = self.gguf_scalar_to_np.get(ValueType(value_type))
        if scalar is not None:
            return self._reach(offset + count * np.dtype(scalar).itemsize)
        self._reach(offset + count * _LENGTH.size)
        if value_type == ValueType.STRING:
            data, length_at, end = memoryview(self.data), _LENGTH.unpack_from, len(self.data)
            for _ in range(count):
                offset += 8 + length_at(data, offset)[0]
                if offset > end:
                    break
            return self._reach(offset)
        if depth == MAX_NESTING:
            raise self._error(f"nests arrays past the limit of {MAX_NESTING}")
        for _ in range(count):
            item_type, items = _ARRAY_HEAD.unpack_from(self.data, offset)
            offset = self._skip(offset + _ARRAY_HEAD.size, item_type, items, depth + 1)
        return offset

    def _decode(self, source: io.BytesIO, value_type: int, count: int = 1) -> list[Any]:
        if value_type == ValueType.STRING:
            strings = (source.read(*_LENGTH.unpack(source.read(8))) for _ in range(count))
            return [string.decode(errors="surrogateescape") for string in strings]
        if value_type == ValueType.ARRAY:
            heads = (_ARRAY_HEAD.unpack(source.read(_ARRAY_HEAD.size)) for _ in range(count))
            return [self._decode(source, *head) for head in heads]
        dtype = np.dtype(self.gguf_scalar_to_np[value_type])
        return list(np.frombuffer(source.read(count * dtype.itemsize), dtype).tolist())

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[npt.NDArray[Any]], list[int], list[Any]]:
        value_type = ValueType(int(raw_type))
        size = self._skip(orig_offs, value_type) - orig_offs
        # The base class reads general.alignment from its part, so a scalar keeps its dtype.
        dtype = self.gguf_scalar_to_np.get(value_type, np.uint8)
        return size, [self._get(orig_offs, np.uint8, size).view(dtype)], [0], [value_type]

    def _check_count(self, offset: int, count: int, least_bytes: int, what: str) -> None:
        if offset + count * least_bytes > len(self.data):
            raise self._overrun(offset + count * least_bytes)
        if count > MAX_ENTRIES:
            raise self._error(f"claims {count:,} {what}, past the limit of {MAX_ENTRIES:,}")

    def _build_fields(self, offs: int, count: int) -> int:
        self._check_count(offs, int(count), _KEY_BYTES, "keys")
        # The base class has put the version and the counts among the keys.
        self.fields.clear()
        return int(super()._build_fields(offs, count))

    def _build_tensor_info(self, offs: int, count: int) -> Any:
        self._check_count(offs, int(count), _TENSOR_BYTES, "tensors")
        return super()._build_tensor_info(offs, count)

    def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
        """Fills `stored`, with sizes in Python's integers: NumPy's would wrap."""
        types = {int(known.ggml): known for known in tensor_types().values()}
        data, spans = np.asarray(self.data), []
        for field in fields:
            dims, type_id, offset = field.parts[-3], *(int(part[0]) for part in field.parts[-2:])
            where = f"holds tensor '{field.name}'"
            if len(dims) > MAX_AXES:
                raise self._error(f"{where} with {len(dims)} axes, but GGUF allows {MAX_AXES}")
            if type_id not in types:
                raise self._error(f"{where} of unknown type {type_id}; try pip install -U gguf")
            kind, shape = types[type_id], tuple(reversed(dims.tolist()))
            start = int(start_offs) + offset
            stop = start + kind.bytes_for(math.prod(shape))
            if stop > len(data):
                raise self._error(
                    f"has {len(data):,} bytes, but tensor '{field.name}' ends at {stop:,}; "
                    + INCOMPLETE
                )
            # An axis of 0 hides the others from the check above.
            if math.prod(filter(None, shape)) >> 56:
                raise self._error(f"{where} with the impossible shape {shape}; {INCOMPLETE}")
            tensor = Stored(field.name, kind.name, shape, data[start:stop], self.path)
            if tensor.row_size % kind.block_size:
                raise tensor.error(f"has rows of {tensor.row_size}, which {kind.name} cannot hold")
            self.stored.append(tensor)
            if stop > start:
                spans.append((start, stop, field.name))
        spans.sort()
        for (_, stop, name), (start, _, following) in itertools.pairwise(spans):
            if start < stop:
                raise self._error(f"puts '{name}' and '{following}' in one place; {INCOMPLETE}")


class _Writer(gguf.GGUFWriter):  # type: ignore[name-defined, misc]
    """Writes a header to memory. A value that is an array of bytes is already encoded."""

    def add_architecture(self) -> None:
        """It comes with the other keys, in its place."""

    def open_output_file(self, path: Path | None = None) -> None:
        self.fout = [io.BytesIO()]
        self.state = gguf.WriterState.EMPTY

    def _pack_val(self, val: Any, vtype: Any, add_vtype: bool, sub_type: Any = None) -> Any:
        if isinstance(val, np.ndarray):
            return self._pack("I", vtype) + val.tobytes()
        return super()._pack_val(val, vtype, add_vtype, sub_type)


def rewritten(
    source: Reader,
    changes: Mapping[str, int | None],
    tensors: Iterable[tuple[Stored, TensorType]],
) -> bytes:
    """The header, not yet padded, of a file with `source`'s keys and these tensors.

    A changed key moves to the end, as it does in ggml, and is a uint32; None removes it.
    """
    writer = _Writer(None, "")
    writer.data_alignment = int(source.alignment)
    for key, field in source.fields.items():
        if key not in changes:
            writer.add_key_value(key, field.parts[-1], field.types[0])
    for key, number in changes.items():
        if number is not None:
            writer.add_uint32(key, number)
    for tensor, kind in tensors:
        nbytes = kind.bytes_for(tensor.size)
        writer.add_tensor_info(tensor.name, tensor.squeezed_shape, None, nbytes, kind.ggml)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    return writer.fout[0].getvalue()
