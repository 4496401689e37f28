"""Opening a safetensors model: one file, or a folder of shards."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from lowp_sycl._extras import require
from lowp_sycl._text import listed
from lowp_sycl.errors import LowpValueError
from lowp_sycl.models.gguf.header import MAGIC
from lowp_sycl.models.mapped import INCOMPLETE, Bytes, FileTensor, Model, by_name, leading_bytes
from lowp_sycl.models.safetensors import stored
from lowp_sycl.models.safetensors.header import MAX_HEADER_BYTES, METADATA, TYPE_NAMES

MAX_INDEX_BYTES = 64 << 20
#: nn.save_pretrained's own layout. Under the usual name, transformers would try to load it.
OWN_MODEL = "lowp_sycl.safetensors"


def _header_and_data(path: Path) -> tuple[dict[str, Any], Bytes]:
    mapped = np.asarray(np.memmap(path, mode="r"))
    header_end = 8 + min(int.from_bytes(mapped[:8].tobytes(), "little"), MAX_HEADER_BYTES)
    header = json.loads(mapped[8:header_end].tobytes())
    header.pop(METADATA, None)
    return header, mapped[header_end:]


def _extra_bytes(path: Path) -> int:
    """After the last tensor of a file that the package refused; 0 if its header is damaged."""
    try:
        header, data = _header_and_data(path)
        return data.size - int(max(entry["data_offsets"][1] for entry in header.values()))
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
        return 0


def _read(path: Path) -> tuple[list[FileTensor], dict[str, str]]:
    safetensors = require("safetensors")
    start = leading_bytes(path)
    if start.startswith(MAGIC):
        raise LowpValueError(f"{path} is a GGUF file; read it with lp.load_gguf")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
    except safetensors.SafetensorError as error:
        if start[8:9] == b"{" and (extra := _extra_bytes(path)) > 0:
            raise LowpValueError(
                f"{path} has {extra:,} extra bytes after its last tensor, which safetensors "
                f"forbids; fetch it again, or cut them off with `truncate -s -{extra}` on a copy"
            ) from error
        cause = INCOMPLETE if start[8:9] == b"{" else "it is another kind of file"
        raise LowpValueError(f"{path} cannot be read as safetensors ({error}); {cause}") from error
    # The package has now checked every offset. The tensors are mapped here, since the package
    # would copy them, and cannot give fp8 to NumPy.
    header, data = _header_and_data(path)
    tensors = []
    for name, entry in header.items():
        dtype = TYPE_NAMES.get(entry["dtype"], entry["dtype"])
        span = slice(*entry["data_offsets"])
        tensors.append(FileTensor(name, dtype, tuple(entry["shape"]), data[span], path))
    if stored.KEY in metadata:
        tensors = stored.restore(path, tensors, metadata.pop(stored.KEY))
    return tensors, metadata


def read_json(path: Path) -> Any:
    """An index or a config."""
    leading_bytes(path)
    if path.stat().st_size > MAX_INDEX_BYTES:
        raise LowpValueError(f"{path} is past the limit of {MAX_INDEX_BYTES >> 20} MiB")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise LowpValueError(f"{path} is not valid JSON: {error}") from error


def _other_set(folder: Path, indexed: set[Path]) -> str:
    """Describes the folder's files, if they are a whole model of which an index lists nothing."""
    try:
        shards = _shards_in(folder)
    except LowpValueError:
        return ""
    if indexed.intersection(shards):
        return ""
    return listed((shard.name for shard in shards), 1)


def _weight_map(index: Path) -> dict[str, Path]:
    """The shard of each tensor."""
    content = read_json(index)
    names = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(names, dict) or not all(isinstance(shard, str) for shard in names.values()):
        raise LowpValueError(f'{index} has no "weight_map" from tensors to files; give the folder')
    shards = {shard: index.parent / shard for shard in names.values()}
    for shard, path in shards.items():
        if Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise LowpValueError(f"{index} names {shard}, which is outside its folder")
        if not path.exists():
            if others := _other_set(index.parent, set(shards.values())):
                raise LowpValueError(
                    f"{index} is stale: it lists {shard}, which is missing, while the folder holds "
                    f"a complete set, {others}; move the index away, and give the folder"
                )
            raise LowpValueError(f"{path} is missing; {index.name} lists it")
    return {name: shards[shard] for name, shard in names.items()}


def _index_in(folder: Path) -> Path | None:
    usual = folder / "model.safetensors.index.json"
    found = [usual] if usual.exists() else _visible(folder, "*.safetensors.index*.json")
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise LowpValueError(f"{folder} holds several models; give one of {names}")
    return found[0] if found else None


def _visible(folder: Path, pattern: str) -> list[Path]:
    # macOS leaves a ._NAME beside each file that it copies.
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))


def _shards_in(folder: Path) -> list[Path]:
    """The files of a folder that has no index."""
    usual = [folder / name for name in ("model.safetensors", OWN_MODEL) if (folder / name).exists()]
    shards = usual[:1] or _visible(folder, "*.safetensors")
    if not shards:
        raise LowpValueError(f"{folder} holds no .safetensors file; give the model's own file")
    for shard in shards:
        numbered = re.search(r"\d-of-(\d+)\.safetensors$", shard.name)
        if numbered and int(numbered[1]) > len(shards):
            raise LowpValueError(
                f"{shard} is one of {int(numbered[1])} shards, but the folder holds "
                f"{len(shards)}; fetch the others"
            )
    return shards


def open_safetensors(path: Path) -> Model:
    """Map a file, the shards that an index lists, or those of a folder."""
    index = _index_in(path) if path.is_dir() else path if path.suffix == ".json" else None
    indexed = {} if index is None else _weight_map(index)
    if index is not None:
        shards = sorted(set(indexed.values()))
    else:
        shards = _shards_in(path) if path.is_dir() else [path]
    read = [_read(shard) for shard in shards]
    # Where shards repeat a tensor, the index says which one counts.
    tensors = by_name(
        t for found, _ in read for t in found if indexed.get(t.name, t.path) == t.path
    )
    for name, shard in indexed.items():
        if name not in tensors:
            raise LowpValueError(f"{shard} lacks tensor '{name}', which {index} puts there")
    metadata = {key: value for _, own in read for key, value in own.items()}
    return Model(path, shards if index is None else [index, *shards], tensors, lambda: metadata)
