"""save_pretrained."""

from __future__ import annotations

import contextlib
import copy
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lowp_sycl._extras import MissingExtraError
from lowp_sycl._text import listed
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.hf import interop, skeleton
from lowp_sycl.hf.checkpoint_config import Unloadable
from lowp_sycl.hf.export import Export
from lowp_sycl.hf.folder_files import ADAPTER_CONFIG, content_of, weights_in
from lowp_sycl.hf.quantizer import guard_saving
from lowp_sycl.hf.saved_tokenizer import store_tokenizer
from lowp_sycl.models.access import restrict
from lowp_sycl.models.load import save_safetensors
from lowp_sycl.models.local_paths import without_paths
from lowp_sycl.models.output import new_file, write_json
from lowp_sycl.models.output_folder import whole_folder
from lowp_sycl.models.rules.fused import mismatched
from lowp_sycl.models.rules.modules import Place, tied_places
from lowp_sycl.models.safetensors import compressed
from lowp_sycl.models.safetensors.checkpoint import CONFIG, is_scheme_part
from lowp_sycl.models.safetensors.file import OWN_MODEL, open_safetensors
from lowp_sycl.nn.notes import Notes, check_model, report
from lowp_sycl.nn.origin import Origin, origin_of
from lowp_sycl.nn.state import storable_codes

#: In the file's metadata: JSON with the type in which the model held each tensor, by name.
TYPES_KEY = "lowp_sycl.dtypes"
#: There too, if no weight was quantized.
_FLOATS_KEY = "lowp_sycl.floats"
GENERATION = "generation_config.json"
_CHECKPOINT = "model.safetensors"
#: Two configs of one model may differ in these.
_INCIDENTAL_KEYS = {"architectures", "dtype", "quantization_config", "transformers_version"}
#: A model that is trained, pruned or given more tokens keeps these: its type and its width.
_ARCHITECTURE_KEYS = "model_type", "hidden_size", "d_model", "n_embd"
#: torch.compile keeps a module in this attribute of a wrapper.
_COMPILED = "_orig_mod"


class Saved(NamedTuple):
    """How nn.save_pretrained stored a model."""

    #: "compressed-tensors" or "floats", which transformers and vLLM load too, or our "lowp_sycl".
    layout: str
    #: Why it is not compressed-tensors.
    reason: str = ""


def _is_earlier_save(path: Path) -> bool:
    if path.name != _CHECKPOINT:
        return path.name == OWN_MODEL
    try:
        file = open_safetensors(path)
    except (LowpValueError, OSError):
        return False
    # A tool that decodes the weights may hand the metadata on.
    metadata, is_packed = file.read_metadata(), any(map(is_scheme_part, file.tensors.values()))
    return TYPES_KEY in metadata and (is_packed or _FLOATS_KEY in metadata)


def _check_folder(path: Path, configs: dict[str, Any]) -> None:
    """That saving loses nothing but an earlier save of this architecture."""
    earlier = content_of(path / CONFIG)
    weights = [file for file in weights_in(path) if file.name != CONFIG]
    named = [path / str(name)] if (name := earlier.get("transformers_weights")) else []
    if other := next((p for p in weights + named if p.exists() and not _is_earlier_save(p)), None):
        raise LowpValueError(f"{path} holds another model, in {other.name}; give another folder")
    for name in CONFIG, GENERATION:
        if os.path.lexists(path / name) and not weights:
            found, own = content_of(path / name), configs.get(name, {})
            settings = found.keys() - _INCIDENTAL_KEYS
            if not found or any(key not in own or own[key] != found[key] for key in settings):
                raise LowpValueError(
                    f"{path / name} is not this model's; move it away, or give another folder"
                )
    for key in _ARCHITECTURE_KEYS:
        if key in earlier and earlier[key] != configs[CONFIG].get(key):
            raise LowpValueError(
                f"{path} holds another model, whose {key} is {earlier[key]!r}; give another folder"
            )


def _plain(name: str) -> str:
    return name.replace(f"{_COMPILED}.", "")


@contextlib.contextmanager
def _guarding_files(origin: Origin) -> Iterator[list[Path]]:
    """Those whose permissions limit the output's. A new private file stands in for private ones
    that are gone."""
    if (files := origin.local_files) or not origin.is_private:
        yield files
    else:
        with tempfile.NamedTemporaryFile() as stand_in:
            yield [Path(stand_in.name)]


def _structure(model: Any) -> set[tuple[str, int]]:
    return {(_plain(k), x.numel()) for k, x in model.named_parameters(remove_duplicate=False)}


def _rebuilt(model: Any, config: dict[str, Any], path: Path) -> Any:
    """What the config builds, which must be this model. One with code of its own is built by its
    user, and gives None."""
    if not skeleton.is_known(config):
        return None
    built = skeleton.build(config, path / CONFIG, type(model))
    names = {name for name, _ in _structure(model) ^ _structure(built)}
    # A tied weight is stored once, so only the config can tie it again.
    owner = dict(built.named_parameters(remove_duplicate=False))
    for places in tied_places(model):
        if len({id(owner.get(_plain(place.name))) for place in places}) > 1:
            names.add(places[-1].name)
    if names:
        raise LowpValueError(
            f"the model could not be loaded again, since its config describes another in "
            f"{listed(sorted(names))}; merge or remove its adapters, or update the config"
        )
    return built


def _stored_places(model: Any) -> dict[str, Place]:
    """Each tensor that a checkpoint has, under its first name."""
    found: dict[str, Place] = {}
    for places in tied_places(model):
        stored = [p for p in places if p.is_stored]
        found |= {_plain(place.name): place for place in stored[:1]}
    return found


def _write_weights(
    model: Any,
    built: Any,
    config: dict[str, Any],
    partial: Path,
    path: Path,
    origin: list[Path],
    notes: Notes,
) -> Saved:
    """With the config, into `partial`, whose files will move to `path`."""
    places = _stored_places(model)
    in_floats = not any(map(storable_codes, places.values()))
    types = {name: str(place.held.dtype).removeprefix("torch.") for name, place in places.items()}
    metadata = {TYPES_KEY: json.dumps(types)}
    try:
        if built is None:
            raise Unloadable("transformers lacks this architecture")
        if (path / ADAPTER_CONFIG).exists():
            raise Unloadable("the folder has an adapter, which transformers would apply")
        export = Export(built, places, config, path)
        write_json(partial / CONFIG, export.config, origin)
        with new_file(partial / _CHECKPOINT, origin) as file:
            export.write(file, metadata | ({_FLOATS_KEY: "1"} if in_floats else {}))
        export.verify(partial)
    except (Unloadable, LowpValueError, MissingExtraError) as cause:
        reason = str(cause)
    else:
        if in_floats:
            return Saved("floats", "no weight is quantized")
        notes["vLLM needs one format for the layers that it fuses with"] = mismatched(export.steps)
        guard_saving(model)
        return Saved(compressed.METHOD)
    for name in CONFIG, _CHECKPOINT:
        (partial / name).unlink(missing_ok=True)
    write_json(partial / CONFIG, config, origin)
    tensors = {k: p.held.quantized() if storable_codes(p) else p.held for k, p in places.items()}
    save_safetensors(partial / OWN_MODEL, tensors, metadata)
    restrict(partial / OWN_MODEL, origin)
    return Saved("lowp_sycl", reason)


def save_pretrained(model: Any, folder: str | os.PathLike[str], *, tokenizer: Any = None) -> Saved:
    """Store a model of transformers, in any formats, with its configs and its tokenizer.

    The weights are a compressed-tensors checkpoint if that holds their codes exactly and
    transformers loads it, or a plain one if none is quantized. Otherwise they are in our own file,
    and the result says why. `from_pretrained` loads them all.

    `tokenizer` may be a processor too. Without it, a tokenizer that you saved in the folder stays,
    and any other gives way to that of `model.name_or_path`, if that still fits the model.

    The folder keeps its other files. One that holds weights that we did not save, another
    architecture or an unrelated config is refused. If the model came from local files, no one may
    read the new files who may not read those.
    """
    check_model(model)
    model = getattr(model, _COMPILED, model)
    if hasattr(type(model), "peft_config"):
        raise LowpTypeError(
            "model is PEFT's; its own save_pretrained stores the adapter, and its "
            "merge_and_unload() gives a model of transformers"
        )
    is_foreign = getattr(getattr(model, "hf_quantizer", None), "pre_quantized", False)
    if is_foreign and any(name.endswith("_scale") for name, _ in model.named_parameters()):
        raise LowpValueError(
            "transformers loaded this model from a quantized checkpoint, in its own way; load that "
            "with nn.from_pretrained"
        )
    if not hasattr(model, "base_model_prefix"):
        raise LowpTypeError(
            f"model must be one of transformers, not a {type(model).__name__}; store its "
            "state_dict() with lp.save_safetensors, for nn.load_weights"
        )
    if tokenizer is not None and (
        not hasattr(tokenizer, "save_pretrained") or hasattr(tokenizer, "state_dict")
    ):
        raise LowpTypeError(
            f"tokenizer must be a tokenizer or a processor of transformers, not a "
            f"{type(tokenizer).__name__}"
        )
    if empty := next((k for k, x in model.named_parameters() if x.is_meta), None):
        raise LowpValueError(f"{empty} is on the meta device; bring the model into memory first")
    path = Path(folder)
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    for key in "quantization_config", "transformers_weights":
        vars(config).pop(key, None)
    objects = {
        CONFIG: config,
        **({GENERATION: model.generation_config} if model.can_generate() else {}),
    }
    configs = {name: json.loads(own.to_json_string()) for name, own in objects.items()}
    _check_folder(path, configs)
    built, notes = _rebuilt(model, configs[CONFIG], path), Notes()
    code = [file.read_text(errors="replace") for file in interop.remote_code(model)]
    configs = {name: without_paths(content, code) for name, content in configs.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    old = [path / name for name in (CONFIG, GENERATION, OWN_MODEL, _CHECKPOINT)]
    with (
        _guarding_files(origin_of(model)) as origin,
        whole_folder(path, [], True, old, origin) as partial,
    ):
        old += store_tokenizer(model, tokenizer, partial, path, origin, notes)
        if GENERATION in configs:
            write_json(partial / GENERATION, configs[GENERATION], origin)
        saved = _write_weights(model, built, configs[CONFIG], partial, path, origin, notes)
    report("save_pretrained", notes)
    return saved
