"""Memory that is used again, because fresh memory is slow.

The operating system clears it page by page, which takes longer than a kernel that fills it, and
allocating even a tiny block of USM memory takes as long as a launch. Nothing here has a lock: each
change is one operation on a list or a deque, which neither a thread nor an interrupt can split.

Results on a device are not recycled. dpnp's kernels take the GIL to let go of memory that an owner
object holds, and that can deadlock with oneMKL.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

#: The sizes, in bytes, of the NumPy results that are recycled.
LARGE_SIZES = range(1 << 23, (1 << 28) + 1)
#: The blocks of the last such results that were dropped.
idle_blocks: deque[npt.NDArray[np.uint8]] = deque(maxlen=2)


class Scratch:
    """The block that holds the temporaries of one call after another on a queue.

    A call gives it back as soon as its launches are submitted, since later ones run after them.
    """

    def __init__(self, max_bytes: float) -> None:
        self._max_bytes = max_bytes
        self.spare: deque[Any] = deque(maxlen=1)

    def take(self, nbytes: int, allocate: Callable[[int], Any]) -> Any:
        try:
            block = self.spare.pop()
        except IndexError:
            return allocate(nbytes)
        return block if block.nbytes >= nbytes else allocate(nbytes)

    def give_back(self, block: Any) -> None:
        if block.nbytes <= self._max_bytes:
            self.spare.append(block)


class _Owner:
    """The base of a result and of all its views. Its block is idle once it is gone."""

    def __init__(self, block: npt.NDArray[np.uint8]) -> None:
        self.block, self.__array_interface__ = block, block.__array_interface__
        weakref.finalize(self, idle_blocks.append, block).atexit = False


def empty_host(shape: tuple[int, ...], dtype: np.dtype[Any], nbytes: int) -> npt.NDArray[Any]:
    """numpy.empty, but that a large result does not own its data."""
    if nbytes not in LARGE_SIZES:
        return np.empty(shape, dtype)
    try:
        idle_blocks.rotate([block.size for block in idle_blocks.copy()][::-1].index(nbytes))
        block = idle_blocks.pop()
    except (ValueError, IndexError):
        block = np.empty(nbytes, np.uint8)
    # Another thread may have taken the block that was meant.
    owner = _Owner(block if block.size == nbytes else np.empty(nbytes, np.uint8))
    return np.asarray(owner).view(dtype).reshape(shape)
