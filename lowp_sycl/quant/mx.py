"""The microscaling formats, OCP's MX and NVIDIA's nvfp4: short blocks under scales of one byte."""

from __future__ import annotations

import numpy as np

from lowp_sycl.dtypes.formats import DTYPES, FLOAT32, DType
from lowp_sycl.errors import LowpValueError
from lowp_sycl.ops.operand import Operand, Shape
from lowp_sycl.ops.plan import Operands, Plan
from lowp_sycl.ops.rows import task_items
from lowp_sycl.quant.faults import Findings, find_outside, finite, first_outside
from lowp_sycl.quant.format import Layout, Options
from lowp_sycl.quant.grid import grid_of
from lowp_sycl.quant.scaled import launch
from lowp_sycl.quant.scaled.format import CodedFormat
from lowp_sycl.runtime.context import Context

#: The range of a row's largest magnitude that nvfp4 holds, in units of its tensor scale. A smaller
#: one misses the codes 4 and 6 even under the least block scale, 2^-6. A larger one needs a block
#: scale that rounds to more than 448.
_LEAST_PEAK, _MOST_PEAK = 4 * 2.0**-6, 6 * 464
_OUT_OF_RANGE = (
    "too small or too large for the tensor scale that all rows of w share: a row's largest "
    f"magnitude must be 0, or {_LEAST_PEAK} to {_MOST_PEAK} times w.tensor_scale; make w with "
    "tensor_scale= a tenth of the usual magnitude, or in a format without one, such as mxfp4"
)


class MxFormat(CodedFormat):
    """A block that holds NaN or infinity gets the NaN scale, whose byte is 255."""

    scaling, scale_type, block_size = "mx", DTYPES["float8_e8m0fnu"], 32
    takes = frozenset({"scale_mode", "rounding"})

    def quantize(
        self,
        plan: Plan,
        layout: Layout,
        options: Options,
        x: Operand,
        arrays: Operands,
        findings: Findings | None,
        importance: Operand | None = None,
    ) -> None:
        super().quantize(plan, layout, options, x, arrays, findings, importance)
        if findings:
            find_outside(plan, findings, arrays["scale"], (255, 0, 254))


def _tensor_scale(peak: float) -> float:
    """The one that lp.quantize gives a tensor with this largest magnitude."""
    return float(np.float32(peak) / np.float32(6 * 448)) or 1.0


class Nvfp4Format(CodedFormat):
    """The blocks' scales are under one more, for the whole tensor."""

    scaling, scale_type, block_size = "nvfp4", DTYPES["float8_e4m3fn"], 16
    takes = frozenset({"tensor_scale", "rounding"})
    tensor_scale = staticmethod(_tensor_scale)

    def arrays(self, layout: Layout, zero_point: bool = False) -> dict[str, tuple[Shape, DType]]:
        return {**super().arrays(layout), "tensor_scale": ((), FLOAT32)}

    def quantize(
        self,
        plan: Plan,
        layout: Layout,
        options: Options,
        x: Operand,
        arrays: Operands,
        findings: Findings | None,
        importance: Operand | None = None,
    ) -> None:
        scheme = launch.Scheme("nvfp4_tensor", self.element, arrays["tensor_scale"])
        if not options.has_tensor_scale:
            launch.choose_scales(plan, grid_of(x.shape, None), scheme, x)
        elif findings:
            find_outside(plan, findings, x, finite(x.dtype))
        super().quantize(plan, layout, options, x, arrays, findings, importance)

    def quantize_rows(
        self, plan: Plan, layout: Layout, x: Operand, stored: Operands, findings: Findings
    ) -> Operands:
        """The other rows depend on the tensor scale, so it stays, and must suit each new row."""
        shared = {"tensor_scale": stored["tensor_scale"]}
        new = {f: plan.temporary(*kind) for f, kind in super().arrays(layout).items()}
        self.quantize(plan, layout, Options(has_tensor_scale=True), x, new | shared, None)
        rows = x.size // x.shape[-1]
        peaks, _ = launch.find_extremes(plan, grid_of((rows, x.shape[-1]), 0), rows, True, x)
        plan.launch(
            "set_rows_range",
            task_items(plan, rows, 1),
            peaks=peaks,
            count=rows,
            scale=shared["tensor_scale"],
            least=_LEAST_PEAK,
            most=_MOST_PEAK,
            report=findings.word(plan, range(rows)),
        )
        return new

    def unfit_rows(self) -> LowpValueError:
        return LowpValueError(f"a row was not finite, or {_OUT_OF_RANGE}")

    def fault(self, context: Context, layout: Layout, x: Operand, found: int) -> Exception:
        """If `x` is finite, `found` is the row that `quantize_rows` reported."""
        if first_outside(context, x, finite(x.dtype)) is not None:
            return super().fault(context, layout, x, found)
        row = [int(k) for k in np.unravel_index(found, x.shape[:-1])]
        return LowpValueError(f"values{row} is {_OUT_OF_RANGE}")


FORMATS = [
    MxFormat("mxfp8_e4m3", "float8_e4m3fn"),
    MxFormat("mxfp8_e5m2", "float8_e5m2"),
    MxFormat("mxfp6_e2m3", "float6_e2m3fn"),
    MxFormat("mxfp6_e3m2", "float6_e3m2fn"),
    MxFormat("mxfp4", "float4_e2m1fn"),
    MxFormat("mxint8", "int8"),
    Nvfp4Format("nvfp4", "float4_e2m1fn"),
]
