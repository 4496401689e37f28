"""Cases for plain sycl::half, with none of our code around it: is the hardware's fp16 sound?"""

from __future__ import annotations

from collections.abc import Iterator

from lowp_sycl._constants import ENUMS
from lowp_sycl.array.call import Call
from lowp_sycl.check import references, samples
from lowp_sycl.check.cases.case import Case, job_into
from lowp_sycl.check.guards import Guarded
from lowp_sycl.check.judge import Expectation, Verdict, judge
from lowp_sycl.check.request import Job, NotApplicable, Outputs
from lowp_sycl.check.rounding import Tensor, round_once, widen
from lowp_sycl.check.samples import Source
from lowp_sycl.dtypes.formats import FLOAT16, FLOAT32, DType
from lowp_sycl.ops.plan import Plan
from lowp_sycl.runtime.context import Context

_PROBES = ENUMS["HalfProbe"]
_COUNT = 4096
_SMALLEST_NORMAL = 2.0**-14


def _signed(dtype: DType, smallest: float, largest: float) -> Source:
    """Magnitudes that are spread evenly over the binades."""
    return lambda random: samples.stored(
        random.choice((-1, 1), _COUNT) * smallest * (largest / smallest) ** random.random(_COUNT),
        dtype,
    )


def _plan(plan: Plan, probe: str) -> None:
    out = plan.output("out", (_COUNT,), plan.input("out").dtype)
    a, b, which = plan.input("a"), plan.input("b"), _PROBES.index(probe)
    plan.launch("half_probe_gpu", _COUNT, out=out, a=a, b=b, count=_COUNT, which=which)


class RawHalf(Case):
    def __init__(self, probe: str, values: str) -> None:
        dtype = FLOAT32 if probe == "from_float" else FLOAT16
        # Sums, products and quotients of these stay normal.
        first = second = _signed(dtype, 2.0**-4, 2.0**6)
        if values == "subnormal":
            first = _signed(dtype, 2.0**-26, 2 * _SMALLEST_NORMAL)
            second = first if probe in ("add", "sub") else _signed(dtype, 0.25, 4)
        elif values == "special":
            self.within = (-150, 150)
            first = second = samples.seeded((_COUNT,), dtype, self.within)
        sources = [first] if probe.endswith("float") else [first, second]
        super().__init__("HALF", {"op": probe, "values": values}, sources)
        self.probe = probe
        # OpenCL allows a half division 1 ulp, and nothing else any error.
        self.is_reproducible = probe != "div"
        self.result = FLOAT32 if probe == "to_float" else FLOAT16

    def path(self, context: Context) -> str:
        if not context.caps.fp16:
            raise NotApplicable(f"{context.caps.name} has no fp16 aspect")
        if context.settings.fp16 == "emulated":
            raise NotApplicable("LOWP_SYCL_FP16=emulated turns hardware half off")
        return "native"

    def prepare(self, guarded: Guarded, inputs: list[Tensor]) -> Job:
        arrays, out = [guarded.put(x) for x in inputs], guarded.output((_COUNT,), self.result)
        named = {"a": arrays[0], "b": arrays[-1]}
        return job_into(
            guarded, out, lambda: Call(None, named, out).run(_plan, self.probe), *arrays
        )

    def judge(self, context: Context, inputs: list[Tensor], outputs: Outputs) -> Verdict:
        exact = widen(inputs[0]) if len(inputs) == 1 else references.exact(self.probe, *inputs)
        ulps = 0 if self.is_reproducible else 1
        wanted = Expectation(round_once(exact, self.result.numpy), exact, ulps)
        return judge(outputs["output"], wanted, inputs, self.ordinary(inputs))


def standard() -> Iterator[Case]:
    for probe in _PROBES:
        for values in ("normal", "subnormal", "special"):
            yield RawHalf(probe, values)
