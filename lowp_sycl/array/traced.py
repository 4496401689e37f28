"""Traced: what a function sees in place of an array while lp.fuse traces it."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from lowp_sycl.array.array import Operators
from lowp_sycl.errors import LowpTypeError
from lowp_sycl.ops import rules
from lowp_sycl.ops.graph import Graph, Value


class Traced(Operators):
    def __init__(self, graph: Graph, value: Value) -> None:
        self.graph = graph
        self.value = value

    @property
    def dtype(self) -> np.dtype[Any]:
        """Known while tracing, so the function may branch on it."""
        return self.value.dtype.numpy

    def step(self, out: Any, device: Any) -> Graph:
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

    def _unknown(self, *_: Any, **__: Any) -> NoReturn:
        raise LowpTypeError(
            "a traced value has no contents or shape yet, so a fused function cannot branch on it, "
            "compare it, index it or hand it to NumPy; use only lowp_sycl's element-wise ops, such "
            "as step, relu and clip"
        )

    __bool__ = __float__ = __int__ = __index__ = __array__ = __len__ = __getitem__ = _unknown
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _unknown
    shape = ndim = size = T = reshape = property(_unknown)
