"""Parse an assembly listing of Intel's GPU compiler into instructions, blocks and loops.

A hardware thread runs `simd` items in step. An instruction acts on as many of them as its execution
size says. Memory messages are recognised in the form that Arc and later GPUs have, so a listing for
Iris Xe shows none.
"""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, field

_BLOCK = re.compile(r"// B(\d+):.*Succs:\{(.*)\}")
_INSTRUCTION = re.compile(
    r"(?:\((?P<predicate>[^)]*)\))?\s*(?P<opcode>[a-z]\S*)(?:\s+|$)"
    r"(?:\((?P<size>\d+)\|M\d+\))?\s*(?:\(\w+\)(?P<flag>f\d\.\d))?(?P<operands>[^{]*)"
)
_MESSAGE = re.compile(
    r"(load|store|atomic)\w*\.(ugm|slm)\w*\.d(\d+)\w*?(?:x(\d+)t?|\.([xyzw]+))?\.a"
)
_FLAG = re.compile(r"\bf\d\.\d")
#: r4.1<2;1,0>:uw is a region of elements, and r14:8 is eight whole registers.
_REGION = re.compile(r"\b(r|acc)(\d+)(?:\.(\d+)|\.\w+)?(?:<([\d;,]+)>)?(?::(\d+|[a-z]+))?")
_TYPE_BYTES = {"b": 1, "ub": 1, "w": 2, "uw": 2, "hf": 2, "bf": 2, "q": 8, "uq": 8, "df": 8}
#: Where the accumulators and the flags lie in a set of `Registers`, as numbers of registers.
_FIRST_ACCUMULATOR, _FLAGS = 256, 272

#: A set of bytes of the register file, one in each bit.
Registers = int


@dataclass(frozen=True)
class Message:
    """An access to memory."""

    #: "load", "store" or "atomic".
    kind: str
    #: "global", "local", or "scratch" for spills.
    space: str
    #: For each item that takes part.
    width_bytes: int


@dataclass(frozen=True)
class Instruction:
    #: With its suffixes, as in "math.inv".
    opcode: str
    #: 1 for an instruction that the thread executes once for all its items.
    execution_size: int
    operands: tuple[str, ...]
    #: The flag that selects the items, and the one that takes the result of a comparison.
    predicate: str | None = None
    flag: str | None = None
    message: Message | None = None


@dataclass
class Block:
    successors: list[int]
    instructions: list[Instruction] = field(default_factory=list)


@dataclass(frozen=True)
class Loop:
    header: int
    #: With those of the loops inside it.
    blocks: frozenset[int]


@dataclass
class Listing:
    simd: int
    register_bytes: int
    #: By number, from 0, which is the entry.
    blocks: dict[int, Block]
    spilled_bytes: int = 0

    def cost(self, instruction: Instruction) -> float:
        """In instructions for each item: a half, if it acts on half of the thread's items. None
        costs less than one on a register of words, which is what the hardware issues at once."""
        return max(instruction.execution_size, self.register_bytes // 4) / self.simd

    def moved_bytes(self, instruction: Instruction) -> float:
        """The bytes of a message, for each item of the thread."""
        width = instruction.message.width_bytes if instruction.message else 0
        return width * instruction.execution_size / self.simd

    @functools.cached_property
    def order(self) -> list[int]:
        """The blocks that can be reached, each before its successors but for a loop's header."""
        finished, seen, stack = [], {0}, [(0, iter(self.blocks[0].successors))]
        while stack:
            unseen = next((s for s in stack[-1][1] if s not in seen), None)
            if unseen is None:
                finished.append(stack.pop()[0])
            else:
                seen.add(unseen)
                stack.append((unseen, iter(self.blocks[unseen].successors)))
        return finished[::-1]

    @functools.cached_property
    def predecessors(self) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {number: [] for number in self.order}
        for number in self.order:
            for successor in self.blocks[number].successors:
                found[successor].append(number)
        return found

    @functools.cached_property
    def loops(self) -> list[Loop]:
        """In the order of execution, so an outer loop comes before those inside it."""
        place, loops = {number: k for k, number in enumerate(self.order)}, []
        for header in self.order:
            pending = [p for p in self.predecessors[header] if place[p] >= place[header]]
            if pending:
                body = {header}
                while pending:
                    number = pending.pop()
                    if number not in body and place[number] > place[header]:
                        body.add(number)
                        pending += self.predecessors[number]
                loops.append(Loop(header, frozenset(body)))
        return loops

    def innermost(self, block: int) -> Loop | None:
        return next((loop for loop in reversed(self.loops) if block in loop.blocks), None)

    def registers(self, instruction: Instruction) -> tuple[Registers, Registers]:
        """What an instruction reads, and what it writes."""
        size, kind = instruction.execution_size, instruction.message and instruction.message.kind
        operands = [self._operand(text, size) for text in instruction.operands]
        written = operands.pop(0) if operands and kind != "store" else 0
        read = self._operand(instruction.predicate or "", size)
        for operand in operands:
            read |= operand
        accumulator = self._operand("acc0:1", size)
        if instruction.opcode in ("mac", "mach", "macl"):
            read |= accumulator
        if instruction.opcode in ("addc", "subb", "mach"):
            written |= accumulator
        # `sel` names a flag for its minimum or maximum, and leaves it as it is.
        if instruction.flag and instruction.opcode != "sel":
            written |= self._operand(instruction.flag, size)
        return read, written

    def _operand(self, text: str, size: int) -> Registers:
        return _registers_of(text, size, self.register_bytes)


@functools.lru_cache(maxsize=1 << 16)
def _registers_of(text: str, size: int, register_bytes: int) -> Registers:
    if flag := _FLAG.search(text):
        return 1 << (_FLAGS * register_bytes + 2 * int(flag[0][1]) + int(flag[0][3]))
    region = _REGION.search(text)
    if not region:
        return 0
    bank, number, element, strides, suffix = region.groups("")
    first = (int(number) + (_FIRST_ACCUMULATOR if bank == "acc" else 0)) * register_bytes
    if not strides and (not suffix or suffix.isdigit()):
        return ((1 << int(suffix or 1) * register_bytes) - 1) << first
    width = _TYPE_BYTES.get(suffix, 4)
    # <v;w,h> is rows of w elements that lie h apart, with v from row to row.
    steps = [int(step) for step in re.findall(r"\d+", strides or "1")]
    down, columns, across = steps if len(steps) == 3 else (steps[0], 1, 0)
    found = 0
    for k in range(size):
        at = int(element or 0) + k // columns * down + k % columns * across
        found |= ((1 << width) - 1) << at * width
    return found << first


def _message(opcode: str, operands: str) -> Message | None:
    found = _MESSAGE.match(opcode)
    if not found:
        return None
    kind, port, bits, count, channels = found.groups("")
    space = "local" if port == "slm" else "scratch" if re.search(r"\bss\[", operands) else "global"
    return Message(kind, space, int(bits) // 8 * (len(channels) or int(count or 1)))


def _instruction(line: str) -> Instruction | None:
    found = _INSTRUCTION.match(line.partition("//")[0].strip())
    if not found:
        return None
    predicate = _FLAG.search(found["predicate"] or "")
    return Instruction(
        found["opcode"],
        int(found["size"] or 1),
        tuple(found["operands"].split()),
        predicate[0] if predicate else None,
        found["flag"],
        _message(found["opcode"], found["operands"]),
    )


def parse(text: str, simd: int) -> Listing:
    """`simd` is not in the text, but in the name of its file."""
    blocks: dict[int, Block] = {}
    block = Block([])
    for line in text.splitlines():
        if start := _BLOCK.match(line):
            block = blocks[int(start[1])] = Block([int(n) for n in re.findall(r"\d+", start[2])])
        elif instruction := _instruction(line):
            block.instructions.append(instruction)
            if "EOT" in line:
                # Only padding follows the end of the thread.
                block = Block([])
    has_narrow_registers = re.search(r"//\.platform (TGLLP|DG2|MTL|ARL)", text)
    spilled = re.search(r"//\.spill size (\d+)", text)
    return Listing(
        simd, 32 if has_narrow_registers else 64, blocks, int(spilled[1]) if spilled else 0
    )
