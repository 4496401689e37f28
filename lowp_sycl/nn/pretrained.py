"""save_pretrained and from_pretrained."""

from __future__ import annotations

import collections
import copy
import inspect
import json
import os
import re
from pathlib import Path
from typing import Any

import torch

from lowp_sycl._extras import require
from lowp_sycl.dtypes.formats import DTYPES
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.models import skeleton
from lowp_sycl.models.access import restrict
from lowp_sycl.models.folder_files import ADAPTER_CONFIG, content_of, weights_in
from lowp_sycl.models.hub import located
from lowp_sycl.models.load import Tensors, save_safetensors
from lowp_sycl.models.local_paths import without_paths
from lowp_sycl.models.output import new_file
from lowp_sycl.models.output_folder import whole_folder
from lowp_sycl.models.rules.modules import Place, tied_places
from lowp_sycl.models.safetensors.checkpoint import CONFIG, open_checkpoint, read_config
from lowp_sycl.models.safetensors.file import OWN_MODEL
from lowp_sycl.nn.codes import FLOATS
from lowp_sycl.nn.loading import fill
from lowp_sycl.nn.notes import Notes, check_model, listed, report
from lowp_sycl.nn.sources import Sources
from lowp_sycl.nn.state import storable_codes
from lowp_sycl.runtime.devices import host_queue

#: In the file's metadata: JSON with the type in which the model held each tensor, by name.
_TYPES_KEY = "lowp_sycl.dtypes"
_GENERATION = "generation_config.json"
_ADD_ADAPTER = "call peft.PeftModel.from_pretrained(model, folder)"
_OTHER_MODEL = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)")
#: Two configs of one model may differ in these.
_INCIDENTAL_KEYS = {"architectures", "dtype", "quantization_config", "transformers_version"}
#: A model that is trained, pruned or given more tokens keeps these: its type and its width.
_ARCHITECTURE_KEYS = "model_type", "hidden_size", "d_model", "n_embd"
#: torch.compile keeps a module in this attribute of a wrapper.
_COMPILED = "_orig_mod"


def _check_folder(path: Path, configs: dict[str, Any]) -> None:
    """That saving loses nothing but an earlier save of this architecture."""
    if other := next((p for p in path.glob("*") if _OTHER_MODEL.fullmatch(p.name)), None):
        raise LowpValueError(f"{path} holds another model, in {other.name}; give another folder")
    for name in CONFIG, _GENERATION:
        if os.path.lexists(path / name) and not (path / OWN_MODEL).exists():
            found, own = content_of(path / name), configs.get(name, {})
            settings = found.keys() - _INCIDENTAL_KEYS
            if not found or any(key not in own or own[key] != found[key] for key in settings):
                raise LowpValueError(
                    f"{path / name} is not this model's; move it away, or give another folder"
                )
    earlier = content_of(path / CONFIG)
    for key in _ARCHITECTURE_KEYS:
        if key in earlier and earlier[key] != configs[CONFIG].get(key):
            raise LowpValueError(
                f"{path} holds another model, whose {key} is {earlier[key]!r}; give another folder"
            )


def _plain(name: str) -> str:
    return name.replace(f"{_COMPILED}.", "")


def _origin(model: Any) -> list[Path]:
    """The local folder that the model was loaded from, if any, and the weights in it."""
    if not os.path.isdir(model.name_or_path or ""):
        return []
    folder = Path(model.name_or_path).resolve()
    return [folder, *filter(Path.exists, weights_in(folder))]


def _remote_code(model: Any) -> list[str]:
    """The text of the model's own modules, which transformers has copied to one folder."""
    if not type(model).__module__.startswith("transformers_modules."):
        return []
    files = Path(inspect.getfile(type(model))).parent.glob("*.py")
    return [path.read_text(errors="replace") for path in files]


def _check_structure(model: Any, config: dict[str, Any], path: Path) -> None:
    """That the config builds this model again. One with code of its own is built by its user."""
    if not skeleton.is_known(config):
        return
    built = skeleton.build(config, path / CONFIG, type(model))
    own, wanted = (
        {(_plain(name), x.numel()) for name, x in m.named_parameters(remove_duplicate=False)}
        for m in (model, built)
    )
    if names := sorted({name for name, _ in own ^ wanted}):
        raise LowpValueError(
            f"the model could not be loaded again, since its config describes another in "
            f"{listed(names)}; merge or remove its adapters, or update the config"
        )


def save_pretrained(model: Any, folder: str | os.PathLike[str]) -> None:
    """Store a model of transformers, in any formats, for `from_pretrained`.

    The folder gets the config, the generation config and the weights, each tied one once. It keeps
    its other files, such as a tokenizer's. One that holds a model in floats, another architecture
    or a config of something else is refused. If the model came from a local folder, no one may read
    the new files who may not read that.
    """
    check_model(model)
    model = getattr(model, _COMPILED, model)
    if not hasattr(model, "base_model_prefix") or hasattr(type(model), "peft_config"):
        raise LowpTypeError(
            f"model must be one of transformers, not a {type(model).__name__}; store its "
            "state_dict() with lp.save_safetensors, for nn.load_weights"
        )
    path = Path(folder)
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    vars(config).pop("quantization_config", None)
    objects = {
        CONFIG: config,
        **({_GENERATION: model.generation_config} if model.can_generate() else {}),
    }
    configs = {name: json.loads(own.to_json_string()) for name, own in objects.items()}
    _check_folder(path, configs)
    _check_structure(model, configs[CONFIG], path)
    tensors, types = {}, {}
    for places in tied_places(model):
        stored = [p for p in places if p.attribute not in p.module._non_persistent_buffers_set]
        for place in stored[:1]:
            held, name = place.held, _plain(place.name)
            tensors[name] = held.quantized() if storable_codes(place) else held
            types[name] = str(held.dtype).removeprefix("torch.")
    path.parent.mkdir(parents=True, exist_ok=True)
    old = [path / name for name in (CONFIG, _GENERATION, OWN_MODEL)]
    origin, code = _origin(model), _remote_code(model)
    with whole_folder(path, [], True, old, origin) as partial:
        for name, content in configs.items():
            with new_file(partial / name, origin) as file:
                file.write(f"{json.dumps(without_paths(content, code), indent=2)}\n".encode())
        save_safetensors(partial / OWN_MODEL, tensors, {_TYPES_KEY: json.dumps(types)})
        restrict(partial / OWN_MODEL, origin)


def _dtype_of(name: Any) -> Any:
    found = getattr(torch, name, None) if name in DTYPES else None
    return found if found in FLOATS else None


def _retype(places: list[Place], dtype: Any) -> None:
    if dtype and places[0].held.dtype in FLOATS:
        places[0].held.data = places[0].held.data.to(dtype)


def from_pretrained(
    folder: str | os.PathLike[str], *, model_class: Any = None, device: Any = None
) -> Any:
    """The model in a folder of `save_pretrained`, or in any checkpoint that lp.load_checkpoint
    reads, with its weights left quantized. `folder` may be a name on the hub.

    `model_class` is a class of transformers, or an Auto class; by default the config names it.
    `device` is torch's, such as "xpu". The model is in eval mode.
    """
    path = located(Path(folder))
    has_adapter = (path / ADAPTER_CONFIG).exists()
    if has_adapter and not (path / CONFIG).exists():
        raise LowpValueError(
            f"{folder} is an adapter; load its base model, and then {_ADD_ADAPTER}"
        )
    if not (path / CONFIG).exists():
        raise LowpValueError(f"{path} has no {CONFIG}; give a Hugging Face model's folder")
    config, checkpoint = read_config(path / CONFIG), open_checkpoint(path)
    stored = (_dtype_of(tensor.type) for tensor in checkpoint.tensors.values())
    dtype = _dtype_of(config.get("dtype") or config.get("torch_dtype"))
    dtype = dtype or next(filter(None, stored), torch.float32)
    model = skeleton.build(config, path / CONFIG, model_class, dtype)
    types = json.loads(checkpoint.read_metadata().get(_TYPES_KEY, "{}"))
    # transformers keeps some modules in float32, where float16 would overflow.
    wider = model._get_dtype_plan(dtype)
    groups = tied_places(model)
    for places in groups:
        name = places[0].name
        planned = (own for part, own in wider.items() if re.search(part.replace("*", ".*"), name))
        _retype(places, _dtype_of(types.get(name)) or next(planned, None))
    sources = Sources(model, Tensors(checkpoint, host_queue()))
    sources.check_complete([places for places in groups if places[0].held.is_meta])
    notes: Notes = collections.defaultdict(list)
    ignored = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    ignored = [*ignored, r"\.inv_freq$", r"\.position_ids$"]
    notes["not in the model"] = [
        k for k in sources.unused if not any(re.search(p, k) for p in ignored)
    ]
    notes[f"not applied ({_ADD_ADAPTER})"] = [ADAPTER_CONFIG] * has_adapter
    fill(model, sources, False, notes)
    # Pipelines look for further files under this name, and PEFT records it as an adapter's base.
    model.name_or_path = model.config.name_or_path = os.fspath(folder)
    if model.can_generate() and (path / _GENERATION).exists():
        content = read_config(path / _GENERATION)
        model.generation_config = require("transformers").GenerationConfig.from_dict(content)
    report("from_pretrained", notes)
    return model if device is None else model.to(device)
