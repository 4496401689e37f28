"""Our own stored format: safetensors, with a note in the metadata on what that cannot express.

docs/checkpoints.md defines it. Files of every released version must go on loading.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lowp_sycl.array.kinds import storage_of
from lowp_sycl.array.storage import Storage
from lowp_sycl.dtypes.formats import DTYPES, UINT8, DType
from lowp_sycl.errors import LowpError, LowpTypeError, LowpValueError
from lowp_sycl.models.mapped import FileTensor, by_name
from lowp_sycl.models.output import whole_file
from lowp_sycl.models.safetensors.coded import CodedTensor
from lowp_sycl.models.safetensors.header import FILE_TYPES, METADATA, Header
from lowp_sycl.quant import spec
from lowp_sycl.quant.quantized import Quantized, unwrapped

KEY, VERSION = "lowp_sycl", 1


def _part_name(name: str, field: str) -> str:
    return f"{name}:{field}"


def _part_type(dtype: DType) -> DType:
    """A part's true type follows from the format, so a narrow one is stored as bytes, which every
    reader of safetensors takes."""
    return UINT8 if dtype.itemsize == 1 else dtype


def _flattened(name: str, x: Any) -> tuple[dict[str, Storage], dict[str, Any] | None]:
    """The file's tensors for `x`, and its note if it needs one."""
    if isinstance(x := unwrapped(x), Quantized):
        parts = {_part_name(name, k): storage_of(array, k) for k, array in x._arrays.items()}
        note = {**spec.to_dict(x._layout), "arrays": list(x._arrays)}
        return {k: part.viewed_as(_part_type(part.dtype)) for k, part in parts.items()}, note
    storage = storage_of(x, f"tensors[{name!r}]")
    if storage.dtype.name in FILE_TYPES:
        return {name: storage}, None
    return {name: storage.viewed_as(UINT8)}, {"dtype": storage.dtype.name}


def _checked_metadata(metadata: Any) -> dict[str, str]:
    if not isinstance(metadata, Mapping | None):
        raise LowpTypeError(f"metadata must be a dict of strings, not {type(metadata).__name__}")
    for key, value in (metadata or {}).items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise LowpTypeError(
                f"metadata[{key!r}]: safetensors has only strings as keys and values; convert "
                "others with str or json.dumps"
            )
        if key == KEY:
            raise LowpValueError(f"metadata[{KEY!r}] is reserved; choose another key")
    return dict(metadata or {})


def save(path: Path, tensors: Any, metadata: Any, sources: Sequence[Path] = ()) -> None:
    if not isinstance(tensors, Mapping):
        raise LowpTypeError(f"tensors must be a dict by name, not {type(tensors).__name__}")
    metadata, notes = _checked_metadata(metadata), {}
    storages: dict[str, Storage] = {}
    for name, x in tensors.items():
        if not isinstance(name, str):
            raise LowpTypeError(f"a tensor's name must be a string, not {name!r}")
        parts, note = _flattened(name, x)
        for part in parts:
            if METADATA in (name, part) or part in storages:
                raise LowpValueError(f"the file needs the name {part!r} twice; rename that tensor")
        storages |= parts
        if note is not None:
            notes[name] = note
    if notes:
        metadata[KEY] = json.dumps({"version": VERSION, "tensors": notes})
    header = Header({name: (x.shape, x.dtype) for name, x in storages.items()}, metadata)
    with whole_file(path, list(sources), force=True) as file:
        file.write(header.bytes)
        for name in header.offsets:
            bits = storages[name].to_numpy().view(storages[name].dtype.bits)
            file.write(np.ascontiguousarray(bits).reshape(-1).data)


def _restored(name: str, note: Any, tensors: Mapping[str, FileTensor]) -> list[FileTensor]:
    """The tensor that `note` describes, followed by the file's tensors that it replaces."""
    if "dtype" in note:
        bits, dtype = tensors[name], DTYPES[note["dtype"]]
        if bits.type != "uint8" or dtype.itemsize != 1:
            raise ValueError(f"{bits.type} cannot hold {dtype}")
        return [FileTensor(name, dtype.name, bits.shape, bits.data, bits.path), bits]
    layout = spec.from_dict(note)
    fmt = layout.format
    parts = {field: tensors[_part_name(name, field)] for field in note["arrays"]}
    if "scale" in parts:
        layout = layout.keeping(DTYPES[parts["scale"].type])
    wanted = fmt.arrays(layout, "zero_point" in parts and "zero_point" in fmt.takes)
    found = {field: (part.shape, DTYPES[part.type]) for field, part in parts.items()}
    if found != {field: (shape, _part_type(dtype)) for field, (shape, dtype) in wanted.items()}:
        raise ValueError(f"its arrays do not fit {layout}")
    ordered = [parts[field] for field in wanted]
    if fmt.element is None:
        return [
            FileTensor(name, fmt.name, layout.shape, ordered[0].data, ordered[0].path),
            *ordered,
        ]
    arrays = {field: part.data for field, part in parts.items()}
    return [CodedTensor.of(name, layout, ordered, lambda: arrays), *ordered]


def restore(path: Path, tensors: list[FileTensor], text: str) -> list[FileTensor]:
    """The tensors that were saved, given a file's own and its metadata under KEY."""
    named, place = by_name(tensors), "its metadata"
    replaced: dict[FileTensor, FileTensor] = {}
    try:
        content = json.loads(text)
        version = content["version"]
        for name, note in content["tensors"].items() if version == VERSION else ():
            place = f"tensor '{name}'"
            restored, *parts = _restored(name, note, named)
            replaced |= dict.fromkeys(parts, restored)
    except (LowpError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise LowpValueError(
            f"{path}: {place} is not as lp.save_safetensors wrote it ({cause}); save it again"
        ) from error
    if version != VERSION:
        raise LowpValueError(
            f"{path} is in version {version!r} of lowp_sycl's stored format, and this release "
            f"reads version {VERSION}; upgrade lowp_sycl"
        )
    return list(dict.fromkeys(replaced.get(tensor, tensor) for tensor in tensors))
