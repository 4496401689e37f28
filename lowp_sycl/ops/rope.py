"""The planner of rope."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from lowp_sycl._constants import CONSTANTS
from lowp_sycl.dtypes.formats import BOOL
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.ops import rules, staging
from lowp_sycl.ops.operand import Operand, ceil_div, merge_axes, upload
from lowp_sycl.ops.plan import Arguments, Number, Plan
from lowp_sycl.ops.row_ops import grid_arguments, rows_in_and_out, vector_arguments
from lowp_sycl.ops.rows import extent, item_count

#: On a GPU, a token's heads are divided among more items only to give each compute unit this many.
_ITEMS_PER_COMPUTE_UNIT = 128


class Angles(NamedTuple):
    """The numbers of lp.rope that give each pair's frequency."""

    base: float
    freq_scale: float
    ext_factor: float
    attn_factor: float
    beta_fast: float
    beta_slow: float
    n_ctx_orig: int

    @classmethod
    def checked(cls, *given: Any) -> Angles:
        names, length = cls._fields, given[-1]
        numbers = [rules.number(x, name) for name, x in zip(names, given[:-1], strict=False)]
        for name, value in zip(names, numbers, strict=False):
            if not (0 <= value <= 1 if name == "ext_factor" else 0 < value < math.inf):
                rule = "from 0 to 1" if name == "ext_factor" else "positive and finite"
                raise LowpValueError(f"{name} must be {rule}, not {value}")
        angles = cls(*numbers, 0 if length is None else rules.integer(length, "n_ctx_orig"))  # type: ignore[arg-type, call-arg]
        if angles.ext_factor and (angles.n_ctx_orig < 1 or angles.base <= 1):
            raise LowpValueError(
                "YaRN needs a base above 1, and n_ctx_orig, the length that the model was made for"
            )
        return angles

    @property
    def magnitude(self) -> float:
        return self.attn_factor * (1 - 0.1 * math.log(self.freq_scale) if self.ext_factor else 1)

    def scales(self, pairs: int) -> Any:
        """YaRN leaves the pairs alone that turn over `beta_fast` times in the original context,
        scales those that turn under `beta_slow` times, and blends the ones between."""
        if not self.ext_factor:
            return self.freq_scale
        fast, slow = (
            pairs * math.log(self.n_ctx_orig / (2 * math.pi * turns), self.base)
            for turns in (self.beta_fast, self.beta_slow)
        )
        low, high = max(math.floor(fast), 0), min(math.ceil(slow), 2 * pairs - 1)
        unscaled = 1 - np.clip((np.arange(pairs) - low) / max(high - low, 0.001), 0, 1)
        return self.freq_scale + (1 - self.freq_scale) * self.ext_factor * unscaled


def _frequencies(plan: Plan, angles: Angles, pairs: int) -> Operand:
    """The table of lowp::Frequencies. It lives as long as the plan does."""
    with np.errstate(all="ignore"):
        exact = angles.base ** (-np.arange(pairs) / pairs) * angles.scales(pairs) * (2 / math.pi)
        high = exact.astype(np.float32)
        return upload(plan.context, np.array([high, exact - high], np.float32))


def _checked_dims(x: Operand, dims: int | None) -> int:
    if len(x.shape) < 3:
        raise LowpValueError(
            f"x has shape {x.shape}, but rope needs (..., tokens, heads, head size); for one head, "
            "pass x[:, None]"
        )
    if dims is None:
        if x.shape[-1] % 2:
            raise LowpValueError(
                f"x has shape {x.shape}, but rope turns pairs, so the head size must be even; to "
                "leave the last element as it is, pass an even dims"
            )
        return x.shape[-1]
    if dims % 2 or not 2 <= dims <= x.shape[-1]:
        raise LowpValueError(
            f"dims is {dims}, but must be even and from 2 to the head size; x has shape {x.shape}"
        )
    return dims


def _check_positions(x: Operand, positions: Operand | None, count: int | None) -> None:
    if positions and (positions.dtype.is_float or positions.dtype is BOOL):
        raise LowpTypeError(
            f"positions must be integers, not {positions.dtype}; convert them with "
            'lp.cast(positions, "int64")'
        )
    shape = positions.shape if positions else (count,)
    sequences = zip(reversed(shape[:-1]), reversed(x.shape[:-3]), strict=False)
    fits = len(shape) <= len(x.shape) - 2 and all(n in (1, wanted) for n, wanted in sequences)
    if shape[-1:] != x.shape[-3:-2] or not fits:
        others = f" or {x.shape[:-2]}" if len(x.shape) > 3 else ""
        raise LowpValueError(
            f"positions has shape {shape}, but x has {x.shape}; it must be "
            f"({x.shape[-3]},){others}, one for each token of (..., tokens, heads, head size)"
        )


def _batches(x: Operand) -> Operand:
    return merge_axes([x.view(x.shape[:-3], x.strides[:-3])])[0]


def _fits(x: Operand) -> bool:
    return x.has_dense_rows and len(_batches(x).shape) == 1


def _grid(name: str, x: Operand) -> Arguments:
    return grid_arguments(name, x, (x.strides[-2], x.strides[-3], *_batches(x).strides))


def _launch(plan: Plan, out: Operand, x: Operand, pairs: int, given: Arguments) -> None:
    stem, (tokens, heads, columns) = f"rope_{plan.context.element(x.dtype)}", x.shape[-3:]
    rows = x.size // columns
    arguments: Arguments = {"extent": extent(rows, columns), "sizes": extent(tokens, heads)}
    arguments |= {"pairs": pairs} | given | _grid("out", out) | _grid("x", x)
    if plan.is_cpu:
        plan.launch(stem, min(item_count(plan, rows, columns), rows), **arguments)
        return
    items = rows // heads * ceil_div(pairs, CONSTANTS["GpuWideLanes"])
    wanted = _ITEMS_PER_COMPUTE_UNIT * plan.context.caps.compute_units
    heads_per_item = ceil_div(heads, ceil_div(wanted, items))
    plan.launch(stem, items * ceil_div(heads, heads_per_item), heads=heads_per_item, **arguments)


def plan_rope(plan: Plan, angles: Angles, dims: int | None, neox: bool, count: int | None) -> None:
    """If the call has no array `positions`, they are a range of `count` integers, and the call's
    numbers are its start and its step."""
    x, out = rows_in_and_out(plan)
    pairs = _checked_dims(x, dims) // 2
    positions = plan.optional("positions")
    _check_positions(x, positions, count)
    factors = vector_arguments(plan, "freq_factors", pairs, "one for each pair that is turned")
    if not x.size:
        return
    turning: Arguments = {"table": _frequencies(plan, angles, pairs), "magnitude": angles.magnitude}
    turning |= {"neox": neox, **factors}
    tokens, heads, columns = x.shape[-3:]
    if positions:
        positions = positions.broadcast_to(x.shape[:-2])
        if len(merge_axes([positions.view(x.shape[:-3], positions.strides[:-1])])[0].shape) > 1:
            positions = staging.densified(plan, positions)
        (starts,) = merge_axes([positions.view(x.shape[:-3], positions.strides[:-1])])
    for first, (target, source) in staging.in_parts(plan, [out], [x], _fits, whole=columns):
        sequence, token = divmod(first // (heads * columns), tokens)
        where: Arguments = {"positions": source, "positions_word": 0, "sequence_stride": 0}
        where |= {"positions_stride": Number(1), "first_position": Number(0), "first_token": token}
        if positions:
            stride, sequence_stride = positions.strides[-1], starts.strides[0]
            where = {
                "positions": positions.at(token * stride + sequence * sequence_stride),
                "positions_word": positions.dtype.word,
                "positions_stride": stride,
                "sequence_stride": sequence_stride,
                "first_position": 0,
                "first_token": 0,
            }
        _launch(plan, target, source, pairs, where | turning)
