"""Runs a fused program: in the interpreter, or through a table that the interpreter fills."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lowp_sycl.errors import LowpValueError
from lowp_sycl.ops import rules
from lowp_sycl.ops.elementwise import table_length
from lowp_sycl.ops.operand import Operand, Shape, new_operand, upload
from lowp_sycl.ops.program import INPUTS, Program
from lowp_sycl.ops.rows import FIRST_INDEX, SPLAT_MASK, run_rows
from lowp_sycl.runtime.context import Context


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, dict.fromkeys(shapes)))
        raise LowpValueError(f"the shapes {listed} do not broadcast to one") from None


def select_inputs(program: Program, arguments: Sequence[Operand]) -> list[Operand]:
    """The operand for each of the program's sources, all of one shape."""
    halved = [arguments[s.argument].shape for s in program.sources if s.half is not None]
    length = rules.halves_length(broadcast_shape(halved)) if halved else 0
    inputs = []
    for source in program.sources:
        x = arguments[source.argument]
        if source.half is not None and x.shape[-1:] == (2 * length,):
            x = x.sliced(-1, source.half * length, (source.half + 1) * length)
        inputs.append(x)
    shape = broadcast_shape([x.shape for x in inputs])
    return [x.broadcast_to(shape) for x in inputs]


class LoadedProgram:
    """A program on one queue."""

    def __init__(self, context: Context, program: Program) -> None:
        self._context = context
        self._instructions = upload(context, program.instructions)
        self._table: Operand | None = None
        dtype = program.sources[0].dtype
        if len(program.sources) == 1 and dtype.itemsize <= 2 and not program.uses_index:
            every_code = upload(context, np.arange(table_length(dtype), dtype=dtype.bits))
            self._table = new_operand(context, every_code.shape, program.result)
            self._interpret(self._table, [every_code])
            context.wait()

    def run(self, out: Operand, inputs: list[Operand]) -> None:
        if self._table is None:
            self._interpret(out, inputs)
        else:
            stem = f"lookup_{inputs[0].dtype.bits_tag}_{out.dtype.bits_tag}"
            run_rows(self._context, stem, out, inputs, self._table)

    def _interpret(self, out: Operand, inputs: list[Operand]) -> None:
        unused = [out.view(out.shape, (0,) * len(out.shape))] * (INPUTS - len(inputs))
        arguments = SPLAT_MASK, FIRST_INDEX, self._instructions
        stem = "fused_f16" if self._context.half_path == "native" else "fused_soft16"
        run_rows(self._context, stem, out, inputs + unused, *arguments, widest_bytes=4)
