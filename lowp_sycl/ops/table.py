"""The element-wise ops, read from ops.def, which the kernels include too."""

from __future__ import annotations

from dataclasses import dataclass

from lowp_sycl._files import read_table


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    #: "direct", "tabled", "parametric", "arithmetic" or "gated"; ops.def explains them.
    family: str
    parameter_count: int
    #: Its row in ops.def, which is its value in the enum lowp::op::Code.
    code: int

    @property
    def inputs(self) -> int:
        return 2 if self.family in ("arithmetic", "gated") else 1


OPS = {
    name: Op(name, family.lower(), int(count[0]) if count else 0, code)
    for code, (family, (name, *count)) in enumerate(read_table("ops.def"))
}
#: The ops that return bool.
PREDICATES = ("isnan", "isinf", "isfinite")
