"""lp.quantize and lp.dequantize."""

from __future__ import annotations

import textwrap
from typing import Any

import numpy as np

from lowp_sycl._constants import ENUMS
from lowp_sycl._torch import uncompiled
from lowp_sycl.array import seeds
from lowp_sycl.array.call import Call
from lowp_sycl.array.creation import asnumpy
from lowp_sycl.array.kinds import AnyArray, ArrayLike, OfKind, storage_of
from lowp_sycl.array.repeats import result_of
from lowp_sycl.dtypes.formats import FLOAT32, VALUE_TYPES, DType, DTypeLike, resolve
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.ops import staging
from lowp_sycl.ops.operand import download, refuse_if_recording, upload
from lowp_sycl.ops.plan import Plan, run
from lowp_sycl.quant import feedback
from lowp_sycl.quant.faults import Findings
from lowp_sycl.quant.format import SIGNED, Format, Layout, Options
from lowp_sycl.quant.formats import FORMATS, with_blocks
from lowp_sycl.quant.grid import BlockSize, grid_of
from lowp_sycl.quant.hessian import Hessian
from lowp_sycl.quant.importance import check_wanted, checked_importance
from lowp_sycl.quant.quantized import Quantized, assembled, bundled, plan_arrays, unwrapped
from lowp_sycl.quant.scaled import given, launch
from lowp_sycl.runtime import submission
from lowp_sycl.runtime.devices import DeviceLike

#: The kernels that search for scales and feed errors back count values in 32 bits.
MAX_CALIBRATED_VALUES = 1 << 31
#: Importance from 2^-40 to 2^40 goes to ggml's searches as it is, which gives ggml's bytes.
_SAFE_EXPONENT = 40
#: No format's plain scale overflows up to here. ggml_nvfp4's is the first that does.
_SAFE_MAGNITUDE = 2688


def _can_be_signed(fmt: Format, symmetric: bool, scale: Any) -> bool:
    is_symmetric = not fmt.computes_zero_point(Options(symmetric))
    return "symmetric" in fmt.takes and is_symmetric and scale is None


def _checked_options(
    fmt: Format, symmetric: Any, scale: Any, zero_point: Any, scale_mode: Any, rounding: Any
) -> Options:
    modes = ENUMS["ScaleMode"]
    if not isinstance(symmetric, int | np.bool_):
        raise LowpTypeError(f"symmetric must be True or False, not {symmetric!r}")
    if str(scale_mode) == SIGNED:
        if not _can_be_signed(fmt, bool(symmetric), scale):
            raise LowpValueError(
                f'scale_mode="{SIGNED}" is for the symmetric scales that a signed integer format '
                "computes; leave it out"
            )
    elif scale_mode is not None and "scale_mode" not in fmt.takes:
        raise LowpValueError(f"scale_mode is for the MX formats, not {fmt.name}; leave it out")
    elif scale_mode is not None and str(scale_mode) not in modes:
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
    arrays, importance = plan_arrays(plan, layout, zero_point), plan.optional("importance")
    has_hessian = plan.optional("factor") is not None
    if (has_hessian or (importance and fmt.element)) and layout.size > MAX_CALIBRATED_VALUES:
        raise LowpValueError(
            "x is past the limit of 2**31 values for calibration; pass its rows in parts"
        )
    if has_hessian and not fmt.has_levels:
        feedback.quantize_by_blocks(plan, layout, x, arrays["data"], findings)
    else:
        fmt.quantize(plan, layout, options, x, arrays, findings, importance)
        if has_hessian:
            feedback.choose_codes(plan, layout, x, arrays)
    if has_hessian:
        feedback.fall_back_to_plain(plan, layout, options, x, arrays)
    return findings


def _calibrate(call: Call, layout: Layout, importance: ArrayLike | None, hessian: Any) -> None:
    """Gives the call the operands of these two arguments, of which one is None."""
    if hessian is None:
        refuse_if_recording("quantizing with an importance", "do that before the block")
        rows = checked_importance(storage_of(importance, "importance"), layout.shape)
        if layout.format.element is not None and rows.size:
            rows /= rows.max(axis=1, keepdims=True)
        elif rows.size:
            # ggml's searches square their weighted sums in float32. Only ratios matter, so a row
            # that could overflow or underflow there is scaled by a power of two.
            exponents = np.frexp(rows.max(axis=1, keepdims=True))[1]
            rows = np.ldexp(rows, np.where(abs(exponents) > _SAFE_EXPONENT, -exponents, 0))
    else:
        hessian = hessian if isinstance(hessian, Hessian) else Hessian(hessian, call.context.queue)
        if layout.shape[-1:] != (hessian.size,):
            raise LowpValueError(
                f"hessian has shape {(hessian.size,) * 2}, but x has shape {layout.shape}; it "
                "needs a row and a column for each column of x"
            )
        fmt = layout.format
        # ggml's searches weigh each error further by its value's size, and gain nothing from this.
        rows = hessian.importance(after_feedback=bool(fmt.element and layout.size))[np.newaxis]
        for name, operand in hessian.factored(fmt.has_levels).items() if layout.size else ():
            call.replace(name, operand)
    call.replace("importance", upload(call.context, rows))


def _may_fail(call: Call, is_calibrated: bool) -> bool:
    """Whether quantizing may raise once it has written. It waits for the device."""
    x = call.operand("x")
    if submission.recorder.get() or not x.size:
        return False
    # In the order of its memory, a transposed x needs no temporary.
    axes = sorted(range(len(x.shape)), key=lambda axis: -x.strides[axis])
    x = x.view(tuple(x.shape[k] for k in axes), tuple(x.strides[k] for k in axes))
    peak = run(call.context, _plan_largest_magnitude, x=x)[1]["out"]
    return not download(call.context, peak)[0] <= _SAFE_MAGNITUDE or is_calibrated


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
    tensor_scale: Any = None,
    scale_mode: str | None = None,
    scale_dtype: DTypeLike = "float32",
    rounding: str = "nearest_even",
    seed: int | AnyArray | None = None,
    importance: ArrayLike | None = None,
    hessian: ArrayLike | None = None,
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
    "rceil". For signed integers, "signed" gives each scale the sign that puts the largest magnitude
    on the lowest code. rounding="stochastic", with a `seed`, is for all but the ggml formats.
    The seed is an integer, or a device array of one.
    `tensor_scale` gives nvfp4 its second scale, so that several tensors can share one.

    `importance` says how much the error in each column matters, and each scale is then the best of
    several. Its shape is (k,), or (experts, k) for `x` of shape (experts, m, k). iq2_xxs, iq2_xs
    and iq1_s need it.

    `hessian`, of shape (k, k), is the mean of outer(a, a) over the activations `a` that will meet
    the rows of `x`. It gives the importance, and each column's error is made up for in the
    columns that are rounded after it.

    `check` waits for the device, and raises for NaN and for whatever leaves no usable scale.
    """
    fmt, axis, block_size = with_blocks(format, axis, block_size)
    is_calibrated = importance is not None or hessian is not None
    options = _checked_options(fmt, symmetric, scale, zero_point, scale_mode, rounding)
    check_wanted(fmt, is_calibrated)
    if importance is not None and (hessian is not None or scale is not None):
        other = "hessian serves as it" if scale is None else "scale is given"
        raise LowpValueError(f"importance chooses the scales, but {other}; leave it out")
    if hessian is not None and options.stochastic:
        raise LowpValueError("rounding: hessian decides how each value rounds; leave it out")
    if tensor_scale is not None and "tensor_scale" not in fmt.takes:
        raise LowpValueError(f"tensor_scale is for nvfp4, not {fmt.name}; leave it out")
    number, seed_array = seeds.checked(rounding, seed)
    if not isinstance(out := unwrapped(out), Quantized | None):
        raise LowpTypeError(f"out must be an lp.Quantized, not {type(out).__name__}")
    if isinstance(x := unwrapped(x), Quantized):
        raise LowpTypeError(f"x is already {x.format}; pass lp.dequantize(x)")
    zero_point = given.usable_zero_point(fmt, zero_point)
    optional = {"scale": scale, "zero_point": zero_point, "tensor_scale": tensor_scale}
    supplied = {name: value for name, value in optional.items() if value is not None}
    call = Call(device, {"x": x, **supplied}, bundled(out), as_data=True)
    if seed_array is not None:
        call.add("seed", seed_array)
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
    if tensor_scale is not None:
        given.scale(call, "tensor_scale", layout, check, divides=True)
        options = options._replace(has_tensor_scale=True)
    if out is not None:
        out._require_writable("out", supplied)
    if is_calibrated:
        _calibrate(call, layout, importance, hessian)
    found = None
    if out is not None and check and _may_fail(call, is_calibrated):
        # A trial on new arrays, so that an error leaves `out` as it was.
        findings, operands = run(
            call.context, _plan_quantize, layout, options, True, numbers=[number], **call.operands
        )
        found = findings.first(call.context, operands)
    if found is None:
        arrays = call.run(_plan_quantize, layout, options, bool(check), numbers=[number])
        found = call.plan.value.first(call.context, call.operands) if check else None
    if found is not None:
        if scale is not None:
            raise given.nan_fault(call.context, call.operand("x"))
        if hessian is not None and not fmt.has_levels:
            # A bad value has spread to other blocks. Without feedback, the error names its place.
            quantize(x, format, importance=np.ones(layout.shape[-1]), device=device)
            raise unquantizable(fmt)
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


def _plan_dequantize(plan: Plan, layout: Layout, dtype: DType) -> None:
    plan.context.element(dtype)
    layout.format.decode(plan, layout, plan.fields("q"), plan.output("out", layout.shape, dtype))


def _plan_dequantize_part(plan: Plan, layout: Layout, first: int) -> None:
    out = plan.output("out", plan.input("out").shape, plan.input("out").dtype)
    layout.format.decode(plan, layout, plan.fields("q"), out, first)


@uncompiled
def dequantize_part(q: Quantized, first: int, out: OfKind) -> OfKind:
    """Fills `out` with the values from C-order index `first` on."""
    return result_of(None, {"q": bundled(q)}, out, _plan_dequantize_part, (q._layout, first))


@uncompiled
def dequantize(
    q: Quantized,
    dtype: DTypeLike = "float32",
    *,
    out: AnyArray | None = None,
    device: DeviceLike = None,
) -> OfKind:
    """The values of `q` in float32, float16 or bfloat16, rounded once."""
    if getattr(q, "is_transposed", False) is True:
        # A weight of lowp_sycl.nn, such as a stack of experts that is (experts, inputs, outputs).
        values = dequantize(q.mT, dtype, out=None if out is None else out.mT, device=device)  # type: ignore[attr-defined]
        return values.mT if out is None else out
    if not isinstance(q := unwrapped(q), Quantized):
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
