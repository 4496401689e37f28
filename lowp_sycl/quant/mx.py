"""The microscaling formats, OCP's MX and NVIDIA's nvfp4: short blocks under scales of one byte."""

from __future__ import annotations

import numpy as np

from lowp_sycl.dtypes.formats import DTYPES, FLOAT32, DType
from lowp_sycl.ops.operand import Operand, Shape
from lowp_sycl.ops.plan import Operands, Plan
from lowp_sycl.quant.faults import Findings, find_outside, finite
from lowp_sycl.quant.format import Layout, Options
from lowp_sycl.quant.grid import grid_of
from lowp_sycl.quant.scaled import launch
from lowp_sycl.quant.scaled.format import CodedFormat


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


def nvfp4_tensor_scale(peak: float) -> float:
    """The one that lp.quantize gives a tensor with this largest magnitude."""
    return float(np.float32(peak) / np.float32(6 * 448)) or 1.0


class Nvfp4Format(CodedFormat):
    """The blocks' scales are under one more, for the whole tensor."""

    scaling, scale_type, block_size = "nvfp4", DTYPES["float8_e4m3fn"], 16
    takes = frozenset({"tensor_scale", "rounding"})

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


FORMATS = [
    MxFormat("mxfp8_e4m3", "float8_e4m3fn"),
    MxFormat("mxfp8_e5m2", "float8_e5m2"),
    MxFormat("mxfp6_e2m3", "float6_e2m3fn"),
    MxFormat("mxfp6_e3m2", "float6_e3m2fn"),
    MxFormat("mxfp4", "float4_e2m1fn"),
    MxFormat("mxint8", "int8"),
    Nvfp4Format("nvfp4", "float4_e2m1fn"),
]
