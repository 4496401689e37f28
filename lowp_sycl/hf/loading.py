"""load_weights."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

import torch

from lowp_sycl.array.tensors import to_torch
from lowp_sycl.dtypes.formats import VALUE_TYPES, resolve
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.hf import interop
from lowp_sycl.hf.sources import Found, Sources
from lowp_sycl.models.load import Tensors
from lowp_sycl.models.rules.modules import Place, tied_places
from lowp_sycl.nn import layers
from lowp_sycl.nn.conversion import Model
from lowp_sycl.nn.notes import Notes, check_model, report
from lowp_sycl.nn.weight import QuantizedWeight, codes_of
from lowp_sycl.quant.api import dequantize
from lowp_sycl.quant.quantized import Quantized


def _wanted_shape(place: Place, source: Any) -> tuple[int, ...]:
    """A Quantized is (..., outputs, inputs), however the module holds its floats."""
    shape = tuple(place.held.shape)
    is_turned = place.is_transposed and len(shape) > 1 and isinstance(source, Quantized)
    return (*shape[:-2], shape[-1], shape[-2]) if is_turned else shape


def check_shape(place: Place, source: Any) -> None:
    if not hasattr(source, "shape"):
        raise LowpTypeError(f"{place.name} is a {type(source).__name__} in tensors, not an array")
    wanted, given = _wanted_shape(place, source), tuple(source.shape)
    # llama.cpp's tools drop the leading axes of length 1.
    rank = max(len(given), len(wanted))
    if len({(1,) * (rank - len(shape)) + shape for shape in (given, wanted)}) > 1:
        raise LowpValueError(
            f"{place.name} has shape {given} in tensors, but {wanted} in the model"
        )


def _in_shape(q: Quantized, shape: tuple[int, ...]) -> Quantized | None:
    """The same codes in `shape`. ggml's blocks follow each other, so any whole rows will do."""
    if q.shape == shape and not q._layout.crosses_rows:
        return q
    fmt = q._layout.format
    if fmt.ggml_type is None or shape[-1] % (fmt.block_size or 1):
        return None
    return Quantized.from_bytes(q.data.reshape(-1), q.format, shape, device=q.device)


def float_values(place: Place, source: Any) -> torch.Tensor:
    """`source` in the shape and type of the tensor that it is for."""
    old = place.held
    if isinstance(source, Quantized):
        wide = dequantize(source, old.dtype if resolve(old.dtype) in VALUE_TYPES else "float32")
        source = to_torch(wide).mT if place.is_transposed and old.ndim > 1 else wide
    values = to_torch(source).detach()
    if old.is_floating_point() and not values.is_floating_point() and old.requires_grad:
        raise LowpTypeError(
            f"{place.name} is {values.dtype} in tensors, but {old.dtype} in the model; read a "
            "quantized checkpoint with lp.load_checkpoint"
        )
    return values.reshape(old.shape).to(old.dtype).contiguous()


def _prepared(places: list[Place], source: Any, notes: Notes) -> torch.Tensor:
    """What these places will hold. It may be a view of `source`."""
    old, names = places[0].held, [place.name for place in places]
    if isinstance(source, Quantized):
        cause = layers.obstacle(places)
        if not (isinstance(old, torch.nn.Parameter) and places[0].is_for_products):
            cause = f"a {type(places[0].module).__name__} cannot use a quantized weight"
        if not cause and (q := _in_shape(source, _wanted_shape(places[0], source))) is not None:
            weight = QuantizedWeight.of(q, old.dtype)
            return weight if old.is_meta else weight.to(old.device)
        notes[f"dequantized ({cause or 'its rows fit no block'})"] += names
    if isinstance(old, QuantizedWeight):
        raise LowpTypeError(
            f"{names[0]} is quantized in the model, but cannot stay so with the values in tensors; "
            "load them into a model that has not been quantized"
        )
    return float_values(places[0], source)


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (first := codes_of(a)) and (second := codes_of(b)):
        is_alike = first.description == second.description
        return is_alike and all(map(torch.equal, first.bits, second.bits))
    return not any(map(codes_of, (a, b))) and torch.equal(a, b)


def _assign(places: list[Place], values: torch.Tensor, in_place: bool, copies: bool) -> None:
    old = places[0].held
    if in_place and not old.is_meta:
        old.detach().copy_(values)
        return
    values = values.to(values.device if old.is_meta else old.device, copy=copies or not in_place)
    if isinstance(old, torch.nn.Parameter):
        values = torch.nn.Parameter(values, old.requires_grad)
    for place in places:
        setattr(place.module, place.attribute, values)


def _compute_buffers(model: torch.nn.Module, places: list[Place]) -> None:
    """Fill buffers on the meta device that no checkpoint has, such as a rotation's frequencies.

    A model of transformers computes them as it initializes a module. That also resets its
    parameters, so this comes before they are loaded.
    """
    owners = interop.initializers(model)
    modules = collections.defaultdict(list)
    for place in places:
        modules[place.path].append(place)
    for path, group in modules.items():
        around = [name for name in owners if not name or f"{path}.".startswith(f"{name}.")]
        module = group[0].module
        if not around or not all(x.is_meta for x in module.parameters()):
            continue
        # A blank's version tells whether it was written to, and inference mode keeps none.
        with torch.inference_mode(False):
            blanks = [torch.empty_like(place.held, device="cpu") for place in group]
        for place, blank in zip(group, blanks, strict=True):
            setattr(module, place.attribute, blank)
        owners[around[-1]](module)
        for place, blank in zip(group, blanks, strict=True):
            if place.held is blank and blank._version == 0:
                setattr(module, place.attribute, blank.to("meta"))


def _tie(model: Any) -> None:
    """accelerate's init_empty_weights unties the weights of a model of transformers."""
    if hasattr(model, "tie_weights") and all(x.is_meta for x in model.parameters()):
        model.tie_weights()


def _changes(groups: list[list[Place]], sources: Found, notes: Notes) -> list[Any]:
    """The places, their new tensor, and whether it may go into the old one's memory."""
    changes = []
    for places in groups:
        given = {p: sources.found[p.name]() for p in places if p.name in sources.found}
        for place, source in given.items():
            check_shape(place, source)
        news = [_prepared(places, source, notes) for source in given.values()]
        if all(_same(news[0], new) for new in news[1:]):
            changes += [(places, new, True) for new in news[:1]]
            continue
        notes["untied, since their values differ"] += [place.name for place in given]
        first = next(iter(given))
        for place, new in zip(given, news, strict=True):
            same = [p for p in places if p == place or (place == first and p not in given)]
            changes.append((same, new, False))
    return changes


def fill(model: torch.nn.Module, sources: Found, copies: bool, notes: Notes) -> None:
    """Without `copies`, the model may keep the memory that the sources give."""
    groups = tied_places(model)
    changes = _changes(groups, sources, notes)
    unstored = [p for places in groups for p in places if not p.is_stored and p.held.is_meta]
    _compute_buffers(model, [place for place in unstored if place.name not in sources.found])
    for places, new, in_place in changes:
        if isinstance(new, QuantizedWeight):
            layers.install(places, new.clone() if copies else new)
        else:
            _assign(places, new, in_place, copies)
    advice = "build the model under accelerate.init_empty_weights(), which keeps buffers"
    empty = [place.name for place in unstored if place.held.is_meta]
    notes[f"still on the meta device, since no checkpoint holds them ({advice})"] = empty
    notes["dequantized (transformers rearranges them)"] = sources.decoded


def load_weights(model: Model, tensors: Mapping[str, Any], *, strict: bool = True) -> Model:
    """Fill the model, which may be on the meta device, from `tensors`, and return it.

    `tensors` comes from lp.load_checkpoint or lp.load_gguf, or is any model's state dict.
    A model of transformers also takes the names that its checkpoints have. A Quantized stays one in
    a layer or a stack of experts, and is dequantized for any other module. Arrays are converted to
    the model's types. With `strict`, a weight that `tensors` lacks is an error. One warning names
    what was dequantized, unused or unfilled. After an error no value in the model has changed.
    """
    check_model(model)
    _tie(model)
    sources = Sources(model, tensors)
    needed = [places for places in tied_places(model) if any(p.is_stored for p in places)]
    if strict:
        sources.check_complete(needed)
    notes: Notes = collections.defaultdict(list)
    notes["not in tensors"], notes["not in the model"] = sources.absent(needed), [*sources.unused]
    # Only a file's look-ups give memory that nothing else holds.
    fill(model, sources, not isinstance(tensors, Tensors), notes)
    report("load_weights", notes)
    return model
