"""Exact and fast low-precision maths for Intel GPUs, in SYCL kernels."""

import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from lowp_sycl._extras import imported

# This finds the CPU driver, and watches for forks and the exit. That cannot wait for a first use.
from lowp_sycl.runtime import process as _process  # noqa: F401

if TYPE_CHECKING:
    from lowp_sycl._api import *  # noqa: F403

__version__ = "0.1.0"


class _Unloaded(ModuleType):
    """The package until a public name is first used. So `lowp-sycl --help` imports no dpnp."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name != "__all__":
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        api = imported("lowp_sycl._api")
        for key in *api.__all__, "__all__":
            vars(self).setdefault(key, getattr(api, key))
        self.__class__ = ModuleType  # type: ignore[assignment]
        return getattr(self, name)

    def __dir__(self) -> list[str]:
        return sorted({*self.__all__, *vars(self)})

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the package `linear` would put it in the place of the function.
        if not (name == "linear" and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Unloaded
