"""Writing a file so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from lowp_sycl.errors import LowpError, LowpValueError

#: Matches the name of an output that is still being written.
PARTIAL = ".lowp-sycl-*.partial"


def partial_name() -> str:
    return PARTIAL.replace("*", os.urandom(6).hex())


def _target(path: Path) -> Path:
    return Path(os.path.realpath(path)) if path.is_symlink() else path


def check_output(path: Path, inputs: Iterable[Path], force: bool) -> None:
    if path.exists():
        if any(path.samefile(source) for source in inputs):
            raise LowpValueError(f"{path} is the input; give the output another name")
        if not path.is_file():
            raise LowpValueError(f"{path} is not a regular file; give the output a file's name")
    if os.path.lexists(path) and not force:
        raise LowpValueError(f"{path} exists; pass --force to replace it")
    if not (folder := _target(path).parent).is_dir():
        raise LowpValueError(f"{path} cannot be written: there is no folder {folder}")


@contextlib.contextmanager
def whole_file(path: Path, inputs: list[Path], force: bool) -> Iterator[BinaryIO]:
    """A temporary file beside `path`, which takes that name if the block ends well.

    A symbolic link stays, and its target is replaced. A replaced file hands on its mode.
    """
    check_output(path, inputs, force)
    target = _target(path)
    partial = target.with_name(partial_name())
    try:
        with open(partial, "xb") as file:
            if target.exists():
                os.fchmod(file.fileno(), stat.S_IMODE(target.stat().st_mode))
            yield file
            # Another program may have made the file meanwhile.
            check_output(path, inputs, force)
            if path.exists():
                # Without a sync, a power cut could leave neither the old content nor the new.
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        raise LowpError(f"{path} was not written: {error.strerror or error}") from error
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"interrupted; {path} was not written") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
