"""Writes the pieces of a file's tensors to their places, while the next ones are computed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt

#: Gives what a chunk adds to each tensor, by name. It is called in the thread that writes.
Pieces = Callable[[], Mapping[str, npt.NDArray[Any]]]


@contextlib.contextmanager
def writing(
    file: BinaryIO, header: bytes, offsets: Mapping[str, int], size: int
) -> Iterator[Callable[[Pieces], None]]:
    """Gives a function that takes each chunk's Pieces. Two chunks at most are in memory. The file
    ends up with `size` bytes, and has zeros between its tensors."""
    places = dict(offsets)
    pending: Future[None]

    def write(pieces: Pieces) -> None:
        for name, piece in pieces().items():
            file.seek(places[name])
            places[name] += file.write(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)

    def put(pieces: Pieces) -> None:
        nonlocal pending
        pending.result()
        pending = thread.submit(write, pieces)

    with ThreadPoolExecutor(1) as thread:
        file.write(header)
        pending = thread.submit(write, dict)
        yield put
        pending.result()
    file.truncate(size)
    file.flush()
