"""What the flags of test, perf, support and report name: a baseline, a device and its rival."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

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
    if not any(case.name in baseline.cases for case in selected):
        raise LowpValueError(
            f"--baseline: {path} has none of these cases; pass the flags of that run"
        )
    return baseline


class Rival(NamedTuple):
    """What --against names."""

    reference: Context | Ggml | None = None
    description: str | None = None
    #: The flags that name it again.
    flags: Sequence[str] = ()


@contextlib.contextmanager
def contestants(arguments: argparse.Namespace) -> Iterator[tuple[Context, Rival]]:
    """The device under test and its rival. A device that failed its self-check runs here too."""
    queues, rival = [queue_for(arguments.device)], Rival()
    if (arguments.against or "").lower() == "ggml":
        ggml = Ggml(arguments.ggml_library)
        flags = ["--against", "ggml", "--ggml-library", str(ggml.path)]
        rival = Rival(ggml, f"ggml, {ggml.path.name}", flags)
    elif arguments.ggml_library:
        raise LowpValueError("--ggml-library is for --against ggml; pass both or neither")
    elif arguments.against is not None:
        queues.append(queue_for(arguments.against))
    with despite_faults(*queues):
        for other in map(context_of, queues[1:]):
            caps = other.caps
            description = f"{caps.name} ({caps.filter_string}), driver {caps.driver}"
            rival = Rival(other, description, ["--against", caps.filter_string])
        yield context_of(queues[0]), rival
