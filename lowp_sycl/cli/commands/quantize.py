"""lowp-sycl quantize."""

from __future__ import annotations

import argparse
import contextlib
import sys
from pathlib import Path

from lowp_sycl.cli import long_job, quantize_folder, quantize_options
from lowp_sycl.cli.flags import output_path
from lowp_sycl.cli.long_job import notice
from lowp_sycl.cli.steps import print_steps, print_summary
from lowp_sycl.errors import LowpValueError
from lowp_sycl.models.gguf.file import GgufModel, open_gguf
from lowp_sycl.models.hub import located
from lowp_sycl.models.output import check_output, whole_file
from lowp_sycl.models.recipe import FileStep, Override
from lowp_sycl.models.rules import budget, mixtures
from lowp_sycl.models.rules.llama_cpp import GgufRecipe, check_importance
from lowp_sycl.models.rules.mixtures import Mixture
from lowp_sycl.models.run import Quantizer
from lowp_sycl.models.sinks.gguf import OutputFile, check_sources, output_fields, split_like
from lowp_sycl.runtime.devices import queue_for


def _budget(arguments: argparse.Namespace, files: list[OutputFile]) -> budget.Budget:
    """`files` may have any types, since those do not change the size of a header."""
    if arguments.bits is not None:
        weights = sum(step.tensor.size for file in files for step in file.steps)
        return budget.Budget(int(quantize_options.bits(arguments.bits) * weights / 8))
    headers = sum(file.header_bytes for file in files)
    alignment = max(file.alignment for file in files)
    return budget.Budget(quantize_options.size(arguments.size) - headers, alignment, headers)


def _write(arguments: argparse.Namespace, recipe: GgufRecipe, files: list[OutputFile]) -> None:
    """No part takes its name until all are written."""
    with long_job.stoppable(), contextlib.ExitStack() as stack:
        progress = stack.enter_context(long_job.working_through(recipe.weights))
        queue, inputs = queue_for(arguments.device), _inputs(arguments, recipe)
        for file in files:
            opened = stack.enter_context(whole_file(file.path, inputs, arguments.force))
            file.write(opened, Quantizer(file.steps, recipe.imatrix, queue), progress)


def _inputs(arguments: argparse.Namespace, recipe: GgufRecipe) -> list[Path]:
    return long_job.inputs_of(recipe.model, recipe.imatrix) + [
        r for r in arguments.rules if isinstance(r, Path)
    ]


def _recipe(
    arguments: argparse.Namespace, model: GgufModel, rules: list[Override]
) -> tuple[GgufRecipe, list[str]]:
    """With its notices. They wait for the end, so that a run which fails prints only its error."""
    imatrix, notices = long_job.imatrix_of(arguments, model), []
    changes = map(quantize_options.key_change, arguments.override_kv)
    recipe = GgufRecipe(model, imatrix, changes, file_order=arguments.keep_split)
    recipe.overrides = quantize_options.overrides(arguments, rules, recipe.architecture.tied)
    if arguments.leave_output_tensor and not recipe.leave_alone("output.weight"):
        notices.append("--leave-output-tensor applies to no tensor")
    return recipe, notices + long_job.importance_notices(imatrix, recipe.matrices)


def run(arguments: argparse.Namespace) -> int:
    arguments.input = located(arguments.input)
    if arguments.input.is_dir():
        return quantize_folder.run(arguments)
    rules = quantize_options.rules_of(arguments, quantize_options.gguf_type)
    output = output_path(arguments.output)
    mixture, limit = None, None
    if arguments.format is not None:
        mixture = mixtures.parse(arguments.format, "FORMAT", arguments.pure)
    model = open_gguf(arguments.input)
    recipe, notices = _recipe(arguments, model, rules)

    def files_for(mixture: Mixture, steps: list[FileStep]) -> list[OutputFile]:
        changes = [*recipe.key_changes, *recipe.imatrix.fields().items()]
        fields = output_fields(model, mixture, changes)
        if arguments.keep_split:
            return split_like(model, output, fields, steps)
        return [OutputFile(output, fields, steps)]

    if mixture is None:
        any_mixture = mixtures.MIXTURES["Q8_0"]
        limit = _budget(arguments, files_for(any_mixture, recipe.mixed(any_mixture)))
        mixture = budget.starting_mixture(recipe, limit)
    steps = recipe.mixed(mixture)
    check_sources(steps, arguments.allow_requantize)
    try:
        check_importance(steps, mixture, recipe.imatrix)
    except LowpValueError as error:
        # A dry run can tell the size without importance.
        if not arguments.dry_run:
            raise
        notices.append(str(error))
    for file in files_for(mixture, steps):
        check_output(file.path, _inputs(arguments, recipe), arguments.force or arguments.dry_run)
    if limit is not None:
        with long_job.working_through(recipe.weights, "measuring ") as progress:
            steps = budget.spend(recipe, steps, limit, queue_for(arguments.device), progress)
        check_sources(steps, arguments.allow_requantize)
        blind = "" if recipe.imatrix.entries else "; --imatrix would inform the choice"
        notices.append(f"the budget was spent starting from {mixture.name}{blind}")
    files = files_for(mixture, steps)
    if not arguments.dry_run:
        _write(arguments, recipe, files)

    for text in *notices, *long_job.unused_overrides(recipe.overrides, steps):
        notice(text)
    if limit is not None:
        print(*budget.rule_lines(steps), sep="\n", flush=True)
    # The rules have standard output to themselves, so that they can be sent to a file.
    with contextlib.redirect_stdout(sys.stdout if limit is None else sys.stderr):
        if arguments.dry_run:
            print_steps(steps)
        more = f" and {len(files) - 1} more" if len(files) > 1 else ""
        print_summary(model, f"{files[0].path}{more}", sum(file.nbytes for file in files), steps)
        if arguments.dry_run:
            print("dry run: nothing was written")
    return 0
