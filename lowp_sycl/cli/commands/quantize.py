"""lowp-sycl quantize."""

from __future__ import annotations

import argparse
import contextlib
import sys
from pathlib import Path

from lowp_sycl.cli import calibration, long_job, quantize_folder, quantize_options
from lowp_sycl.cli.flags import output_path
from lowp_sycl.cli.long_job import notice
from lowp_sycl.cli.steps import print_steps, print_summary
from lowp_sycl.errors import LowpValueError
from lowp_sycl.hf.compressed_tensors import survey_of
from lowp_sycl.hf.folder_files import files_of_model
from lowp_sycl.hf.hub import located
from lowp_sycl.hf.matching import in_gguf
from lowp_sycl.hf.survey import Survey
from lowp_sycl.models.gguf.file import GgufModel, open_gguf
from lowp_sycl.models.gguf.imatrix import Imatrix
from lowp_sycl.models.output import check_output, whole_file
from lowp_sycl.models.recipe import FileStep, Guide, Override, Role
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


def _write(
    arguments: argparse.Namespace, recipe: GgufRecipe, files: list[OutputFile], inputs: list[Path]
) -> None:
    """No part takes its name until all are written."""
    with long_job.stoppable(), contextlib.ExitStack() as stack:
        progress = stack.enter_context(long_job.working_through(recipe.weights))
        quantizer = Quantizer((), recipe.guide, queue_for(arguments.device))
        for file in files:
            opened = stack.enter_context(whole_file(file.path, inputs, arguments.force))
            file.write(opened, quantizer, progress)


def _original(arguments: argparse.Namespace) -> Survey:
    if arguments.original is None:
        raise LowpValueError(
            "to calibrate a GGUF, give --original with the Hugging Face model that it was "
            "converted from"
        )
    if not (folder := located(arguments.original)).is_dir():
        raise LowpValueError(f"--original {folder} is no Hugging Face model's folder")
    return survey_of(folder)


def _calibrated(arguments: argparse.Namespace, recipe: GgufRecipe, survey: Survey) -> Guide:
    layers = [t for t in recipe.matrices if recipe.roles[t] is not Role.EMBEDDING]
    weights = in_gguf(layers, survey, queue_for(arguments.device))
    if survey.skeleton and 2 * len(weights) < len(layers):
        raise LowpValueError(
            f"only {len(weights)} of the {len(layers)} matrices of {recipe.model.path} are in "
            f"{survey.model.path}; give --original the model that it was converted from"
        )
    return calibration.guide(arguments, survey, weights)


def _recipe(
    arguments: argparse.Namespace, model: GgufModel, imatrix: Imatrix, rules: list[Override]
) -> tuple[GgufRecipe, list[str]]:
    """With its notices. They wait for the end, so that a run which fails prints only its error."""
    changes, notices = map(quantize_options.key_change, arguments.override_kv), []
    recipe = GgufRecipe(model, imatrix, changes, file_order=arguments.keep_split)
    recipe.overrides = quantize_options.overrides(arguments, rules, recipe.architecture.tied)
    if arguments.leave_output_tensor and not recipe.leave_alone("output.weight"):
        notices.append("--leave-output-tensor applies to no tensor")
    return recipe, notices + long_job.importance_notices(imatrix, recipe.matrices)


def run(arguments: argparse.Namespace) -> int:
    if (source := located(arguments.input)).is_dir():
        return quantize_folder.run(arguments, source)
    rules = quantize_options.rules_of(arguments, quantize_options.gguf_type)
    output = output_path(arguments.output)
    # Until a budget has chosen one, any mixture serves to check the files.
    mixture = mixtures.parse(arguments.format or "Q8_0", "FORMAT", arguments.pure)
    model = open_gguf(source)
    imatrix = long_job.imatrix_of(arguments, model)
    recipe, notices = _recipe(arguments, model, imatrix, rules)
    inputs = long_job.inputs_of(model, imatrix) + calibration.all_inputs(arguments)
    original = _original(arguments) if calibration.inputs(arguments) else None
    if original:
        inputs += [*original.model.files, *files_of_model(original.model.path)]
    # These describe an earlier calibration. Without a new one they stay, as in llama-quantize.
    stale = [
        (k, None) for k in model.header.fields if original and k.startswith("quantize.imatrix")
    ]
    changes = [*stale, *recipe.key_changes, *imatrix.fields().items()]

    def files_for(mixture: Mixture, steps: list[FileStep]) -> list[OutputFile]:
        fields = output_fields(model, mixture, changes)
        if arguments.keep_split:
            return split_like(model, output, fields, steps)
        return [OutputFile(output, fields, steps)]

    files = files_for(mixture, steps := recipe.mixed(mixture))
    limit = None if arguments.format else _budget(arguments, files)
    if limit is None:
        check_sources(steps, arguments.allow_requantize)
    for file in files:
        check_output(file.path, inputs, arguments.force or arguments.dry_run)
    if original:
        calibration.check_saved(arguments, inputs, [file.path for file in files])
        recipe.guide = _calibrated(arguments, recipe, original)
        steps = recipe.mixed(mixture)
    if limit is not None:
        with long_job.working_through(recipe.weights, "measuring ") as progress:
            steps = budget.spend(recipe, limit, queue_for(arguments.device), progress)
        mixture = budget.nearest_mixture(recipe, limit)
        check_sources(steps, arguments.allow_requantize)
        blind = "" if recipe.guide.is_informed else "; --calibrate or --imatrix would inform them"
        notices.append(
            f"the file is labelled as {mixture.name}, and its types are the budget's{blind}"
        )
    try:
        check_importance(steps, mixture, recipe.guide)
    except LowpValueError as error:
        # A dry run can tell the size without importance.
        if not arguments.dry_run:
            raise
        notices.append(str(error))
    files = files_for(mixture, steps)
    if not arguments.dry_run:
        _write(arguments, recipe, files, inputs)

    notices += calibration.notices(recipe.guide, steps, recipe.roles)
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
