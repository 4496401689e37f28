"""lowp-sycl compare."""

from __future__ import annotations

import argparse

from lowp_sycl._extras import require
from lowp_sycl.cli import costs as show
from lowp_sycl.cli import long_job, plot
from lowp_sycl.cli.parser import DEFAULT_FORMATS
from lowp_sycl.errors import LowpValueError
from lowp_sycl.models.compare import Candidate, measure, open_model, score
from lowp_sycl.models.gguf.file import GgufModel
from lowp_sycl.models.gguf.types import FLOATS
from lowp_sycl.models.output import check_output, whole_file
from lowp_sycl.models.plan import TypePlanner
from lowp_sycl.models.roles import Roles
from lowp_sycl.models.safetensors.coded import CodedTensor
from lowp_sycl.runtime.devices import capabilities, queue_for


def _candidates(arguments: argparse.Namespace, is_gguf: bool) -> list[Candidate]:
    if arguments.formats is None and arguments.against:
        return []
    names = DEFAULT_FORMATS if arguments.formats is None else arguments.formats
    words = names.replace(",", " ").split()
    candidates = [Candidate.parse(word, arguments.pure, is_gguf) for word in words]
    if not candidates:
        raise LowpValueError(f"--formats is empty; give a list such as {DEFAULT_FORMATS}")
    return list(dict.fromkeys(candidates))


def _notices(found: Roles, candidates: list[Candidate]) -> None:
    decoded = {tensor.type for tensor in found.matrices if isinstance(tensor, CodedTensor)}
    if decoded:
        long_job.notice(
            f"the model is quantized to {', '.join(sorted(decoded))}; errors are measured against "
            "its decoded weights, and come on top of its own"
        )
    narrow = {tensor.type for tensor in found.matrices} - {*FLOATS, "float64", *decoded}
    if narrow:
        long_job.notice(
            f"the model already holds {', '.join(sorted(narrow))}; errors are measured against "
            "those values, without any scales kept in other tensors, and come on top of their own"
        )
    if found.coded:
        long_job.notice(
            f"no figure counts the weights that are stored as integer codes "
            f"({long_job.some_names(found.coded)}); compare the model that this one was made from"
        )
    if Candidate.parse("mxfp4") in candidates:
        long_job.notice("mxfp4 is OCP's here; quantize's MXFP4 is ggml_mxfp4, of the same size")


def run(arguments: argparse.Namespace) -> int:
    model = open_model(arguments.against or arguments.model)
    candidates = _candidates(arguments, isinstance(model, GgufModel))
    finished = open_model(arguments.model) if arguments.against else None
    mixed = [candidate for candidate in candidates if not candidate.mixture.uniform]
    if mixed and not isinstance(model, GgufModel):
        raise LowpValueError(
            f"--formats: the mixture {mixed[0]} goes by a GGUF's tensor names; convert "
            f"{model.path} with llama.cpp's convert_hf_to_gguf.py, or name a type such as q4_k"
        )
    planner = TypePlanner(model, long_job.imatrix_of(arguments, model))
    notices = long_job.importance_notices(planner)
    picture, inputs = arguments.plot, long_job.inputs_of(planner)
    inputs += finished.files if finished else []
    if picture is not None:
        check_output(picture, inputs, arguments.force)
        if picture.suffix.lower() != ".png":
            raise LowpValueError(f"--plot writes a PNG, so {picture} should end in .png")
        require("matplotlib")
    queue, costs = queue_for(arguments.device), []
    if finished:
        with long_job.working_through(planner.tensors) as progress:
            costs.append(score(planner, finished, queue, progress))
    if candidates:
        with long_job.working_through(planner.tensors) as progress:
            costs += measure(planner, candidates, queue, progress)

    for text in notices:
        long_job.notice(text)
    _notices(planner.roles, candidates)
    if arguments.output == "csv":
        (show.print_tensors_csv if finished else show.print_csv)(costs)
    elif arguments.output == "json":
        show.print_json(planner, capabilities(queue).name, costs)
    else:
        show.print_table(planner, capabilities(queue).name, costs)
        if finished:
            show.print_tensors(costs[0])
    if picture is not None:
        with long_job.stoppable(), whole_file(picture, inputs, arguments.force) as file:
            plot.draw(model.path, costs, bool(planner.imatrix.entries), file)
    return 0
