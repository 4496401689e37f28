"""The lists of cases, and the filters that choose among them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from lowp_sycl.check.cases import (
    caches,
    calibrated,
    casts,
    codes,
    copies,
    elementwise,
    errors,
    fused,
    half,
    products,
    quantized,
    rows,
    top_k,
)
from lowp_sycl.check.cases.case import Case
from lowp_sycl.check.tensor_files import Part
from lowp_sycl.errors import LowpValueError

#: The length of a row in the timed cases.
TIMED_ROW = 4096
#: The functions whose op has another name in ggml.
_ALIASES = {"CLIP": "CLAMP", "CAST": "CPY", "LINEAR": "MUL_MAT", "MATMUL": "MUL_MAT"}
_ALIASES |= {"ATTENTION": "FLASH_ATTN_EXT"}


def standard() -> list[Case]:
    kinds = (half, elementwise, casts, copies, fused, quantized, codes, errors, rows, products)
    return [case for kind in (*kinds, caches, top_k, calibrated) for case in kind.standard()]


def exhaustive() -> list[Case]:
    return [*elementwise.exhaustive(), *casts.exhaustive(), *fused.exhaustive()]


def timed(elements: int) -> list[Case]:
    ne = (TIMED_ROW, elements // TIMED_ROW, 1, 1)
    kinds = (elementwise, casts, fused, quantized, rows, products, caches, top_k)
    return [case for kind in kinds for case in kind.timed(ne)]


def twins(elements: int) -> dict[str, Case]:
    """For each timed case, by name, the same on few enough elements to judge."""
    pairs = zip(timed(elements), timed(min(elements, 1 << 16)), strict=True)
    return {case.name: twin for case, twin in pairs}


def on_parts(parts: Iterable[Part]) -> list[Case]:
    kinds = (elementwise, casts, quantized)
    return [case for part in parts for kind in kinds for case in kind.on_part(part)]


def op_names() -> list[str]:
    return list(dict.fromkeys(case.op for case in standard()))


def _words(filters: Sequence[str]) -> list[str]:
    """The op names and whole case names in lists that are separated by commas."""
    words = []
    for word in re.findall(r"[^,(]*\([^)]*\)?|[^,(]+", ",".join(filters)):
        op, parenthesis, variables = word.strip().partition("(")
        words.append(_ALIASES.get(op.upper(), op.upper()) + parenthesis + variables)
    return [word for word in words if word]


def select(
    cases: list[Case],
    filters: Sequence[str] | None,
    pattern: re.Pattern[str] | None,
    by_name_only: Iterable[Case] = (),
) -> list[Case]:
    """The cases that a word of `filters` names and whose variables match `pattern`."""
    if filters is not None:
        words = set(_words(filters))
        if not words:
            raise LowpValueError("-o is empty; --list-ops shows the ops")
        named = {case.name: case for case in by_name_only if case.name in words}
        named.update((case.name, case) for case in cases if {case.op, case.name} & words)
        cases = list(named.values())
        for word in sorted(words - named.keys() - {case.op for case in cases}):
            raise LowpValueError(
                f"-o: no case here is called {word}; --list-ops shows the ops, and `lowp-sycl "
                "support` the whole names"
            )
    if pattern is not None:
        cases = [case for case in cases if pattern.search(case.variables)]
    if not cases:
        raise LowpValueError(
            "no case matches the filters; -p is a regular expression, so write a bracket as \\["
        )
    return cases
