"""The interface of a backend, and our own kernels behind it."""

from __future__ import annotations

import abc
import contextlib
import dataclasses

from lowp_sycl.check.cases.case import Case, Portable
from lowp_sycl.check.guards import Guarded
from lowp_sycl.check.request import Job, NotApplicable, Request
from lowp_sycl.check.results import OWN as OWN
from lowp_sycl.check.rounding import Tensor
from lowp_sycl.products import table
from lowp_sycl.runtime.context import Context, overridden


class Backend(abc.ABC):
    name: str
    #: Our device. For another library, it only quantizes the weights that a case needs.
    context: Context

    @abc.abstractmethod
    def adapted(self, case: Case) -> Case:
        """The case with this backend's tolerances."""

    @abc.abstractmethod
    def path(self, case: Case) -> str | None:
        """As Case.path. None if the backend does not say, so that only a try can tell."""

    @abc.abstractmethod
    def prepare(self, case: Case, inputs: list[Tensor]) -> Job:
        """This or the job's call raises NotApplicable for what the backend lacks."""

    def wait(self) -> None:
        self.context.wait()

    def in_use(self, is_judged: bool) -> contextlib.AbstractContextManager[None]:
        """It is entered while a case is judged or timed."""
        return contextlib.nullcontext()


class Own(Backend):
    def __init__(self, context: Context) -> None:
        self.name, self.context = OWN, context

    def adapted(self, case: Case) -> Case:
        return case

    def path(self, case: Case) -> str:
        return case.path(self.context)

    def prepare(self, case: Case, inputs: list[Tensor]) -> Job:
        guarded = Guarded(self.context)
        return dataclasses.replace(case.prepare(guarded, inputs), broken_guard=guarded.broken_guard)


class OneVariant(Own):
    """Our kernels, with one variant of the products or of attention in place of our choice."""

    def __init__(self, context: Context, variant: str) -> None:
        self.name, self.context, self.variant = f"{OWN}:{variant}", context, variant

    @staticmethod
    def all_on(context: Context) -> list[OneVariant]:
        names = {name for function in table.VARIANTS for name in table.names(context, function)}
        return [OneVariant(context, name) for name in sorted(names)]

    def in_use(self, is_judged: bool) -> contextlib.AbstractContextManager[None]:
        return overridden(variant=self.variant, is_on_trial=is_judged)

    def path(self, case: Case) -> str:
        if self.variant not in table.names(self.context, getattr(case, "function", "")):
            raise NotApplicable(f"{case.op} has no variant {self.variant}")
        return super().path(case)


class Foreign(Backend):
    """Another library."""

    #: The error that its user allows, in place of the default.
    max_ulp: float | None = None

    def adapted(self, case: Case) -> Case:
        if not isinstance(case, Portable):
            raise NotApplicable(f"{case.op} tests a part of lowp_sycl itself")
        return case.foreign(self.max_ulp)

    def path(self, case: Case) -> None:
        assert isinstance(case, Portable)
        if not self.may_have(case.function):
            raise NotApplicable(f"{self.name} has no {case.function}")

    def prepare(self, case: Case, inputs: list[Tensor]) -> Job:
        assert isinstance(case, Portable)
        return self.job(case.request(self.context, inputs))

    def may_have(self, function: str) -> bool:
        """False spares making the inputs."""
        return True

    @abc.abstractmethod
    def job(self, request: Request) -> Job: ...
