"""The `hessian` argument of lp.quantize: its checks, and its Cholesky factor.

feedback.cpp explains how the factor is used. A column's *place* is its position in the factor, and
the last place is rounded first.
"""

from __future__ import annotations

import functools
import math

import numpy as np
import numpy.typing as npt

from lowp_sycl._constants import CONSTANTS
from lowp_sycl.array.call import Call
from lowp_sycl.array.kinds import OfKind
from lowp_sycl.dtypes.formats import FLOAT32
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.ops import staging
from lowp_sycl.ops.cast import converted
from lowp_sycl.ops.operand import Operand, ceil_div, download, refuse_if_recording, upload
from lowp_sycl.ops.plan import Number, Operands, Plan, run
from lowp_sycl.ops.rows import task_items
from lowp_sycl.quant import faults
from lowp_sycl.runtime.context import Context
from lowp_sycl.runtime.devices import DeviceLike

STRIP, ROWS = CONSTANTS["FactorStrip"], CONSTANTS["FactorRows"]
#: The rows of the factor that are finished in one round of launches: the kernels' kBand.
_BAND = 4 * STRIP
MAX_COLUMNS = 1 << 16

#: Each entry of the diagonal grows by a share of itself, and by a share of their mean. That makes
#: a singular matrix invertible, and keeps the weights from fitting one sample of text too closely.
OWN_DAMPING, MEAN_DAMPING = 0.03, 0.002
#: Where the count of samples is known, both shares grow by these, times the columns per sample.
#: So an expert that saw few tokens is rounded almost plainly.
_OWN_DOUBT, _MEAN_DOUBT = 1.0, 0.03
#: What is added to a diagonal of ones, in turn, where rounding has left the matrix indefinite.
_FURTHER_DAMPING = (0, 0.1, 1, 10)
_NO_HESSIAN = "so it is no mean of outer(x, x); compute it as x.T @ x / len(x)"


def _plan_factor(plan: Plan) -> faults.Findings:
    """The call's number is the further damping."""
    hessian, count = staging.densified(plan, plan.input("hessian")), plan.input("columns").size
    size, width = ceil_div(count, STRIP) * STRIP, STRIP if plan.is_cpu else 1
    factor = plan.output("factor", (size, size), FLOAT32)
    findings = faults.Findings(LowpValueError("a Hessian was indefinite"))
    staging.fill(plan, factor, 0)
    prepare = functools.partial(
        plan.launch,
        "feedback_prepare",
        task_items(plan, size // width * size // STRIP, STRIP * STRIP),
        factor=factor,
        size=size,
        hessian=hessian,
        columns=plan.input("columns"),
        units=plan.input("units"),
        count=count,
        damping=Number(0),
    )
    prepare(is_lower=False)
    for first in range(0, size, _BAND):
        end = min(first + _BAND, size)
        if first:
            tasks = (end - first) // ROWS * (size - first) // width
            items = task_items(plan, tasks, first * ROWS)
            plan.launch("feedback_update", items, factor=factor, size=size, first=first, end=end)
        if end < size:
            # Each work-group first factors the diagonal block, so a CPU gets only one for a core.
            tasks = (size - end) // width
            items = min(tasks, plan.context.caps.compute_units) if plan.is_cpu else tasks
            plan.launch("feedback_solve", items, factor=factor, size=size, first=first)
    group = min(plan.group_for("feedback_finish"), _BAND)
    plan.launch(
        "feedback_finish",
        ceil_div(size, _BAND) * group,
        group=group,
        factor=factor,
        size=size,
        least=math.sqrt(OWN_DAMPING / 4),
        failed=findings.word(plan, range(1)),
    )
    prepare(is_lower=True)
    return findings


class Hessian:
    """A checked matrix on a device. lp.quantize takes one in place of an array, so that the parts
    of a large tensor share the work of factoring it."""

    def __init__(self, hessian: OfKind, device: DeviceLike, samples: int | None = None) -> None:
        """`samples` is how many activations it is the mean of, if that is known."""
        refuse_if_recording("quantizing with a hessian", "do that before the block")
        call = Call(device, {"hessian": hessian}, as_data=True)
        given, context = call.operand("hessian"), call.context
        if not given.dtype.is_float:
            raise LowpTypeError(f"hessian must hold floats, not {given.dtype}")
        if len(given.shape) != 2 or given.shape[0] != given.shape[1]:
            raise LowpValueError(f"hessian must be a square matrix, but has shape {given.shape}")
        if given.shape[0] > MAX_COLUMNS:
            raise LowpValueError(f"hessian has shape {given.shape}; the limit is {MAX_COLUMNS:,}")
        self._matrix, self._context = converted(context, given, FLOAT32), context
        self._factors: dict[bool, Operands] = {}
        self.size = given.shape[0]
        if (
            index := faults.first_outside(context, self._matrix, faults.finite(FLOAT32))
        ) is not None:
            found = faults.describe(context, "hessian", given, index)
            raise LowpValueError(f"{found}, but each entry must be finite in float32")
        entries = self._matrix.view((self.size,), (sum(self._matrix.strides),))
        diagonal = _on_host(context, entries).astype(np.float64)
        if (diagonal < 0).any():
            k = int(diagonal.argmin())
            raise LowpValueError(f"hessian[{k}, {k}] is {diagonal[k]:g}, {_NO_HESSIAN}")
        doubt = self.size / samples if samples else 0
        mean = diagonal.mean() if diagonal.any() else 1.0
        self._diagonal = diagonal * (1 + OWN_DAMPING + _OWN_DOUBT * doubt)
        self._diagonal += mean * (MEAN_DAMPING + _MEAN_DOUBT * doubt)
        self._undamped_share = (diagonal / self._diagonal).astype(np.float32)
        self._mean, self._order = mean, np.argsort(self._diagonal, kind="stable")

    def factored(self, by_importance: bool) -> Operands:
        """The "factor", and for each place its index in "columns", its factor in "units", and in
        "diagonal" the share of its diagonal entry that is not damping.

        The most important columns are best rounded first, while many others can still make up for
        their errors. Without `by_importance`, the places keep the columns' order.
        """
        if by_importance not in self._factors:
            self._factors[by_importance] = self._factor(by_importance)
        return self._factors[by_importance]

    def importance(self, after_feedback: bool) -> npt.NDArray[np.float32]:
        """What an error in each column costs, with the mean of the diagonal as the unit. That is
        its damped diagonal entry, or `after_feedback` the part of it which the columns that are
        rounded later cannot make up for."""
        costs = self._diagonal / self._mean
        if after_feedback:
            factor = self.factored(by_importance=True)["factor"]
            size = factor.shape[0]
            # The factor's diagonal, which runs through its strips of columns.
            pivots = factor.view((size // STRIP, STRIP), ((size + STRIP) * STRIP, STRIP + 1))
            costs[self._order] *= _on_host(self._context, pivots).ravel()[: self.size] ** 2
        return costs.astype(np.float32)

    def _factor(self, by_importance: bool) -> Operands:
        context = self._context
        order = self._order if by_importance else np.arange(self.size)
        columns, roots = upload(context, order.astype(np.uint32)), np.sqrt(self._diagonal[order])
        inputs = {"columns": columns, "units": upload(context, (1 / roots).astype(np.float32))}
        for damping in _FURTHER_DAMPING:
            findings, operands = run(
                context, _plan_factor, numbers=[damping], hessian=self._matrix, **inputs
            )
            if findings.first(context, operands) is None:
                units = upload(context, (roots / roots.max()).astype(np.float32))
                inputs |= {"units": units, "diagonal": upload(context, self._undamped_share[order])}
                return {"factor": operands["factor"], **inputs}
        raise LowpValueError(f"hessian has large negative eigenvalues, {_NO_HESSIAN}")


def _on_host(context: Context, x: Operand) -> npt.NDArray[np.float32]:
    return np.asarray(download(context, run(context, staging.plan_copy, x=x)[1]["out"]))
