"""What the SYCL runtime needs of the process: to find the CPU driver, and not to be forked."""

from __future__ import annotations

import os
import sys
import threading
from pathlib import Path
from typing import Any

import dpctl

from lowp_sycl.errors import DeviceError

#: Held around every first use. dpnp can deadlock when several threads start it at once.
first_use = threading.RLock()

_started = False
forked = False


def register_cpu_driver() -> None:
    """Tell the OpenCL loader where pip put Intel's CPU driver.

    The driver's wheel holds an .icd file with a placeholder for a path. This works only before
    the process first looks a device up.
    """
    # pip puts the driver in the lib folder above site-packages, whatever the prefix is.
    beside_dpctl = [folder / "libintelocl.so" for folder in Path(dpctl.__file__).parents[1:4]]
    listed = [name for name in os.environ.get("OCL_ICD_FILENAMES", "").split(":") if name]
    if any(Path(name).name.startswith("libintelocl") for name in listed):
        return
    for driver in [*beside_dpctl, Path(sys.prefix, "lib", "libintelocl.so")]:
        if driver.is_file():
            os.environ["OCL_ICD_FILENAMES"] = ":".join([str(driver), *listed])
            return


def enter() -> None:
    """Call before touching a device: a driver's threads do not survive fork, so it would hang."""
    global _started
    if forked:
        raise DeviceError(
            "this process was forked after it had used a SYCL device, which drivers do not "
            'survive; start workers with multiprocessing.get_context("spawn")'
        )
    _started = True


class Stranded:
    """Mixed into what is unpickled in a forked process, so that any use of it raises DeviceError.

    An error during unpickling would kill a multiprocessing worker, and its Pool would wait forever.
    """

    def __init__(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        enter()


def _note_fork() -> None:
    global forked
    # dpnp may have started the driver without us; then it has loaded an adapter.
    forked = _started or b"libur_adapter" in Path("/proc/self/maps").read_bytes()


os.register_at_fork(after_in_child=_note_fork)
register_cpu_driver()
