"""Reuses the memory of dropped results.

The operating system clears fresh memory page by page, which takes longer than a kernel that fills
it, and allocating even a tiny block of USM memory takes as long as a launch. So the last few blocks
of each size are remembered, and one that nothing else holds any more serves the next result.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Hashable
from ctypes import c_int
from typing import Any

import numpy as np
import numpy.typing as npt

#: The sizes, in bytes, of large blocks. They are kept only in host memory and on a CPU device.
LARGE_SIZES = range(1 << 23, (1 << 28) + 1)
#: The largest block that is kept on a GPU.
GPU_BYTES = 1 << 16

_ONE_OWNER = c_int(1)


class Pool:
    """A ring of blocks for each size and sort of memory, in use or not.

    It has no lock. Each change is one operation on a deque or a dict, which neither another thread
    nor an interrupt can split.
    """

    def __init__(self, ring_blocks: int, max_rings: int, max_bytes: int) -> None:
        self._ring_blocks, self._max_rings, self._max_bytes = ring_blocks, max_rings, max_bytes
        #: By (size, sort), oldest first. An entry is a block, and the count of its owners in C++.
        self.rings: dict[tuple[int, Hashable], deque[tuple[Any, c_int]]] = {}

    def take(self, nbytes: int, sort: Hashable) -> Any:
        """A block that nothing else holds, or None."""
        ring = self.rings.get((nbytes, sort))
        if ring is None:
            return None
        for _ in range(len(ring)):
            try:
                entry = ring.popleft()
            except IndexError:
                break
            # Those references are the entry and the argument. No other thread can find it now.
            is_idle = sys.getrefcount(entry[0]) == 2 and entry[1].value == 1
            block = entry[0] if is_idle else None
            ring.append(entry)
            if is_idle:
                return block
        return None

    def add(self, nbytes: int, sort: Hashable, block: Any, owners: c_int = _ONE_OWNER) -> None:
        """Remember a new block, and forget the oldest rings that are then past the limits."""
        length = min(self._ring_blocks, self._max_bytes // max(nbytes, 1))
        ring = self.rings.pop((nbytes, sort), deque(maxlen=length))
        ring.append((block, owners))
        self.rings[nbytes, sort] = ring
        total = 0
        for count, (key, ring) in enumerate(reversed(self.rings.copy().items())):
            total += key[0] * len(ring)
            if count >= self._max_rings or total > self._max_bytes:
                self.rings.pop(key, None)


#: A ring of small blocks is longer than the launches in flight, which hold theirs.
SMALL, LARGE = Pool(40, 32, 1 << 26), Pool(4, 4, 1 << 29)


def clear() -> None:
    SMALL.rings.clear()
    LARGE.rings.clear()


def empty_host(shape: tuple[int, ...], dtype: np.dtype[Any], nbytes: int) -> npt.NDArray[Any]:
    """numpy.empty. A large result is a view, and it and all its own views refer to the block."""
    if nbytes not in LARGE_SIZES:
        return np.empty(shape, dtype)
    block: npt.NDArray[Any] | None = LARGE.take(nbytes, "numpy")
    if block is None:
        block = np.empty(nbytes, np.uint8)
        LARGE.add(nbytes, "numpy", block)
    return block.view(dtype).reshape(shape)
