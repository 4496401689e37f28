"""The arguments from which a kernel builds its lowp::quant::Scheme."""

from __future__ import annotations

from typing import Any, NamedTuple

from lowp_sycl.dtypes.formats import DType
from lowp_sycl.ops.operand import Operand
from lowp_sycl.quant.layout import Layout
from lowp_sycl.quant.parts import at

#: The operands of a Quantized, by attribute. All are dense.
Stored = dict[str, Operand]

#: In the order of lowp::quant::Family and lowp::quant::ScaleMode.
FAMILIES = ("scaled", "mx", "nvfp4", "nvfp4_tensor")
SCALE_MODES = ("floor", "ceil", "even", "rceil")


class Scheme(NamedTuple):
    family: str
    element: DType
    scale: Operand
    zero_point: Operand | None = None
    tensor_scale: Operand | None = None
    symmetric: bool = True
    scale_mode: str = "floor"

    @property
    def codec(self) -> str:
        """Its part of a kernel's name."""
        return "float" if self.element.is_float else "integer"

    def arguments(self, first_scale: int, unpacked: bool = False) -> tuple[Any, ...]:
        """LOWP_SCHEME_ARGUMENTS. With `unpacked`, each code takes a byte."""
        options = FAMILIES.index(self.family) | SCALE_MODES.index(self.scale_mode) << 2
        options |= (self.zero_point is not None) << 4 | self.symmetric << 5 | unpacked << 6
        extra = at(self.zero_point, first_scale) if self.zero_point else self.tensor_scale
        return at(self.scale, first_scale), extra or self.scale, self.element.word, options


def scheme_of(
    layout: Layout, stored: Stored, symmetric: bool = True, scale_mode: str = "floor"
) -> Scheme:
    arrays = stored["scale"], stored.get("zero_point"), stored.get("tensor_scale")
    return Scheme(layout.format.family, layout.element, *arrays, symmetric, scale_mode)
