"""lowp-sycl quantize, for the folder of a Hugging Face model."""

from __future__ import annotations

import argparse
from pathlib import Path

from lowp_sycl.cli import long_job
from lowp_sycl.cli.steps import print_steps, print_summary
from lowp_sycl.errors import LowpValueError
from lowp_sycl.models.output_folder import check_output_folder, whole_folder
from lowp_sycl.models.safetensors.convert import OWN_FILES, Conversion
from lowp_sycl.models.safetensors.plan import parse_scheme
from lowp_sycl.runtime.devices import queue_for

#: The command's other arguments are for GGUF.
_ARGUMENTS = (
    "command",
    "module",
    "words",
    "input",
    "output",
    "format",
    "dry_run",
    "force",
    "device",
)


def run(arguments: argparse.Namespace) -> int:
    for name, value in vars(arguments).items():
        if name not in _ARGUMENTS and value not in (None, False, []):
            option = "tensor-type" if name == "rules" else name.replace("_", "-")
            raise LowpValueError(f"--{option} is for a GGUF file, not a folder; leave it out")
    if arguments.format is None or not arguments.output:
        raise LowpValueError("give a folder for the output, and a FORMAT such as int4:128")
    output, force = Path(arguments.output), arguments.force
    job = Conversion(arguments.input, output, parse_scheme(arguments.format))
    inputs = job.inputs
    check_output_folder(output, inputs, force or arguments.dry_run)
    if arguments.dry_run:
        print_steps(job.steps)
    else:
        queue = queue_for(arguments.device)
        with (
            long_job.stoppable(),
            long_job.working_through(job.model.tensors.values()) as progress,
            whole_folder(output, inputs, force, OWN_FILES) as folder,
        ):
            job.write(folder, queue, progress)
    for text in job.notices:
        long_job.notice(text)
    print_summary(job.model, output, sum(shard.nbytes for shard in job.shards), job.steps)
    if arguments.dry_run:
        print("dry run: nothing was written")
    return 0
