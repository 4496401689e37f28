"""Writing a folder so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from lowp_sycl.errors import LowpError, LowpValueError
from lowp_sycl.models.access import restrict, widest_mode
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


def check_replacement(
    folder: Path, old: Collection[Path], new: Iterable[Path], inputs: Iterable[Path] = ()
) -> None:
    """That the files `new` can take the place of `old` in `folder`, and nothing else is lost."""
    kept = set(map(os.path.realpath, inputs))
    for path in *old, *new:
        if os.path.realpath(path) in kept:
            raise LowpValueError(f"{path} is an input; give the output another folder")
        above = [parent for parent in path.parents if folder in parent.parents]
        in_the_way = [parent for parent in above if parent.is_symlink() or parent.is_file()]
        if in_the_way or (os.path.lexists(path) and path not in old):
            raise LowpValueError(
                f"{[*in_the_way, path][0]} is no part of the model that is replaced, and is in the "
                "new one's way; move it away, or give the output another folder"
            )


def _move_into(folder: Path, partial: Path, old: Collection[Path]) -> None:
    """Only renames and deletions are left, so an interrupt does not stop them halfway."""
    new = [entry.relative_to(partial) for entry in sorted(partial.rglob("*")) if entry.is_file()]
    check_replacement(folder, old, [folder / name for name in new])
    stale = [path for path in old if path.relative_to(folder) not in new]
    for name in new:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if (folder / name).exists():
            restrict(partial / name, [folder / name])

    def move() -> None:
        for name in new:
            if (partial / name).exists():
                os.replace(partial / name, folder / name)
        for path in stale:
            path.unlink(missing_ok=True)
            # This stops at the first folder that is not empty.
            with contextlib.suppress(OSError):
                os.removedirs(path.parent)

    try:
        move()
    except KeyboardInterrupt:
        move()


@contextlib.contextmanager
def whole_folder(
    path: Path, inputs: list[Path], force: bool, old: Collection[Path], data: Iterable[Path] = ()
) -> Iterator[Path]:
    """A temporary folder, which becomes `path` if the block ends well.

    If `path` exists, the new files move into it. Of its own files, only `old` are lost.
    `data` are further inputs, which may lie in `path`.
    """
    check_output_folder(path, inputs, force)
    name = partial_name()
    partial, unwritten = (path if path.is_dir() else path.parent) / name, f"{path} was not written"
    try:
        partial.mkdir(widest_mode(partial, [*inputs, *data]))
        yield partial
        check_output_folder(path, inputs, force)
        if path.is_dir():
            _move_into(path, partial, old)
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
