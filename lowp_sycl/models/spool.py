"""Memory in nameless files, which the system writes out when it runs short."""

from __future__ import annotations

import math
import mmap
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from lowp_sycl.errors import LowpError

#: A process may have only so many mappings, so arrays share them. Each is twice the last one.
_FIRST_BYTES, _MOST_BYTES = 1 << 20, 1 << 28
_ALIGNMENT = 64


class Spool:
    def __init__(self, folder: Path) -> None:
        self._folder, self._rest, self._next_bytes = folder, np.empty(0, np.uint8), _FIRST_BYTES

    def zeros(self, shape: tuple[int, ...], dtype: Any = np.float32) -> npt.NDArray[Any]:
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        if self._rest.size < nbytes:
            self._rest = self._mapping(max(nbytes, self._next_bytes))
            self._next_bytes = min(2 * self._rest.size, _MOST_BYTES)
        taken, self._rest = self._rest[:nbytes], self._rest[nbytes + -nbytes % _ALIGNMENT :]
        return np.ndarray(shape, dtype, taken.data)

    def copy(self, x: npt.NDArray[Any]) -> npt.NDArray[Any]:
        copy = self.zeros(x.shape, x.dtype)
        copy[...] = x
        return copy

    def _mapping(self, nbytes: int) -> npt.NDArray[np.uint8]:
        try:
            with tempfile.TemporaryFile(dir=self._folder) as file:
                # A full disk would otherwise end the process at a later write.
                os.posix_fallocate(file.fileno(), 0, nbytes)
                return np.frombuffer(mmap.mmap(file.fileno(), nbytes), np.uint8)
        except OSError as error:
            raise LowpError(
                f"{self._folder} cannot hold what calibration finds: {error}"
            ) from error
