"""The numbers and enumerations of constants.def, which the kernels include too."""

from __future__ import annotations

from lowp_sycl._files import read_table

_ROWS = read_table("constants.def")

CONSTANTS = {name: int(rest[0]) for macro, (name, *rest) in _ROWS if macro == "CONSTANT"}
#: The members of each enumeration. A member's value is its index.
ENUMS = {name: tuple(rest) for macro, (name, *rest) in _ROWS if macro == "ENUM"}
