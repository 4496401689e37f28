"""The changes that the build makes to what llvm-spirv writes."""

from __future__ import annotations

import struct

from spirv_facts import (
    HEADER_WORDS,
    MODE_LOCAL_SIZE,
    OP_CAPABILITY,
    OP_ENTRY_POINT,
    OP_EXECUTION_MODE,
    Instruction,
    instructions,
)

OP_TYPE_BOOL, OP_TYPE_VECTOR, OP_COMPOSITE_CONSTRUCT = 20, 23, 80
OP_NAME, OP_VARIABLE, OP_SELECT, OP_LOOP_MERGE = 5, 59, 169, 246
OP_BRANCHES = 249, 250
STORAGE_WORKGROUP = 4
MODE_VEC_TYPE_HINT, MODE_SUBGROUP_SIZE = 30, 35
CAPABILITY_SUBGROUP_DISPATCH = 58
SIXTEEN_FLOATS = 16 << 16 | 5
#: The header's words with the version, and with one more than the largest id.
VERSION, BOUND = 1, 3
VERSION_1_1 = 0x10100


def _with_modes(code: list[Instruction], *modes: tuple[int, ...]) -> list[Instruction]:
    """Adds execution modes. icpx drops the attributes for them from a free-function kernel."""
    (place,) = (k for k, (opcode, _) in enumerate(code) if opcode == OP_ENTRY_POINT)
    added = [(OP_EXECUTION_MODE, (code[place][1][1], *mode)) for mode in modes]
    return [*code[: place + 1], *added, *code[place + 1 :]]


def _with_locals_named(code: list[Instruction], entry: str) -> list[Instruction]:
    """Names each variable in local memory `entry`.N. PoCL knows local memory by that name; under
    any other, all work-groups share one copy."""
    variables = [operands for opcode, operands in code if opcode == OP_VARIABLE]
    local = {operands[1] for operands in variables if operands[2] == STORAGE_WORKGROUP}

    def named(variable: int) -> tuple[int, ...]:
        name = f"{entry}.{variable}".encode()
        words = len(name) // 4 + 1
        return variable, *struct.unpack(f"<{words}I", name.ljust(4 * words, b"\0"))

    return [
        (opcode, named(operands[0]) if opcode == OP_NAME and operands[0] in local else operands)
        for opcode, operands in code
    ]


def _without_invalid_loop_hints(code: list[Instruction]) -> list[Instruction]:
    """A loop with a pragma gets an OpLoopMerge, which a kernel does not need. It may name a merge
    block that is its own continue target or another loop's, or stand before a switch."""
    kept, merges = [], set()
    for k, (opcode, operands) in enumerate(code):
        if opcode == OP_LOOP_MERGE:
            merge, continue_target = operands[:2]
            if merge == continue_target or merge in merges or code[k + 1][0] not in OP_BRANCHES:
                continue
            merges.add(merge)
        kept.append((opcode, operands))
    return kept


def _with_vector_conditions(code: list[Instruction], header: list[int]) -> list[Instruction]:
    """One bool may select between vectors only from SPIR-V 1.4 on, so it is spread over lanes."""
    boolean = next((operands[0] for opcode, operands in code if opcode == OP_TYPE_BOOL), None)
    vectors = {operands[0]: operands[1:] for opcode, operands in code if opcode == OP_TYPE_VECTOR}
    mask_types = {count: name for name, (lane, count) in vectors.items() if lane == boolean}
    scalars = {operands[1] for _, operands in code if operands[1:] and operands[0] == boolean}

    def new_id() -> int:
        header[BOUND] += 1
        return header[BOUND] - 1

    edited: list[Instruction] = []
    for opcode, operands in code:
        if opcode == OP_SELECT and operands[0] in vectors and operands[2] in scalars:
            count, mask = vectors[operands[0]][1], new_id()
            if count not in mask_types:
                mask_types[count] = new_id()
            edited.append(
                (OP_COMPOSITE_CONSTRUCT, (mask_types[count], mask, *[operands[2]] * count))
            )
            edited.append((opcode, (*operands[:2], mask, *operands[3:])))
        elif opcode != OP_TYPE_VECTOR or operands[1] != boolean:
            edited.append((opcode, operands))
    if boolean is not None:
        # All the mask types, old and new, are declared right after bool.
        place = edited.index((OP_TYPE_BOOL, (boolean,))) + 1
        edited[place:place] = [(OP_TYPE_VECTOR, (t, boolean, n)) for n, t in mask_types.items()]
    return edited


def finish(entry: str, module: bytes, sub_group: int | None) -> bytes:
    """The module whose entry point is `entry`, as it is shipped. `sub_group` is the size that it
    requires, if it does."""
    header = list(struct.unpack_from(f"<{HEADER_WORDS}I", module))
    code = _with_vector_conditions(_without_invalid_loop_hints(list(instructions(module))), header)
    code = _with_locals_named(code, entry)
    if entry.endswith("_cpu"):
        # Without the hint that the kernel is vectorized already, Intel's CPU driver vectorizes
        # explicit lanes a second time, across items, which takes it ten times as long.
        code = _with_modes(code, (MODE_LOCAL_SIZE, 1, 1, 1), (MODE_VEC_TYPE_HINT, SIXTEEN_FLOATS))
    if sub_group:
        header[VERSION] = max(header[VERSION], VERSION_1_1)
        capability = OP_CAPABILITY, (CAPABILITY_SUBGROUP_DISPATCH,)
        code = [capability, *_with_modes(code, (MODE_SUBGROUP_SIZE, sub_group))]
    words = header
    for opcode, operands in code:
        words += (len(operands) + 1) << 16 | opcode, *operands
    return struct.pack(f"<{len(words)}I", *words)
