"""Arrays of indices. Those on the host are checked there, and the others on the device."""

from __future__ import annotations

from typing import Any

import numpy as np

from lowp_sycl.array.call import Call
from lowp_sycl.array.kinds import OfKind
from lowp_sycl.array.storage import OnHost, moved
from lowp_sycl.dtypes.formats import BOOL, DTYPES
from lowp_sycl.errors import LowpIndexError, LowpTypeError
from lowp_sycl.ops import staging
from lowp_sycl.ops.cast import cast
from lowp_sycl.ops.operand import Operand
from lowp_sycl.ops.plan import Plan, run
from lowp_sycl.quant import faults
from lowp_sycl.runtime import submission


def as_array(indices: OfKind) -> OfKind:
    """NumPy would make floats of an empty list."""
    is_empty = isinstance(indices, list | tuple | range) and len(indices) == 0
    return np.empty(0, np.int64) if is_empty else indices


class Indices:
    """The argument `name` of a call, whose entries must be from 0 and below `limit`."""

    def __init__(self, call: Call, name: str, limit: int | None, why: str) -> None:
        """`limit` is None if the call has a fault that its planner will name."""
        self._call, self._name, self._why = call, name, why
        self._limit = limit
        given = call.storage(name)
        if given.dtype.is_float or given.dtype is BOOL:
            raise LowpTypeError(f"{name} must be integers, not {given.dtype}")
        self._shape, self.on_device = given.shape, not isinstance(given, OnHost)
        if isinstance(given, OnHost) and limit is not None:
            numbers = given.array.astype(np.int64)
            if (outside := np.flatnonzero((numbers < 0) | (numbers >= limit))).size:
                raise self._error(int(outside[0]), given.array.flat[outside[0]])
            # A copy, so that the call need not wait to give the caller's memory back.
            call.replace(name, moved(given, call.context).operand)

    def _error(self, place: int, index: Any) -> LowpIndexError:
        where = [int(k) for k in np.unravel_index(place, self._shape)] or ""
        return LowpIndexError(f"{self._name}{where} is {index}, but {self._why}")

    def check_before_writing(self) -> None:
        """For a call with `out`, which a bad index must leave as it was. It waits."""
        if self.on_device and self._limit is not None and not submission.recorder.get():
            context, given = self._call.context, self._call.operand(self._name)
            findings, operands = run(context, _plan_check, self._limit, indices=given)
            if (place := findings.first(context, operands)) is not None:
                index = tuple(map(int, np.unravel_index(place, self._shape)))
                raise self._error(place, faults.value_at(context, given, index))

    def raise_found(self, findings: faults.Findings | None) -> None:
        """After the call. It waits for the device if the indices are there."""
        call = self._call
        if (
            self.on_device
            and findings
            and (place := findings.first(call.context, call.operands)) is not None
        ):
            index = tuple(map(int, np.unravel_index(place, self._shape)))
            raise self._error(place, faults.value_at(call.context, call.operand(self._name), index))


def findings_for(name: str) -> faults.Findings:
    return faults.Findings(LowpIndexError(f"an entry of {name} was out of range"))


def for_kernels(plan: Plan, name: str, max_bytes: int = 8) -> Operand:
    """Dense, and of at least 4 bytes. A cast saturates, so what was out of range stays so."""
    given = plan.input(name)
    if 4 <= given.dtype.itemsize <= max_bytes:
        return staging.densified(plan, given)
    converted = plan.temporary(given.shape, DTYPES["int32"])
    cast(plan, converted, given)
    return converted


def find_outside(plan: Plan, indices: Operand, limit: int, name: str) -> faults.Findings:
    findings = findings_for(name)
    # With a limit of 0, no code is allowed: all are 0 under the empty mask.
    faults.find_outside(plan, findings, indices, (-1, 0, limit - 1) if limit else (0, 1, 1))
    return findings


def _plan_check(plan: Plan, limit: int) -> faults.Findings:
    return find_outside(plan, for_kernels(plan, "indices"), limit, "indices")
