"""What the SYCL runtime needs of the process: to find the CPU driver, no fork, a calm exit."""

from __future__ import annotations

import atexit
import importlib.util
import os
import sys
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lowp_sycl.errors import DeviceError

#: Held around every first use, since dpnp can deadlock when several threads start it at once.
#: Users' code never runs under it.
first_use = threading.RLock()

_started = False
forked = False
#: Once the interpreter is shutting down, the thread that does so.
exiting_thread: int | None = None
#: What modules that are imported later have to do at exit.
at_exit: list[Callable[[], None]] = []


def register_cpu_driver() -> None:
    """Tell the OpenCL loader where pip put Intel's CPU driver.

    The driver's wheel holds an .icd file with a placeholder for a path. This works only before
    the process first looks a device up.
    """
    # pip puts the driver in the lib folder above site-packages, whatever the prefix is.
    dpctl = importlib.util.find_spec("dpctl")
    folders = Path(dpctl.origin).parents[1:4] if dpctl and dpctl.origin else ()
    beside_dpctl = [folder / "libintelocl.so" for folder in folders]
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
    if exiting_thread is not None and exiting_thread != threading.get_ident():
        # A daemon thread would be killed inside the driver. This ends it quietly instead.
        raise SystemExit
    _started = True


def begin_exit() -> None:
    """From now on, only the calling thread may use a device."""
    global exiting_thread
    exiting_thread = threading.get_ident()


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


def _exit() -> None:
    for job in at_exit:
        job()
    # For a first use that comes later still.
    begin_exit()


# Handlers run in reverse order. Ours comes after those that users add once they have imported us,
# and before dpctl's finalizer, since all finalizers run in the place of the first that was made.
weakref.finalize(_exit, int)
atexit.register(_exit)
os.register_at_fork(after_in_child=_note_fork)
register_cpu_driver()
