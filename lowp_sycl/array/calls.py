"""What every element-wise function does with its arguments: trace them, or check and run."""

from __future__ import annotations

from lowp_sycl.array import shortcut
from lowp_sycl.array.site import ArrayLike, Site
from lowp_sycl.array.traced import Traced
from lowp_sycl.dtypes.formats import BOOL
from lowp_sycl.ops import elementwise, rules
from lowp_sycl.ops.fusion import broadcast_shape
from lowp_sycl.ops.operand import Operand
from lowp_sycl.ops.table import Op
from lowp_sycl.runtime.devices import DeviceLike


def unary(
    op: Op, x: ArrayLike, out: ArrayLike, device: DeviceLike, *parameters: float | None
) -> ArrayLike:
    if type(x) in shortcut.KINDS and device is None and not parameters:
        result = shortcut.unary(op, x, out)
        if result is not None:
            return result
    if isinstance(x, Traced):
        return Traced(x.graph, x.step(out, device).unary(op, x.value, parameters))
    site = Site(device, x=x, out=out)
    source = site.read("x")
    rules.require_computing(source.dtype, "x")
    target, result = site.output(source.shape, source.dtype, "out")
    elementwise.unary(site.context, op, target, source, parameters)
    site.finish()
    return result


def classify(predicate: str, x: ArrayLike, out: ArrayLike, device: DeviceLike) -> ArrayLike:
    if isinstance(x, Traced):
        return Traced(x.graph, x.step(out, device).classify(predicate, x.value))
    site = Site(device, x=x, out=out)
    source = site.read("x")
    rules.require_computing(source.dtype, "x")
    target, result = site.output(source.shape, BOOL, "out")
    elementwise.classify(site.context, predicate, target, source)
    site.finish()
    return result


def _run_binary(
    op: Op, site: Site, a: Operand | float, b: Operand | float, parameters: tuple[float, ...]
) -> ArrayLike:
    dtype = rules.result_type(*(x.dtype if isinstance(x, Operand) else None for x in (a, b)))
    shape = broadcast_shape([x.shape for x in (a, b) if isinstance(x, Operand)])
    target, result = site.output(shape, dtype, "out")
    elementwise.binary(site.context, op, target, a, b, parameters)
    site.finish()
    return result


def binary(
    op: Op, a: ArrayLike, b: ArrayLike, out: ArrayLike, device: DeviceLike, *parameters: float
) -> ArrayLike:
    for x in (a, b):
        if isinstance(x, Traced):
            value = x.step(out, device).binary(op, x.beside(a, "a"), x.beside(b, "b"), parameters)
            return Traced(x.graph, value)
    site = Site(device, a=a, b=b, out=out)
    first = rules.number(a, "a") if rules.is_scalar(a) else site.read("a")
    second = rules.number(b, "b") if rules.is_scalar(b) else site.read("b")
    return _run_binary(op, site, first, second, parameters)


def gated(
    op: Op,
    a: ArrayLike,
    b: ArrayLike,
    swapped: bool,
    out: ArrayLike,
    device: DeviceLike,
    *parameters: float,
) -> ArrayLike:
    if b is not None:
        # As in ggml, `swapped` is about the halves of one array.
        return binary(op, a, b, out, device, *parameters)
    order = (1, 0) if swapped else (0, 1)
    if isinstance(a, Traced):
        gate, up = (Traced(a.graph, a.graph.half(a.value, k)) for k in order)
        return binary(op, gate, up, out, device, *parameters)
    site = Site(device, a=a, out=out)
    whole = site.read("a")
    rules.require_computing(whole.dtype, "a")
    length = rules.halves_length(whole.shape)
    first, second = (whole.sliced(-1, k * length, (k + 1) * length) for k in order)
    return _run_binary(op, site, first, second, parameters)
