"""lp.fuse."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from lowp_sycl import _torch
from lowp_sycl.array.call import Call
from lowp_sycl.array.kinds import AnyArray, ArrayLike, OfKind
from lowp_sycl.array.operators import Operators
from lowp_sycl.array.traced import Traced
from lowp_sycl.errors import LowpTypeError
from lowp_sycl.ops import rules
from lowp_sycl.ops.fusion import plan_fused
from lowp_sycl.ops.graph import Graph
from lowp_sycl.ops.program import INPUTS, Program, compile_program
from lowp_sycl.runtime.devices import DeviceLike


class StandIn(Traced, Operators):
    """A traced value with an array's operators."""

    def __pos__(self) -> Any:
        return self.derived(self.value)

    def _update(self, function: Callable[..., Any], other: Any) -> Any:
        self.assign(function(self, other).value)
        return self


def _is_constant(x: Any) -> bool:
    is_dtype = isinstance(x, (str, type, np.dtype)) or _torch.dtype_name(x) is not None
    return x is None or is_dtype or rules.is_scalar(x)


def _called(fn: Callable[..., Any], arguments: dict[int | str, Any]) -> Any:
    keywords = {key: x for key, x in arguments.items() if isinstance(key, str)}
    return fn(*(x for key, x in arguments.items() if key not in keywords), **keywords)


def _trace(fn: Callable[..., Any], graph: Graph, arguments: dict[int | str, Any]) -> Program:
    result = _called(fn, arguments)
    if not isinstance(result, Traced) or result.graph is not graph:
        raise LowpTypeError(
            "a fused function must return one value that it computed from its arguments, not a "
            f"{type(result).__name__}"
        )
    return compile_program(graph, result.value)


def fuse(fn: Callable[..., Any]) -> Callable[..., ArrayLike]:
    """`fn` as one pass over memory. It takes one to four arrays, and `out=` and `device=`.

    `fn` is made of lowp_sycl's element-wise ops and operators, fewer than 32 in all. Each call runs
    it on stand-ins, so it sees the numbers that it reads as they are then. Values stay in float32
    between steps, and are rounded to their logical type only at the end, and before a cast or a
    bitcast.
    """
    if not callable(fn):
        raise LowpTypeError(f"fn must be a function, not {type(fn).__name__}")

    @functools.wraps(fn)
    @_torch.uncompiled
    def fused(
        *positional: Any, out: AnyArray | None = None, device: DeviceLike = None, **keywords: Any
    ) -> OfKind:
        given: dict[int | str, Any] = dict([*enumerate(positional), *keywords.items()])
        for x in given.values():
            if isinstance(x, Traced):
                x.graph_for(out, device)
                # Copies, since a fused function never changes its arguments.
                copies = {k: +x for k, x in given.items() if isinstance(x, StandIn)}
                return _called(fn, given | copies)
        names = {key: f"argument {key}" for key, x in given.items() if not _is_constant(x)}
        if not 1 <= len(names) <= INPUTS:
            raise LowpTypeError(f"a fused function takes 1 to {INPUTS} arrays, not {len(names)}")
        call = Call(device, {name: given[key] for key, name in names.items()}, out)
        graph = Graph([given[key] for key in names])
        for number, (key, name) in enumerate(names.items()):
            given[key] = StandIn(graph, graph.argument(number, call.storage(name).dtype))
        program, operands = _trace(fn, graph, given), [*names.values()]
        for seed in graph.arguments[len(names) :]:
            operands.append(f"seed {len(operands) - len(names)}")
            call.add(operands[-1], seed)
        return call.run(plan_fused, program, tuple(operands))["out"]

    return fused
