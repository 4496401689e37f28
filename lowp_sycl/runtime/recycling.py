"""Reuses large blocks of host memory for results.

The operating system clears fresh memory page by page, which takes longer than a kernel that fills
it. So the last two large blocks that were dropped are kept for the next results of their size.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

#: The sizes, in bytes, that are worth keeping and small enough to keep.
SIZES = range(1 << 23, (1 << 28) + 1)

_idle: deque[tuple[object, Any]] = deque(maxlen=2)


class Lease:
    """The owner that arrays on a block refer to. When the last of them is gone, kernels' uses
    included, the block becomes idle."""

    def __init__(self, key: object, make: Callable[[], Any]) -> None:
        self._idle = _idle
        self._key = key
        self._block = _take(key)
        if self._block is None:
            self._block = make()

    @property
    def __array_interface__(self) -> Any:
        return self._block.__array_interface__

    @property
    def __sycl_usm_array_interface__(self) -> Any:
        return self._block.__sycl_usm_array_interface__

    def __del__(self) -> None:
        if self._block is not None:
            self._idle.append((self._key, self._block))


def _take(key: object) -> Any:
    # Only a deque's single operations are safe against other threads and against __del__.
    for _ in range(len(_idle)):
        try:
            entry = _idle.popleft()
        except IndexError:
            break
        if entry[0] == key:
            return entry[1]
        _idle.append(entry)
    return None


def clear() -> None:
    _idle.clear()


def empty_host(shape: tuple[int, ...], dtype: np.dtype[Any], nbytes: int) -> npt.NDArray[Any]:
    """numpy.empty."""
    if nbytes not in SIZES:
        return np.empty(shape, dtype)
    block = np.asarray(Lease(nbytes, lambda: np.empty(nbytes, np.uint8)))
    return block.view(dtype).reshape(shape)
