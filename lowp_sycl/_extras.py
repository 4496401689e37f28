"""Optional dependencies."""

from __future__ import annotations

import importlib
from typing import Any

from lowp_sycl.errors import LowpError


class MissingExtraError(LowpError, ImportError):
    """An optional package is not installed."""


def require(module: str) -> Any:
    """Import an optional package, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise MissingExtraError(
            f"this needs the {package} package: pip install {package}"
        ) from error
