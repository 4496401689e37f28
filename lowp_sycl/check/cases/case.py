"""What a case is, and how it is named."""

from __future__ import annotations

import abc
import copy
import dataclasses
import re
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lowp_sycl._support import supports
from lowp_sycl.array.array import Array
from lowp_sycl.check.guards import Guarded
from lowp_sycl.check.judge import Expectation, Verdict, describe, nmse, same
from lowp_sycl.check.request import Job, NotApplicable, Outputs, Request
from lowp_sycl.check.rounding import Tensor, widen
from lowp_sycl.check.samples import Range, Source
from lowp_sycl.dtypes.formats import DType
from lowp_sycl.ops.operand import Shape
from lowp_sycl.runtime.context import Context

Variables = dict[str, Any]


def shape_of(ne: Sequence[int]) -> Shape:
    """ggml lists the fastest axis first, and NumPy lists it last."""
    return tuple(reversed(ne))


def _spelled(value: Any) -> str:
    """As test-backend-ops prints it."""
    if isinstance(value, DType):
        return re.sub(r"^(b?f)loat|^([iu])i?nt", r"\1\2", value.name)
    if isinstance(value, tuple):
        return f"[{','.join(map(_spelled, value))}]"
    if isinstance(value, float):
        return f"{value:f}"
    return str(int(value) if isinstance(value, bool) else value)


def job_into(guarded: Guarded, out: Array, call: Callable[[], object], *read: Any) -> Job:
    """The job of a call that fills `out` from the arrays `read`."""
    nbytes = sum(x.nbytes for x in (out, *read))
    return Job(call, lambda: {"output": guarded.read(out)}, nbytes, out.size)


class Case(abc.ABC):
    """One call on given inputs. Its name is also its filter, and seeds its inputs."""

    #: The range of inputs in ggml's own test, if the case draws from it.
    within: Range | None = None
    #: Whether every sound device gives the same bits.
    is_reproducible = True

    def __init__(self, op: str, variables: Variables, sources: Sequence[Source]) -> None:
        """A variable whose value is None is printed as a bare word."""
        self.op = op
        self.variables = ",".join(
            name if value is None else f"{name}={_spelled(value)}"
            for name, value in variables.items()
        )
        self.name = f"{op}({self.variables})"
        self._sources = sources

    def inputs(self, seed: int) -> list[Tensor]:
        random = np.random.Generator(np.random.PCG64([seed, zlib.crc32(self.name.encode())]))
        return [source(random) for source in self._sources]

    @abc.abstractmethod
    def path(self, context: Context) -> str:
        """Either "native" or "emulated". Raises NotApplicable if the device does not run this."""

    @abc.abstractmethod
    def prepare(self, guarded: Guarded, inputs: list[Tensor]) -> Job: ...

    @abc.abstractmethod
    def judge(self, context: Context, inputs: list[Tensor], outputs: Outputs) -> Verdict:
        """Compare with the runner's own reference."""

    def operands(self, inputs: list[Tensor]) -> list[Tensor]:
        """The inputs that line up with the output, element by element."""
        return inputs

    def ordinary(self, operands: list[Tensor]) -> Any:
        """Where all operands are in the range of ggml's test; everywhere if there is none."""
        inside: Any = np.True_
        for x in operands if self.within else ():
            assert self.within
            inside = inside & (widen(x) >= self.within[0]) & (widen(x) <= self.within[1])
        return inside


class Portable(Case):
    """A case that is one call of a function, which any backend may have."""

    #: Its name in lp.
    function: str
    #: Whether the function is another library's, and the error in ulps that its user allows.
    is_foreign = False
    max_ulp: float | None = None
    #: The bound of ggml's own test.
    ggml_max_nmse = 1e-7

    @abc.abstractmethod
    def request(self, context: Context, inputs: list[Tensor]) -> Request:
        """`context` quantizes the weights, if there are any."""

    def prepare(self, guarded: Guarded, inputs: list[Tensor]) -> Job:
        return guarded.job(self.request(guarded.context, inputs))

    def foreign(self, max_ulp: float | None = None) -> Portable:
        """The same case, as it is judged for another library."""
        case = copy.copy(self)
        case.is_foreign, case.max_ulp = True, max_ulp
        return case

    def allowing(self, wanted: Expectation, ulps: float = 0) -> Expectation:
        """For another library: at least `ulps`, unless its user says otherwise. Where any error is
        allowed, so is the other zero."""
        if not self.is_foreign:
            return wanted
        ulps = max(wanted.ulps, ulps) if self.max_ulp is None else self.max_ulp
        return dataclasses.replace(wanted, ulps=ulps, zeros_differ=False)

    def ggml_request(self, context: Context, inputs: list[Tensor]) -> Request:
        """What ggml is asked, to compare its result with ours."""
        return self.request(context, inputs)

    def beside_ggml(
        self, inputs: list[Tensor], our_outputs: Outputs, their_outputs: Outputs
    ) -> Verdict:
        """ggml's own criterion on its own range. On other inputs ggml promises nothing (it drops
        NaN in places), so differences there are only noted."""
        ours, theirs, operands = (
            our_outputs["output"],
            their_outputs["output"],
            self.operands(inputs),
        )
        max_nmse = self.ggml_max_nmse
        judged = np.broadcast_to(self.ordinary(operands) & bool(self.within), ours.shape)
        a, b, differs = widen(ours), widen(theirs), ~same(ours, theirs)
        with np.errstate(all="ignore"):
            gaps = np.where(differs, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf), -1)

        def worst(among: Any) -> str:
            return describe(int(np.argmax(np.where(among, gaps, -1))), ours, theirs, operands)

        error = nmse(ours, theirs, judged if self.within else True)
        problem = note = ""
        if np.isinf(gaps[judged]).any():
            problem = f"NaN or infinity on one side only {worst(judged)}"
        elif self.within and (differs[judged].any() if error is None else error > max_nmse):
            problem = f"the NMSE is over ggml's {max_nmse:g}; the worst is {worst(judged)}"
        if others := np.count_nonzero(differs & ~judged):
            note = f"{others} differ from ggml on inputs outside its test; worst {worst(~judged)}"
        return Verdict(problem, None, error, "ggml", note)


def path_of(context: Context, function: str, dtype: DType, **more: Any) -> str:
    """The answer of lp.supports, as Case.path gives it."""
    support = supports(function, dtype, device=context.queue, **more)
    if support.path is None:
        raise NotApplicable(support.reason)
    return str(support.path)
