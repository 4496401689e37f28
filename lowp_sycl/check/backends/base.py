"""The interface of a backend, and our own kernels behind it."""

from __future__ import annotations

import abc
import dataclasses

from lowp_sycl.check.cases.case import Case, Portable
from lowp_sycl.check.guards import Guarded
from lowp_sycl.check.request import Job, NotApplicable, Request
from lowp_sycl.check.results import OWN as OWN
from lowp_sycl.check.rounding import Tensor
from lowp_sycl.runtime.context import Context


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
