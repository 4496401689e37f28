"""Exact and fast low-precision maths for Intel GPUs, in SYCL kernels."""

from lowp_sycl._files import get_include
from lowp_sycl.array.array import Array
from lowp_sycl.array.casts import cast
from lowp_sycl.array.creation import asarray, asnumpy, empty, full, zeros
from lowp_sycl.dtypes.limits import Limits, limits
from lowp_sycl.errors import (
    DeviceError,
    LowpError,
    LowpMemoryError,
    LowpTypeError,
    LowpValueError,
    UnsupportedError,
)
from lowp_sycl.models import *
from lowp_sycl.quant import *
from lowp_sycl.runtime.context import synchronize
from lowp_sycl.runtime.devices import Capabilities, capabilities, devices

__version__ = "0.1.0"
