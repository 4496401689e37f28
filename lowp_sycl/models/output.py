"""Writing a file so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from lowp_sycl.errors import LowpError, LowpValueError
from lowp_sycl.models.access import widest_mode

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


def sync_folder(folder: Path) -> None:
    """Puts its entries' names on the disk. Some file systems and modes do not allow that."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def new_file(path: Path, sources: Iterable[Path]) -> Iterator[BinaryIO]:
    """It is on the disk when the block ends. No one may read it who may not read its `sources`."""
    mode = 0o666 & widest_mode(path, sources)
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_json(path: Path, content: Any, sources: Iterable[Path]) -> None:
    with new_file(path, sources) as file:
        file.write(f"{json.dumps(content, indent=2)}\n".encode())


@contextlib.contextmanager
def whole_file(path: Path, inputs: list[Path], force: bool) -> Iterator[BinaryIO]:
    """A temporary file beside `path`, which takes that name if the block ends well.

    A symbolic link stays, and its target is replaced. A replaced file hands on its mode, as
    far as the inputs allow.
    """
    check_output(path, inputs, force)
    target = _target(path)
    partial = target.with_name(partial_name())
    sources = [*inputs, target] if target.exists() else inputs
    try:
        with new_file(partial, sources) as file:
            if target.exists():
                os.fchmod(file.fileno(), target.stat().st_mode & widest_mode(partial, sources))
            yield file
        # Another program may have made the file meanwhile.
        check_output(path, inputs, force)
        os.replace(partial, target)
        sync_folder(target.parent)
    except OSError as error:
        raise LowpError(f"{path} was not written: {error.strerror or error}") from error
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"interrupted; {path} was not written") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
