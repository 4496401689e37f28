"""lowp-sycl compare."""

from __future__ import annotations

import argparse
import importlib.util
from collections.abc import Iterator
from pathlib import Path

from lowp_sycl._extras import require
from lowp_sycl.cli import costs as show
from lowp_sycl.cli import long_job, plot
from lowp_sycl.cli.parser import DEFAULT_FORMATS
from lowp_sycl.errors import LowpValueError
from lowp_sycl.hf.hub import located
from lowp_sycl.hf.survey import Survey
from lowp_sycl.models.gguf import types
from lowp_sycl.models.gguf.file import GgufModel, is_gguf, open_gguf
from lowp_sycl.models.gguf.imatrix import Imatrix
from lowp_sycl.models.mapped import FileTensor, Model
from lowp_sycl.models.output import check_output, whole_file
from lowp_sycl.models.recipe import Recipe, Role
from lowp_sycl.models.rules import mixtures, names
from lowp_sycl.models.rules.llama_cpp import GgufRecipe, check_importance
from lowp_sycl.models.rules.mixtures import Mixture
from lowp_sycl.models.safetensors.checkpoint import CONFIG, open_checkpoint, read_config
from lowp_sycl.models.safetensors.coded import CodedTensor
from lowp_sycl.models.sinks.measure import Cost, measure, score
from lowp_sycl.quant.formats import FORMATS
from lowp_sycl.quant.spec import FLOATS, Spec
from lowp_sycl.runtime.devices import capabilities, queue_for


def _opened(path: Path) -> Model:
    path = located(path)
    return open_gguf(path) if is_gguf(path) else open_checkpoint(path, strict=False)


def _recipe(model: Model, imatrix: Imatrix) -> Recipe[FileTensor]:
    if isinstance(model, GgufModel):
        return GgufRecipe(model, imatrix)
    config = model.path / CONFIG
    # Reading a folder needs neither of these. Without them, the tensors' names decide.
    can_ask = all(map(importlib.util.find_spec, ("torch", "transformers")))
    return Survey(model, read_config(config) if can_ask and config.exists() else {})


def _choice(text: str, pure: bool, for_gguf: bool) -> Mixture | Spec:
    """A name of llama-quantize's, or another format of lp.quantize."""
    name = text.lower()
    if (":" in name or name in FORMATS) and not (spec := Spec.parse(name, "--formats")).is_ggml:
        return spec
    others = [f.name for f in FORMATS.values() if f.ggml_type is None]
    mixture = mixtures.parse(name, "--formats", pure, others)
    if mixture.uniform and mixture.default:
        return Spec(mixture.default)
    if for_gguf:
        return mixture
    if types.our_name(name) not in types.TYPES:
        raise LowpValueError(
            f"--formats: the mixture {mixture.name} goes by a GGUF's tensor names; convert the "
            "model with llama.cpp's convert_hf_to_gguf.py, or name a type such as q4_k"
        )
    return Spec(types.our_name(name))


def _choices(arguments: argparse.Namespace, for_gguf: bool) -> list[Mixture | Spec]:
    if arguments.formats is None and arguments.against:
        return []
    words = (DEFAULT_FORMATS if arguments.formats is None else arguments.formats).replace(",", " ")
    if not words.split():
        raise LowpValueError(f"--formats is empty; give a list such as {DEFAULT_FORMATS}")
    return list(dict.fromkeys(_choice(word, arguments.pure, for_gguf) for word in words.split()))


def _planned(recipe: Recipe[FileTensor], choice: Mixture | Spec, imatrix: Imatrix) -> Cost:
    if isinstance(choice, Spec):
        steps, mixture = recipe.uniform(choice), mixtures.COPY
    else:
        assert isinstance(recipe, GgufRecipe)
        steps, mixture = recipe.mixed(choice), choice
    check_importance(steps, mixture, imatrix)
    steps = [step for step in steps if recipe.roles[step.tensor] is not Role.BUFFER]
    return Cost(choice.name if choice is mixture else str(choice), steps, not mixture.uniform)


def _notices(subject: show.Subject, choices: list[Mixture | Spec]) -> Iterator[str]:
    matrices = subject.recipe.matrices
    if decoded := {tensor.type for tensor in matrices if isinstance(tensor, CodedTensor)}:
        yield (
            f"the model is quantized to {', '.join(sorted(decoded))}; errors are measured against "
            "its decoded weights, and come on top of its own"
        )
    if narrow := {tensor.type for tensor in matrices} - {*FLOATS, "float64", *decoded}:
        yield (
            f"the model already holds {', '.join(sorted(narrow))}; errors are measured against "
            "those values, and come on top of their own"
        )
    if coded := [tensor for tensor in subject.left_out if names.CODES.search(tensor.name)]:
        yield (
            f"no figure counts the weights that are stored as integer codes "
            f"({long_job.some_names(coded)}); compare the model that this one was made from"
        )
    if Spec("mxfp4") in choices:
        yield "mxfp4 is OCP's here; quantize's MXFP4 is ggml_mxfp4, of the same size"


def run(arguments: argparse.Namespace) -> int:
    model = _opened(arguments.against or arguments.model)
    choices = _choices(arguments, isinstance(model, GgufModel))
    finished = _opened(arguments.model) if arguments.against else None
    imatrix = long_job.imatrix_of(arguments, model)
    recipe = _recipe(model, imatrix)
    notices = long_job.importance_notices(imatrix, recipe.matrices)
    picture, inputs = arguments.plot, long_job.inputs_of(model, imatrix)
    inputs += finished.files if finished else []
    if picture is not None:
        check_output(picture, inputs, arguments.force)
        if picture.suffix.lower() != ".png":
            raise LowpValueError(f"--plot writes a PNG, so {picture} should end in .png")
        require("matplotlib")
    queue, costs = queue_for(arguments.device), [_planned(recipe, c, imatrix) for c in choices]
    if costs:
        with long_job.working_through(recipe.weights) as progress:
            measure(costs, imatrix, queue, progress)
    if finished:
        with long_job.working_through(recipe.weights) as progress:
            costs.insert(0, score(model, recipe, finished, imatrix, queue, progress))

    subject = show.Subject(model.path, recipe, imatrix, capabilities(queue).name)
    for text in *notices, *_notices(subject, choices):
        long_job.notice(text)
    if arguments.output == "csv":
        (show.print_tensors_csv if finished else show.print_csv)(costs)
    elif arguments.output == "json":
        show.print_json(subject, costs)
    else:
        show.print_table(subject, costs)
        if finished:
            show.print_tensors(costs[0])
    if picture is not None:
        with long_job.stoppable(), whole_file(picture, inputs, arguments.force) as file:
            plot.draw(model.path, costs, bool(imatrix.entries), file)
    return 0
