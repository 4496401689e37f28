"""Comparing an output with what was expected of it."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from lowp_sycl.check.rounding import Tensor, Values, round_once, spacing, widen
from lowp_sycl.dtypes.formats import BY_NUMPY


@dataclass(frozen=True)
class Expectation:
    #: The right result. An element with these bits always passes, and any NaN equals any other.
    expected: Tensor
    #: The value before rounding, from which errors are measured; `expected` if None.
    exact: Values | None = None
    #: How far from `exact` other bits may be.
    ulps: float = 0
    #: The magnitudes at which the ulp is taken, if they are not those of `exact`.
    ulp_at: Values | None = None
    #: An absolute error that is allowed on top.
    slack: Values | float = 0.0
    #: Whether the zero of the other sign is wrong even where `ulps` allows an error.
    zeros_differ: bool = True


@dataclass(frozen=True)
class Verdict:
    #: What is wrong; empty for a pass.
    problem: str = ""
    max_ulp: float | None = None
    nmse: float | None = None
    #: What the output was compared with.
    reference: str = "numpy"
    note: str = ""
    #: How many results are not the correctly rounded one, and the element with the largest error.
    misrounded: int | None = None
    worst: str | None = None
    #: For an op with one input of float16: the largest error in ulps for each top byte of an input.
    curve: Values | None = None


def bits_of(x: Tensor) -> Tensor:
    return x.view(f"u{x.dtype.itemsize}")


def same(a: Tensor, b: Tensor) -> Tensor:
    """Where the bits are equal, or both are NaN."""
    equal: Tensor = (bits_of(a) == bits_of(b)) | (np.isnan(widen(a)) & np.isnan(widen(b)))
    return equal


def digest(tensors: Iterable[Tensor]) -> str:
    """A hash of the values, with NaNs made alike."""
    state = hashlib.sha256()
    for x in tensors:
        state.update(np.where(np.isnan(widen(x)), ~bits_of(x).dtype.type(0), bits_of(x)).tobytes())
    return state.hexdigest()[:16]


def nmse(actual: Tensor, reference: Tensor, counted: Any = True) -> float | None:
    """ggml's measure, sum((a - r)^2) / sum(r^2), over the counted places where both are finite."""
    a, r = widen(actual), widen(reference)
    counted = counted & np.isfinite(a) & np.isfinite(r)
    a, r = a[counted], r[counted]
    # Dividing first keeps the squares of float64's largest values finite.
    peak = np.abs(r).max(initial=0)
    if peak == 0:
        return None if a.any() or not a.size else 0.0
    with np.errstate(over="ignore"):
        return float(np.square(a / peak - r / peak).sum() / np.square(r / peak).sum())


def _shown(value: Any) -> str:
    x = np.asarray(value)
    number = f"{float(widen(x)):.9g}" if BY_NUMPY[x.dtype].is_float else str(int(x))
    return f"{number} (0x{int(bits_of(x)):0{2 * x.itemsize}X})"


def describe(place: int, actual: Tensor, expected: Tensor, inputs: Sequence[Tensor]) -> str:
    """The element at a flat index: what went in, what came and what was expected."""
    index = tuple(map(int, np.unravel_index(place, actual.shape)))
    given = ", ".join(_shown(np.broadcast_to(x, actual.shape)[index]) for x in inputs)
    return (
        f"at {list(index)}: {f'input {given}, ' if inputs else ''}"
        f"got {_shown(actual[index])}, expected {_shown(expected[index])}"
    )


def _errors(actual: Tensor, wanted: Expectation) -> tuple[Values, Tensor, Values]:
    """Each element's error in ulps, whether it passes, and the values it was measured from."""
    got, rounded = widen(actual), widen(wanted.expected)
    equal = same(actual, wanted.expected)
    if not BY_NUMPY[actual.dtype].is_float:
        return np.abs(got - rounded), equal, rounded
    exact = rounded if wanted.exact is None else wanted.exact
    # Past the largest finite value, a result that saturates is no error.
    beyond = np.abs(exact) > float(ml_dtypes.finfo(actual.dtype).max)
    exact = np.where(beyond & np.isfinite(rounded), rounded, exact)
    ulp = spacing(exact if wanted.ulp_at is None else wanted.ulp_at, actual.dtype)
    errors = np.maximum(np.abs(got - exact) - wanted.slack, 0) / ulp
    excused = np.isinf(wanted.slack)
    errors = np.where(np.isfinite(errors), errors, np.where(equal | excused, 0, np.inf))
    if not wanted.ulps:
        return errors, equal, exact
    wrong_zero = (got == 0) & (rounded == 0) & (wanted.ulp_at is None and wanted.zeros_differ)
    # An allowed error may carry a result over the edge into overflow.
    farthest = exact + np.copysign(wanted.ulps * ulp, exact)
    overflowed = ~np.isfinite(got) & same(actual, round_once(farthest, actual.dtype))
    errors = np.where(overflowed & ~equal, wanted.ulps, errors)
    return errors, equal | excused | ((errors <= wanted.ulps) & ~wrong_zero), exact


def judge(
    actual: Tensor,
    wanted: Expectation,
    inputs: Sequence[Tensor] = (),
    ordinary: Any = True,
    reference: str = "numpy",
) -> Verdict:
    """`inputs` broadcast to the output. The NMSE is over the places that `ordinary` marks, since
    one special value near the type's maximum would drown all the others."""
    if (actual.dtype, actual.shape) != (wanted.expected.dtype, wanted.expected.shape):
        return Verdict(
            f"got {actual.dtype} of shape {actual.shape}, expected {wanted.expected.dtype} of "
            f"shape {wanted.expected.shape}",
            reference=reference,
        )
    with np.errstate(all="ignore"):
        errors, passes, exact = _errors(actual, wanted)
    problem = ""
    if not passes.all():
        worst = int(np.argmax(np.where(passes, -1, errors)))
        rule = f"are over {wanted.ulps:g} ulp off" if wanted.ulps else "differ"
        problem = (
            f"{np.count_nonzero(~passes)} of {actual.size} elements {rule}; the worst is "
            + describe(worst, actual, wanted.expected, inputs)
        )
    verdict = Verdict(
        problem, float(errors.max(initial=0)), nmse(actual, exact, ordinary), reference
    )
    if not actual.size:
        return verdict
    curve = None
    if len(inputs) == 1 and inputs[0].dtype == np.float16 and inputs[0].shape == actual.shape:
        curve = np.full(256, -1.0)
        np.maximum.at(curve, bits_of(inputs[0]).ravel() >> 8, errors.ravel())
    place = int(np.argmax(np.where(passes, -1, errors) if problem else errors))
    return dataclasses.replace(
        verdict,
        misrounded=int(np.count_nonzero(~same(actual, wanted.expected))),
        worst=describe(place, actual, wanted.expected, inputs),
        curve=curve,
    )


def judge_parts(
    actual: dict[str, Tensor],
    expected: dict[str, Tensor],
    inputs: Sequence[Tensor] = (),
    reference: str = "numpy",
) -> Verdict:
    """Named outputs that must have the expected bits. The first that differs decides, so list
    causes (scales) before effects (codes)."""
    verdict = Verdict(reference=reference)
    for label, wanted in expected.items():
        if label not in actual:
            return Verdict(f"there is no {label}", reference=reference)
        shown = inputs if all(broadcasts(x, wanted) for x in inputs) else ()
        verdict = judge(actual[label], Expectation(wanted), shown, reference=reference)
        if verdict.problem:
            return dataclasses.replace(verdict, problem=f"{label}: {verdict.problem}")
    return verdict


def broadcasts(x: Tensor, to: Tensor) -> bool:
    return x.ndim == to.ndim and all(n in (1, m) for n, m in zip(x.shape, to.shape, strict=True))
