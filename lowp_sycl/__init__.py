"""Exact and fast low-precision maths for Intel GPUs, in SYCL kernels."""

from typing import TYPE_CHECKING, Any

from lowp_sycl import _oneapi
from lowp_sycl._extras import imported
from lowp_sycl.errors import warn as _warn

# This finds the CPU driver, and watches for forks and the exit. That cannot wait for a first use.
from lowp_sycl.runtime import process as _process  # noqa: F401

__version__ = "0.1.0"

# Said now, because the import that fails may be the user's own, of dpnp or torch.
if _mismatch := _oneapi.mismatch():
    _warn(_mismatch, RuntimeWarning)

if TYPE_CHECKING:
    from lowp_sycl._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        """Loads the public names when the first is used, so `lowp-sycl --help` is quick."""
        if not name.startswith("_") or name == "__all__":
            api = imported("lowp_sycl._api")
            for key in *api.__all__, "__all__":
                globals().setdefault(key, getattr(api, key))
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
