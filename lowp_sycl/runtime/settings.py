"""The environment variables, read once, at first use."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass

from lowp_sycl.errors import LowpValueError


@dataclass(frozen=True)
class Settings:
    fp16: str = "auto"
    #: "cpu", "gpu", or "auto" for the device's own.
    launch_shape: str = "auto"
    deterministic: bool = False
    #: A cap on the work-group size, below the device's own.
    max_work_group: int = 256
    self_check: bool = True
    matrix_units: bool = True
    #: Tests lower it, to reach the ways that a CPU with AVX2 takes.
    max_vector_bits: int = 512
    #: The name of the kernel variant that products and attention must take. The runner sets it, to
    #: judge or time each one.
    variant: str | None = None
    #: Whether the results of that variant are being judged, so that it needs no self-check first.
    is_on_trial: bool = False
    #: Whether a device is used as far as it can be though its self-check found a fault. The
    #: runner sets it, to show what is wrong.
    despite_faults: bool = False

    def shape_on(self, device_type: str) -> str:
        own = "cpu" if device_type == "cpu" else "gpu"
        return own if self.launch_shape == "auto" else self.launch_shape


def _choice(variable: str, *choices: str) -> str:
    value = os.environ.get(variable, "").strip().lower() or choices[0]
    if value not in choices:
        raise LowpValueError(f"{variable}={value!r} is not one of {', '.join(choices)}")
    return value


@functools.cache
def from_environment() -> Settings:
    return Settings(
        fp16=_choice("LOWP_SYCL_FP16", "auto", "native", "emulated"),
        launch_shape=_choice("LOWP_SYCL_SHAPE", "auto", "cpu", "gpu"),
        deterministic=_choice("LOWP_SYCL_DETERMINISTIC", "0", "1") == "1",
        max_work_group=int(
            _choice("LOWP_SYCL_WORK_GROUP", "256", "32", "64", "128", "512", "1024")
        ),
        self_check=_choice("LOWP_SYCL_SELF_CHECK", "1", "0") == "1",
        matrix_units=_choice("LOWP_SYCL_MATRIX_UNITS", "1", "0") == "1",
    )
