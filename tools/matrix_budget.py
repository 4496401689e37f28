"""The instructions in the inner loops of the modules for the matrix units, and their bounds."""

from __future__ import annotations

import functools
import re

from gpu_listing import Listing, Loop
from product_budget import tag_of, turn_cost

from lowp_sycl._constants import CONSTANTS
from lowp_sycl.products import table

#: For a weight and 32 rows of 16-bit x, on Battlemage and on Arc A: the first pattern that is found
#: in the format's tag. A row of float32 is two rows of terms, or with bfloat16 weights three.
PRODUCT_BOUNDS = [
    (r"^q4_k$", 5.0, 7.5),
    (r"^b?f16$", 3.5, 5.0),
    # Each weight is a load of its own.
    (r"^strided", 11.0, 15.5),
    # With a scale for every 16 weights, scaling the sums takes 4 instructions in place of 2.
    (r"_by16_|^q[236]_k|nvfp4|^iq1_m|^iq2_x?s", 13.0, 14.5),
    # Integers of over 6 bits are converted one by one, and these codes take long to unpack.
    (r"^integer8|^q8_0|^iq[234]|^tq1_0", 11.5, 11.0),
    (r"", 8.0, 10.0),
]
#: For a query and a key, with heads of 128 and no mask or softcap.
PAIR_BOUND = 40.0
_HEAD_SIZE = 128
#: The multiplications that one DPAS makes for each lane.
_DPAS_PRODUCTS = 8 * 16


def _dpas_in(listing: Listing, blocks: frozenset[int]) -> int:
    return sum(i.opcode.startswith("dpas") for n in blocks for i in listing.blocks[n].instructions)


def _loops(listing: Listing) -> list[Loop]:
    return [loop for loop in listing.loops if _dpas_in(listing, loop.blocks)]


def per_weight(listing: Listing) -> float | None:
    loops = _loops(listing)
    if len(loops) != 1:
        return None
    weights = _dpas_in(listing, loops[0].blocks) * _DPAS_PRODUCTS / CONSTANTS["XmxRows"]
    return turn_cost(listing, loops[0]) / weights


def per_pair(listing: Listing) -> float | None:
    """On the cheapest way through the loop over tiles that has all its products. That is the way of
    a tile which every query sees. The loop over the columns of the keys counts for a whole head,
    and the loops over terms count once."""
    if not (loops := _loops(listing)):
        return None
    tiles, keys = loops[0], CONSTANTS["XmxKeys"]
    columns = min(loops, key=lambda loop: (_dpas_in(listing, loop.blocks), len(loop.blocks)))
    turns = _HEAD_SIZE * keys / (_dpas_in(listing, columns.blocks) * _DPAS_PRODUCTS)
    place = {number: k for k, number in enumerate(listing.order)}

    def ahead(number: int) -> list[int]:
        """Where a loop inside ends, the way leaves it."""
        found = [s for s in listing.blocks[number].successors if place[s] > place[number]]
        inner = listing.innermost(number)
        if not found and inner and inner is not tiles:
            found = [s for n in inner.blocks for s in listing.blocks[n].successors]
            found = [s for s in found if s not in inner.blocks and place[s] > place[inner.header]]
        return [s for s in found if s in tiles.blocks]

    @functools.cache
    def best(number: int) -> tuple[int, float]:
        """The DPAS from here to the end of the turn, negated, and the instructions."""
        block = listing.blocks[number]
        cost = sum(map(listing.cost, block.instructions)) * (
            turns if number in columns.blocks else 1
        )
        ways = [(0, 0.0)] * (tiles.header in block.successors) + [best(s) for s in ahead(number)]
        dpas, onward = min(ways, default=(1 << 20, 0.0))
        return dpas - _dpas_in(listing, frozenset({number})), cost + onward

    return best(tiles.header)[1] / keys


def figure(name: str, listing: Listing) -> float | None:
    return per_weight(listing) if tag_of(name, table.PRODUCTS) else per_pair(listing)


def unit(name: str) -> str:
    return "a weight" if tag_of(name, table.PRODUCTS) else "a pair"


def bound_for(name: str, device: str) -> float:
    """`device` is bmg or acm-g10."""
    if not (tag := tag_of(name, table.PRODUCTS)):
        return PAIR_BOUND
    bounds = next(own for pattern, *own in PRODUCT_BOUNDS if re.search(pattern, tag))
    return bounds[device == "acm-g10"]
