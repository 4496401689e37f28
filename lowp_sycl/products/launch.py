"""Launches out = x @ weights.T + bias. include/lowp/linear/product.hpp is the other half."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from lowp_sycl._constants import CONSTANTS
from lowp_sycl.dtypes.formats import FLOAT32, DType
from lowp_sycl.errors import LowpValueError
from lowp_sycl.ops import staging
from lowp_sycl.ops.operand import Operand, ceil_div, merge_axes
from lowp_sycl.ops.plan import Plan
from lowp_sycl.ops.rows import CPU_LANES, extent
from lowp_sycl.products import onemkl, steps
from lowp_sycl.products.variant import Gemm, Product
from lowp_sycl.products.weights import PIECE, BatchAxes, Reading, Weights

#: Indices are of 32 bits, and a GPU has up to 16 items for each row of weights.
MAX_ROWS, MAX_COLUMNS = (1 << 26), (1 << 31)
#: The most multiplications and results in one launch, unless it has only a few rows of x. They keep
#: a launch within dpctl's range, and well under a second on a small GPU, which has a watchdog.
LAUNCH_PRODUCTS, LAUNCH_RESULTS = 1 << 34, 1 << 24
#: The most activations in one launch, since they may be copied to temporaries.
LAUNCH_ACTIVATIONS = 1 << 24
#: GPU: with one row of x, this many items fill a large card.
FULL_CARD = 1 << 15
#: GPU: the most sections of a row, and the fewest turns of an item in each. A row has at least four
#: or none, since adding their sums up is a launch too.
MAX_SECTIONS, SECTION_TURNS = 256, 2

_TEAM_ROWS = CONSTANTS["TeamRows"]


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


def readable(plan: Plan, x: Operand) -> Operand:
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


class Parts(NamedTuple):
    """How the weights are cut up: the rows and columns that a work-group takes, and its items."""

    rows: int
    columns: int
    group: int


def _section_columns(k: int, items: int, turn: int) -> int:
    """GPU: rows are cut into sections if their `items` would leave a card idle. An item moves on
    by `turn` columns at a time."""
    sections = min(FULL_CARD // items, k // (SECTION_TURNS * turn), MAX_SECTIONS)
    return ceil_div(k, sections * turn) * turn if sections >= 4 else max(k, 1)


def _cpu_parts(plan: Plan, m: int, k: int, x_parts: int, most_rows: int, unit: int) -> Parts:
    """Each item copies its rows of x, so it gets many rows of weights, in multiples of `unit`. The
    cores get equally many items."""
    cores = ceil_div(plan.context.caps.compute_units, x_parts)
    count = cores * max(ceil_div(m, cores * most_rows), 2 if x_parts <= 2 else 1)
    return Parts(ceil_div(m, count * unit) * unit, max(k, 1), 1)


def cpu_row_parts(plan: Plan, stem: str, m: int, k: int, x_parts: int) -> Parts:
    return _cpu_parts(plan, m, k, x_parts, CONSTANTS["MaxCpuRows"], CPU_LANES)


def cpu_column_parts(plan: Plan, stem: str, m: int, k: int, x_parts: int) -> Parts:
    return _cpu_parts(plan, m, k, x_parts, CONSTANTS["StripColumns"], CPU_LANES)


def float_tile_parts(plan: Plan, stem: str, m: int, k: int, x_parts: int) -> Parts:
    return _cpu_parts(plan, m, k, x_parts, CONSTANTS["FloatTileRows"], 4 * CPU_LANES)


def integer_tile_parts(plan: Plan, stem: str, m: int, k: int, x_parts: int) -> Parts:
    return Parts(CONSTANTS["IntegerTileRows"], max(k, 1), 1)


def _fitted_group(plan: Plan, stem: str, items: int) -> int:
    return min(plan.team_group(stem), max(1 << (items - 1).bit_length(), 32))


def team_parts(plan: Plan, stem: str, m: int, k: int, x_parts: int) -> Parts:
    """The teams and sections fix the order of sums, so they follow from `m` and `k` alone."""
    teams, team = ceil_div(m, _TEAM_ROWS), CONSTANTS["SmallTeam"]
    if teams * team < FULL_CARD and k > team * PIECE:
        team *= 2
    group = _fitted_group(plan, stem, teams * team)
    return Parts(group // team * _TEAM_ROWS, _section_columns(k, teams * team, team * PIECE), group)


def column_parts(plan: Plan, stem: str, m: int, k: int, x_parts: int) -> Parts:
    group = _fitted_group(plan, stem, m)
    return Parts(group, _section_columns(k, group, 128), group)


def matrix_parts(plan: Plan, stem: str, m: int, k: int, x_parts: int) -> Parts:
    width = plan.context.caps.matrix_width
    return Parts(width, k, CONSTANTS["XmxSplits"] * width)


def gemv_rows(x: DType, reading: Reading) -> int:
    return CONSTANTS["RowsOfX"]


def cpu_gemv_rows(x: DType, reading: Reading) -> int:
    return CONSTANTS["CpuRowsOfX"]


def tile_rows(x: DType, reading: Reading) -> int:
    return CONSTANTS["TileRowsOfX"]


class Experts(NamedTuple):
    """A lowp::linear::Experts."""

    #: The expert of each row of x, or a matrix whose rows are Groups.
    chosen: Operand
    matrices: int
    rows: int


def launch(
    plan: Plan,
    variant: Product,
    reading: Reading,
    n: int,
    matrices: Matrices,
    experts: Experts | None = None,
) -> None:
    """Each batch has `n` rows of x. With 0, the batches are the Groups of `experts`."""
    out, x, bias = matrices
    (rows, m), k, stem = out.shape, x.shape[1], variant.stem_for(plan.context, reading.tag)
    if experts and not n:
        x_parts = experts.chosen.shape[0]
    else:
        x_parts = rows // n * ceil_div(n, variant.task_rows(x.dtype, reading))
    part = variant.parts(plan, stem, m, k, x_parts)
    shares, sections = ceil_div(m, part.rows), ceil_div(k, part.columns) or 1
    x, prepared = variant.prepare(plan, x, reading)
    sums = plan.temporary((sections * rows, m), FLOAT32, "sections") if sections > 1 else out
    plan.launch(
        stem,
        x_parts * shares * sections * part.group,
        weights_extent=extent(m, k),
        x_extent=extent(rows, n),
        part_extent=extent(part.rows, part.columns),
        parts_extent=extent(shares, sections),
        **steps.values("out", sums),
        **steps.values("x", x),
        **steps.optional("bias", bias if sections == 1 else None, x),
        experts=experts.chosen if experts else x,
        experts_extent=extent(experts.matrices, experts.rows) if experts else 0,
        **reading.arguments,
        **prepared,
        group=part.group,
    )
    if sections > 1:
        steps.finish(plan, out, sums, bias)


def _in_launches(
    plan: Plan, variant: Product | Gemm, weights: Weights, batch: BatchAxes, matrices: Matrices
) -> None:
    """Halves the first batch axis, or else the rows of x, until one launch can take the rest."""
    (m, k), rows = weights.shape, matrices.x.shape[0]
    n = rows // math.prod(size for size, _ in batch)
    fits = rows * m <= LAUNCH_RESULTS and rows * m * k <= LAUNCH_PRODUCTS
    fits &= rows * k <= LAUNCH_ACTIVATIONS
    if batch and (isinstance(variant, Gemm) or len(batch) > 2 or not fits):
        (size, step), *others = batch
        for start, stop in (0, size // 2), (size // 2, size):
            axes = [(stop - start, step), *others] if stop - start > 1 else others
            part = matrices.rows(start * rows // size, stop * rows // size)
            _in_launches(plan, variant, weights.moved(start * step), axes, part)
    elif isinstance(variant, Gemm):
        onemkl.multiply(plan, variant.tile_type, weights, *matrices)
    else:
        reading = weights.for_product(plan, batch)
        task_rows = variant.task_rows(matrices.x.dtype, reading)
        if fits or n <= task_rows:
            return launch(plan, variant, reading, n, matrices)
        middle = ceil_div(n // 2, task_rows) * task_rows
        for start, stop in (0, middle), (middle, n):
            _in_launches(plan, variant, weights, [], matrices.rows(start, stop))


def check_size(m: int, k: int) -> None:
    if m > MAX_ROWS or k > MAX_COLUMNS:
        raise LowpValueError(
            f"a product may have {MAX_ROWS:,} columns and sums of {MAX_COLUMNS:,} terms, but this "
            f"one has {m:,} and {k:,}; multiply it in parts"
        )


def bias_matrix(plan: Plan, bias: Operand, out: Operand) -> Operand:
    # Made dense before it is broadcast, it takes no more memory than it has.
    return readable(plan, staging.densified(plan, bias).broadcast_to(out.shape))


def multiply(
    plan: Plan,
    variant: Product | Gemm,
    out: Operand,
    x: Operand,
    weights: Weights,
    bias: Operand | None,
    batch: BatchAxes,
) -> None:
    """`x` is (..., k) and `out`, which is not empty, is (..., m), of any strides. `bias` broadcasts
    to `out`. The first of the leading axes go with the axes of `batch`, and the others share their
    weights."""
    bias = bias and bias_matrix(plan, bias, out)
    with written_as_matrix(plan, out) as target:
        _in_launches(plan, variant, weights, batch, Matrices(target, readable(plan, x), bias))
