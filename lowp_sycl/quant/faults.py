"""Finding the first bad value of an array, on the device."""

from __future__ import annotations

import numpy as np

from lowp_sycl.dtypes.formats import DType
from lowp_sycl.dtypes.limits import limits_of
from lowp_sycl.errors import DeviceError, LowpError, LowpValueError
from lowp_sycl.ops import staging
from lowp_sycl.ops.operand import Operand, Shape, download
from lowp_sycl.ops.plan import NOTHING_FOUND, REPORTS, Operands, Plan, run
from lowp_sycl.ops.rows import extent, item_count
from lowp_sycl.runtime import submission
from lowp_sycl.runtime.context import Context

#: The codes c with low <= (c & mask) <= high, as (mask, low, high).
CodeRange = tuple[int, int, int]


class Findings:
    """Where a plan's kernels report. Each lowers a word of its own to the first index it finds."""

    def __init__(self, error: LowpError) -> None:
        """`error` is what a recording raises, which cannot name the place."""
        self._error = error
        self._words: list[tuple[int, range]] = []

    def word(self, plan: Plan, indices: range) -> Operand:
        """For a kernel that reports `indices[k]` as k."""
        word = plan.report_word(self._error)
        self._words.append((word.offset // 4, indices))
        return word

    def first(self, context: Context, operands: Operands) -> int | None:
        """The first index that was reported in the run with these operands. It waits, unless the
        run is being recorded."""
        if not self._words or submission.recorder.get():
            return None
        reports = download(context, operands[REPORTS])
        for place, indices in self._words:
            if (k := int(reports[place])) < len(indices):
                return indices[k]
            if k != NOTHING_FOUND:
                raise unsound(context)
        return None


def words_up_to(word: Operand) -> Operand:
    """All of a plan's report words from the first to this one, for a kernel that waits on them."""
    before = word.offset // word.dtype.itemsize
    return word.view((before + 1,), skip=-before)


def unsound(context: Context) -> DeviceError:
    """For a finding that cannot be true."""
    return DeviceError(
        f"{context.caps.name} reported a bad value that is not there, so its results cannot be "
        "trusted; `lowp-sycl test` shows what works on it"
    )


def finite(dtype: DType) -> CodeRange:
    return (1 << (dtype.width - 1)) - 1, 0, limits_of(dtype).bits["max"]


def not_nan(dtype: DType) -> CodeRange:
    return (1 << (dtype.width - 1)) - 1, 0, limits_of(dtype).bits["infinity"]


def finite_and_not_zero(dtype: DType) -> CodeRange:
    return (1 << (dtype.width - 1)) - 1, 1, limits_of(dtype).bits["max"]


def finite_and_positive(dtype: DType) -> CodeRange:
    return -1, 1, limits_of(dtype).bits["max"]


def find_outside(plan: Plan, findings: Findings, x: Operand, allowed: CodeRange) -> None:
    mask, low, high = allowed
    for first, (part,) in staging.in_parts(plan, [], [x]):
        word = findings.word(plan, range(first, first + part.size))
        plan.launch(
            f"quant_find_{x.dtype.bits_tag}",
            item_count(plan, 1, part.size),
            extent=extent(1, part.size),
            first=word,
            x=part,
            mask=mask,
            lowest=low,
            range=high - low,
        )


def _plan_find(plan: Plan, allowed: CodeRange) -> Findings:
    findings = Findings(LowpValueError("a given scale, zero point or code was out of range"))
    find_outside(plan, findings, plan.input("x"), allowed)
    return findings


def first_outside(context: Context, x: Operand, allowed: CodeRange) -> Shape | None:
    """The index of the first element whose code is not allowed. It waits for the device."""
    findings, operands = run(context, _plan_find, allowed, x=x)
    found = findings.first(context, operands)
    return None if found is None else tuple(map(int, np.unravel_index(found, x.shape)))


def element_at(x: Operand, index: Shape) -> Operand:
    return x.at(sum(k * stride for k, stride in zip(index, x.strides, strict=True)))


def value_at(context: Context, x: Operand, index: Shape) -> np.generic:
    copy = run(context, staging.plan_copy, x=element_at(x, index))[1]["out"]
    value: np.generic = download(context, copy)[()]
    return value


def describe(context: Context, name: str, x: Operand, index: Shape) -> str:
    """Such as "x[3, 5] is nan"."""
    return f"{name}{list(index) if index else ''} is {value_at(context, x, index)}"
