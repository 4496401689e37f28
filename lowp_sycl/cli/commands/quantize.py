"""lowp-sycl quantize."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from lowp_sycl.cli import long_job, quantize_folder, quantize_options
from lowp_sycl.cli.flags import output_path
from lowp_sycl.cli.long_job import notice
from lowp_sycl.cli.steps import print_steps, print_summary
from lowp_sycl.errors import LowpValueError
from lowp_sycl.models.gguf import budget, mixtures
from lowp_sycl.models.gguf.convert import OutputFile, check_sources, output_fields, split_like
from lowp_sycl.models.gguf.file import GgufModel, open_gguf
from lowp_sycl.models.gguf.mixtures import Mixture
from lowp_sycl.models.output import check_output, whole_file
from lowp_sycl.models.plan import Override, Step, TypePlanner
from lowp_sycl.runtime.devices import queue_for


def _budget(arguments: argparse.Namespace, files: list[OutputFile]) -> budget.Budget:
    """`files` may have any types, since those do not change the size of a header."""
    if arguments.bits is not None:
        weights = sum(step.tensor.size for file in files for step in file.steps)
        return budget.Budget(int(quantize_options.bits(arguments.bits) * weights / 8))
    headers = sum(file.header_bytes for file in files)
    alignment = max(file.alignment for file in files)
    return budget.Budget(quantize_options.size(arguments.size) - headers, alignment, headers)


def _option_notices(planner: TypePlanner, steps: list[Step]) -> Iterator[str]:
    used = {step.override for step in steps}
    for override in planner.overrides:
        if override not in used:
            yield f"{override.option} applies to no tensor"


def _write(arguments: argparse.Namespace, planner: TypePlanner, files: list[OutputFile]) -> None:
    """No part takes its name until all are written."""
    with long_job.stoppable(), contextlib.ExitStack() as stack:
        progress = stack.enter_context(long_job.working_through(planner.tensors))
        queue, inputs = queue_for(arguments.device), _inputs(arguments, planner)
        for file in files:
            opened = stack.enter_context(whole_file(file.path, inputs, arguments.force))
            file.write(opened, planner.imatrix, queue, progress)


def _inputs(arguments: argparse.Namespace, planner: TypePlanner) -> list[Path]:
    return long_job.inputs_of(planner) + [r for r in arguments.rules if isinstance(r, Path)]


def _planner(
    arguments: argparse.Namespace, model: GgufModel, rules: list[Override]
) -> tuple[TypePlanner, list[str]]:
    """With its notices. They wait for the end, so that a run which fails prints only its error."""
    imatrix, notices = long_job.imatrix_of(arguments, model), []
    changes = map(quantize_options.key_change, arguments.override_kv)
    planner = TypePlanner(model, imatrix, changes, file_order=arguments.keep_split)
    planner.overrides = quantize_options.overrides(arguments, rules, planner.architecture.tied)
    if arguments.leave_output_tensor and not planner.leave_alone("output.weight"):
        notices.append("--leave-output-tensor applies to no tensor")
    return planner, notices + long_job.importance_notices(planner)


def run(arguments: argparse.Namespace) -> int:
    if arguments.input.is_dir():
        return quantize_folder.run(arguments)
    rules = quantize_options.rules_of(arguments)
    if not arguments.input.exists():
        raise LowpValueError(f"{arguments.input}: there is no such file or folder")
    output = output_path(arguments.output)
    mixture, limit = None, None
    if arguments.format is not None:
        mixture = mixtures.parse(arguments.format, "FORMAT", arguments.pure)
    model = open_gguf(arguments.input)
    planner, notices = _planner(arguments, model, rules)

    def files_for(mixture: Mixture, steps: list[Step]) -> list[OutputFile]:
        changes = [*planner.key_changes, *planner.imatrix.fields().items()]
        fields = output_fields(model, mixture, changes)
        if arguments.keep_split:
            return split_like(model, output, fields, steps)
        return [OutputFile(output, fields, steps)]

    if mixture is None:
        any_mixture = mixtures.MIXTURES["Q8_0"]
        limit = _budget(arguments, files_for(any_mixture, planner.steps(any_mixture)))
        mixture = budget.starting_mixture(planner, limit)
    steps = planner.steps(mixture)
    check_sources(steps, arguments.allow_requantize)
    try:
        planner.check_importance(steps, mixture)
    except LowpValueError as error:
        # A dry run can tell the size without importance.
        if not arguments.dry_run:
            raise
        notices.append(str(error))
    for file in files_for(mixture, steps):
        check_output(file.path, _inputs(arguments, planner), arguments.force or arguments.dry_run)
    if limit is not None:
        with long_job.working_through(planner.tensors, "measuring ") as progress:
            steps = budget.spend(planner, steps, limit, queue_for(arguments.device), progress)
        check_sources(steps, arguments.allow_requantize)
        blind = "" if planner.imatrix.entries else "; --imatrix would inform the choice"
        notices.append(f"the budget was spent starting from {mixture.name}{blind}")
    files = files_for(mixture, steps)
    if not arguments.dry_run:
        _write(arguments, planner, files)

    for text in *notices, *_option_notices(planner, steps):
        notice(text)
    if limit is not None:
        print(*budget.recipe(steps), sep="\n", flush=True)
    # A recipe has standard output to itself, so that it can be sent to a file.
    with contextlib.redirect_stdout(sys.stdout if limit is None else sys.stderr):
        if arguments.dry_run:
            print_steps(steps)
        more = f" and {len(files) - 1} more" if len(files) > 1 else ""
        print_summary(model, f"{files[0].path}{more}", sum(file.nbytes for file in files), steps)
        if arguments.dry_run:
            print("dry run: nothing was written")
    return 0
