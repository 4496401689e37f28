"""Importance matrices: the mean square of the activations that meet each column of a weight.

llama-imatrix writes a GGUF with NAME.in_sum2 (experts, columns) and NAME.counts (experts, 1) for
each weight. Its legacy layout, of little-endian int32 and float32, is:

    the count of entries
    each entry:  the length of its name, the name, a count, the number of sums, the sums
    optionally:  the count of calibration chunks, the length of the text's name, that name
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np

from lowp_sycl.errors import LowpValueError
from lowp_sycl.models.gguf.header import MAGIC, MAX_ENTRIES, Field, read_header
from lowp_sycl.models.mapped import Bytes, FileTensor, Floats, by_name, leading_bytes
from lowp_sycl.models.rules.mixtures import TOKEN_EMBEDDINGS
from lowp_sycl.quant.hessian import Hessian

_SUMS, _COUNTS = ".in_sum2", ".counts"
_REMAKE = "make one with llama-imatrix"
#: llama-quantize cuts the names that it records to this.
_NAME_BYTES = 127


class Entry(NamedTuple):
    #: Both are in the mapped file, with a row for each expert that has a count of its own.
    sums: Floats
    counts: Floats


@dataclasses.dataclass(frozen=True, eq=False)
class Imatrix:
    """Without entries, it stands for no importance matrix."""

    #: As the user typed it.
    path: str = ""
    entries: dict[str, Entry] = dataclasses.field(default_factory=dict)
    dataset: str | None = None
    calibration_chunks: int = 0

    @property
    def is_informed(self) -> bool:
        return bool(self.entries)

    def selected(self, include: Sequence[str], exclude: Sequence[str]) -> Imatrix:
        """The entries whose names hold one of `include` (if given) and none of `exclude`."""
        entries = {
            name: entry
            for name, entry in self.entries.items()
            if any(part in name for part in include or [""])
            and not any(part in name for part in exclude)
        }
        return dataclasses.replace(self, entries=entries)

    def means(self, name: str, experts: int | None = None) -> tuple[Floats, bool]:
        """The importance, with a row for each expert, and whether a row of zeros was replaced.

        An expert that the calibration never used gets ones. So does one whose sums are all zero,
        since a quantizer would find every result equally good and write zeros.
        """
        sums, counts = self.entries[name]
        for numbers in sums, counts:
            if (bad := numbers[~((numbers >= 0) & (numbers < np.inf))]).size:
                value = str(bad[0]).replace("nan", "NaN")
                raise LowpValueError(
                    f"{self.path}: the importance of tensor '{name}' holds {value}; make it again "
                    "with llama-imatrix, from a model in F32 or BF16 if F16 overflows"
                )
        counts = np.round(counts)
        means = np.divide(sums, counts, out=np.ones_like(sums), where=counts > 0)
        means = means.reshape(experts or len(means), -1)
        zeros = ~means.any(axis=1)
        means[zeros] = 1
        return means, bool(zeros.any())

    def has(self, tensor: FileTensor) -> bool:
        entry = self.entries.get(tensor.name)
        if entry is None:
            return False
        needed = tensor.experts * tensor.row_size
        fits = entry.sums.size == needed and len(entry.sums) in (1, tensor.experts)
        # llama-quantize passes over an entry of the wrong size for the embeddings too.
        if not fits and not TOKEN_EMBEDDINGS.search(tensor.name):
            raise LowpValueError(
                f"{self.path}: the importance of tensor '{tensor.name}' has "
                f"{' x '.join(map(str, entry.sums.shape))} values, but the tensor needs "
                f"{tensor.experts} x {tensor.row_size}; {_REMAKE} from this model"
            )
        return fits

    def of(self, tensor: FileTensor) -> Floats | None:
        """The importance of `tensor`, of shape (experts, columns)."""
        return self.means(tensor.name, tensor.experts)[0] if self.has(tensor) else None

    def hessian(self, tensor: FileTensor, expert: int) -> Hessian | None:
        """A file of llama-imatrix has only the diagonal."""
        return None

    def check(self, matrices: Iterable[FileTensor]) -> list[FileTensor]:
        """Raises what `of` would raise later. Returns those in which zeros are replaced."""
        return [t for t in matrices if self.has(t) and self.means(t.name, t.experts)[1]]

    def fields(self) -> dict[str, Field]:
        """The keys that llama-quantize gives a model that it made with this matrix. The model may
        be published, so they name no folder, whichever slash the matrix's maker had."""
        fields = {}
        for key, name in ("file", self.path), ("dataset", self.dataset):
            if name is not None:
                cut = PureWindowsPath(name).name.encode(errors="surrogateescape")[:_NAME_BYTES]
                fields[key] = Field.of(cut.decode(errors="ignore"), "str")
        fields["entries_count"] = Field.of(len(self.entries), "u4")
        if 0 < self.calibration_chunks < 1 << 31:
            fields["chunks_count"] = Field.of(self.calibration_chunks, "u4")
        return {f"quantize.imatrix.{key}": f for key, f in fields.items() if self.entries}


def _read_gguf(path: str) -> Imatrix:
    header = read_header(Path(path))
    tensors, entries = by_name(header.tensors), {}
    for name in (name.rpartition(".")[0] for name in tensors if name.endswith((_SUMS, _COUNTS))):
        sums, counts = tensors.get(name + _SUMS), tensors.get(name + _COUNTS)
        if not (
            sums
            and counts
            and sums.type == counts.type == "float32"
            and 0 < counts.size <= sums.size
            and sums.size % counts.size == 0
        ):
            raise LowpValueError(
                f"{path}: tensor '{name}' lacks float32 {_SUMS} and {_COUNTS} that fit each other; "
                "make the file again with llama-imatrix"
            )
        entries[name] = Entry(*(t.data.view("f4").reshape(counts.size, -1) for t in (sums, counts)))
    if not entries:
        raise LowpValueError(f"{path} is a GGUF, but no importance matrix; {_REMAKE}")
    datasets, chunks = header.value("imatrix.datasets"), header.value("imatrix.chunk_count")
    dataset = str(datasets[0]) if isinstance(datasets, list) and datasets else None
    return Imatrix(path, entries, dataset, chunks if isinstance(chunks, int) else 0)


def _read_legacy(path: str) -> Imatrix:
    unreadable = LowpValueError(f"{path} is no importance matrix, or is truncated; {_REMAKE}")
    if not Path(path).stat().st_size:
        raise unreadable
    rest: Bytes = np.asarray(np.memmap(path, mode="r"))

    def take(nbytes: int) -> Bytes:
        nonlocal rest
        if not 0 <= nbytes <= rest.size:
            raise unreadable
        taken, rest = rest[:nbytes], rest[nbytes:]
        return taken

    def number() -> int:
        return int(take(4).view("i4")[0])

    def text() -> str:
        return take(number()).tobytes().decode(errors="surrogateescape")

    count, entries = number(), {}
    if not 0 < count <= MAX_ENTRIES:
        raise unreadable
    for _ in range(count):
        name, calls, sums = text(), number(), take(4 * number()).view("f4")
        if not sums.size or name in entries:
            raise unreadable
        entries[name] = Entry(sums[np.newaxis], np.full((1, 1), max(calls, 1), np.float32))
    chunks = number() if rest.size else 0
    return Imatrix(path, entries, (text() or None) if rest.size else None, chunks)


def read_imatrix(path: str) -> Imatrix:
    """Map a file of either layout."""
    return (_read_gguf if leading_bytes(Path(path)).startswith(MAGIC) else _read_legacy)(path)
