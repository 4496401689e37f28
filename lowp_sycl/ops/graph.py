"""The expression graph that tracing a function builds.

A Node is one instruction of fused.cpp. A Value is what the traced function sees: a logical type,
with one node for its float32 value and one for its codes. Only the nodes that the result needs
are run, so a value is rounded only where something asks for its codes.
"""

from __future__ import annotations

import ctypes
from dataclasses import dataclass, replace

from lowp_sycl._constants import CONSTANTS, ENUMS
from lowp_sycl.dtypes.formats import BOOL, FLOAT32, DType
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.ops import rules
from lowp_sycl.ops.cast import CastOptions
from lowp_sycl.ops.table import Op

MAX_STEPS = 31
#: The instructions other than ops, whose numbers are their rows in ops.def.
OPCODES = {name: CONSTANTS["FirstOpcode"] + k for k, name in enumerate(ENUMS["Opcode"])}


@dataclass(frozen=True)
class Source:
    """An argument of the traced function: all of it, or half 0 or 1 of its last axis."""

    argument: int
    dtype: DType
    half: int | None = None


@dataclass(frozen=True, eq=False)
class Node:
    opcode: int
    inputs: tuple[Node, ...] = ()
    #: The instruction's `p`.
    words: tuple[int, ...] = ()
    #: The instruction's `b`, where that is no register.
    option: int = 0
    source: Source | None = None
    #: For a cast whose seed is in an array: the number of that argument.
    seed: int | None = None


@dataclass(frozen=True)
class Value:
    dtype: DType
    #: None for a type that ops do not take.
    real: Node | None
    codes: Node


def _float_bits(value: float) -> int:
    return ctypes.c_uint32.from_buffer(ctypes.c_float(value)).value


def _from_codes(codes: Node, dtype: DType) -> Value:
    if dtype is FLOAT32 or not dtype.computes:
        return Value(dtype, codes if dtype.computes else None, codes)
    return Value(dtype, Node(OPCODES["decode"], (codes,), (dtype.word,)), codes)


def _from_real(real: Node, dtype: DType) -> Value:
    return Value(dtype, real, Node(OPCODES["encode"], (real,), (dtype.word,)))


def _real(x: Value | float, argument: str) -> Node:
    if not isinstance(x, Value):
        return Node(OPCODES["constant"], words=(_float_bits(x),))
    rules.require_computing(x.dtype, argument)
    assert x.real is not None
    return x.real


def require_narrow(dtype: DType, what: str) -> None:
    if dtype.itemsize > 4:
        raise LowpTypeError(
            f"{what} is {dtype}, but a fused function works on 32 bits or fewer; use lp.cast "
            "outside it"
        )


class Graph:
    """The steps of one trace."""

    def __init__(self, arguments: list[object]) -> None:
        self._steps = 0
        #: The function's arrays, and then the seeds that it took from outside.
        self.arguments = arguments
        #: The types whose values are computed with, for the fp16 policy.
        self.dtypes: set[DType] = set()
        #: For each value that a gated op splits in two, the arguments that it is computed from.
        self.halved: set[frozenset[int]] = set()

    def _step(self, *dtypes: DType) -> None:
        self._steps += 1
        self.dtypes.update(dtypes)
        if self._steps > MAX_STEPS:
            raise LowpValueError(
                f"a fused function may have at most {MAX_STEPS} steps, and this one has "
                f"{self._steps} or more; split it in two"
            )

    def argument(self, index: int, dtype: DType) -> Value:
        return _from_codes(
            Node(OPCODES["load"], option=dtype.itemsize, source=Source(index, dtype)), dtype
        )

    def unary(self, op: Op, x: Value, parameters: tuple[float | None, ...]) -> Value:
        real = _real(x, "x")
        self._step(x.dtype)
        words = tuple(map(_float_bits, rules.functor_parameters(op, x.dtype, parameters)))
        return _from_real(Node(op.code, (real,), words), x.dtype)

    def binary(
        self, op: Op, a: Value | float, b: Value | float, parameters: tuple[float, ...]
    ) -> Value:
        dtypes = [x.dtype if isinstance(x, Value) else None for x in (a, b)]
        dtype = rules.result_type(*dtypes)
        self._step(*filter(None, dtypes))
        words = tuple(map(_float_bits, parameters))
        return _from_real(Node(op.code, (_real(a, "a"), _real(b, "b")), words), dtype)

    def classify(self, predicate: str, x: Value) -> Value:
        real = _real(x, "x")
        self._step(x.dtype)
        members = tuple(map(int, rules.classifier(predicate, FLOAT32)))
        return _from_codes(Node(OPCODES["classify"], (real,), members), BOOL)

    def cast(self, x: Value, target: DType, options: CastOptions, seed: int | Source) -> Value:
        require_narrow(target, "dtype")
        codes, source = self._codes(x), x.dtype
        is_unrounded = codes.opcode == OPCODES["encode"]
        if source is target and is_unrounded and options.rounding == "stochastic":
            # Rounding to nearest first would leave nothing to round.
            codes, source = _real(x, "x"), FLOAT32
        if source is target and not options.saturate:
            self._step()
            return _from_codes(codes, target)
        self._step(x.dtype, target)
        number, argument = (0, seed.argument) if isinstance(seed, Source) else (seed, None)
        words = source.word, target.word, number & 0xFFFFFFFF, number >> 32
        node = Node(OPCODES["convert"], (codes,), words, options.word, seed=argument)
        return _from_codes(node, target)

    def bitcast(self, x: Value, target: DType) -> Value:
        self._step()
        return _from_codes(self._codes(x), target)

    @staticmethod
    def _codes(x: Value) -> Node:
        if x.dtype.itemsize == 4 and not x.dtype.is_float and x.codes.source is None:
            raise LowpTypeError(
                f"{x.dtype} may only be the last step of a fused function, since float32 does not "
                "hold its values; split the function there"
            )
        return x.codes

    def half(self, x: Value, which: int) -> Value:
        """`x` on one half of the last axis: the same steps, on that half of each argument."""
        copies: dict[Node, Node] = {}

        def copy(node: Node) -> Node:
            if node not in copies:
                if is_stochastic(node) or (node.source and node.source.half is not None):
                    raise LowpValueError(
                        "a fused function cannot split in two what is already a half, or was "
                        "rounded stochastically; give the gated op two arrays"
                    )
                source = node.source and replace(node.source, half=which)
                copies[node] = replace(node, inputs=tuple(map(copy, node.inputs)), source=source)
            return copies[node]

        result = Value(x.dtype, x.real and copy(x.real), copy(x.codes))
        self.halved.add(frozenset(node.source.argument for node in copies if node.source))
        return result


def is_stochastic(node: Node) -> bool:
    stochastic = CastOptions(rounding="stochastic").word
    return node.opcode == OPCODES["convert"] and node.option & ~1 == stochastic
