"""The exceptions. Each is a LowpError and also the built-in that its cause suggests."""

import sys
import warnings


class LowpError(Exception):
    """The base of every error that lowp_sycl raises."""


class LowpTypeError(LowpError, TypeError):
    """An argument has the wrong type or dtype."""


class LowpValueError(LowpError, ValueError):
    """An argument, or the data in it, has a wrong value."""


class LowpIndexError(LowpValueError, IndexError):
    """An index is out of range."""


class LowpMemoryError(LowpError, MemoryError):
    """The device cannot hold an allocation."""


class LowpBufferError(LowpTypeError, BufferError):
    """An array's type cannot be exported. DLPack asks for a BufferError."""


class DeviceError(LowpError, RuntimeError):
    """There is no usable device, or its driver failed."""


class UnsupportedError(LowpError, RuntimeError):
    """The device, under the current settings, does not run this op."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """A warning at the user's call, past our own frames and those that PyTorch puts around them."""
    frame, level = sys._getframe(), 1
    while frame.f_back and str(frame.f_globals.get("__name__")).split(".")[0] in (
        "lowp_sycl",
        "torch",
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
