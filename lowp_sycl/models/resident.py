"""Takes the pages of a mapped file out of the process's resident memory, once they have been read.

They stay in the system's file cache, and come back by themselves if they are read again.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

#: An entry of /proc/self/smaps: the addresses, the file, and the kilobytes that were written to,
#: which are in memory or in swap space.
_MAPPING = re.compile(
    r"(?m)^(\w+)-(\w+)(?: \S+){4} +(/.*)\n(?:.*\n)*?Anonymous: +(\d+).*\n(?:.*\n)*?Swap: +(\d+)"
)


def release(view: Any) -> None:
    """`view` is a NumPy array. This releases all of the read-only mapping that it lies in."""
    while hasattr(view, "base"):
        view = view.base
    if isinstance(view, mmap.mmap) and memoryview(view).readonly:
        # Locked memory cannot be released.
        with contextlib.suppress(OSError):
            view.madvise(mmap.MADV_DONTNEED)


class LaterMappings:
    """The mappings that another library is about to make of these files. They may be private and
    writable, and releasing would undo a write, so one with a written page is left alone."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._files = set(map(os.path.realpath, files))
        # These belong to others, who may write to them at any moment.
        self._earlier = self._unwritten()

    def _unwritten(self) -> set[tuple[int, int]]:
        try:
            found = _MAPPING.findall(os.fsdecode(Path("/proc/self/smaps").read_bytes()))
        except OSError:
            return set()
        return {
            (int(start, 16), int(stop, 16))
            for start, stop, file, *written in found
            if file in self._files and written == ["0", "0"]
        }

    def release(self) -> None:
        """Also of the heap's free pages: glibc keeps the holes that converted copies leave."""
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        for start, stop in self._unwritten() - self._earlier:
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)
