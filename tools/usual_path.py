"""Find what an item usually executes in a listing, and the bytes that it must move.

A branch is on data if its condition follows from something that was loaded. Otherwise it is on the
kernel's arguments or the item's place. The rules, of which the first that applies decides:

  on data     A side is a rare fall-back if it never stores in wide messages, or if it has more
              loops, more of the driver's divisions and roots, or more accesses to global memory.
              Otherwise both sides count, since the items of a thread differ.
  otherwise   A side that loops over single elements is for ragged ends.
              A side that only leaves out loads or stores is for items with nothing to do.
              A side with wide messages goes first, and of two such the one with fewer messages.
              Then the side with more instructions for a byte counts: the dearest option.

A pass is a loop that moves several words at once. Of several passes only the first one's loads
count as bytes, since the others read the cache. Nor does a load count whose address follows from
data, which is a look-up in a table.
"""

from __future__ import annotations

import functools
import graphlib
from collections.abc import Iterable
from dataclasses import dataclass

from gpu_listing import Instruction, Listing, Loop

#: The turns of a loop that reads local memory alone. Teams fold 16 values at a time.
FOLD_TURNS = 16
_WORD_BYTES = 4

Blocks = frozenset[int]


@dataclass(frozen=True)
class Work:
    """For one item."""

    instructions: float
    read_bytes: float
    written_bytes: float


@dataclass(frozen=True)
class Way:
    """From a block to the end of the kernel."""

    blocks: Blocks = frozenset()
    #: The `id` of each instruction of extended maths that can be reached, on any side of a branch.
    divisions: frozenset[int] = frozenset()


def _is_global(instruction: Instruction) -> bool:
    """Whether each item reaches its own place in global memory."""
    message = instruction.message
    return message is not None and message.space == "global" and instruction.execution_size > 1


def _is_wide(instruction: Instruction) -> bool:
    return instruction.message is not None and instruction.message.width_bytes > _WORD_BYTES


def _on_data(listing: Listing) -> set[int]:
    """The `id` of each instruction that reads something which follows from a load."""
    found: set[int] = set()
    after = dict.fromkeys(listing.order, 0)
    pending = set(listing.order)
    while pending:
        number = next(n for n in listing.order if n in pending)
        pending.remove(number)
        loaded = 0
        for predecessor in listing.predecessors[number]:
            loaded |= after[predecessor]
        for instruction in listing.blocks[number].instructions:
            read, written = listing.registers(instruction)
            is_local = instruction.message and instruction.message.space == "local"
            if read & loaded:
                found.add(id(instruction))
            if read & loaded or is_local or _is_global(instruction):
                loaded |= written
            elif not instruction.predicate or instruction.opcode == "sel":
                loaded &= ~written
        if loaded & ~after[number]:
            after[number] |= loaded
            pending.update(listing.blocks[number].successors)
    return found


class UsualPath:
    """`blocks` are those that the item executes. It makes `pass_turns` turns of each pass."""

    def __init__(self, listing: Listing, pass_turns: int = 1) -> None:
        self._listing = listing
        self._on_data = _on_data(listing)
        self._messages = {
            number: [i for i in block.instructions if _is_global(i)]
            for number, block in listing.blocks.items()
        }
        self.passes: list[Loop] = []
        self._ragged: set[int] = set()
        self._turns = dict.fromkeys(listing.order, 1)
        for loop in listing.loops:
            turns = self._classify(loop, pass_turns)
            for number in loop.blocks:
                self._turns[number] *= turns
        self.blocks = self._choose_blocks()
        self.passes = [loop for loop in self.passes if loop.header in self.blocks]

    def work(self) -> Work:
        loading = [loop.blocks for loop in self.passes if "load" in self._kinds(loop.blocks)]
        read = self._bytes(self.blocks & loading[0] if loading else self.blocks, "load")
        return Work(self.instructions(self.blocks), read, self._bytes(self.blocks, "store"))

    def instructions(self, blocks: Iterable[int]) -> float:
        """For one item, in these blocks."""
        cost, of = self._listing.cost, self._listing.blocks
        return sum(self._turns[n] * sum(map(cost, of[n].instructions)) for n in blocks)

    def _classify(self, loop: Loop, pass_turns: int) -> int:
        """Notes whether the loop is a pass or ragged, and returns its turns."""
        own = frozenset(n for n in loop.blocks if self._listing.innermost(n) is loop)
        messages = self._messages_of(own)
        if not messages:
            # Other loops repeat only for unusual values, or in small work-groups.
            inside = (i.message for n in own for i in self._listing.blocks[n].instructions)
            reads_local = any(m and (m.kind, m.space) == ("load", "local") for m in inside)
            return FOLD_TURNS if reads_local and own == loop.blocks else 1
        is_remainder = any(loop.header in outer.blocks for outer in self.passes)
        if any(map(_is_wide, messages)) and not is_remainder:
            self.passes.append(loop)
            return pass_turns
        self._ragged.add(loop.header)
        return 1

    def _messages_of(self, blocks: Blocks) -> list[Instruction]:
        return [instruction for number in blocks for instruction in self._messages[number]]

    def _kinds(self, blocks: Blocks) -> set[str]:
        return {i.message.kind for i in self._messages_of(blocks) if i.message}

    def _bytes(self, blocks: Blocks, kind: str) -> float:
        return sum(
            self._turns[number] * self._listing.moved_bytes(i)
            for number in blocks
            for i in self._messages[number]
            if i.message and i.message.kind == kind
            if kind == "store" or id(i) not in self._on_data
        )

    def _ahead(self) -> dict[int, list[int]]:
        """Each block's successors, where a loop is gone through once and then left."""
        listing, ahead = self._listing, {}
        place = {number: k for k, number in enumerate(listing.order)}
        for number in listing.order:
            ahead[number] = [
                s for s in listing.blocks[number].successors if place[s] > place[number]
            ]
            if not ahead[number] and (loop := listing.innermost(number)):
                inside = (listing.blocks[n] for n in sorted(loop.blocks))
                exits = (s for block in inside for s in block.successors if s not in loop.blocks)
                ahead[number] = [s for s in exits if place[s] > place[loop.header]]
        return ahead

    def _choose_blocks(self) -> Blocks:
        ahead = self._ahead()
        onward: dict[int, Way] = {}
        for number in graphlib.TopologicalSorter(ahead).static_order():
            instructions = self._listing.blocks[number].instructions
            ways = [onward[successor] for successor in ahead[number]] or [Way()]
            if instructions and id(instructions[-1]) in self._on_data:
                blocks = self._by_data(ways)
            else:
                blocks = functools.reduce(self._by_arguments, (way.blocks for way in ways))
            own = frozenset(id(i) for i in instructions if i.opcode.startswith("math."))
            onward[number] = Way(blocks | {number}, own.union(*(way.divisions for way in ways)))
        return onward[0].blocks

    def _by_data(self, ways: list[Way]) -> Blocks:
        def rarity(way: Way) -> tuple[int, ...]:
            messages = self._messages_of(way.blocks)
            return (
                not any(_is_wide(i) and i.message and i.message.kind == "store" for i in messages),
                len(way.blocks & self._ragged),
                sum(loop.header in way.blocks for loop in self._listing.loops),
                len(way.divisions),
                len(messages),
            )

        least = min(map(rarity, ways))
        return Blocks().union(*(way.blocks for way in ways if rarity(way) == least))

    def _by_arguments(self, a: Blocks, b: Blocks) -> Blocks:
        def merit(side: Blocks) -> tuple[float, ...]:
            own = side - (a & b)
            messages = self._messages_of(own)
            is_wide = any(map(_is_wide, messages))
            moved = self._bytes(side, "load") + self._bytes(side, "store")
            return (
                -len(own & self._ragged),
                len(self._kinds(own) - {"atomic"}),
                is_wide,
                -len(messages) if is_wide else 0,
                self.instructions(side) / max(moved, 1),
            )

        return max(a, b, key=merit)
