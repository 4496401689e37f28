"""lowp-sycl quantize, for the folder of a Hugging Face model."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

from lowp_sycl.cli import calibration, long_job, quantize_options
from lowp_sycl.cli.steps import print_steps, print_summary
from lowp_sycl.errors import LowpValueError
from lowp_sycl.hf.checkpoint_config import parse_spec
from lowp_sycl.hf.companions import Companions, old_model
from lowp_sycl.hf.compressed_tensors import INDEX, Conversion, survey_of
from lowp_sycl.hf.folder_files import code_in, files_of_model
from lowp_sycl.hf.hub import uncached
from lowp_sycl.hf.libraries import check_library
from lowp_sycl.hf.matching import in_folder
from lowp_sycl.hf.survey import Survey
from lowp_sycl.models.access import restrict
from lowp_sycl.models.gguf import types
from lowp_sycl.models.gguf.imatrix import Imatrix
from lowp_sycl.models.local_paths import without_paths
from lowp_sycl.models.output_folder import check_output_folder, check_replacement, whole_folder
from lowp_sycl.models.recipe import Guide
from lowp_sycl.models.run import Quantizer
from lowp_sycl.models.safetensors.checkpoint import CONFIG
from lowp_sycl.quant.spec import FLOATS, Spec
from lowp_sycl.runtime.devices import queue_for

#: The command's other arguments are for GGUF.
_ARGUMENTS = """command module words input output format rules dry_run force device
    calibrate chunks statistics save_statistics"""
_MOST_NAMES = 20


def _layer_format(text: str, argument: str) -> Spec | None:
    is_kept = text.lower() == "keep" or types.our_name(text) in FLOATS
    return None if is_kept else parse_spec(text, argument)


def _survey(folder: Path) -> Survey:
    """Its config is the one for the output."""
    survey = survey_of(folder)
    survey.config = config = without_paths(survey.config, code_in(folder).values())
    # The output's weights have the usual names.
    named = config.pop("transformers_weights", None)
    if named and folder / str(named) not in survey.model.files:
        raise LowpValueError(
            f"{folder}: its config names {named} as the weights, and not "
            f"{survey.model.files[0].name}; move the weights that are not the model's away"
        )
    return survey


def _written(job: Conversion, output: Path) -> list[Path]:
    index = [output / INDEX] * (len(job.shards) > 1)
    shards = (shard.path for shard in job.shards)
    return [output / CONFIG, *index, *shards, *job.companions.targets(output).values()]


def _replaced(arguments: argparse.Namespace, job: Conversion, inputs: list[Path]) -> list[Path]:
    """The old model's files in the output. This checks every place that the run writes to."""
    output, saved = Path(arguments.output), arguments.save_statistics
    check_output_folder(output, job.inputs, arguments.force or arguments.dry_run)
    new = [*_written(job, output), output / INDEX]
    old = old_model(output) if arguments.force else []
    if arguments.force:
        check_replacement(output, old, new, inputs)
    elif saved and os.path.realpath(saved.parent) == os.path.realpath(output):
        raise LowpValueError(f"{saved} is inside the output; give --save-statistics another folder")
    calibration.check_saved(arguments, inputs, [output, *old, *new])
    return old


def _file_notices(name: Path, folder: Path, output: Path, companions: Companions) -> Iterator[str]:
    if others := list(companions.others(output)):
        more = f" and {len(others) - _MOST_NAMES:,} more" * (len(others) > _MOST_NAMES)
        listed = ", ".join(others[:_MOST_NAMES])
        yield f"only the model's own files are copied, and not {listed}{more}"
    if absent := uncached(name, folder) if name != folder else []:
        yield f"the hub's cache lacks {', '.join(absent)}, so the output does too"
    if kept := companions.foreign_documents(output):
        yield f"the output keeps its earlier {', '.join(kept)}, which you may have edited"


def run(arguments: argparse.Namespace, source: Path) -> int:
    """`source` is the folder of the model that the arguments name."""
    for name, value in vars(arguments).items():
        if name not in _ARGUMENTS.split() and value not in (None, False, []):
            option = name.replace("_", "-")
            raise LowpValueError(f"--{option} is for a GGUF file, not a folder; leave it out")
    if arguments.format is None or not arguments.output:
        raise LowpValueError("give a folder for the output, and a FORMAT such as int4:128")
    output, force = Path(arguments.output), arguments.force
    spec = parse_spec(arguments.format, "FORMAT")
    rules = quantize_options.rules_of(arguments, _layer_format)
    check_library(source, arguments.input)
    survey = _survey(source)
    survey.overrides = rules
    job = Conversion(survey, output, spec)
    job.companions.withhold(calibration.all_inputs(arguments))
    inputs = [*job.inputs, *files_of_model(source), *calibration.all_inputs(arguments)]
    old = _replaced(arguments, job, inputs)
    notices = [*job.notices(), *_file_notices(arguments.input, source, output, job.companions)]
    if gone := sorted(set(old) - set(_written(job, output))):
        names = ", ".join(str(path.relative_to(output)) for path in gone)
        notices.append(f"--force deletes, and does not replace, the old model's {names}")
    guide: Guide = Imatrix()
    if arguments.dry_run:
        print_steps(job.steps)
    else:
        if calibration.inputs(arguments):
            guide = calibration.guide(arguments, survey, in_folder(survey))
        quantizer = Quantizer(job.steps, guide, queue_for(arguments.device))
        with (
            long_job.stoppable(),
            long_job.working_through(survey.roles) as progress,
            whole_folder(output, job.inputs, force, old, calibration.inputs(arguments)) as folder,
        ):
            job.write(folder, quantizer, progress)
            for shard in job.shards:
                restrict(folder / shard.path.name, calibration.inputs(arguments))
    unseen = calibration.notices(guide, job.steps, survey.roles)
    for text in *notices, *long_job.unused_overrides(rules, job.steps), *unseen:
        long_job.notice(text)
    print_summary(survey.model, output, sum(shard.nbytes for shard in job.shards), job.steps)
    if arguments.dry_run:
        print("dry run: nothing was written")
    return 0
