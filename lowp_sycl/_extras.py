"""Imports that wait until they are needed: the slow ones, and optional dependencies."""

from __future__ import annotations

import importlib
import signal
import sys
import threading
from typing import Any

from lowp_sycl.errors import LowpError


class MissingExtraError(LowpError, ImportError):
    """An optional package is not installed."""


def imported(module: str) -> Any:
    """Import a module, and put a Ctrl-C off until that is done.

    An extension module whose import is cut short reports some other error, and may then fail every
    later import in the process.
    """
    handler = signal.getsignal(signal.SIGINT)
    is_main = threading.current_thread() is threading.main_thread()
    if module in sys.modules or not (is_main and callable(handler)):
        return importlib.import_module(module)
    arrived = []
    signal.signal(signal.SIGINT, lambda *arguments: arrived.append(arguments))
    try:
        return importlib.import_module(module)
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(*arrived[0])


def require(module: str) -> Any:
    """Import an optional package, or say how to install it."""
    try:
        return imported(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise MissingExtraError(
            f"this needs the {package} package: pip install {package}"
        ) from error
