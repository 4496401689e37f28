"""`compare`: the size and the error that each format gives a model's weights."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from pathlib import Path

from lowp_sycl._extras import require
from lowp_sycl.errors import LowpValueError
from lowp_sycl.hf.survey import Survey
from lowp_sycl.jobs import plot, weights
from lowp_sycl.jobs.options import DEFAULT_FORMATS, Importance
from lowp_sycl.jobs.progress import Report
from lowp_sycl.jobs.results import Comparison, FormatCost, TensorCost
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
from lowp_sycl.runtime.devices import DeviceLike, capabilities, queue_for


def _opened(path: Path) -> Model:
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


def _choices(formats: str, pure: bool, for_gguf: bool) -> list[Mixture | Spec]:
    if not (words := formats.replace(",", " ").split()):
        raise LowpValueError(f"--formats is empty; give a list such as {DEFAULT_FORMATS}")
    return list(dict.fromkeys(_choice(word, pure, for_gguf) for word in words))


def _planned(recipe: Recipe[FileTensor], choice: Mixture | Spec, imatrix: Imatrix) -> Cost:
    if isinstance(choice, Spec):
        steps, mixture = recipe.uniform(choice), mixtures.COPY
    else:
        assert isinstance(recipe, GgufRecipe)
        steps, mixture = recipe.mixed(choice), choice
    check_importance(steps, mixture, imatrix)
    steps = [step for step in steps if recipe.roles[step.tensor] is not Role.BUFFER]
    return Cost(choice.name if choice is mixture else str(choice), steps, not mixture.uniform)


def _notices(
    matrices: list[FileTensor], left_out: list[FileTensor], choices: list[Mixture | Spec]
) -> Iterator[str]:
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
    if coded := [tensor for tensor in left_out if names.CODES.search(tensor.name)]:
        yield (
            f"no figure counts the weights that are stored as integer codes "
            f"({weights.some_names(coded)}); compare the model that this one was made from"
        )
    if Spec("mxfp4") in choices:
        yield "mxfp4 is OCP's here; quantize's MXFP4 is ggml_mxfp4, of the same size"


def _figures(cost: Cost) -> FormatCost:
    tensors = [
        TensorCost(s.tensor.name, s.tensor.shape, s.type, s.nbytes, e.snr_db, e.max_abs_error)
        for s, e in cost.worst_first()
    ]
    place = f" in {cost.name}" if cost.is_mixture else ""
    return FormatCost(
        format=cost.name,
        bytes=cost.nbytes,
        bits_per_weight=cost.bits_per_weight,
        snr_db=cost.total.snr_db,
        fallbacks=sum(step.falls_back for step in cost.steps),
        tensors=tensors,
        fallback_notes=[note + place for note in weights.fallback_notes(cost.steps)],
    )


def run(
    paths: list[Path],
    formats: str | None,
    pure: bool,
    importance: Importance,
    picture: Path | None,
    force: bool,
    device: DeviceLike,
    report: Report,
) -> Comparison:
    """The last of `paths` is the model to quantize. One before it is a finished model to score."""
    model, choices = _opened(paths[-1]), []
    if formats is not None or len(paths) == 1:
        words = DEFAULT_FORMATS if formats is None else formats
        choices = _choices(words, pure, isinstance(model, GgufModel))
    finished = _opened(paths[0]) if len(paths) > 1 else None
    imatrix = weights.imatrix_of(importance, model)
    recipe = _recipe(model, imatrix)
    notices = weights.importance_notices(imatrix, recipe.matrices)
    inputs = weights.inputs_of(model, imatrix) + (finished.files if finished else [])
    if picture is not None:
        check_output(picture, inputs, force)
        if picture.suffix.lower() != ".png":
            raise LowpValueError(f"--plot writes a PNG, so {picture} should end in .png")
        require("matplotlib")
    queue, costs = queue_for(device), [_planned(recipe, c, imatrix) for c in choices]
    if costs:
        with weights.working_through(recipe.weights, "measuring", report) as progress:
            measure(costs, imatrix, queue, progress)
    if finished:
        with weights.working_through(recipe.weights, "scoring", report) as progress:
            costs.insert(0, score(model, recipe, finished, imatrix, queue, progress))
    if picture is not None:
        with whole_file(picture, inputs, force) as file:
            plot.draw(model.path, costs, bool(imatrix.entries), file)
    measured = {step.tensor.name for cost in costs for step in cost.errors}
    left_out = [tensor for tensor, role in recipe.roles.items() if role is Role.BUFFER]
    return Comparison(
        model=str(model.path),
        device=capabilities(queue).name,
        imatrix=imatrix.path or None,
        weights=recipe.size,
        kept=[tensor.name for tensor in recipe.weights if tensor.name not in measured],
        left_out=[tensor.name for tensor in left_out],
        formats=[*map(_figures, costs)],
        notices=[*notices, *_notices(recipe.matrices, left_out, choices)],
    )
