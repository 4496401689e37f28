"""Whose kernels the runner judges: ours, a library's, or the functions of a user's file."""

from __future__ import annotations

import runpy
import sys
from pathlib import Path

from lowp_sycl._extras import imported, require
from lowp_sycl.check.backends import dpnp_functions, kinds
from lowp_sycl.check.backends.base import OWN, Backend, OneVariant, Own
from lowp_sycl.check.backends.functions import Functions
from lowp_sycl.check.backends.ggml import GgmlBackend
from lowp_sycl.check.libggml import Ggml
from lowp_sycl.dtypes.formats import VALUE_TYPES, resolve
from lowp_sycl.errors import LowpValueError
from lowp_sycl.runtime.context import Context


def _of_file(path: Path, context: Context) -> Backend:
    if not path.is_file():
        raise LowpValueError(f"--backend: there is no file {path}")
    # As when Python runs it, it can import the files beside it.
    sys.path.insert(0, str(path.resolve().parent))
    try:
        names = runpy.run_path(str(path), run_name=path.stem)
    except (Exception, SystemExit) as error:
        raise LowpValueError(f"--backend: {path} raised {type(error).__name__}: {error}") from error
    kind = names.get("KIND") or next((k for k in ("torch", "dpnp") if k in names), "numpy")
    dtypes = [resolve(dtype, "DTYPES") for dtype in names.get("DTYPES", VALUE_TYPES)]
    return Functions(path.name, names, kinds.named(kind, context, names.get("DEVICE")), dtypes)


def named(name: str, context: Context, ggml_library: str | None = None) -> Backend:
    """What --backend names."""
    library, _, device = name.partition(":")
    if name.endswith(".py"):
        return _of_file(Path(name), context)
    if name in (OWN, "lowp-sycl", "lowp"):
        return Own(context)
    if library == OWN:
        variants = {each.variant: each for each in OneVariant.all_on(context)}
        if device not in variants:
            raise LowpValueError(f"--backend {name}: the device has {', '.join(variants)}")
        return variants[device]
    if library == "torch":
        require("torch")
        functions = imported("lowp_sycl.check.backends.torch_functions").FUNCTIONS
        return Functions(name, functions, kinds.named("torch", context, device or None))
    if name == "dpnp":
        return Functions(name, dpnp_functions.FUNCTIONS, kinds.named("dpnp", context))
    if library == "ggml":
        return GgmlBackend(Ggml(ggml_library, device or "CPU"), context)
    raise LowpValueError(
        f"--backend {name} is not one of {OWN}, {OWN}:VARIANT, torch, torch:xpu, dpnp, ggml:NAME "
        "and FILE.py; a device is chosen with -b"
    )
