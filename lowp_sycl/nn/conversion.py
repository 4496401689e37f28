"""quantize_model, and the plan that it shares with LowpConfig."""

from __future__ import annotations

import collections
import fnmatch
import functools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar, cast

import torch

from lowp_sycl.array.call import Call
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.models.mapped import TensorInfo
from lowp_sycl.models.recipe import Override, Role, Step
from lowp_sycl.models.rules import modules
from lowp_sycl.models.rules.fused import joined
from lowp_sycl.models.rules.huggingface import ModuleRecipe
from lowp_sycl.models.rules.mixtures import MIXTURES
from lowp_sycl.models.rules.modules import Place
from lowp_sycl.models.statistics import Factored, Kinship, Link, Statistics, unreached
from lowp_sycl.nn import layers
from lowp_sycl.nn.calibration import signs_of
from lowp_sycl.nn.codes import computed_in
from lowp_sycl.nn.notes import Notes, check_model, report
from lowp_sycl.nn.origin import note_origin
from lowp_sycl.nn.stacking import stacked
from lowp_sycl.nn.weight import QuantizedWeight, codes_of
from lowp_sycl.quant.api import largest_magnitude
from lowp_sycl.quant.format import checked_block_size
from lowp_sycl.quant.formats import FORMATS, with_blocks
from lowp_sycl.quant.spec import Keywords, Spec

Model = TypeVar("Model", bound=torch.nn.Module)


def _spec(format: Any, options: dict[str, Any]) -> Spec:
    if (mixture := MIXTURES.get(str(format).upper())) and str(format).lower() not in FORMATS:
        raise LowpValueError(
            f"format: {mixture.name} is a type of GGUF file, which `lowp-sycl quantize` writes; "
            "give one format, such as q4_k, and those of other layers in formats="
        )
    options = dict(options)
    fmt, axis, block = with_blocks(
        format, options.pop("axis", None), options.pop("block_size", None)
    )
    block = checked_block_size(block)
    # Scales for each row, or along the rows, are the recipe's own. Any others go on as they came.
    if fmt.block_size or axis not in ((1, -1) if isinstance(block, int) else (None, 0)):
        options, block = {**options, "axis": axis, "block_size": block}, None
    # ggml's scales alone span too little. These are the same numbers under a tensor scale.
    return Spec("nvfp4" if fmt.name == "ggml_nvfp4" else fmt.name, block, cast(Keywords, options))


def _override(pattern: Any, spec: Spec | None, argument: str) -> Override:
    """It matches a module's name, or that of one around it."""
    if not isinstance(pattern, str):
        raise LowpTypeError(
            f'{argument} must hold patterns of module names, such as "lm_head" or "*.mlp"'
        )
    regex = re.sub(r"\\[zZ]$", "", fnmatch.translate(pattern)) + r"\."
    return Override(re.compile(rf"\A{regex}"), spec, f"{argument}: {pattern!r}")


class Request:
    """The arguments of quantize_model, checked."""

    def __init__(
        self, format: Any, skip: Any, formats: Any, calibration: Any, options: dict[str, Any]
    ) -> None:
        if "out" in options:
            raise LowpTypeError("out is for one tensor, not for a model; leave it out")
        if unknown := options.keys() - Keywords.__optional_keys__:
            raise LowpTypeError(f"lp.quantize has no option {min(unknown)!r}")
        if not isinstance(calibration, Statistics | None):
            raise LowpTypeError("calibration must come from nn.calibrate or nn.Statistics.load")
        if not isinstance(formats, Mapping | None):
            raise LowpTypeError('formats must be a dict, such as {"*.down_proj": "int8"}')
        patterns = skip if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
        self.overrides = [_override(pattern, None, "skip") for pattern in patterns]
        for pattern, name in (formats or {}).items():
            self.overrides.append(_override(pattern, _spec(name, {}), "formats"))
        self.spec, self.calibration = _spec(format, options), calibration
        self.with_ends = self.spec.is_ggml or str(format).lower() == "ggml_nvfp4"


class _Recipe(ModuleRecipe[TensorInfo]):
    def __init__(
        self, model: torch.nn.Module, overrides: list[Override], done: Collection[str]
    ) -> None:
        super().__init__({})
        self.overrides = overrides
        self.places: dict[TensorInfo, list[Place]] = {}
        for places, role in modules.roles(model):
            held, is_lazy = places[0].held, torch.nn.parameter.is_lazy(places[0].held)
            shape = () if is_lazy else tuple(places[0].matrices.shape)
            tensor = TensorInfo(places[0].name, str(held.dtype).removeprefix("torch."), shape)
            self.roles[tensor], self.places[tensor] = role, places
            self.aliases[tensor] = [place.name for place in places]
            if is_lazy:
                self.obstacles[tensor] = "a lazy module has not run yet"
            elif codes_of(held) and tensor.name not in done:
                self.obstacles[tensor] = "quantized already"
            elif role is not Role.OTHER:
                self.obstacles[tensor] = layers.obstacle(places)
            elif tensor.is_matrix and not isinstance(places[0].module, torch.nn.Embedding):
                kind = type(places[0].module).__name__
                self.obstacles[tensor] = f"a {kind} cannot use a quantized weight"

    def notes(self, steps: list[Step[TensorInfo]]) -> Notes:
        notes: Notes = collections.defaultdict(list)
        every_name = [name for names in self.aliases.values() for name in names]
        for given in self.overrides:
            if not any(map(given.pattern.search, every_name)):
                argument, _, pattern = given.option.partition(": ")
                notes[f"no weight has a name that matches {argument}"].append(pattern)
        for step in steps:
            names = list(self.aliases[step.tensor])
            override = self.override_of(*names)
            skipped = [
                n for n in names if override and not override.spec and override.pattern.search(n)
            ]
            if skipped:
                tied = [name for name in names if not self.override_of(name)]
                notes[f"left as it is (tied to {skipped[0]}, which is skipped)"] += tied
            elif step.reason:
                notes[f"left as it is ({step.reason})"] += names
            elif step.falls_back:
                misfit = f"{step.wanted} does not fit rows of {step.tensor.row_size}"
                if step.wanted and step.wanted.fits(step.tensor.row_size):
                    misfit = f"{step.wanted} does not fit other layers"
                notes[f"{'in' if step.target else 'left in'} {step.type} ({misfit})"] += names
        return notes


def _quantized(
    place: Place, spec: Spec, peak: float | None, hessians: Factored | None
) -> QuantizedWeight:
    held, dtype = place.held, str(place.held.dtype).removeprefix("torch.")
    values = place.matrices.to(computed_in(held.dtype))

    def of(x: torch.Tensor, expert: int = 0) -> Any:
        hessian = None
        if hessians:
            queue = Call(spec.options.get("device"), {"x": x}, as_data=True).context.queue
            hessian = hessians.of(Link(place.name), expert, queue)
        is_calibrated = hessians is not None
        return spec.quantize(
            x, dtype, peak=peak, hessian=hessian, is_calibrated=is_calibrated
        ).value

    try:
        q = None
        if hessians and values.ndim == 3:
            q = stacked([[of(matrix, expert)] for expert, matrix in enumerate(values)])
        weight: QuantizedWeight = QuantizedWeight.of(q or of(values), held.dtype).to(held.device)
    except (LowpValueError, LowpTypeError) as error:
        kind = LowpTypeError if isinstance(error, LowpTypeError) else LowpValueError
        raise kind(f"{place.name}: {error}") from error
    return weight


class ModelPlan:
    """What becomes of each of a model's weights. It needs no values, so the model may be on the
    meta device. `done` names the weights that an earlier plan for this request has quantized."""

    def __init__(
        self, model: torch.nn.Module, request: Request, done: Collection[str] = ()
    ) -> None:
        recipe, self._request = _Recipe(model, request.overrides, done), request
        steps = recipe.uniform(request.spec, request.with_ends)
        self._notes = recipe.notes(steps)
        #: The step and the places of each weight to quantize, by its first name.
        self.steps = {step.tensor.name: step for step in steps if step.target}
        self.places = {name: recipe.places[step.tensor] for name, step in self.steps.items()}
        self._hessians: Factored | None = None
        self._kinship: Kinship | None = None
        if statistics := request.calibration:
            self._hessians, self._kinship = Factored(statistics), Kinship(statistics)
            tensors = (step.tensor for step in self.steps.values())
            met = [tensor for tensor in tensors if recipe.roles[tensor] is not Role.EMBEDDING]
            statistics.check_names([tensor.name for tensor in met])
            self._notes["rounded plainly (no token reached it)"] = [
                name for t in met for name in unreached(t, statistics.slots_of(Link(t.name), t))
            ]
        self._sharing = {
            t.name: tuple(t.name for t in tensors) for tensors in joined(steps) for t in tensors
        }
        #: The weights still to quantize. Those that share nvfp4's tensor scale go together.
        self.sets = list(
            dict.fromkeys(
                self._sharing.get(name, (name,)) for name in self.steps if name not in done
            )
        )

    def quantized(self, names: tuple[str, ...]) -> dict[str, QuantizedWeight]:
        """One of `sets`, from the values that the model holds now."""
        places, peak = [self.places[name][0] for name in names], None
        if names[0] in self._sharing:
            device, each = self._request.spec.options.get("device"), (p.matrices for p in places)
            peak = max(largest_magnitude(x.to(computed_in(x.dtype)), device) for x in each)
        if self._kinship:
            for place in places:
                self._kinship.check(place.name, functools.partial(signs_of, place.matrices))
        return {
            place.name: _quantized(place, spec, peak, self._hessians)
            for place in places
            if (spec := self.steps[place.name].target)
        }

    def install(self, weights: Mapping[str, QuantizedWeight]) -> None:
        for name, weight in weights.items():
            layers.install(self.places[name], weight)

    def finish(self, caller: str) -> None:
        """Quantize all of `sets`, or after an error none, and give the one warning."""
        if empty := next((k for k, places in self.places.items() if places[0].held.is_meta), None):
            raise LowpValueError(
                f"{empty} is on the meta device; fill the model first, as nn.load_weights does"
            )
        self.install({k: w for names in self.sets for k, w in self.quantized(names).items()})
        report(caller, self._notes)


def quantize_model(
    model: Model,
    format: str,
    *,
    skip: Iterable[str] | str = (),
    formats: Mapping[str, str] | None = None,
    calibration: Statistics | None = None,
    **options: Any,
) -> Model:
    """Quantize the model's linear layers and experts in place, and return it.

    The choices are those of `lowp-sycl quantize`: routers, and vision and audio towers, stay in
    floats. So do embeddings and the head, except in one of ggml's formats.

    `skip` has glob patterns of module names, and spares all that is inside those modules. `formats`
    gives such patterns other formats; the first match wins. `calibration` comes from nn.calibrate.
    `options` are those of lp.quantize, for `format`. Tied weights stay tied. One warning names each
    matrix that got another format, or could not be quantized. After an error nothing has changed.
    """
    check_model(model)
    ModelPlan(model, Request(format, skip, formats, calibration, options)).finish("quantize_model")
    note_origin(model)
    return model
