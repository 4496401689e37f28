"""Turns a graph into a program for the interpreter in fused.cpp."""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from lowp_sycl._constants import CONSTANTS
from lowp_sycl.dtypes.formats import DType
from lowp_sycl.errors import LowpValueError
from lowp_sycl.ops.graph import OPCODES, Graph, Node, Source, Value, is_stochastic, require_narrow
from lowp_sycl.ops.operand import Operand
from lowp_sycl.runtime.context import Shared

REGISTERS, INPUTS = CONSTANTS["Registers"], CONSTANTS["FusedInputs"]


#: The most programs whose instructions or tables stay on the devices.
MAX_PROGRAMS = 512


@dataclass(frozen=True, eq=False)
class Program:
    #: Eight words of 32 bits for each Instruction.
    instructions: bytes
    #: What each of the kernel's inputs is.
    sources: tuple[Source, ...]
    result: DType
    #: Whether a result depends on its element's index, and not on the inputs alone.
    uses_index: bool
    #: For each seed that is in an array: its byte offset in `instructions`, and its argument.
    seeds: tuple[tuple[int, int], ...]
    #: As in Graph.
    dtypes: frozenset[DType]
    halved: frozenset[frozenset[int]]
    #: Its instructions or its table in device memory, for each device that has run it.
    loaded: WeakKeyDictionary[Shared, Operand] = field(default_factory=WeakKeyDictionary)


#: Equal traces give the same object, and so share their plans and tables.
_program = functools.lru_cache(MAX_PROGRAMS)(Program)


def _in_order(last: Node) -> list[Node]:
    """The nodes that `last` needs, each after its inputs."""
    ordered: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in ordered:
            for needed in node.inputs:
                visit(needed)
            ordered[node] = None

    visit(last)
    return list(ordered)


def compile_program(graph: Graph, result: Value) -> Program:
    nodes = _in_order(Node(OPCODES["store"], (result.codes,), option=result.dtype.itemsize))
    sources = tuple(dict.fromkeys(node.source for node in nodes if node.source))
    for source in sources:
        require_narrow(source.dtype, f"argument {source.argument}")
    if len(sources) > INPUTS:
        raise LowpValueError(
            f"a fused function reads at most {INPUTS} arrays, and this one reads {len(sources)}, "
            "since one that a gated op splits counts as two"
        )
    reads_left = Counter(needed for node in nodes for needed in node.inputs)
    # A register is reused as soon as it can be, so that few are in use and they stay in the cache.
    free = list(reversed(range(REGISTERS)))
    register: dict[Node, int] = {}
    instructions = np.zeros((len(nodes), 8), np.uint32)
    for row, node in zip(instructions, nodes, strict=True):
        operands = [register[needed] for needed in node.inputs]
        for needed in node.inputs:
            reads_left[needed] -= 1
            if reads_left[needed] == 0:
                free.append(register[needed])
        if not free:
            raise LowpValueError(f"a fused function may hold {REGISTERS} values at once; split it")
        register[node] = free.pop()
        a = sources.index(node.source) if node.source else operands[0] if operands else 0
        b = operands[1] if len(operands) > 1 else node.option
        row[: 4 + len(node.words)] = node.opcode, register[node], a, b, *node.words
    uses_index = any(map(is_stochastic, nodes))
    # A seed is the last two words of its instruction.
    seeds = tuple((32 * k + 24, node.seed) for k, node in enumerate(nodes) if node.seed is not None)
    facts = seeds, frozenset(graph.dtypes), frozenset(graph.halved)
    return _program(instructions.tobytes(), sources, result.dtype, uses_index, *facts)
