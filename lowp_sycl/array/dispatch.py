"""What every element-wise function does with its arguments: trace them, or run a planned call."""

from __future__ import annotations

from lowp_sycl._torch import uncompiled
from lowp_sycl.array.kinds import AnyArray, ArrayLike, OfKind, dtype_of
from lowp_sycl.array.repeats import result_of
from lowp_sycl.array.traced import Traced
from lowp_sycl.errors import LowpValueError
from lowp_sycl.ops import elementwise, rules
from lowp_sycl.ops.table import Op
from lowp_sycl.runtime.devices import DeviceLike

_NOT_ARRAYS = Traced, *rules.SCALAR_TYPES


@uncompiled
def unary(
    op: Op, x: ArrayLike, out: AnyArray | None, device: DeviceLike, *parameters: float | None
) -> OfKind:
    if isinstance(x, Traced):
        return x.derived(x.graph_for(out, device).unary(op, x.value, parameters))
    numbers = parameters and rules.functor_parameters(op, dtype_of(x, "x"), parameters)
    return result_of(device, {"x": x}, out, elementwise.plan_unary, (op,), numbers)


@uncompiled
def predicate(name: str, x: ArrayLike, out: AnyArray | None, device: DeviceLike) -> OfKind:
    if isinstance(x, Traced):
        return x.derived(x.graph_for(out, device).classify(name, x.value))
    return result_of(device, {"x": x}, out, elementwise.plan_predicate, (name,))


@uncompiled
def binary(
    op: Op, a: ArrayLike, b: ArrayLike, out: AnyArray | None, device: DeviceLike, *parameters: float
) -> OfKind:
    arrays, scalar = {"a": a, "b": b}, 0.0
    if isinstance(a, _NOT_ARRAYS) or isinstance(b, _NOT_ARRAYS):
        for name, x in ("a", a), ("b", b):
            if isinstance(x, Traced):
                graph = x.graph_for(out, device)
                return x.derived(graph.binary(op, x.beside(a, "a"), x.beside(b, "b"), parameters))
            if rules.is_scalar(x):
                scalar = rules.number(arrays.pop(name), name)
    return result_of(device, arrays, out, elementwise.plan_binary, (op,), (scalar, *parameters))


@uncompiled
def gated(
    op: Op,
    a: ArrayLike,
    b: ArrayLike | None,
    swapped: bool,
    out: AnyArray | None,
    device: DeviceLike,
    *parameters: float,
) -> OfKind:
    """Without `b`, the two inputs are the halves of the last axis of `a`."""
    if b is not None and swapped:
        raise LowpValueError("swapped is for the halves of one array; with two, exchange a and b")
    if b is not None:
        return binary(op, a, b, out, device, *parameters)
    if isinstance(a, Traced):
        gate, up = (a.derived(a.graph.half(a.value, k)) for k in ((1, 0) if swapped else (0, 1)))
        return binary(op, gate, up, out, device, *parameters)
    options, numbers = (op, bool(swapped)), (0.0, *parameters)
    return result_of(device, {"a": a}, out, elementwise.plan_halves, options, numbers)
