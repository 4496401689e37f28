"""What the flags of test, perf, support and report name: a baseline, a device and its rival."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lowp_sycl.check import backends, cases
from lowp_sycl.check.backends.base import Backend, OneVariant, Own
from lowp_sycl.check.backends.ggml import GgmlBackend
from lowp_sycl.check.baseline import Baseline
from lowp_sycl.check.cases.case import Case
from lowp_sycl.check.libggml import Ggml
from lowp_sycl.errors import LowpValueError
from lowp_sycl.runtime.context import Context, context_of, despite_faults
from lowp_sycl.runtime.devices import queue_for


def read_baseline(
    path: Path, modes: Sequence[str], slowdown: float, selected: Sequence[Case]
) -> Baseline:
    baseline = Baseline(path, modes, slowdown)
    if not {case.name for case in selected} & {old.name for old in baseline.cases.values()}:
        raise LowpValueError(
            f"--baseline: {path} has none of these cases; pass the flags of that run"
        )
    return baseline


class Rival(NamedTuple):
    """What --against names."""

    reference: Own | GgmlBackend | None = None
    description: str | None = None
    #: The flags that name it again.
    flags: Sequence[str] = ()


class Contestants(NamedTuple):
    context: Context
    #: Each backend, with the flags that name it again.
    backends: dict[Backend, list[str]]
    rival: Rival

    @property
    def heading(self) -> dict[str, Any]:
        return {"against": self.rival.description, "backends": [b.name for b in self.backends]}

    def twins(self, elements: int) -> dict[str, Case] | None:
        """Times are shown with errors wherever another library takes part."""
        return None if all(isinstance(b, Own) for b in self.backends) else cases.twins(elements)


@contextlib.contextmanager
def contestants(arguments: argparse.Namespace, variants: bool = False) -> Iterator[Contestants]:
    """A device that failed its self-check runs here too. `variants` adds each of ours."""
    names, against = list(dict.fromkeys(arguments.backend)), arguments.against
    is_ggml, library = (against or "").lower() == "ggml", arguments.ggml_library
    if against and names:
        raise LowpValueError("--against is for our own kernels; repeat --backend to compare others")
    if library and not (is_ggml or any(name.startswith("ggml") for name in names)):
        raise LowpValueError("--ggml-library is for --against ggml and --backend ggml:NAME")
    queues = [
        queue_for(arguments.device),
        *([queue_for(against)] if against and not is_ggml else []),
    ]
    with despite_faults(*queues):
        context, rival = context_of(queues[0]), Rival()
        found: dict[Backend, list[str]] = {}
        if is_ggml:
            ggml = Ggml(library)
            flags = ["--against", "ggml", "--ggml-library", str(ggml.path)]
            rival = Rival(GgmlBackend(ggml, context), f"ggml, {ggml.path.name}", flags)
        for other in map(context_of, queues[1:]):
            caps = other.caps
            description = f"{caps.name} ({caps.filter_string}), driver {caps.driver}"
            rival = Rival(Own(other), description, ["--against", caps.filter_string])
        for name in names:
            backend = backends.named(name, context, library)
            if any(backend.name == other.name for other in found):
                raise LowpValueError(f"--backend: two are called {backend.name}; rename one")
            found[backend] = [f"--backend={name}"]
            if isinstance(backend, GgmlBackend):
                found[backend].append(f"--ggml-library={backend.ggml.path}")
        found = found or {Own(context): list(rival.flags)}
        for each in OneVariant.all_on(context) if variants else ():
            if each.name not in names:
                found[each] = [f"--backend={each.name}"]
        yield Contestants(context, found, rival)
