"""Running one case in each mode. Whatever a case does, the run goes on."""

from __future__ import annotations

import os
import re
import shlex
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

from lowp_sycl._extras import MissingExtraError
from lowp_sycl.check import timing
from lowp_sycl.check.backends.base import Backend, OneVariant, Own
from lowp_sycl.check.backends.functions import WrongResult
from lowp_sycl.check.backends.ggml import GgmlBackend
from lowp_sycl.check.baseline import Baseline
from lowp_sycl.check.cases.case import Case, Portable
from lowp_sycl.check.judge import Verdict, digest, judge_parts
from lowp_sycl.check.request import NotApplicable, Outputs
from lowp_sycl.check.results import FAIL, UNSUPPORTED, Result
from lowp_sycl.check.rounding import Tensor
from lowp_sycl.errors import LowpMemoryError
from lowp_sycl.products.table import VariantError
from lowp_sycl.runtime.context import Context
from lowp_sycl.runtime.self_check import FAILED

#: What changes the devices that are found, or the kernels that run on them.
_VARIABLES = ("LOWP_SYCL_", "ONEAPI_DEVICE_SELECTOR", "ZE_AFFINITY_MASK")


def command_line(words: Sequence[str], is_public: bool = False) -> str:
    """lowp-sycl with these arguments, after the variables that are set and bear on it. One that
    `is_public` names no folder of the user's."""

    def shown(word: str) -> str:
        return shlex.quote(re.sub(r"^(--[\w-]+=)?.*/(?=.)", r"\1", word) if is_public else word)

    variables = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
    settings = [f"{name}={shown(value)}" for name, value in variables]
    return " ".join([*settings, "lowp-sycl", *map(shown, words)])


def _execute(backend: Backend, case: Case, inputs: list[Tensor]) -> tuple[Outputs, str]:
    """The outputs, and what was written outside them."""
    job = backend.prepare(case, inputs)
    job.call()
    return job.read(), job.broken_guard()


@dataclass(frozen=True)
class Runner:
    #: "test", "perf" or "support".
    mode: str
    backend: Backend
    seed: int = 0
    _: KW_ONLY
    against: Own | GgmlBackend | None = None
    require_native: bool = False
    baseline: Baseline | None = None
    #: The arguments that a command needs to repeat a case, beyond the mode, device and seed.
    arguments: Sequence[str] = ()
    #: Whether the results go into a page that is made to be passed on.
    is_public: bool = False
    #: For "perf" with errors beside the times: by name, a smaller case of the same kind to judge.
    twins: Mapping[str, Case] | None = None

    @property
    def context(self) -> Context:
        return self.backend.context

    def run(self, case: Case) -> Result:
        result = Result(case.name, case.op, backend=self.backend.name)
        try:
            is_own = isinstance(self.backend, Own)
            if is_own and self.mode == "support" and self.context.self_check.status == FAILED:
                raise NotApplicable("the device failed its self-check")
            case = self.backend.adapted(case)
            result.path = self.backend.path(case)
            if self.require_native and is_own and result.path != "native":
                result.status, result.reason = FAIL, "it is emulated, and --require native is set"
            elif self.mode == "test":
                with self.backend.in_use(is_judged=True):
                    self._test(case, result)
            elif self.mode == "perf":
                with self.backend.in_use(is_judged=False):
                    self._time(case, result)
            elif result.path is None:
                _execute(self.backend, case, case.inputs(self.seed))
        except (NotApplicable, VariantError, MissingExtraError, LowpMemoryError) as error:
            refused = self.require_native and is_own and result.path is None
            result.status, result.reason = FAIL if refused else UNSUPPORTED, str(error)
        except WrongResult as error:
            result.status, result.reason = FAIL, str(error)
        except Exception as error:
            result.status = FAIL
            result.reason = "".join(traceback.format_exception_only(error)).strip()
        if result.status == FAIL:
            result.command = self._command(case)
        if self.baseline:
            result.regression = self.baseline.regression(result)
        return result

    def _verdict(self, case: Case, inputs: list[Tensor], outputs: Outputs) -> Verdict:
        other = self.against
        if isinstance(other, GgmlBackend):
            if not isinstance(case, Portable):
                raise NotApplicable(f"ggml has no such {case.op}")
            job = other.job(case.ggml_request(self.context, inputs))
            job.call()
            return case.beside_ggml(inputs, outputs, job.read())
        if other is None or not (other.path(case) and case.is_reproducible):
            return case.judge(self.context, inputs, outputs)
        reference = other.context.caps.filter_string
        theirs, broken_guard = _execute(other, case, inputs)
        if broken_guard:
            return Verdict(f"on {reference}, {broken_guard}", reference=reference)
        return judge_parts(outputs, theirs, case.operands(inputs), reference)

    def _test(self, case: Case, result: Result) -> None:
        inputs = case.inputs(self.seed)
        outputs, broken_guard = _execute(self.backend, case, inputs)
        verdict = self._verdict(case, inputs, outputs)
        result.input_hash = digest(inputs)
        result.hash = digest(outputs[name] for name in sorted(outputs))
        result.max_ulp, result.nmse = verdict.max_ulp, verdict.nmse
        result.reference, result.note = verdict.reference, verdict.note or None
        result.misrounded, result.worst, result.curve = (
            verdict.misrounded,
            verdict.worst,
            verdict.curve,
        )
        if broken_guard or verdict.problem:
            result.status = FAIL
            result.reason = "; ".join(filter(None, (broken_guard, verdict.problem)))

    def _time(self, case: Case, result: Result) -> None:
        if self.twins is not None:
            # Only `test` fails a case for its error.
            self._test(
                self.backend.adapted(self.twins.get(case.name, case)), twin := Result("", "")
            )
            result.max_ulp, result.nmse, result.note = twin.max_ulp, twin.nmse, twin.reason
        job = self.backend.prepare(case, case.inputs(self.seed))
        result.elements, result.bytes = job.elements, job.nbytes
        # A slowdown counts only if a second measurement shows it too.
        for _ in range(2):
            result.seconds, result.best_seconds, result.runs = timing.measure(
                self.backend.wait, job.call
            )
            if not (self.baseline and self.baseline.is_slower(result)):
                break

    def _command(self, case: Case) -> str:
        words = [self.mode, "-b", self.context.caps.filter_string, "-o", case.name]
        return command_line([*words, "--seed", str(self.seed), *self.arguments], self.is_public)


def run_all(runners: Sequence[Runner], cases: Iterable[Case]) -> Iterator[Result]:
    """Each case with each runner. A variant is left out of the cases to which it does not apply."""
    for case in cases:
        for runner in runners:
            result = runner.run(case)
            if result.status != UNSUPPORTED or not isinstance(runner.backend, OneVariant):
                yield result
