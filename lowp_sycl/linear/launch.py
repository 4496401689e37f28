"""Launches out = x @ weights.T + bias. include/lowp/linear/product.hpp is the other half."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from lowp_sycl._constants import CONSTANTS
from lowp_sycl.errors import LowpValueError
from lowp_sycl.linear import onemkl
from lowp_sycl.linear.weights import BatchAxes, FloatWeights, Weights
from lowp_sycl.ops import staging
from lowp_sycl.ops.operand import Operand, ceil_div, merge_axes
from lowp_sycl.ops.plan import Plan
from lowp_sycl.ops.rows import CPU_LANES, extent

#: Indices are of 32 bits, and a GPU has 16 items for each row of weights.
MAX_ROWS, MAX_COLUMNS = (1 << 26), (1 << 31)
#: The most multiplications and results in one launch, unless it has only a few rows of x. They keep
#: a launch within dpctl's range, and well under a second on a small GPU, which has a watchdog.
LAUNCH_PRODUCTS, LAUNCH_RESULTS = 1 << 34, 1 << 24

_ROWS_OF_X = CONSTANTS["RowsOfX"]


class Matrices(NamedTuple):
    """Each has adjacent columns, and its rows count through all batches."""

    out: Operand
    x: Operand
    bias: Operand | None

    def rows(self, start: int, stop: int) -> Matrices:
        bias = self.bias and self.bias.sliced(0, start, stop)
        return Matrices(self.out.sliced(0, start, stop), self.x.sliced(0, start, stop), bias)


def _as_matrix(x: Operand) -> Operand | None:
    """`x` with its leading axes as one, if its strides allow that and its columns are adjacent."""
    (rows,) = merge_axes([x.view(x.shape[:-1], x.strides[:-1])])
    if len(rows.shape) > 1 or not x.has_dense_rows:
        return None
    return x.view((rows.shape[0], x.shape[-1]), (rows.strides[0], 1))


def _readable(plan: Plan, x: Operand) -> Operand:
    matrix = _as_matrix(x) or _as_matrix(staging.densified(plan, x))
    assert matrix is not None
    return matrix


@contextlib.contextmanager
def written_as_matrix(plan: Plan, out: Operand) -> Iterator[Operand]:
    """`out`, which is not empty, as a matrix. If its strides do not allow that, a temporary that
    is copied to it afterwards."""
    direct, columns = _as_matrix(out), out.shape[-1]
    target = direct or plan.temporary((out.size // columns, columns), out.dtype)
    yield target
    if not direct:
        staging.copy(plan, out, target.view(out.shape))


def _launch(plan: Plan, weights: Weights, batch: BatchAxes, n: int, matrices: Matrices) -> None:
    (out, x, bias), (m, k) = matrices, weights.shape
    stem, arguments = weights.for_product(plan, batch)
    batches, by_columns = x.shape[0] // n, "by_columns" in stem
    x_parts, group = batches * ceil_div(n, _ROWS_OF_X), plan.team_group(stem)
    if plan.is_cpu:
        # Each item first copies its rows of x, so it gets many rows while the cores stay busy.
        most = CONSTANTS["StripColumns" if by_columns else "MaxCpuRows"]
        parts = ceil_div(2 * plan.context.caps.compute_units, x_parts)
        share = min(ceil_div(m, parts * CPU_LANES) * CPU_LANES, most)
    else:
        share = group if by_columns else group // CONSTANTS["ProductTeam"] * CONSTANTS["TeamRows"]
    plan.launch(
        stem,
        x_parts * ceil_div(m, share) * group,
        *(extent(m, k), extent(batches, n), share),
        *(out, out.strides[0], out.dtype.word, x, x.strides[0], x.dtype.word),
        *((bias, bias.strides[0], bias.dtype.word) if bias else (x, 0, 0)),
        *arguments,
        group=group,
    )


def _in_launches(
    plan: Plan, weights: Weights, batch: BatchAxes, n: int, matrices: Matrices, invariant: bool
) -> None:
    """Halves the first batch axis, or else the rows of x, until one launch can take the rest."""
    m, k = weights.shape
    rows = matrices.x.shape[0]
    by_onemkl = not invariant and onemkl.is_faster(plan, weights, n)
    fits = rows * m <= LAUNCH_RESULTS and rows * m * k <= LAUNCH_PRODUCTS
    if batch and (by_onemkl or len(batch) > 2 or not fits):
        (size, step), *others = batch
        for start, stop in (0, size // 2), (size // 2, size):
            axes = [(stop - start, step), *others] if stop - start > 1 else others
            part = matrices.rows(start * rows // size, stop * rows // size)
            _in_launches(plan, weights.moved(start * step), axes, n, part, invariant)
    elif by_onemkl:
        onemkl.multiply(plan, weights, *matrices)
    elif fits or n <= _ROWS_OF_X:
        _launch(plan, weights, batch, n, matrices)
    else:
        middle = ceil_div(n // 2, _ROWS_OF_X) * _ROWS_OF_X
        for start, stop in (0, middle), (middle, n):
            _in_launches(plan, weights, [], stop - start, matrices.rows(start, stop), True)


def multiply(
    plan: Plan,
    out: Operand,
    x: Operand,
    weights: Weights,
    bias: Operand | None,
    batch: BatchAxes,
    invariant: bool,
) -> None:
    """`x` is (..., k) and `out` is (..., m), of any strides, and `bias` broadcasts to `out`. The
    first of the leading axes go with the axes of `batch`, and the others share their weights."""
    m, k = weights.shape
    if m > MAX_ROWS or k > MAX_COLUMNS:
        raise LowpValueError(
            f"a product may have {MAX_ROWS:,} columns and sums of {MAX_COLUMNS:,} terms, but this "
            f"one has {m:,} and {k:,}; multiply it in parts"
        )
    if out.size == 0:
        return
    if k == 0:
        # Nothing is read, so any memory will do.
        x, weights, batch = out, FloatWeights(out.view((m, 0), (0, 1))), []
    if bias:
        # Made dense before it is broadcast, it takes no more memory than it has.
        bias = _readable(plan, staging.densified(plan, bias).broadcast_to(out.shape))
    invariant = invariant or plan.context.settings.deterministic
    with written_as_matrix(plan, out) as target:
        n = target.shape[0] // math.prod(size for size, _ in batch)
        _in_launches(plan, weights, batch, n, Matrices(target, _readable(plan, x), bias), invariant)
