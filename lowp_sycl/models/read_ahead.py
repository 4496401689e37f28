"""Brings a mapped file into memory ahead of the kernels that will read it.

A kernel would otherwise stop at each page that it is the first to touch. This way the disk works
while the driver builds its modules, and while earlier chunks are computed and written.
"""

from __future__ import annotations

import contextlib
import mmap
import threading
from collections.abc import Iterable, Iterator

from lowp_sycl.models.mapped import Chunk, FileTensor, Progress

#: How far the reader may get ahead of the chunks that are done, and how much it takes at once.
WINDOW_BYTES, _STEP_BYTES = 1 << 29, 1 << 22


@contextlib.contextmanager
def reading_ahead(tensors: Iterable[FileTensor]) -> Iterator[Progress]:
    """`tensors` are in the order of their use."""
    steps, stopped, unpaid = threading.Semaphore(WINDOW_BYTES // _STEP_BYTES), False, 0

    def read() -> None:
        credit = 0
        for tensor in tensors:
            for start in range(0, tensor.data.size, _STEP_BYTES):
                piece = tensor.data[start : start + _STEP_BYTES]
                if piece.size > credit:
                    steps.acquire()
                    credit += _STEP_BYTES
                if stopped:
                    return
                credit -= piece.size
                # One byte of each page. NumPy lets other threads run meanwhile.
                piece[:: mmap.PAGESIZE].max()

    def done(chunk: Chunk) -> None:
        nonlocal unpaid
        whole, unpaid = divmod(unpaid + chunk.data.size, _STEP_BYTES)
        if whole:
            steps.release(whole)

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    try:
        yield done
    finally:
        stopped = True
        steps.release()
        reader.join()
