"""lp.quantize and lp.dequantize."""

from __future__ import annotations

import textwrap
from typing import Any

import numpy as np
import numpy.typing as npt

from lowp_sycl._constants import ENUMS
from lowp_sycl._torch import uncompiled
from lowp_sycl.array.call import Call, result_of
from lowp_sycl.array.creation import asnumpy
from lowp_sycl.array.kinds import ArrayLike
from lowp_sycl.dtypes.formats import FLOAT32, VALUE_TYPES, DType, DTypeLike, resolve
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.ops import staging
from lowp_sycl.ops.cast import checked_seed
from lowp_sycl.ops.operand import Shape, upload
from lowp_sycl.ops.plan import Plan
from lowp_sycl.quant.faults import Findings
from lowp_sycl.quant.format import Format, Layout, Options
from lowp_sycl.quant.formats import FORMATS, lookup, with_blocks
from lowp_sycl.quant.grid import BlockSize, grid_of
from lowp_sycl.quant.importance import check_wanted, checked_importance
from lowp_sycl.quant.quantized import Quantized, assembled, bundled, plan_arrays
from lowp_sycl.quant.scaled import given, launch
from lowp_sycl.runtime.devices import DeviceLike


def _checked_options(
    fmt: Format, symmetric: Any, scale: Any, zero_point: Any, scale_mode: Any, rounding: Any
) -> Options:
    modes = ENUMS["ScaleMode"]
    if not isinstance(symmetric, int | np.bool_):
        raise LowpTypeError(f"symmetric must be True or False, not {symmetric!r}")
    if scale_mode is not None and "scale_mode" not in fmt.takes:
        raise LowpValueError(f"scale_mode is for the MX formats, not {fmt.name}; leave it out")
    if scale_mode is not None and str(scale_mode) not in modes:
        raise LowpValueError(f"scale_mode: {scale_mode!r} is not one of {', '.join(modes)}")
    for name, value in ("scale", scale), ("zero_point", zero_point):
        if value is not None and "scale" not in fmt.takes:
            raise LowpValueError(f"{name}: {fmt.name} computes its own scales; leave it out")
    if not symmetric and "symmetric" not in fmt.takes:
        raise LowpValueError(
            f"symmetric=False is for the scaled integer formats, not {fmt.name}; leave it out"
        )
    if zero_point is not None and scale is None:
        remedy = "pass symmetric=False to compute both" if "symmetric" in fmt.takes else ""
        raise LowpValueError(f"zero_point needs a scale; leave it out{remedy and ', and '}{remedy}")
    if not isinstance(rounding, str) or rounding not in ("nearest_even", "stochastic"):
        raise LowpValueError(f"rounding: {rounding!r} is not one of nearest_even, stochastic")
    if rounding == "stochastic" and "rounding" not in fmt.takes:
        raise LowpValueError(f"rounding: {fmt.name} rounds as ggml does; leave it out")
    return Options(bool(symmetric), str(scale_mode or modes[0]), rounding == "stochastic")


def unquantizable(fmt: Format) -> LowpValueError:
    return LowpValueError(f"a value was NaN, infinite or too large for {fmt.name}")


def _plan_quantize(plan: Plan, layout: Layout, options: Options, check: bool) -> Findings | None:
    x, fmt = plan.input("x"), layout.format
    plan.context.element(x.dtype)
    if plan.optional("scale"):
        zero_point = plan.optional("zero_point") is not None
    else:
        zero_point = fmt.computes_zero_point(options)
    findings = Findings(unquantizable(fmt)) if check else None
    fmt.quantize(plan, layout, options, x, plan_arrays(plan, layout, zero_point), findings)
    return findings


@uncompiled
def quantize(
    x: ArrayLike,
    format: str,
    *,
    axis: int | None = None,
    block_size: BlockSize | None = None,
    symmetric: bool = True,
    scale: Any = None,
    zero_point: Any = None,
    scale_mode: str | None = None,
    scale_dtype: DTypeLike = "float32",
    rounding: str = "nearest_even",
    seed: int | None = None,
    importance: ArrayLike = None,
    check: bool = True,
    out: Quantized | None = None,
    device: DeviceLike = None,
) -> Quantized:
    """`x`, which is float32, float16 or bfloat16, in a scaled, MX, nvfp4 or ggml format.

    A scaled format has one scale, one for each index along `axis`, one for each `block_size`
    elements along `axis`, or one for each block of `block_size=(rows, columns)` over the last two
    axes. "int4:32" is short for int4 with axis=-1 and block_size=32, and "int8:128x128" for 2-D
    blocks. The scales come from the data unless `scale` is given. They are rounded to
    `scale_dtype`, which may also be float16 or bfloat16, before the codes are computed.

    `scale_mode` is how an MX format rounds its scales: "floor" (the default), "ceil", "even" or
    "rceil". rounding="stochastic", with a `seed`, is for the codes of all but the ggml formats.

    `importance` tells a ggml format how much the error in each column matters. Its shape is (k,),
    or (experts, k) for `x` of shape (experts, m, k). iq2_xxs, iq2_xs and iq1_s need it.

    `check` waits for the device, and raises for NaN and for whatever leaves no usable scale.
    """
    fmt, axis, block_size = with_blocks(format, axis, block_size)
    options = _checked_options(fmt, symmetric, scale, zero_point, scale_mode, rounding)
    check_wanted(fmt, importance is not None)
    seed = checked_seed(rounding, seed)
    if not isinstance(out, Quantized | None):
        raise LowpTypeError(f"out must be an lp.Quantized, not {type(out).__name__}")
    if isinstance(x, Quantized):
        raise LowpTypeError(f"x is already {x.format}; pass lp.dequantize(x)")
    zero_point = given.usable_zero_point(fmt, zero_point)
    optional = {"scale": scale, "zero_point": zero_point, "importance": importance}
    supplied = {name: value for name, value in optional.items() if value is not None}
    call = Call(device, {"x": x, **supplied}, bundled(out), as_data=True)
    source = call.storage("x")
    if source.dtype not in VALUE_TYPES:
        raise LowpTypeError(
            f"x must be float32, float16 or bfloat16, not {source.dtype}; convert it with lp.cast"
        )
    layout = fmt.layout(source.shape, axis, block_size).with_scale_dtype(scale_dtype)
    if out is not None and out._layout != layout:
        raise LowpValueError(f"out has {out._layout}, but the result has {layout}")
    if scale is not None:
        given.scale(call, "scale", layout, check, divides=True)
    if zero_point is not None:
        given.zero_point(call, layout, check)
    if importance is not None:
        rows = checked_importance(call.storage("importance"), layout.shape)
        call.replace("importance", upload(call.context, rows))
    arrays = call.run(_plan_quantize, layout, options, bool(check), numbers=[seed])
    if check and (found := call.plan.value.first(call.context, call.operands)) is not None:
        if scale is not None:
            raise given.nan_fault(call.context, call.operand("x"))
        raise fmt.fault(call.context, layout, call.operand("x"), found)
    return assembled(layout, arrays, call) if out is None else out


quantize.__doc__ = f"{quantize.__doc__}\n" + textwrap.fill(
    f"The formats are {', '.join(FORMATS)}.",
    width=100,
    initial_indent="    ",
    subsequent_indent="    ",
)


def _plan_largest_magnitude(plan: Plan) -> None:
    x = plan.input("x")
    bits, _ = launch.find_extremes(plan, grid_of(x.shape, None), 1, True, x)
    staging.copy(plan, plan.output("out", (1,), FLOAT32), bits.viewed_as(FLOAT32))


def largest_magnitude(x: ArrayLike, device: DeviceLike) -> float:
    """Of values that lp.quantize takes. It is not finite if one of them is not."""
    return float(asnumpy(Call(device, {"x": x}).run(_plan_largest_magnitude)["out"])[0])


def nvfp4_part(x: ArrayLike, peak: float, device: DeviceLike) -> Quantized:
    """The finite `x` in nvfp4, as part of a tensor whose largest magnitude is `peak`."""
    call = Call(device, {"x": x, "peak": np.array([peak], np.float32)})
    layout = lookup("nvfp4").layout(call.storage("x").shape)
    return assembled(layout, call.run(_plan_quantize, layout, Options(), False), call)


def _plan_dequantize(plan: Plan, layout: Layout, dtype: DType) -> None:
    plan.context.element(dtype)
    layout.format.decode(plan, layout, plan.fields("q"), plan.output("out", layout.shape, dtype))


def _plan_dequantize_part(plan: Plan, layout: Layout, first: int) -> None:
    layout.format.decode(plan, layout, plan.fields("q"), plan.input("out"), first)


def dequantize_part(q: Quantized, first: int, shape: Shape) -> npt.NDArray[np.float32]:
    """The values from C-order index `first` on."""
    out = np.empty(shape, np.float32)
    Call(None, {"q": bundled(q)}, out).run(_plan_dequantize_part, q._layout, first)
    return out


@uncompiled
def dequantize(
    q: Quantized, dtype: DTypeLike = "float32", *, out: ArrayLike = None, device: DeviceLike = None
) -> ArrayLike:
    """The values of `q` in float32, float16 or bfloat16, rounded once."""
    if not isinstance(q, Quantized):
        raise LowpTypeError(
            f"q must be an lp.Quantized, not {type(q).__name__}; make one with lp.quantize, "
            "Quantized.from_codes or Quantized.from_bytes"
        )
    target = resolve(dtype)
    if target not in VALUE_TYPES:
        raise LowpTypeError(
            f"dtype must be float32, float16 or bfloat16, not {target}; lp.cast goes on from there"
        )
    return result_of(device, {"q": bundled(q)}, out, _plan_dequantize, (q._layout, target))
