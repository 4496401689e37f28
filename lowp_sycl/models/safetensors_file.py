"""Opening a safetensors model: one file, or a folder of shards."""

from __future__ import annotations

import json
import re
from pathlib import Path

import numpy as np

from lowp_sycl._extras import require
from lowp_sycl.errors import LowpValueError
from lowp_sycl.models.gguf_file import MAGIC
from lowp_sycl.models.stored import INCOMPLETE, Model, Stored, by_name, leading_bytes

#: Two to a byte in a file, the first in the low half.
PACKED_FLOAT4 = "float4_e2m1fn"
MAX_INDEX_BYTES = 64 << 20

_DTYPES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": PACKED_FLOAT4,
}


def _read(path: Path) -> tuple[list[Stored], dict[str, str]]:
    safetensors = require("safetensors")
    start = leading_bytes(path)
    if start.startswith(MAGIC):
        raise LowpValueError(f"{path} is a GGUF file; read it with lp.load_gguf")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
    except safetensors.SafetensorError as error:
        cause = INCOMPLETE if start[8:9] == b"{" else "it is another kind of file"
        raise LowpValueError(f"{path} cannot be read as safetensors ({error}); {cause}") from error
    # The package has checked every offset, but it gives only copies, and no fp8 in NumPy.
    mapped = np.asarray(np.memmap(path, mode="r"))
    header_end = 8 + int.from_bytes(start[:8], "little")
    data, header = mapped[header_end:], json.loads(mapped[8:header_end].tobytes())
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        dtype = _DTYPES.get(entry["dtype"], entry["dtype"])
        span = slice(*entry["data_offsets"])
        tensors.append(Stored(name, dtype, tuple(entry["shape"]), data[span], path))
    return tensors, metadata


def _weight_map(index: Path) -> dict[str, Path]:
    """The shard of each tensor."""
    leading_bytes(index)
    if index.stat().st_size > MAX_INDEX_BYTES:
        raise LowpValueError(f"{index} is past the limit of {MAX_INDEX_BYTES >> 20} MiB")
    try:
        content = json.loads(index.read_bytes())
    except (ValueError, RecursionError) as error:
        raise LowpValueError(f"{index} is not JSON ({error}); {INCOMPLETE}") from error
    names = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(names, dict) or not all(isinstance(shard, str) for shard in names.values()):
        raise LowpValueError(f'{index} has no "weight_map" from tensors to files; give the folder')
    shards = {shard: index.parent / shard for shard in names.values()}
    for shard, path in shards.items():
        if Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise LowpValueError(f"{index} names {shard}, which is outside its folder")
        if not path.exists():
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
    usual = folder / "model.safetensors"
    shards = [usual] if usual.exists() else _visible(folder, "*.safetensors")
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
    listed = {} if index is None else _weight_map(index)
    if index is not None:
        shards = sorted(set(listed.values()))
    else:
        shards = _shards_in(path) if path.is_dir() else [path]
    read = [_read(shard) for shard in shards]
    # Where shards repeat a tensor, the index says which one counts.
    tensors = by_name(t for found, _ in read for t in found if listed.get(t.name, t.path) == t.path)
    for name, shard in listed.items():
        if name not in tensors:
            raise LowpValueError(f"{shard} lacks tensor '{name}', which {index} puts there")
    metadata = {key: value for _, own in read for key, value in own.items()}
    return Model(path, shards if index is None else [index, *shards], tensors, lambda: metadata)
