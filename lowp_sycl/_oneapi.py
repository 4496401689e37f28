"""Notices packages that do not fit the oneAPI runtime which is installed beside them.

dpctl, dpnp and an XPU build of torch all load one set of Intel's libraries, and pip replaces those
to suit whichever is installed last. The others then fail with a missing library or symbol.

This runs at every import, so it reads the metadata itself: importlib.metadata is slow to load.
"""

from __future__ import annotations

import importlib.util
import os
import re
import shlex
from pathlib import Path

#: Each package, and the part of the runtime whose release it must fit. dpnp loads the last one,
#: which torch does not ask for, and so leaves behind when it changes the rest of oneMKL.
_RUNTIMES = {
    "torch": "intel-sycl-rt",
    "dpctl": "intel-sycl-rt",
    "dpnp": "dpcpp-cpp-rt",
    "onemkl-sycl-vm": "mkl",
}


class _Installed:
    """The packages in one site-packages folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        stems = [
            name.rpartition(".")[0] for name in os.listdir(folder) if name.endswith(".dist-info")
        ]
        self._stems = {stem.partition("-")[0].replace("_", "-"): stem for stem in stems}

    def version(self, package: str) -> str:
        """Empty if the package is absent."""
        return self._stems.get(package, "").partition("-")[2]

    def requirement(self, package: str, dependency: str) -> str:
        """The versions of `dependency` that `package` asks for, such as "==1.2". Empty if none."""
        try:
            text = (self._folder / f"{self._stems[package]}.dist-info/METADATA").read_bytes()
        except (KeyError, OSError):
            return ""
        _, _, rest = text.partition(f"\nRequires-Dist: {dependency}".encode())
        return re.split(rb"[;\r\n]", rest, maxsplit=1)[0].decode().strip(" ()")


def _serves(version: str, requirement: str) -> bool:
    """A runtime serves what was built for it, or for an earlier update of the same year."""
    present, wanted = (re.search(r"(\d{4})\.(\d+)", text) for text in (version, requirement))
    if not (present and wanted):
        return True
    return present[1] == wanted[1] and int(present[2]) >= int(wanted[2])


def _remedy(installed: _Installed) -> str:
    wanted = [name + installed.requirement("lowp-sycl", name) for name in ("dpctl", "dpnp")]
    if not installed.requirement("torch", _RUNTIMES["torch"]):
        return f"Run `pip install {shlex.join(wanted)}`"
    command = shlex.join([*wanted, f"torch=={installed.version('torch')}"])
    return f"Run `pip install {command}`, which keeps that torch. It must be 2.10 or later"


def mismatch() -> str | None:
    """Which package does not fit the runtime and how to repair that, or None if all fit."""
    dpctl = importlib.util.find_spec("dpctl")
    if not (dpctl and dpctl.origin):
        return None
    installed = _Installed(Path(dpctl.origin).parents[1])
    for package, runtime in _RUNTIMES.items():
        version, requirement = installed.version(runtime), installed.requirement(package, runtime)
        if not _serves(version, requirement):
            return (
                f"{package} {installed.version(package)} is for another oneAPI release: it needs "
                f"{runtime}{requirement}, and {version} is installed. {_remedy(installed)}"
            )
    return None
