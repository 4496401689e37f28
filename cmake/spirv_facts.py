"""Read from a SPIR-V module what the runtime must know before it builds it."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any

# Numbers from the SPIR-V specification and its OpenCL.std instruction set.
OP_EXT_INST, OP_ENTRY_POINT, OP_EXECUTION_MODE, OP_CAPABILITY = 12, 15, 16, 17
OP_TYPE_INT, OP_TYPE_FLOAT, OP_TYPE_POINTER, OP_TYPE_FUNCTION = 21, 22, 32, 33
OP_FUNCTION, OP_FDIV = 54, 136
CAPABILITY_FLOAT64 = 10
MODE_LOCAL_SIZE = 17
OPENCL_SQRT = 61
HEADER_WORDS = 5

#: An opcode and its operands.
Instruction = tuple[int, tuple[int, ...]]

SCALAR_CODES = {(OP_TYPE_INT, 32): "i", (OP_TYPE_INT, 64): "l", (OP_TYPE_FLOAT, 32): "f"}


def instructions(module: bytes) -> Iterator[Instruction]:
    words = struct.unpack(f"<{len(module) // 4}I", module)
    position = HEADER_WORDS
    while position < len(words):
        length, opcode = divmod(words[position], 1 << 16)
        yield opcode, words[position + 1 : position + length]
        position += length


def describe(name: str, module: bytes) -> dict[str, Any]:
    """The module's manifest entry.

    `arguments` has a letter for each: b is a buffer (a pointer and a 64-bit offset), i and l are
    32 and 64-bit integers, f is a float. `group` is the work-group size, if the kernel fixes one.
    """
    facts: dict[str, Any] = {"half": False, "exact_division": False, "group": None}
    codes: dict[int, str] = {}
    signatures: dict[int, tuple[int, ...]] = {}
    entry_point = None
    for opcode, operands in instructions(module):
        if opcode == OP_CAPABILITY and operands[0] == CAPABILITY_FLOAT64:
            raise SystemExit(f"kernel {name} uses double, which many GPUs lack")
        if opcode == OP_ENTRY_POINT:
            entry_point = operands[1]
        elif opcode == OP_EXECUTION_MODE and operands[1] == MODE_LOCAL_SIZE:
            facts["group"] = operands[2]
        elif opcode in (OP_TYPE_INT, OP_TYPE_FLOAT):
            codes[operands[0]] = SCALAR_CODES.get((opcode, operands[1]), "?")
            facts["half"] |= (opcode, operands[1]) == (OP_TYPE_FLOAT, 16)
        elif opcode == OP_TYPE_POINTER:
            codes[operands[0]] = "p"
        elif opcode == OP_TYPE_FUNCTION:
            signatures[operands[0]] = operands[2:]
        elif opcode == OP_FUNCTION and operands[1] == entry_point:
            letters = "".join(codes.get(type_id, "?") for type_id in signatures[operands[3]])
            facts["arguments"] = letters.replace("pl", "b")
        elif opcode == OP_FDIV or (opcode == OP_EXT_INST and operands[3] == OPENCL_SQRT):
            facts["exact_division"] = True
    if set(facts["arguments"]) - set("bilf"):
        raise SystemExit(f"kernel {name} has an argument that cannot be passed: {facts}")
    return facts
