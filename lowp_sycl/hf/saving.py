"""save_pretrained."""

from __future__ import annotations

import copy
import inspect
import json
import os
import re
from pathlib import Path
from typing import Any

from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.hf import skeleton
from lowp_sycl.hf.folder_files import content_of, weights_in
from lowp_sycl.models.access import restrict
from lowp_sycl.models.load import save_safetensors
from lowp_sycl.models.local_paths import without_paths
from lowp_sycl.models.output import new_file
from lowp_sycl.models.output_folder import whole_folder
from lowp_sycl.models.rules.modules import tied_places
from lowp_sycl.models.safetensors.checkpoint import CONFIG
from lowp_sycl.models.safetensors.file import OWN_MODEL
from lowp_sycl.nn.notes import check_model, listed
from lowp_sycl.nn.state import storable_codes

#: In the file's metadata: JSON with the type in which the model held each tensor, by name.
TYPES_KEY = "lowp_sycl.dtypes"
GENERATION = "generation_config.json"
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
    for name in CONFIG, GENERATION:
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
        **({GENERATION: model.generation_config} if model.can_generate() else {}),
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
    old = [path / name for name in (CONFIG, GENERATION, OWN_MODEL)]
    origin, code = _origin(model), _remote_code(model)
    with whole_folder(path, [], True, old, origin) as partial:
        for name, content in configs.items():
            with new_file(partial / name, origin) as file:
                file.write(f"{json.dumps(without_paths(content, code), indent=2)}\n".encode())
        save_safetensors(partial / OWN_MODEL, tensors, {TYPES_KEY: json.dumps(types)})
        restrict(partial / OWN_MODEL, origin)
