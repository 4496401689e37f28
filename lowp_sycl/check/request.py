"""What a case asks of a backend, and what it gets back."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lowp_sycl.check.rounding import Tensor
from lowp_sycl.dtypes.formats import DType
from lowp_sycl.ops.operand import Shape
from lowp_sycl.quant.format import Layout

Outputs = dict[str, Tensor]


class NotApplicable(Exception):
    """The case cannot be run or judged here. The message is the reason."""


class Packed(NamedTuple):
    """A Quantized on the host."""

    layout: Layout
    arrays: Outputs

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.arrays.values())


class Blank(NamedTuple):
    """An array that a call is to give."""

    shape: Shape
    dtype: DType


@dataclass(frozen=True)
class Request:
    """A call of one of lp's functions. Its arrays are NumPy's, or Packed."""

    function: str
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any]
    #: The array "output", the arrays of a tuple, or those of a Quantized with the layout `layout`.
    results: Mapping[str, Blank]
    layout: Layout | None = None
    #: Whether the result may replace the first argument.
    in_place: bool = False
    #: The arrays of quantized arguments, which the judge gets among the outputs.
    stored: Outputs = field(default_factory=dict)
    #: The work of one call, where that is not the size of the result and the bytes of all arrays.
    elements: int | None = None
    nbytes: int | None = None

    def job(self, call: Callable[[], object], read: Callable[[], Outputs]) -> Job:
        given = (*self.arguments, *self.keywords.values())
        sizes = [math.prod(blank.shape) for blank in self.results.values()]
        nbytes = sum(x.nbytes for x in given if isinstance(x, np.ndarray | Packed))
        nbytes += sum(
            n * b.dtype.itemsize for n, b in zip(sizes, self.results.values(), strict=True)
        )
        return Job(
            call,
            lambda: {**self.stored, **read()},
            self.nbytes or nbytes,
            self.elements or sizes[0],
        )


@dataclass(frozen=True)
class Job:
    """A case that is ready to run."""

    #: Submits the work, without waiting.
    call: Callable[[], object]
    read: Callable[[], Outputs]
    #: What one call reads and writes.
    nbytes: int
    elements: int
    #: Tells what was written outside the outputs; empty if nothing was.
    broken_guard: Callable[[], str] = str
