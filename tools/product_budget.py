"""A product's instructions for a weight in its inner loop, and the bounds that it must keep.

A card that is to be bound by its memory has time for about one instruction for each bit that it
reads. Formats of under 4 bits are not held to that, since no decoder is so short.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from gpu_listing import Listing, Loop

from lowp_sycl._constants import CONSTANTS
from lowp_sycl.products import table
from lowp_sycl.products.variant import Kernels, Variant
from lowp_sycl.products.weights import PIECE
from lowp_sycl.quant.ggml.format import FORMATS

#: The bound for one row of x, in a format of under 4 bits.
NARROW_BOUND = 6.0
#: The formats that pass it. Each digit of tq1_0 in base 3 takes two multiplications.
EXCEPTIONS = {"linear_tq1_0_gpu": 7.25}
#: The bounds for four rows of x.
FOUR_ROW_BOUNDS = {"linear_q4_k_gpu": 10.0}

_FLOAT_BITS = {"f32": 32, "f16": 16, "soft16": 16, "bf16": 16, "byte": 8}
#: The least bits of a scale, by the end of a module's name.
_SCALE_BITS = {"mx": 8, "nvfp4": 8, "scaled": 16}


class Weights(NamedTuple):
    bits: float
    #: The columns that an item takes in a turn of the loop.
    span: int


class InnerLoops(NamedTuple):
    """Instructions for a weight, by the number of rows of x."""

    one: float
    two: float
    four: float


def tag_of(name: str, variants: Sequence[Variant]) -> str | None:
    """What a module's name says of the weights, if it is one of these variants'. That includes the
    words, such as "strided", by which a stem is longer than the shortest for the same hardware."""
    stems = sorted({v.stem for v in variants if isinstance(v, Kernels)}, key=len)
    stems = [stem for stem in stems if ("{width}" in stem) == ("_xmx" in name)]
    found = re.fullmatch(stems[0].format(tag=r"(\w+)", width=r"\d+") + "_gpu", name)
    return found[1] if found else None


def weights_of(name: str) -> Weights | None:
    """None for a module that is no product, or that is the slow one for any layout."""
    tag = tag_of(name, table.PRODUCTS) or ""
    if tag in _FLOAT_BITS:
        return Weights(_FLOAT_BITS[tag], 128 // _FLOAT_BITS[tag])
    if found := re.fullmatch(r"[a-z]+(\d+)_by(\d+)_(\w+)", tag):
        return Weights(int(found[1]) + _SCALE_BITS[found[3]] / int(found[2]), PIECE)
    bits = {format.name: 8 * format.block_bytes / format.block_size for format in FORMATS}
    return Weights(bits[tag], PIECE) if tag in bits else None


def turn_cost(listing: Listing, loop: Loop) -> float:
    """Of the dearest way through the loop. A thread takes one side of a `jmpi`, and both sides of
    any other branch, on which its items may differ."""

    def cost(blocks: frozenset[int]) -> float:
        return sum(listing.cost(i) for n in blocks for i in listing.blocks[n].instructions)

    @functools.cache
    def onward(number: int) -> frozenset[int]:
        block = listing.blocks[number]
        sides = [onward(s) for s in block.successors if s in loop.blocks and s != loop.header]
        if sides and block.instructions and block.instructions[-1].opcode == "jmpi":
            sides = [max(sides, key=cost)]
        return frozenset({number}).union(*sides)

    return cost(onward(loop.header))


def inner_loops(name: str, listing: Listing) -> InnerLoops | None:
    """They are the three loops that read global memory and neither hold nor lie in another. The
    loop that makes an unsound result again lies in one."""
    weights = weights_of(name)

    def is_inner(loop: Loop) -> bool:
        messages = (i.message for n in loop.blocks for i in listing.blocks[n].instructions)
        is_alone = sum(bool(loop.blocks & other.blocks) for other in listing.loops) == 1
        return is_alone and any(m and (m.kind, m.space) == ("load", "global") for m in messages)

    costs = sorted(turn_cost(listing, loop) for loop in listing.loops if is_inner(loop))
    if weights is None or len(costs) != len(InnerLoops._fields):
        return None
    return InnerLoops(*(cost / (CONSTANTS["TeamRows"] * weights.span) for cost in costs))


def is_within_bounds(name: str, loops: InnerLoops | None) -> bool:
    weights = weights_of(name)
    if weights is None or loops is None:
        return weights is None
    bound = weights.bits if weights.bits >= 4 else EXCEPTIONS.get(name, NARROW_BOUND)
    return loops.one <= bound and loops.four <= FOUR_ROW_BOUNDS.get(name, loops.four)
