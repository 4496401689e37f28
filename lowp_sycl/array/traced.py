"""Traced: what a function sees in place of an array while lp.fuse traces it."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from lowp_sycl.array.kinds import storage_of
from lowp_sycl.errors import LowpTypeError
from lowp_sycl.ops import rules
from lowp_sycl.ops.graph import Graph, Source, Value


class Traced:
    def __init__(self, graph: Graph, value: Value) -> None:
        self.graph = graph
        self._value: Value | None = value
        #: Those that would share its memory if they were arrays, itself included.
        self._views = [self]

    @property
    def value(self) -> Value:
        if self._value is None:
            raise LowpTypeError(
                "a fused function cannot use a value after changing a bitcast of it in place, or "
                "the other way round; write y = y + 1 in place of y += 1"
            )
        return self._value

    @property
    def dtype(self) -> np.dtype[Any]:
        """Known while tracing, so the function may branch on it."""
        return self.value.dtype.numpy

    def derived(self, value: Value, is_view: bool = False) -> Any:
        """The result of a step on this value."""
        result = type(self)(self.graph, value)
        if is_view:
            result._views = self._views
            self._views.append(result)
        return result

    def assign(self, value: Value) -> None:
        """Change it in place, so that every name for it sees the new value."""
        for view in self._views:
            view._value = None
        self._value = value

    def graph_for(self, out: Any, device: Any) -> Graph:
        """The graph, for a call that adds a step to it."""
        if out is not None or device is not None:
            raise LowpTypeError("out= and device= belong on the fused call, not on a step in it")
        return self.graph

    def beside(self, x: Any, argument: str) -> Value | float:
        """`x` as an input of the same step as this value."""
        if isinstance(x, Traced) and x.graph is self.graph:
            return x.value
        if rules.is_scalar(x):
            return rules.number(x, argument)
        raise LowpTypeError(
            f"{argument} is a {type(x).__name__} from outside the fused function; pass an array "
            "as one of its arguments, and a number as a Python float"
        )

    def seed_from(self, seed: Any) -> Source:
        """`seed` is an argument of the fused function, or a device array from outside it."""
        if not isinstance(seed, Traced):
            self.graph.arguments.append(seed)
            return Source(len(self.graph.arguments) - 1, storage_of(seed, "seed").dtype)
        source = seed.value.codes.source
        if seed.graph is not self.graph or not source or source.dtype is not seed.value.dtype:
            raise LowpTypeError("seed was computed in the fused function; compute it outside")
        given = storage_of(self.graph.arguments[source.argument], "seed")
        rules.check_seed_array(given.dtype, given.shape)
        return source

    def _unknown(self, *_: Any, **__: Any) -> NoReturn:
        raise LowpTypeError(
            "a traced value has no contents or shape yet, so a fused function cannot branch on it, "
            "compare it, index it or hand it to NumPy; use only lowp_sycl's element-wise ops, such "
            "as step, relu and clip"
        )

    __bool__ = __float__ = __int__ = __index__ = __array__ = __len__ = __getitem__ = _unknown
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __setitem__ = _unknown
    shape = ndim = size = T = reshape = property(_unknown)
