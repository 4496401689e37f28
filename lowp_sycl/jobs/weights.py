"""What `quantize` and `compare` share: importance matrices, the walk through a model's weights, and
what is told of them."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from lowp_sycl._text import counted, listed
from lowp_sycl.errors import LowpValueError
from lowp_sycl.jobs.options import Importance
from lowp_sycl.jobs.progress import Report
from lowp_sycl.jobs.results import Output
from lowp_sycl.models.gguf.imatrix import Imatrix, read_imatrix
from lowp_sycl.models.mapped import Chunk, FileTensor, Model, Progress
from lowp_sycl.models.read_ahead import reading_ahead
from lowp_sycl.models.recipe import FileStep, Override, fallbacks
from lowp_sycl.models.rules.mixtures import kind_of


def imatrix_of(given: Importance, model: Model) -> Imatrix:
    include, exclude = given.include_weights, given.exclude_weights
    if include and exclude:
        raise LowpValueError("--include-weights and --exclude-weights do not go together; pass one")
    if given.imatrix is None:
        if include or exclude:
            raise LowpValueError("--include-weights and --exclude-weights need --imatrix FILE")
        return Imatrix()
    imatrix = read_imatrix(given.imatrix)
    if imatrix.entries.keys().isdisjoint(model.tensors):
        raise LowpValueError(
            f"{imatrix.path} is for tensors such as '{next(iter(imatrix.entries))}', and "
            f"{model.path} has none of them; give the GGUF that the matrix was made from"
        )
    return imatrix.selected(include, exclude)


def inputs_of(model: Model, imatrix: Imatrix) -> list[Path]:
    """The files that an output must not replace."""
    return [*model.files, *([Path(imatrix.path)] if imatrix.path else [])]


def some_names(tensors: Iterable[FileTensor]) -> str:
    return listed((tensor.name for tensor in tensors), 1)


def importance_notices(imatrix: Imatrix, matrices: list[FileTensor]) -> list[str]:
    """This checks every entry, so it comes before anything is written."""
    notices = []
    if zeros := imatrix.check(matrices):
        notices.append(
            f"importance that is all zero is taken as ones, as for an unused expert, in "
            f"{some_names(zeros)}"
        )
    measurable = (t for t in matrices if kind_of(t.name) not in ("token_embd", "output"))
    if imatrix.path and (without := [t for t in measurable if not imatrix.has(t)]):
        notices.append(f"no importance is used for {some_names(without)}")
    return notices


def unused_overrides(overrides: Iterable[Override], steps: Iterable[FileStep]) -> list[str]:
    used = {step.override for step in steps}
    return [f"{o.option} applies to no tensor" for o in overrides if o not in used]


def fallback_notes(steps: Iterable[FileStep]) -> list[str]:
    return [
        f"fallback: {wanted} -> {got} for {counted(len(tensors))} with rows of "
        f"{', '.join(map(str, sorted({t.row_size for t in tensors})))} ({some_names(tensors)})"
        for (wanted, got), tensors in fallbacks(steps).items()
    ]


@contextlib.contextmanager
def working_through(
    tensors: Collection[FileTensor], stage: str, report: Report
) -> Iterator[Progress]:
    """Reads the tensors ahead, and reports the progress."""
    total, done = sum(tensor.size for tensor in tensors), 0

    def advance(chunk: Chunk) -> None:
        nonlocal done
        read_on(chunk)
        done += chunk.size
        report(stage, done / total)

    with reading_ahead(tensors) as read_on:
        yield advance


def output_of(
    model: Model,
    path: Path,
    sizes: dict[Path, int],
    steps: Sequence[FileStep],
    notices: list[str],
    record: dict[str, Any] | None,
    rules: Iterable[str] = (),
) -> Output:
    """`sizes` has the files of weights."""
    weights = sum(step.tensor.size for step in steps)
    return Output(
        path=path,
        files=list(sizes),
        bytes=sum(sizes.values()),
        bits_per_weight=8 * sum(step.nbytes for step in steps) / weights,
        input=model.path,
        input_bytes=sum(file.stat().st_size for file in model.files),
        input_bits_per_weight=8 * sum(step.tensor.nbytes for step in steps) / weights,
        notices=notices,
        record=record,
        rules=list(rules),
        fallback_notes=fallback_notes(steps),
        steps=list(steps),
    )
