"""Input data for the cases: seeded, exhaustive, or large for timing."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lowp_sycl.check.judge import bits_of
from lowp_sycl.check.rounding import Tensor, round_once, widen
from lowp_sycl.dtypes.formats import BY_NUMPY, DType
from lowp_sycl.dtypes.limits import limits_of
from lowp_sycl.ops.operand import Shape

Random = np.random.Generator
Range = tuple[float, float]
#: Makes one input.
Source = Callable[[Random], Tensor]

#: Where formulas change branch, overflow or cancel, and where formats overflow; in both signs.
_LANDMARKS = (0, 0.5, 1, 1.5, 2.5, 3, 6, 10.5, 12, 13.25, 20.625, 88.5, 104, 464, 465, 65520)
#: Enough elements that a timed kernel cannot learn the pattern.
_TILE = 1 << 18


class Portable:
    """Those of a Generator's methods that inputs with shipped hashes need.

    NumPy keeps the stream of raw bits between versions, but not what its methods make of it. These
    use only arithmetic that IEEE 754 fixes, so they are the same everywhere.
    """

    def __init__(self, random: Random) -> None:
        self._raw = random.bit_generator.random_raw

    def bytes(self, count: int) -> Tensor:
        return np.asarray(self._raw(-(-count // 8)), "<u8").view(np.uint8)[:count]

    def integers(self, low: int, high: int, size: Any) -> Any:
        return low + (self._raw(size) % np.uint64(high - low)).astype(np.int64)

    def uniform(self, low: float, high: float, size: int) -> Any:
        return low + (high - low) * (self.integers(0, 1 << 53, size) / 2.0**53)

    def standard_normal(self, size: int = 1) -> Any:
        """Nearly: a sum of 12 uniform values."""
        return self.integers(0, 1 << 48, (12, size)).sum(axis=0) / 2.0**48 - 6

    def standard_t(self, freedom: int, size: int) -> Any:
        squares = sum(np.square(self.standard_normal(size)) for _ in range(freedom))
        return self.standard_normal(size) / np.sqrt(squares / freedom)


def stored(values: Tensor, dtype: DType) -> Tensor:
    """`values` as `dtype`, kept inside its finite range."""
    if dtype.computes:
        return round_once(widen(values), dtype.numpy, saturate=True)
    limits = limits_of(dtype)
    return np.clip(values, limits.lowest, limits.max).astype(dtype.numpy)


def every_code(dtype: DType) -> Tensor:
    return np.arange(1 << dtype.width).astype(dtype.bits).view(dtype.numpy)


def random_codes(random: Random, count: int, dtype: DType) -> Tensor:
    return random.integers(1 << dtype.width, size=count, dtype=np.uint64).astype(dtype.bits)


def special_values(dtype: DType) -> Tensor:
    """Zeros, infinities, NaNs, the limits and the landmarks; every value of a one-byte type."""
    if dtype.itemsize == 1:
        return every_code(dtype)
    limits = limits_of(dtype).bits
    codes = {*limits.values(), 0, 1}
    if dtype.is_float:
        codes |= {limits["min"] - 1, limits["infinity"] + 1}
        codes |= set(bits_of(stored(np.array(_LANDMARKS), dtype)).tolist())
        codes |= {code ^ 1 << (dtype.width - 1) for code in codes}
    return np.array(sorted(codes), dtype.bits).view(dtype.numpy)


def seeded(shape: Shape, dtype: DType, within: Range) -> Source:
    """Uniform values. Up to half give way to special ones, random bits and a unit Gaussian."""

    def make(random: Random) -> Tensor:
        size = math.prod(shape)
        x = bits_of(stored(random.uniform(*within, size), dtype))
        unusual = np.concatenate(
            [
                random.permutation(bits_of(special_values(dtype))),
                random_codes(random, size // 16, dtype),
                bits_of(stored(random.standard_normal(size // 8), dtype)),
            ]
        )[: size // 2]
        x[random.permutation(size)[: unusual.size]] = unusual
        return x.view(dtype.numpy).reshape(shape)

    return make


def uniform(shape: Shape, dtype: DType, within: Range = (-1, 1)) -> Source:
    """Without special values, for ops in which one would spoil a whole row."""
    return lambda random: stored(random.uniform(*within, shape), dtype)


def gaussian(shape: Shape, dtype: DType, positive: bool = False) -> Source:
    """A unit Gaussian, repeated to fill a large shape."""

    def make(random: Random) -> Tensor:
        tile = random.standard_normal(min(_TILE, math.prod(shape)))
        return np.resize(stored(np.abs(tile) if positive else tile, dtype), shape)

    return make


def exhaustive(dtype: DType, inputs: int = 1) -> list[Source]:
    """Every value. For two inputs: every pair of one-byte values, and every 16-bit value on each
    side, against seeded partners."""
    codes = every_code(dtype)
    if inputs == 1:
        return [lambda _: codes]
    if dtype.itemsize == 1:
        return [lambda _: np.repeat(codes, codes.size), lambda _: np.tile(codes, codes.size)]
    return [lambda _: np.tile(codes, 2), lambda random: random.permutation(np.tile(codes, 2))]


def viewed(source: Source, factors: Shape) -> Source:
    """The same values as a corner of an array that is `factors` times as large on each axis."""

    def make(random: Random) -> Tensor:
        x = source(random)
        shape = tuple(size * factor for size, factor in zip(x.shape, factors, strict=True))
        whole = np.resize(random_codes(random, 1021, BY_NUMPY[x.dtype]), shape)
        corner = whole[tuple(map(slice, x.shape))]
        corner[...] = bits_of(x)
        return corner.view(x.dtype)

    return make


def transposed(source: Source, axes: Shape) -> Source:
    return lambda random: source(random).transpose(axes)


def shuffled(source: Source) -> Source:
    def make(random: Random) -> Tensor:
        x = source(random)
        return random.permutation(x.ravel()).reshape(x.shape)

    return make
