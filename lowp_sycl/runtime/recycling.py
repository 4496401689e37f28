"""Memory that is used again, because fresh memory is slow.

The operating system clears it page by page, which takes longer than a kernel that fills it, and
allocating even a tiny block of USM memory takes as long as a launch. Nothing here has a lock: each
change is one operation on a list or a deque, which neither a thread nor an interrupt can split.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt

from lowp_sycl.runtime import interop

#: The sizes, in bytes, of the results that are recycled: NumPy's, and those in a CPU device's
#: memory. The allocators reuse smaller ones by themselves.
LARGE_SIZES, DEVICE_SIZES = range(1 << 23, (1 << 28) + 1), range(1 << 17, (1 << 28) + 1)
_HUGE_PAGE_BYTES = 1 << 21
#: The blocks of the last such NumPy results that were dropped.
idle_blocks: deque[npt.NDArray[np.uint8]] = deque(maxlen=2)
#: The allocations of the last results on a CPU device, dropped or not, each with its queue.
device_blocks: deque[tuple[Any, Any]] = deque(maxlen=8)
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def ask_for_huge_pages(address: int, nbytes: int) -> None:
    """For fresh host memory. Faulting it in by pages of 4 KiB costs many times a kernel."""
    if nbytes >= _HUGE_PAGE_BYTES:
        into_page = address % mmap.PAGESIZE
        _madvise(address - into_page, into_page + nbytes, mmap.MADV_HUGEPAGE)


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


def device_result(queue: Any, nbytes: int, allocate: Callable[[int], Any]) -> Any:
    """Memory for a result on a queue of a CPU.

    A result gets a memory object of its own, which shares the allocation through dpctl's
    shared_ptr, as dpnp's kernels do. When that counts no other owner, nothing can reach the memory.
    """
    block = _unowned(queue, nbytes)
    block = allocate(nbytes) if block is None else block
    memory = type(block)(block)
    # Otherwise this dpctl counts in another way, and the block is left to its one result.
    if interop.owners_of(block) == 2:
        device_blocks.append((queue, block))
    with contextlib.suppress(IndexError):
        while sum(kept.nbytes for _, kept in device_blocks.copy()) > 2 * DEVICE_SIZES[-1]:
            device_blocks.popleft()
    return memory


def _unowned(queue: Any, nbytes: int) -> Any:
    with contextlib.suppress(IndexError):
        for _ in range(len(device_blocks)):
            # While a block is out of the deque, no other thread can take it.
            entry = own_queue, block = device_blocks.popleft()
            if block.nbytes == nbytes and own_queue == queue and interop.owners_of(block) == 1:
                return block
            device_blocks.append(entry)
    return None


class _Owner:
    """The base of a result and of all its views. Its block is idle once it is gone."""

    def __init__(self, block: npt.NDArray[np.uint8]) -> None:
        self.block, self.__array_interface__ = block, block.__array_interface__
        # The callback runs no Python, in which a KeyboardInterrupt would be lost. It gets the
        # reference as an argument, which `next` takes for its unused default.
        self._watch = weakref.ref(self, partial(next, map(idle_blocks.append, [block])))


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
