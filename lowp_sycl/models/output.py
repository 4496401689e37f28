"""Writing a file so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from lowp_sycl.errors import LowpError, LowpValueError


def check_output(path: Path, inputs: Iterable[Path], force: bool) -> None:
    if path.exists():
        if any(path.samefile(source) for source in inputs):
            raise LowpValueError(f"{path} is the input; give the output another name")
        if not path.is_file():
            raise LowpValueError(f"{path} is not a regular file; give the output a file's name")
    if os.path.lexists(path) and not force:
        raise LowpValueError(f"{path} exists; pass --force to replace it")
    if not path.parent.is_dir():
        raise LowpValueError(f"{path} cannot be written: there is no folder {path.parent}")


@contextlib.contextmanager
def whole_file(path: Path, inputs: list[Path], force: bool) -> Iterator[BinaryIO]:
    """A temporary file beside `path`, which takes that name if the block ends well."""
    check_output(path, inputs, force)
    partial = path.with_name(f".lowp-sycl-{os.urandom(6).hex()}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
            # Another program may have made the file meanwhile.
            check_output(path, inputs, force)
            if path.exists():
                # Or a power cut could leave neither the old content nor the new.
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise LowpError(f"{path} was not written: {error.strerror or error}") from error
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"interrupted; {path} was not written") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
