"""What the SYCL runtime needs of the process: to find the CPU driver, no fork, a calm exit."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import importlib.util
import os
import re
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

#: The libraries that are loaded when a process first looks for a device, and not before.
_DRIVER = rb"/lib(?:ur_adapter|intelocl|igdrcl|pocl)"
#: In the flags of /proc/self/stat: the process was forked, and has not called exec since.
_PF_FORKNOEXEC = 0x40

_started = False
#: Whether the process has a driver that was started before a fork.
forked: bool
#: Once the interpreter is shutting down, the thread that does so.
exiting_thread: int | None = None
#: What modules that are imported later have to do at exit.
at_exit: list[Callable[[], None]] = []


def _pips_library(name: str) -> Path | None:
    # pip puts libraries in the lib folder above site-packages, whatever the prefix is.
    dpctl = importlib.util.find_spec("dpctl")
    folders = Path(dpctl.origin).parents[1:4] if dpctl and dpctl.origin else ()
    places = (folder / name for folder in (*folders, Path(sys.prefix, "lib")))
    return next(filter(Path.is_file, places), None)


def _prepare_opencl_loader() -> None:
    """pip's libOpenCL needs these libraries, and has no search path that leads to them.

    Level Zero's adapter happens to load them, but ONEAPI_DEVICE_SELECTOR can leave that out.
    """
    if loader := _pips_library("libOpenCL.so.1"):
        for name in "libintlc.so.5", "libimf.so", "libirng.so", "libsvml.so":
            # One on the user's own search path comes first, as it would for the loader.
            for place in name, str(loader.with_name(name)):
                with contextlib.suppress(OSError):
                    ctypes.CDLL(place)
                    break


def register_cpu_driver() -> None:
    """Tell the OpenCL loader where pip put Intel's CPU driver.

    The driver's wheel holds an .icd file with a placeholder for a path. This works only before
    the process first looks a device up.
    """
    listed = [name for name in os.environ.get("OCL_ICD_FILENAMES", "").split(":") if name]
    if any(Path(name).name.startswith("libintelocl") for name in listed):
        return
    if driver := _pips_library("libintelocl.so"):
        os.environ["OCL_ICD_FILENAMES"] = ":".join([str(driver), *listed])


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
    # dpnp may have started a driver without us.
    forked = _started or bool(re.search(_DRIVER, Path("/proc/self/maps").read_bytes()))


def _inherited_driver() -> bool:
    """Whether a fork before this import left the process with its parent's driver.

    Loading a library runs some of its code, while a fork hands on none of the pages of code. So a
    driver without such a page is not one that this process loaded.
    """
    flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    never_run = rb" r-xp .*" + _DRIVER + rb".*\n(?:[A-Z].*\n)*?Rss: +0 kB"
    return bool(
        flags & _PF_FORKNOEXEC and re.search(never_run, Path("/proc/self/smaps").read_bytes())
    )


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
forked = _inherited_driver()
_prepare_opencl_loader()
register_cpu_driver()
