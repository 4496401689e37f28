"""Writing a folder so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from lowp_sycl.errors import LowpError, LowpValueError
from lowp_sycl.models.output import PARTIAL, partial_name, sync_folder


def check_output_folder(path: Path, inputs: Iterable[Path], force: bool) -> None:
    if path.is_dir():
        homes = {home for source in inputs for home in (source.parent, source.resolve().parent)}
        if any(map(path.samefile, homes)):
            raise LowpValueError(f"{path} holds the input; give the output another folder")
        if not force and any(not entry.match(PARTIAL) for entry in path.iterdir()):
            raise LowpValueError(f"{path} is not empty; pass --force to replace the model in it")
    elif os.path.lexists(path):
        raise LowpValueError(f"{path} is not a folder; give the output another name")
    elif not path.parent.is_dir():
        raise LowpValueError(f"{path} cannot be written: there is no folder {path.parent}")


def _move_into(folder: Path, partial: Path, stale: re.Pattern[str]) -> None:
    """Only renames and deletions are left, so an interrupt does not stop them halfway."""
    new = [entry.relative_to(partial) for entry in sorted(partial.rglob("*")) if entry.is_file()]
    old = [e for e in folder.iterdir() if stale.fullmatch(e.name) and Path(e.name) not in new]
    for name in new:
        if (folder / name).is_dir():
            raise IsADirectoryError(errno.EISDIR, f"{name} in it is a folder")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if (folder / name).exists():
            mode = (folder / name).stat().st_mode & (partial / name).stat().st_mode
            (partial / name).chmod(stat.S_IMODE(mode))

    def move() -> None:
        for name in new:
            if (partial / name).exists():
                os.replace(partial / name, folder / name)
        for entry in old:
            entry.unlink(missing_ok=True)

    try:
        move()
    except KeyboardInterrupt:
        move()


@contextlib.contextmanager
def whole_folder(
    path: Path, inputs: list[Path], force: bool, stale: re.Pattern[str]
) -> Iterator[Path]:
    """A temporary folder, which becomes `path` if the block ends well.

    If `path` exists, the new files move into it. Its other files stay, unless they match `stale`.
    """
    check_output_folder(path, inputs, force)
    name = partial_name()
    partial, unwritten = (path if path.is_dir() else path.parent) / name, f"{path} was not written"
    try:
        partial.mkdir()
        yield partial
        check_output_folder(path, inputs, force)
        if path.is_dir():
            _move_into(path, partial, stale)
        else:
            partial.rename(path)
        for folder in *(entry for entry in path.iterdir() if entry.is_dir()), path, path.parent:
            sync_folder(folder)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"interrupted; {unwritten}") from None
    except OSError as error:
        raise LowpError(f"{unwritten}: {error.strerror or error}") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
