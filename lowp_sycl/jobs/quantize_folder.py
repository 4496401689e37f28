"""`quantize` for the folder of a Hugging Face model."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path

from lowp_sycl._extras import imported
from lowp_sycl._text import listed
from lowp_sycl.errors import LowpValueError
from lowp_sycl.hf.checkpoint_config import parse_spec
from lowp_sycl.hf.companions import Companions, old_model
from lowp_sycl.hf.compressed_tensors import INDEX, Conversion, survey_of
from lowp_sycl.hf.folder_files import code_in, files_of_model
from lowp_sycl.hf.hub import uncached
from lowp_sycl.hf.libraries import check_library
from lowp_sycl.hf.survey import Survey
from lowp_sycl.jobs import record, syntax, weights
from lowp_sycl.jobs.inputs import Inputs
from lowp_sycl.jobs.options import Options
from lowp_sycl.jobs.progress import Report
from lowp_sycl.jobs.results import Output
from lowp_sycl.models.access import restrict
from lowp_sycl.models.gguf import types
from lowp_sycl.models.gguf.imatrix import Imatrix
from lowp_sycl.models.local_paths import without_paths
from lowp_sycl.models.output_folder import check_output_folder, check_replacement, whole_folder
from lowp_sycl.models.run import Quantizer
from lowp_sycl.models.safetensors.checkpoint import CONFIG
from lowp_sycl.quant.spec import FLOATS, Spec
from lowp_sycl.runtime.devices import queue_for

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
    index = [output / INDEX] * (len(job.files) > 1)
    return [output / CONFIG, *index, *job.files, *job.companions.targets(output).values()]


def _replaced(options: Options, job: Conversion, own: Inputs, inputs: list[Path]) -> list[Path]:
    """The old model's files in the output. This checks every place that the run writes to."""
    output, saved = Path(options.output), options.calibrating.save_statistics
    check_output_folder(output, job.inputs, options.force or options.dry_run)
    new = [*_written(job, output), output / INDEX]
    old = old_model(output) if options.force else []
    if options.force:
        check_replacement(output, old, new, inputs)
    elif saved and os.path.realpath(saved.parent) == os.path.realpath(output):
        raise LowpValueError(f"{saved} is inside the output; give --save-statistics another folder")
    own.check_saved(inputs, [output, *old, *new])
    return old


def _file_notices(name: Path, folder: Path, output: Path, companions: Companions) -> Iterator[str]:
    if others := list(companions.others(output)):
        yield f"only the model's own files are copied, and not {listed(others, _MOST_NAMES)}"
    if absent := uncached(name, folder) if name != folder else []:
        yield f"the hub's cache lacks {', '.join(absent)}, so the output does too"
    if kept := companions.foreign_documents(output):
        yield (
            f"the output keeps its earlier {', '.join(kept)}, which you may have edited, and which "
            "does not describe the new model; delete it first to get a new one"
        )


def run(options: Options, source: Path, report: Report) -> Output:
    """`source` is the folder of the model that the options name."""
    if flags := options.gguf.given():
        raise LowpValueError(f"{flags[0]} is for a GGUF file, not a folder; leave it out")
    if options.format is None or not os.fspath(options.output):
        raise LowpValueError("give a folder for the output, and a FORMAT such as int4:128")
    output, spec = Path(options.output), parse_spec(options.format, "FORMAT")
    rules = syntax.rules_of(options.rules, _layer_format)
    check_library(source, options.model)
    survey, own = _survey(source), Inputs(options)
    survey.overrides = rules
    job = Conversion(survey, output, spec)
    job.companions.withhold(own.files)
    old = _replaced(options, job, own, [*job.inputs, *files_of_model(source), *own.files])
    notices = [*job.notices(), *_file_notices(options.model, source, output, job.companions)]
    if gone := sorted(set(old) - set(_written(job, output))):
        names = ", ".join(str(path.relative_to(output)) for path in gone)
        notices.append(f"--force deletes, and does not replace, the old model's {names}")
    notices += weights.unused_overrides(rules, job.steps)
    if options.dry_run:
        made, shards = None, job.shards()
    else:
        queue, calibrator = queue_for(options.device), None
        # The folder is made first, so that a place which cannot be written fails before the work.
        with whole_folder(output, job.inputs, options.force, old, own.data) as folder:
            if options.calibrating:
                calibration = imported("lowp_sycl.jobs.calibration")
                calibrator = calibration.of_folder(own, survey, folder, queue, report)
                sources = [*survey.model.files, *own.data]
                quantizer = calibrator.quantizer(job.steps, survey.roles, sources)
                notices += calibrator.notices
            else:
                quantizer = Quantizer(job.steps, Imatrix(), queue)
            made = record.record_of(
                survey.model, str(spec), rules, calibrator and calibrator.record
            )
            shards = job.shards({record.KEY: json.dumps(made)})
            job.companions.copy(folder, output, functools.partial(record.model_card, made))
            with weights.working_through(survey.roles, "writing", report) as progress:
                job.write(folder, shards, quantizer, progress)
            for shard in shards:
                restrict(folder / shard.path.name, own.data)
    sizes = {shard.path: shard.nbytes for shard in shards}
    return weights.output_of(survey.model, output, sizes, job.steps, notices, made)
