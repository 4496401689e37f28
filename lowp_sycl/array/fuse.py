"""lp.fuse."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from lowp_sycl.array.site import ArrayLike, Site
from lowp_sycl.array.traced import Traced
from lowp_sycl.dtypes.formats import DType
from lowp_sycl.errors import LowpTypeError
from lowp_sycl.ops import rules
from lowp_sycl.ops.fusion import LoadedProgram, select_inputs
from lowp_sycl.ops.graph import Graph
from lowp_sycl.ops.program import INPUTS, Program, compile_program
from lowp_sycl.runtime import process
from lowp_sycl.runtime.context import Context
from lowp_sycl.runtime.devices import DeviceLike


def _trace(fn: Callable[..., Any], dtypes: tuple[DType, ...]) -> tuple[Program, set[DType]]:
    graph = Graph()
    result = fn(*(Traced(graph, graph.argument(k, dtype)) for k, dtype in enumerate(dtypes)))
    if not isinstance(result, Traced) or result.graph is not graph:
        raise LowpTypeError(
            "a fused function must return one value that it computed from its arguments, not a "
            f"{type(result).__name__}"
        )
    return compile_program(result.value), graph.dtypes


def fuse(fn: Callable[..., Any]) -> Callable[..., ArrayLike]:
    """`fn` as one pass over memory. It takes one to four arrays, and `out=` and `device=`.

    `fn` is made of lowp_sycl's element-wise ops and operators, fewer than 32 in all. It is called
    once for each tuple of dtypes, with stand-ins, so the numbers that it reads are fixed then.
    Values stay in float32 between steps, and are rounded to their logical type only at the end,
    and before a cast or a bitcast.
    """
    if not callable(fn):
        raise LowpTypeError(f"fn must be a function, not {type(fn).__name__}")
    traces: dict[tuple[DType, ...], tuple[Program, set[DType]]] = {}
    loaded: dict[tuple[Context, Program], LoadedProgram] = {}

    @functools.wraps(fn)
    def fused(*arrays: ArrayLike, out: ArrayLike = None, device: DeviceLike = None) -> ArrayLike:
        for x in arrays:
            if isinstance(x, Traced):
                x.step(out, device)
                return fn(*arrays)
        if not 1 <= len(arrays) <= INPUTS:
            raise LowpTypeError(f"a fused function takes 1 to {INPUTS} arrays, not {len(arrays)}")
        named = {f"argument {k}": x for k, x in enumerate(arrays)}
        for name, x in named.items():
            if rules.is_scalar(x):
                raise LowpTypeError(
                    f"{name} is a plain number; write it inside the function, or pass a 0-d array"
                )
        site = Site(device, **named, out=out)
        context, operands = site.context, [site.read(name) for name in named]
        dtypes = tuple(x.dtype for x in operands)
        with process.first_use:
            if dtypes not in traces:
                traces[dtypes] = _trace(fn, dtypes)
            program, computed = traces[dtypes]
            if (context, program) not in loaded:
                for dtype in computed:
                    context.element(dtype)
                loaded[context, program] = LoadedProgram(context, program)
        inputs = select_inputs(program, operands)
        target, result = site.output(inputs[0].shape, program.result, "out")
        loaded[context, program].run(target, inputs)
        site.finish()
        return result

    return fused
