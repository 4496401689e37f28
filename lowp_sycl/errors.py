"""The exceptions. Each is a LowpError and also the built-in that its cause suggests."""


class LowpError(Exception):
    """The base of every error that lowp_sycl raises."""


class LowpTypeError(LowpError, TypeError):
    """An argument has the wrong type or dtype."""


class LowpValueError(LowpError, ValueError):
    """An argument, or the data in it, has a wrong value."""


class LowpMemoryError(LowpError, MemoryError):
    """The device cannot hold an allocation."""


class DeviceError(LowpError, RuntimeError):
    """There is no usable device, or its driver failed."""


class UnsupportedError(LowpError, RuntimeError):
    """The device, under the current settings, does not run this op."""
