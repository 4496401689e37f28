"""load_weights."""

from __future__ import annotations

import collections
import copy
from collections.abc import Mapping
from typing import Any

import torch

from lowp_sycl.array.tensors import to_torch
from lowp_sycl.dtypes.formats import VALUE_TYPES, resolve
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.models.load import Tensors
from lowp_sycl.nn import swapping
from lowp_sycl.nn.conversion import Model
from lowp_sycl.nn.packed import DESCRIPTION_KEY, PackedWeight, stored, unpacked
from lowp_sycl.nn.swapping import Place, listed
from lowp_sycl.quant.api import dequantize
from lowp_sycl.quant.quantized import Quantized

#: After a weight's name, these name the scales of codes that nothing has decoded.
_SCALES = ("_scale", "_scale_inv", "_scale_2", ".absmax")
_DESCRIPTION = f"packed.{DESCRIPTION_KEY}"

_Notes = dict[str, list[str]]


def _check_shape(place: Place, source: Any) -> None:
    if not hasattr(source, "shape"):
        raise LowpTypeError(f"{place.name} is a {type(source).__name__} in tensors, not an array")
    wanted, given = tuple(place.held.shape), tuple(source.shape)
    # llama.cpp's tools drop the leading axes of length 1.
    rank = max(len(given), len(wanted))
    if len({(1,) * (rank - len(shape)) + shape for shape in (given, wanted)}) > 1:
        raise LowpValueError(
            f"{place.name} has shape {given} in tensors, but {wanted} in the model"
        )


def _as_matrix(q: Quantized, shape: tuple[int, ...]) -> Quantized | None:
    """The same codes in `shape`. ggml's blocks follow each other, so any whole rows will do."""
    if q.shape == shape and not q._layout.crosses_rows:
        return q
    fmt = q._layout.format
    if fmt.ggml_type is None or shape[-1] % (fmt.block_size or 1):
        return None
    return Quantized.from_bytes(q.data.reshape(-1), q.format, shape, device=q.device)


def _values(place: Place, source: Any) -> torch.Tensor:
    """`source` in the shape and type of the tensor that it is for."""
    old = place.held
    if isinstance(source, Quantized):
        source = dequantize(source, old.dtype if resolve(old.dtype) in VALUE_TYPES else "float32")
    values = to_torch(source).detach()
    if old.is_floating_point() and not values.is_floating_point() and old.requires_grad:
        raise LowpTypeError(
            f"{place.name} is {values.dtype} in tensors, but {old.dtype} in the model; read a "
            "quantized checkpoint with lp.load_checkpoint"
        )
    return values.reshape(old.shape).to(old.dtype)


def _prepared(places: list[Place], source: Any, notes: _Notes) -> PackedWeight | torch.Tensor:
    """What these places will hold. It may be a view of `source`."""
    old, names = places[0].held, [place.name for place in places]
    if isinstance(source, Quantized):
        cause = next(filter(None, map(swapping.obstacle, places)), None)
        if any(swapping.is_transposed(place.module) for place in places):
            cause = "a Conv1D's weight is transposed"
        if cause is None and (matrix := _as_matrix(source, tuple(old.shape))) is not None:
            packed: PackedWeight = PackedWeight(matrix)
            return packed if old.data.is_meta else packed.to(old.data.device)
        notes[f"dequantized ({cause or 'its rows fit no block'})"] += names
    if isinstance(old, PackedWeight):
        raise LowpTypeError(
            f"{names[0]} is quantized in the model, but cannot stay so with the values in tensors; "
            "load them into a model that has not been quantized"
        )
    return _values(places[0], source)


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, PackedWeight) and isinstance(b, PackedWeight):
        return a.description == b.description and all(map(torch.equal, a.bits(), b.bits()))
    return isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) and torch.equal(a, b)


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


def _is_stored(place: Place) -> bool:
    return place.attribute not in place.module._non_persistent_buffers_set


def _compute_buffers(model: torch.nn.Module, places: list[Place]) -> None:
    """Fill buffers on the meta device that no checkpoint has, such as a rotation's frequencies.

    A model of transformers computes them in `_init_weights`. That also resets the module's
    parameters, so this comes before they are loaded.
    """
    owners = {path: m for path, m in model.named_modules() if hasattr(m, "_init_weights")}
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
        owners[around[-1]]._init_weights(module)
        for place, blank in zip(group, blanks, strict=True):
            if place.held is blank and blank._version == 0:
                setattr(module, place.attribute, blank.to("meta"))


def _with_quantized(tensors: Any) -> Mapping[str, Any]:
    """`tensors`, but with a Quantized for the entries of each quantized layer in a state dict."""
    if not isinstance(tensors, Mapping):
        raise LowpTypeError(
            f"tensors must be a mapping by name, not {type(tensors).__name__}; open a model with "
            "lp.load_checkpoint or lp.load_gguf"
        )
    layers = [name.removesuffix(_DESCRIPTION) for name in tensors if name.endswith(_DESCRIPTION)]
    if not layers:
        return tensors
    prefixes = tuple(f"{layer}packed." for layer in layers)
    found = {name: tensors[name] for name in tensors if not name.startswith(prefixes)}
    for layer, prefix in zip(layers, prefixes, strict=True):
        description, bits = stored(tensors, prefix)
        found[f"{layer}weight"] = unpacked(description, list(bits.values()))
    return found


def _absent(groups: list[list[Place]], tensors: Mapping[str, Any]) -> list[str]:
    needed = [places for places in groups if any(map(_is_stored, places))]
    return [places[0].name for places in needed if not any(p.name in tensors for p in places)]


def _matched(
    model: Any, tensors: Mapping[str, Any], strict: bool, notes: _Notes
) -> list[list[Place]]:
    """The model's tied places, once their names have been checked against those of `tensors`."""
    groups = swapping.tied_places(model)
    if _absent(groups, tensors) and hasattr(model, "tie_weights"):
        # accelerate's init_empty_weights unties the weights of a model of transformers.
        if all(x.is_meta for x in model.parameters()):
            model.tie_weights()
        groups = swapping.tied_places(model)
    names = {place.name for places in groups for place in places}
    absent, unused = _absent(groups, tensors), [name for name in tensors if name not in names]
    if scales := [n for n in unused for end in _SCALES if n.removesuffix(end) in names]:
        raise LowpValueError(
            f"tensors has {listed(scales)}, so its weights are codes and not values; read the "
            "folder with lp.load_checkpoint"
        )
    if absent and strict:
        has = f", and has {listed(unused)}, which the model lacks" if unused else ""
        raise LowpValueError(
            f"tensors lacks {listed(absent)}{has}; the names must be those of the float "
            "model's state_dict, and strict=False loads those that are"
        )
    for note, found in ("not in tensors", absent), ("not in the model", unused):
        if found:
            notes[note] = found
    return groups


def load_weights(model: Model, tensors: Mapping[str, Any], *, strict: bool = True) -> Model:
    """Fill the model, which may be on the meta device, from `tensors`, and return it.

    `tensors` comes from lp.load_checkpoint or lp.load_gguf, or is any model's state dict.
    A Quantized makes its Linear or Embedding a quantized layer, and is dequantized for any other
    module. Arrays are converted to the model's types. With `strict`, a weight that `tensors` lacks
    is an error. One warning names what was dequantized, unused or unfilled. After an error no value
    in the model has changed.
    """
    notes: _Notes = collections.defaultdict(list)
    # Only a file's look-ups give memory that nothing else holds.
    copies = not isinstance(tensors, Tensors)
    tensors = _with_quantized(tensors)
    groups = _matched(model, tensors, strict, notes)
    changes = []
    for places in groups:
        sources = {place: tensors[place.name] for place in places if place.name in tensors}
        for place, source in sources.items():
            _check_shape(place, source)
        news = [_prepared(places, source, notes) for source in sources.values()]
        if all(_same(news[0], new) for new in news[1:]):
            changes += [(places, new, True) for new in news[:1]]
            continue
        notes["untied, since their values differ"] += [place.name for place in sources]
        first = next(iter(sources))
        for place, new in zip(sources, news, strict=True):
            same = [p for p in places if p == place or (place == first and p not in sources)]
            changes.append((same, new, False))

    unstored = [p for places in groups for p in places if not _is_stored(p) and p.held.is_meta]
    _compute_buffers(model, [place for place in unstored if place.name not in tensors])
    # Tensors first: a quantized layer takes over the bias of the one that it replaces.
    for places, new, in_place in changes:
        if isinstance(new, torch.Tensor):
            _assign(places, new, in_place, copies)
    for places, new, _ in changes:
        if isinstance(new, PackedWeight):
            swapping.swap(model, places, copy.deepcopy(new) if copies else new)
    swapping.leave_fused_paths(model)
    if empty := [place.name for place in unstored if place.held.is_meta]:
        advice = "build the model under accelerate.init_empty_weights(), which keeps buffers"
        notes[f"still on the meta device, since no checkpoint holds them ({advice})"] = empty
    swapping.report("load_weights", notes)
    return model
