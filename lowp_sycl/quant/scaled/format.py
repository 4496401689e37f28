"""The formats with one code for each element, and among them the scaled ones, as in ONNX."""

from __future__ import annotations

import numpy as np

from lowp_sycl.dtypes.formats import DTYPES, FLOAT16, FLOAT32, UINT8, VALUE_TYPES, DType
from lowp_sycl.errors import LowpValueError
from lowp_sycl.ops import staging
from lowp_sycl.ops.operand import Operand, Shape
from lowp_sycl.ops.plan import Operands, Plan
from lowp_sycl.quant import faults, order
from lowp_sycl.quant.format import Format, Layout, Levels, Options, Reader, rising
from lowp_sycl.quant.scaled import launch, packing, search
from lowp_sycl.runtime.context import Context


class CodedFormat(Format):
    """Packed codes of the type `element`, under an array of scales of the type `scale_type`."""

    element: DType
    scale_type: DType
    #: Its member of lowp::Scaling.
    scaling: str
    uses_importance = True

    def __init__(self, name: str, element: str) -> None:
        self.name, self.element = name, DTYPES[element]

    def data_bits(self, elements: int) -> int:
        return elements * self.element.width

    def arrays(self, layout: Layout, zero_point: bool = False) -> dict[str, tuple[Shape, DType]]:
        arrays = {
            "data": (layout.data_shape, UINT8),
            "scale": (layout.scale_shape, layout.scale_dtype or self.scale_type),
        }
        if zero_point:
            arrays["zero_point"] = layout.scale_shape, self.element
        if layout.is_reordered:
            arrays["order"] = layout.shape[-1:], DTYPES["int32"]
        return arrays

    def scheme(self, arrays: Operands, options: Options = Options()) -> launch.Scheme:  # noqa: B008
        scales = arrays["scale"], arrays.get("zero_point"), arrays.get("tensor_scale")
        return launch.Scheme(self.scaling, self.element, *scales, options)

    def quantize(
        self,
        plan: Plan,
        layout: Layout,
        options: Options,
        x: Operand,
        arrays: Operands,
        findings: faults.Findings | None,
        importance: Operand | None = None,
    ) -> None:
        scheme = self.scheme(arrays, options)
        if importance and layout.size:
            search.choose_scales(plan, layout, scheme, x, importance)
            launch.encode(plan, layout, scheme, arrays["data"], x)
        else:
            launch.quantize(plan, layout, scheme, arrays["data"], x)
        # NaN or infinity makes a wide scale NaN, so `x` is read again only to name the place.
        for scale in arrays.values():
            if findings and scale.dtype in VALUE_TYPES:
                faults.find_outside(plan, findings, scale, faults.finite_and_not_zero(scale.dtype))

    def levels(self, context: Context) -> Levels:
        codes = np.arange(1 << self.element.width).astype(self.element.bits)
        return rising(codes.view(self.element.numpy))

    def set_codes(self, plan: Plan, data: Operand, codes: Operand) -> None:
        packing.pack(plan, data, codes, self.element.width)

    def fault(self, context: Context, layout: Layout, x: Operand, found: int) -> Exception:
        index = faults.first_outside(context, x, faults.finite(x.dtype))
        if index is None and layout.scale_dtype is FLOAT16:
            return LowpValueError(
                'x is too large for a scale in float16; pass scale_dtype="bfloat16" or "float32"'
            )
        if index is None:
            return faults.unsound(context)
        return LowpValueError(
            f"{faults.describe(context, 'x', x, index)}, so no scale can be computed from it; "
            "replace it, or pass check=False to get a NaN scale"
        )

    def decode(
        self, plan: Plan, layout: Layout, arrays: Operands, out: Operand, first: int = 0
    ) -> None:
        scheme, data = self.scheme(arrays), arrays["data"]
        if not (layout.is_reordered and out.size):
            return launch.decode(plan, layout, scheme, data, out, first)
        start, shape = order.whole_rows(first, out.size, layout.shape[-1])
        stored = plan.temporary(shape, out.dtype, "as stored")
        launch.decode(plan, layout, scheme, data, stored, start)
        rows = out if stored.size == out.size else plan.temporary(shape, out.dtype, "whole rows")
        order.restore(plan, rows, stored, arrays["order"])
        if rows is not out:
            staging.copy(plan, out, rows.view(out.shape, skip=first - start))

    def reader(self, plan: Plan, layout: Layout, arrays: Operands) -> Reader:
        layout.require_plain_order()
        return launch.reader(plan, layout, self.scheme(arrays), arrays["data"])


class ScaledFormat(CodedFormat):
    """A value is (code - zero point) * scale. The caller chooses what shares a scale."""

    scaling, scale_type = "scaled", FLOAT32

    def __init__(self, name: str) -> None:
        super().__init__(name, name)
        asymmetric = () if self.element.is_float else ("symmetric", "zero_point")
        self.takes = frozenset({"scale", "rounding", *asymmetric})

    def computes_zero_point(self, options: Options) -> bool:
        return not options.symmetric or self.element.kind == "unsigned_int"

    def quantize(
        self,
        plan: Plan,
        layout: Layout,
        options: Options,
        x: Operand,
        arrays: Operands,
        findings: faults.Findings | None,
        importance: Operand | None = None,
    ) -> None:
        if plan.optional("scale"):
            # The caller has given the scales, and they are in `arrays` already.
            launch.encode(plan, layout, self.scheme(arrays, options), arrays["data"], x)
            if findings:
                faults.find_outside(plan, findings, x, faults.not_nan(x.dtype))
        else:
            super().quantize(plan, layout, options, x, arrays, findings, importance)


FORMATS = [
    *map(ScaledFormat, ("int8", "uint8", "int16", "uint16", "int4", "uint4")),
    *map(ScaledFormat, ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")),
    ScaledFormat("float4_e2m1fn"),
]
