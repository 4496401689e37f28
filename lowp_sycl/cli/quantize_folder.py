"""lowp-sycl quantize, for the folder of a Hugging Face model."""

from __future__ import annotations

import argparse
from pathlib import Path

from lowp_sycl.cli import calibration, long_job, quantize_options
from lowp_sycl.cli.steps import print_steps, print_summary
from lowp_sycl.errors import LowpValueError
from lowp_sycl.models.gguf import types
from lowp_sycl.models.gguf.imatrix import Imatrix
from lowp_sycl.models.matching import in_folder
from lowp_sycl.models.output_folder import check_output_folder, whole_folder
from lowp_sycl.models.recipe import Guide
from lowp_sycl.models.run import Quantizer
from lowp_sycl.models.sinks.checkpoint_config import parse_spec
from lowp_sycl.models.sinks.compressed_tensors import OWN_FILES, Conversion, survey_of
from lowp_sycl.quant.spec import FLOATS, Spec
from lowp_sycl.runtime.devices import queue_for

#: The command's other arguments are for GGUF.
_ARGUMENTS = """command module words input output format rules dry_run force device
    calibrate chunks statistics save_statistics"""


def _layer_format(text: str, argument: str) -> Spec | None:
    is_kept = text.lower() == "keep" or types.our_name(text) in FLOATS
    return None if is_kept else parse_spec(text, argument)


def run(arguments: argparse.Namespace) -> int:
    for name, value in vars(arguments).items():
        if name not in _ARGUMENTS.split() and value not in (None, False, []):
            option = name.replace("_", "-")
            raise LowpValueError(f"--{option} is for a GGUF file, not a folder; leave it out")
    if arguments.format is None or not arguments.output:
        raise LowpValueError("give a folder for the output, and a FORMAT such as int4:128")
    output, force = Path(arguments.output), arguments.force
    spec = parse_spec(arguments.format, "FORMAT")
    rules = quantize_options.rules_of(arguments, _layer_format)
    survey = survey_of(arguments.input)
    survey.overrides = rules
    job = Conversion(survey, output, spec)
    inputs = job.inputs
    guide: Guide = Imatrix()
    check_output_folder(output, inputs, force or arguments.dry_run)
    if arguments.dry_run:
        print_steps(job.steps)
    else:
        if calibration.inputs(arguments):
            guide = calibration.guide(arguments, survey, in_folder(survey), inputs)
        quantizer = Quantizer(job.steps, guide, queue_for(arguments.device))
        with (
            long_job.stoppable(),
            long_job.working_through(survey.roles) as progress,
            whole_folder(output, inputs, force, OWN_FILES) as folder,
        ):
            job.write(folder, quantizer, progress)
    unseen = calibration.notices(guide, job.steps, survey.roles)
    for text in *job.notices(), *long_job.unused_overrides(rules, job.steps), *unseen:
        long_job.notice(text)
    print_summary(survey.model, output, sum(shard.nbytes for shard in job.shards), job.steps)
    if arguments.dry_run:
        print("dry run: nothing was written")
    return 0
