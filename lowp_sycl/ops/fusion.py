"""The planner of a fused program: it runs in the interpreter, or through a table filled by it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lowp_sycl.ops import rules
from lowp_sycl.ops.cast import INT64, cast
from lowp_sycl.ops.elementwise import table_length
from lowp_sycl.ops.operand import Operand, new_operand, upload
from lowp_sycl.ops.plan import Plan, run
from lowp_sycl.ops.program import INPUTS, Program
from lowp_sycl.ops.rows import FIRST_INDEX, GPU_WIDE_LANES, SplatMask
from lowp_sycl.ops.staging import copy, run_rows
from lowp_sycl.runtime.context import Context


def _inputs(program: Program, arguments: Sequence[Operand]) -> list[Operand]:
    """The operand for each of the program's sources, all of one shape."""
    for together in program.halved:
        rules.halves_length(rules.broadcast_shape([arguments[k].shape for k in sorted(together)]))
    inputs = []
    for source in program.sources:
        x = arguments[source.argument]
        # An argument that is broadcast along the last axis serves both halves whole.
        if source.half is not None and x.shape[-1:] not in ((), (1,)):
            length = x.shape[-1] // 2
            x = x.sliced(-1, source.half * length, (source.half + 1) * length)
        inputs.append(x)
    shape = rules.broadcast_shape([x.shape for x in inputs])
    return [x.broadcast_to(shape) for x in inputs]


def _interpret(plan: Plan, out: Operand, inputs: list[Operand], instructions: Operand) -> None:
    unused = [out.view(out.shape, (0,) * len(out.shape))] * (INPUTS - len(inputs))
    stem = "fused_f16" if plan.context.half_path == "native" else "fused_soft16"
    named = dict(zip("abcd", inputs + unused, strict=True))
    arguments = {"splats": SplatMask(), "first_index": FIRST_INDEX, "program": instructions}
    run_rows(plan, stem, out, named, GPU_WIDE_LANES, **arguments)


def _plan_table(plan: Plan) -> None:
    _interpret(plan, plan.input("table"), [plan.input("codes")], plan.input("instructions"))


def _is_tabled(program: Program) -> bool:
    (first, *others) = program.sources
    return not others and first.dtype.itemsize <= 2 and not program.uses_index


def _loaded(context: Context, program: Program) -> Operand:
    """The program's table if it has one, and else its instructions, in device memory."""
    loaded = program.loaded.get(context.shared)
    if loaded is None:
        loaded = upload(context, np.frombuffer(program.instructions, np.uint32))
        if _is_tabled(program):
            dtype = program.sources[0].dtype
            codes = upload(context, np.arange(table_length(dtype), dtype=dtype.bits))
            instructions, loaded = loaded, new_operand(context, codes.shape, program.result)
            run(context, _plan_table, table=loaded, codes=codes, instructions=instructions)
            context.wait()
        program.loaded[context.shared] = loaded
    return loaded


def _with_seeds(plan: Plan, program: Program, loaded: Operand, names: Sequence[str]) -> Operand:
    """A copy of the instructions, into which each run writes the seeds that its arrays hold."""
    instructions = plan.temporary(loaded.shape, loaded.dtype)
    copy(plan, instructions, loaded)
    for offset, argument in program.seeds:
        seed = plan.input(names[argument]).at(0)
        field = Operand(instructions.memory, offset, (), (), INT64)
        cast(plan, field, seed.viewed_as(INT64) if seed.dtype.itemsize == 8 else seed)
    return instructions


def plan_fused(plan: Plan, program: Program, names: tuple[str, ...]) -> None:
    """`names` are those of the program's arguments."""
    for dtype in program.dtypes:
        plan.context.element(dtype)
    inputs = _inputs(program, [plan.input(name) for name in names])
    out = plan.output("out", inputs[0].shape, program.result, in_place=names)
    loaded = _loaded(plan.context, program)
    if program.seeds:
        loaded = _with_seeds(plan, program, loaded, names)
    if _is_tabled(program):
        stem = f"lookup_{inputs[0].dtype.bits_tag}_{out.dtype.bits_tag}"
        run_rows(plan, stem, out, {"x": inputs[0]}, table=loaded)
    else:
        _interpret(plan, out, inputs, loaded)
