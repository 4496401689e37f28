"""Judges anyone's kernel against the runner's exact references.

report = testing.check(my_silu, "silu", dtype="float16", kind="torch")
assert report
"""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lowp_sycl.check import results, text
from lowp_sycl.check.backends import kinds
from lowp_sycl.check.backends.functions import Functions
from lowp_sycl.check.cases.for_one_function import cases_for
from lowp_sycl.check.request import Packed
from lowp_sycl.check.results import FAIL, Result
from lowp_sycl.check.runner import Runner
from lowp_sycl.dtypes.formats import DTypeLike, resolve
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.runtime.context import context_of
from lowp_sycl.runtime.devices import queue_for

__all__ = ["Report", "check"]


class Report:
    """True if no case failed and at least one passed. Its text is the runner's."""

    def __init__(self, cases: Sequence[Result]) -> None:
        #: Each has the fields of a case in the runner's JSON.
        self.cases = cases
        judged = [case for case in cases if case.max_ulp is not None]
        worst = max(judged, key=lambda case: (case.status == FAIL, case.max_ulp), default=None)
        #: The largest error from the exact value. None if no result could be judged.
        self.max_ulp = max((case.max_ulp or 0.0 for case in judged), default=None)
        #: That element in words: its input, what came, and what was expected.
        self.worst = worst and worst.worst
        # Where one case has every input, the others only repeat some of them.
        counted = [case for case in judged if "exhaustive" in case.name] or judged
        #: How many results are not the correctly rounded one.
        self.misrounded = sum(case.misrounded or 0 for case in counted)

    def __bool__(self) -> bool:
        return results.exit_status("test", self.cases) == 0

    def __str__(self) -> str:
        lines = [line for case in self.cases for line in text.lines("test", case, label=case.name)]
        return "\n".join([*lines, results.summary("test", self.cases)])

    def __repr__(self) -> str:
        """pytest shortens this, so it starts with what matters most."""
        failed = [case for case in self.cases if case.status == FAIL]
        cause = f"{failed[0].name}: {failed[0].reason}; " if failed else ""
        return f"<Report: {cause}{results.summary('test', self.cases)}>"


class _OneFunction(Functions):
    def fitted(
        self, function: Callable[..., Any], arguments: list[Any], keywords: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """It gets those parameters that it takes, since it may have the others built in."""
        # A compiled function may not tell its signature.
        with contextlib.suppress(ValueError):
            parameters = inspect.signature(function).parameters
            kinds = [parameter.kind.name for parameter in parameters.values()]
            places = sum(kind.startswith("POSITIONAL") for kind in kinds)
            if "VAR_POSITIONAL" not in kinds:
                extra = [x for x in arguments[places:] if isinstance(x, np.ndarray | Packed)]
                arguments = arguments[:places] + extra
            if "VAR_KEYWORD" not in kinds:
                keywords = {name: x for name, x in keywords.items() if name in parameters}
        return arguments, keywords


def check(
    function: Callable[..., Any],
    op: str,
    *,
    dtype: DTypeLike = "float16",
    kind: str = "numpy",
    max_ulp: float | None = None,
    device: Any = None,
    seed: int = 0,
    **parameters: Any,
) -> Report:
    """Judge `function` as lp's `op`: on every input of up to 16 bits, and on awkward shapes.

    It gets arrays of `kind` (numpy, torch or dpnp) on `device`, in lp's order, and returns its
    result. `parameters` are named as in lp; a cast has `to=`, and a product's weights `format=`.
    The function gets those that it takes.

    An element-wise op of up to 16 bits may be 1 ulp off. Anything else has the runner's bound,
    widened by the rounding to its result's type. `max_ulp` replaces the bound. A function that
    raises, or returns a wrong shape or type, fails the case.
    """
    if not callable(function):
        raise LowpTypeError(f"function must be callable, not {type(function).__name__}")
    if max_ulp is not None and not (isinstance(max_ulp, int | float) and 0 <= max_ulp < math.inf):
        raise LowpValueError(f"max_ulp must be a number that is at least 0, not {max_ulp!r}")
    cases = cases_for(op, resolve(dtype), parameters)
    context = context_of(queue_for(None if kind == "torch" else device))
    backend = _OneFunction("the function", {op: function}, kinds.named(kind, context, device))
    backend.max_ulp = max_ulp
    found = [Runner("test", backend, seed).run(case) for case in cases]
    for result in found:
        result.command = None
    return Report(found)
