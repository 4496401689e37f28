"""The table of ggml's formats, read from the file that the kernels are built from."""

from __future__ import annotations

from dataclasses import dataclass

from lowp_sycl._files import read_table


@dataclass(frozen=True)
class GgmlFormat:
    """A row of ggml/formats.def, which explains the fields."""

    name: str
    type_id: int
    block_size: int
    sub_block_size: int
    block_bytes: int
    kind: str

    @property
    def writable(self) -> bool:
        return self.kind != "read_only"


FORMATS = {
    name: GgmlFormat(name, int(type_id), int(size), int(sub_size), int(nbytes), kind)
    for _, (name, type_id, size, sub_size, nbytes, kind) in read_table("ggml/formats.def")
}
