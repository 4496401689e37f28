"""quantize_model."""

from __future__ import annotations

import collections
import fnmatch
import itertools
from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.models.plan import fitting_type
from lowp_sycl.nn import swapping
from lowp_sycl.nn.packed import PackedWeight
from lowp_sycl.nn.swapping import Place
from lowp_sycl.quant.api import quantize
from lowp_sycl.quant.formats import parse

Model = TypeVar("Model", bound=torch.nn.Module)


def _matches(path: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern matches this module's name, or that of one around it."""
    names = list(itertools.accumulate(path.split("."), "{}.{}".format))
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns for name in names)


def _checked_patterns(skip: Any) -> list[str]:
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise LowpTypeError(
            'skip must hold patterns of module names, such as ["lm_head", "*.gate"]'
        )
    return patterns


def _fitting(format: str, row_size: int) -> str | None:
    """The format that rows of this size get. Only ggml's formats need whole blocks."""
    fmt = parse(format)[0]
    return format if fmt.ggml_type is None else fitting_type(fmt.name, row_size)


def _obstacle(places: list[Place], skipped: list[Place]) -> str | None:
    if skipped:
        return f"tied to {skipped[0].path}, which is skipped"
    if len({swapping.is_transposed(place.module) for place in places}) > 1:
        return "tied to its own transpose"
    return next(filter(None, map(swapping.obstacle, places)), None)


def _packed(place: Place, values: torch.Tensor, format: str, options: Any) -> PackedWeight:
    if values.is_meta:
        raise LowpValueError(
            f"{place.name} is on the meta device; fill the model first, as nn.load_weights does"
        )
    try:
        q = quantize(values.float() if values.dtype == torch.float64 else values, format, **options)
    except LowpValueError as error:
        raise LowpValueError(f"{place.name}: {error}") from error
    except LowpTypeError as error:
        raise LowpTypeError(f"{place.name}: {error}") from error
    packed: PackedWeight = PackedWeight(q).to(values.device)
    return packed


def quantize_model(
    model: Model, format: str, *, skip: Iterable[str] | str = (), **options: Any
) -> Model:
    """Swap the model's Linear and Embedding layers for quantized ones, in place, and return it.

    `options` are those of lp.quantize. `skip` has glob patterns of module names, and spares all
    that is inside those modules. Tied weights stay tied. Rows that fit no block of a ggml format
    get the format that `lowp-sycl quantize` falls back to. One warning names those, and every
    matrix that is left as it was. After an error the model is unchanged.
    """
    wanted, patterns, groups = (
        parse(format)[0],
        _checked_patterns(skip),
        swapping.tied_places(model),
    )
    if "out" in options:
        raise LowpTypeError("out is for one tensor, not for a model; leave it out")
    notes, swaps = collections.defaultdict(list), []
    paths = [path for path, _ in model.named_modules(remove_duplicate=False)]
    for pattern in patterns:
        if not any(fnmatch.fnmatchcase(path, pattern) for path in paths):
            notes["no module has a name that matches skip"].append(repr(pattern))
    for places in groups:
        first, skipped = places[0], [place for place in places if _matches(place.path, patterns)]
        weight, names = first.held, [place.name for place in places if place not in skipped]
        if names and isinstance(weight, PackedWeight):
            notes["left, quantized already"] += names
        if not (names and isinstance(weight, torch.nn.Parameter)):
            continue
        if torch.nn.parameter.is_lazy(weight):
            notes["left, since a lazy module has not run yet"] += names
        elif weight.ndim < 2:
            continue
        elif cause := _obstacle(places, skipped):
            notes[f"left in {weight.dtype} ({cause})"] += names
        else:
            values = weight.detach().T if swapping.is_transposed(first.module) else weight.detach()
            chosen, misfit = _fitting(format, values.shape[1]), f"rows of {values.shape[1]}"
            if chosen is None:
                notes[f"left in {weight.dtype} ({misfit} fit no block of {wanted})"] += names
                continue
            if parse(chosen)[0] is not wanted:
                notes[f"in {chosen} ({misfit} fit no block of {wanted})"] += names
            swaps.append((places, _packed(first, values, chosen, options)))
    for places, packed in swaps:
        swapping.swap(model, places, packed)
    swapping.leave_fused_paths(model)
    swapping.report("quantize_model", notes)
    return model
