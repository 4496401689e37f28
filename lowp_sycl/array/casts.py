"""lp.cast and lp.bitcast."""

from __future__ import annotations

from lowp_sycl.array.site import ArrayLike, Site
from lowp_sycl.dtypes.formats import DTypeLike, resolve
from lowp_sycl.ops import cast as casting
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
    site = Site(device, x=x, out=out)
    source = site.read("x")
    operand, result = site.output(source.shape, target, "out")
    casting.cast(site.context, operand, source, options)
    site.finish()
    return result
