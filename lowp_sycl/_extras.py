"""Imports that wait until they are needed: the slow ones, and optional dependencies."""

from __future__ import annotations

import importlib
import re
import signal
import sys
import threading
from typing import Any

from lowp_sycl import _oneapi
from lowp_sycl.errors import LowpError


class MissingExtraError(LowpError, ImportError):
    """An optional package is not installed, or is too old."""


class RuntimeMismatchError(LowpError, ImportError):
    """A package cannot be loaded, because it does not fit the oneAPI runtime."""


def _load(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        if isinstance(error, (LowpError, ModuleNotFoundError)) or not (cause := _oneapi.mismatch()):
            raise
        raise RuntimeMismatchError(f"{cause} ({error})") from error


def imported(module: str) -> Any:
    """Import a module, and put a Ctrl-C off until that is done.

    An extension module whose import is cut short reports some other error, and may then fail every
    later import in the process.
    """
    handler = signal.getsignal(signal.SIGINT)
    is_main = threading.current_thread() is threading.main_thread()
    if module in sys.modules or not (is_main and callable(handler)):
        return _load(module)
    arrived = []
    signal.signal(signal.SIGINT, lambda *arguments: arrived.append(arguments))
    try:
        return _load(module)
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(*arrived[0])


def require(module: str, oldest: tuple[int, ...] = ()) -> Any:
    """Import an optional package, or say how to install it. `oldest` is the lowest version."""
    package = module.partition(".")[0]
    try:
        loaded = imported(module)
    except ModuleNotFoundError as error:
        if sys.modules.get(package) and error.name == module:
            remedy = f"a newer {package}, which has {module}: pip install --upgrade {package}"
        else:
            remedy = f"the {package} package: pip install {package}"
        raise MissingExtraError(f"this needs {remedy}") from error
    if oldest and tuple(map(int, re.findall(r"\d+", loaded.__version__))) < oldest:
        raise MissingExtraError(
            f"this needs {package} {'.'.join(map(str, oldest))} or later, and "
            f"{loaded.__version__} is installed; upgrade it from where you installed it"
        )
    return loaded
