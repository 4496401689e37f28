"""lp.cast and lp.bitcast."""

from __future__ import annotations

from lowp_sycl._torch import uncompiled
from lowp_sycl.array import seeds
from lowp_sycl.array.call import Call
from lowp_sycl.array.kinds import AnyArray, ArrayLike, OfKind, adapter_of
from lowp_sycl.array.repeats import result_of
from lowp_sycl.array.traced import Traced
from lowp_sycl.dtypes.formats import DTypeLike, resolve
from lowp_sycl.errors import LowpTypeError
from lowp_sycl.ops import cast as casting
from lowp_sycl.ops import rules
from lowp_sycl.ops.graph import Value
from lowp_sycl.runtime.devices import DeviceLike


@uncompiled
def cast(
    x: ArrayLike,
    dtype: DTypeLike,
    *,
    saturate: bool = False,
    rounding: str = "nearest_even",
    seed: int | AnyArray | None = None,
    out: AnyArray | None = None,
    device: DeviceLike = None,
) -> OfKind:
    """The values of `x` in `dtype`, rounded once.

    `saturate` sends overflow and infinities to the largest finite value. `rounding` is
    "nearest_even", "toward_zero" or "stochastic", which needs a `seed`: an integer, or a device
    array of one. A cast to an integer truncates and saturates, and gives 0 for NaN.
    """
    target = resolve(dtype)
    options = casting.checked_options(target, saturate, rounding)
    number, array = seeds.checked(rounding, seed)
    if isinstance(x, Traced):
        graph = x.graph_for(out, device)
        chosen = number if array is None else x.seed_from(array)
        return x.derived(graph.cast(x.value, target, options, chosen))
    if array is None:
        return result_of(device, {"x": x}, out, casting.plan_cast, (target, *options), (number,))
    call = Call(device, {"x": x}, out)
    call.add("seed", array)
    return call.run(casting.plan_cast, target, *options, numbers=(number,))["out"]


@uncompiled
def bitcast(x: OfKind, dtype: DTypeLike) -> OfKind:
    """A view of the bits of `x` as `dtype`, which has the same width. Nothing is copied."""
    target = resolve(dtype)
    source = x.value if isinstance(x, Traced) else adapter_of(x).read(x, "x")
    if refusal := rules.bitcast_refusal(source.dtype, target):
        raise LowpTypeError(f"dtype: {refusal}")
    if isinstance(source, Value):
        return x.derived(x.graph.bitcast(source, target), is_view=True)
    return adapter_of(x).bitcast(x, source, target)
