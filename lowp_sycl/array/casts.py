"""lp.cast and lp.bitcast."""

from __future__ import annotations

from lowp_sycl.array.creation import reinterpret
from lowp_sycl.array.site import ArrayLike, Site, dtype_of
from lowp_sycl.array.traced import Traced
from lowp_sycl.dtypes.formats import DTypeLike, resolve
from lowp_sycl.errors import LowpTypeError
from lowp_sycl.ops import cast as casting
from lowp_sycl.ops import rules
from lowp_sycl.runtime.devices import DeviceLike


def cast(
    x: ArrayLike,
    dtype: DTypeLike,
    *,
    saturate: bool = False,
    rounding: str = "nearest_even",
    seed: int | None = None,
    out: ArrayLike = None,
    device: DeviceLike = None,
) -> ArrayLike:
    """The values of `x` in `dtype`, rounded once.

    `saturate` sends overflow and infinities to the largest finite value. `rounding` is
    "nearest_even", "toward_zero" or "stochastic", which needs a `seed`. A cast to an integer
    truncates and saturates, and gives 0 for NaN.
    """
    target = resolve(dtype)
    options = casting.checked_options(target, saturate, rounding, seed)
    if isinstance(x, Traced):
        return Traced(x.graph, x.step(out, device).cast(x.value, target, options))
    site = Site(device, x=x, out=out)
    source = site.read("x")
    operand, result = site.output(source.shape, target, "out")
    casting.cast(site.context, operand, source, options)
    site.finish()
    return result


def bitcast(x: ArrayLike, dtype: DTypeLike) -> ArrayLike:
    """A view of the bits of `x` as `dtype`, which has the same width. Nothing is copied."""
    target = resolve(dtype)
    source = x.value.dtype if isinstance(x, Traced) else dtype_of(x, "x")
    if refusal := rules.bitcast_refusal(source, target):
        raise LowpTypeError(f"dtype: {refusal}")
    if isinstance(x, Traced):
        return Traced(x.graph, x.graph.bitcast(x.value, target))
    return reinterpret(x, target)
