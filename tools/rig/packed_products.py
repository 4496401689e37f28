"""Finds c + a[0] * b[0] + ... + a[3] * b[3] on vectors of four bytes.

Intel's compiler makes one dp4a of that, and LLVM does not. So each becomes a call of a function
that the target defines.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

_DEFINITION = re.compile(r"^  (%[\w.]+) = (.*?)(?:, !.*)?$", re.MULTILINE)
_FUNCTION = re.compile(r"^define .*?^}$", re.MULTILINE | re.DOTALL)
_VALUE = r"(%[\w.]+|-?\d+)"
_SUM = re.compile(rf"add (?:nuw |nsw )*i32 {_VALUE}, {_VALUE}")
_PRODUCT = re.compile(rf"mul (?:nuw |nsw )*i32 {_VALUE}, {_VALUE}")
_WIDENED = re.compile(rf"([sz])ext i8 {_VALUE} to i32")
_LANE = re.compile(rf"extractelement <4 x i8> {_VALUE}, i\d+ (\d)")

#: The instruction that gives each value of a function.
Definitions = dict[str, str]
#: From how each factor is widened, "sext" or "zext", to code that leaves %sum + %a . %b in %result.
Body = Callable[[str, str], str]


class _Factor(NamedTuple):
    vector: str
    widening: str


def _factors(code: Definitions, value: str, lane: int) -> list[_Factor] | None:
    """The two vectors, if `value` is the product of their bytes in this lane."""
    product = _PRODUCT.fullmatch(code.get(value, ""))
    factors = []
    for operand in product.groups() if product else ():
        widened = _WIDENED.fullmatch(code.get(operand, ""))
        byte = widened and _LANE.fullmatch(code.get(widened[2], ""))
        if widened and byte and int(byte[2]) == lane:
            factors.append(_Factor(byte[1], f"{widened[1]}ext"))
    return sorted(factors) if len(factors) == 2 else None


def _start(code: Definitions, value: str, lane: int, factors: list[_Factor]) -> str | None:
    """c, if `value` is c plus the products of these factors' lanes from 0 up to `lane`."""
    if lane < 0:
        return value
    if lane == 0 and _factors(code, value, 0) == factors:
        return "0"
    added = _SUM.fullmatch(code.get(value, ""))
    for rest, term in (added.groups(), added.groups()[::-1]) if added else ():
        if _factors(code, term, lane) == factors:
            return _start(code, rest, lane - 1, factors)
    return None


def _name(a: str, b: str) -> str:
    return f"@rig.packed_product.{a}.{b}"


def _in_function(function: re.Match[str]) -> str:
    code = dict(_DEFINITION.findall(function[0]))

    def replaced(line: re.Match[str]) -> str:
        added = _SUM.fullmatch(line[2])
        for term in added.groups() if added else ():
            factors = _factors(code, term, 3)
            if factors and (start := _start(code, line[1], 3, factors)):
                a, b = factors
                arguments = f"i32 {start}, <4 x i8> {a.vector}, <4 x i8> {b.vector}"
                return f"  {line[1]} = call i32 {_name(a.widening, b.widening)}({arguments})"
        return line[0]

    return _DEFINITION.sub(replaced, function[0])


def as_calls(text: str, body: Body) -> str:
    """The single products stay in the module, for LLVM to drop where nothing else uses them."""
    if "<4 x i8>" not in text:
        return text
    return _FUNCTION.sub(_in_function, text) + "".join(
        f"define internal i32 {_name(a, b)}(i32 %sum, <4 x i8> %a, <4 x i8> %b) alwaysinline {{"
        f"{body(a, b)}  ret i32 %result\n}}\n"
        for a in ("sext", "zext")
        for b in ("sext", "zext")
    )
