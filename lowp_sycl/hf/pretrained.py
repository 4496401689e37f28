"""from_pretrained."""

from __future__ import annotations

import collections
import json
import os
import re
from pathlib import Path
from typing import Any

import torch

from lowp_sycl._extras import require
from lowp_sycl.dtypes.formats import DTYPES, resolve
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.hf import interop, skeleton
from lowp_sycl.hf.folder_files import ADAPTER_CONFIG
from lowp_sycl.hf.gguf import model as gguf
from lowp_sycl.hf.hub import located
from lowp_sycl.hf.loading import fill
from lowp_sycl.hf.quantizer import guard_saving
from lowp_sycl.hf.saving import GENERATION, TYPES_KEY
from lowp_sycl.hf.sources import Sources
from lowp_sycl.models.gguf.file import is_gguf, open_gguf
from lowp_sycl.models.load import HostTensors
from lowp_sycl.models.rules.modules import tied_places
from lowp_sycl.models.safetensors.checkpoint import CONFIG, config_in, open_checkpoint, read_config
from lowp_sycl.nn.codes import FLOATS
from lowp_sycl.nn.notes import Notes, report
from lowp_sycl.nn.origin import note_origin
from lowp_sycl.runtime.devices import host_queue

_ADD_ADAPTER = "call peft.PeftModel.from_pretrained(model, folder)"


def _dtype_of(name: Any) -> Any:
    found = getattr(torch, name, None) if name in DTYPES else None
    return found if found in FLOATS else None


def _asked_dtype(dtype: Any) -> Any:
    """None leaves the choice to the files."""
    if dtype is None or dtype == "auto":
        return None
    if not (found := _dtype_of(resolve(dtype).name)):
        raise LowpTypeError(f"dtype must be a float of 16 bits or more, not {dtype}")
    return found


def _set_types(model: Any, dtype: Any, stored: dict[str, str]) -> None:
    wider = interop.wider_types(model, dtype)
    for place, *_ in tied_places(model):
        planned = (own for pattern, own in wider.items() if re.search(pattern, place.name))
        own = _dtype_of(stored.get(place.name)) or next(planned, None)
        if own and place.held.dtype in FLOATS:
            place.held.data = place.held.data.to(own)


def _from_gguf(path: Path, model_class: Any, asked: Any, notes: Notes) -> Any:
    # float32 is the type of llama.cpp's activations, and holds each of a file's floats exactly.
    file, dtype = open_gguf(path), asked or torch.float32
    model, weights = gguf.build(file, dtype, model_class)
    gguf.set_generation(model, file, notes)
    _set_types(model, dtype, {})
    fill(model, weights, False, notes)
    return model


def _from_folder(path: Path, folder: object, model_class: Any, asked: Any, notes: Notes) -> Any:
    has_adapter = (path / ADAPTER_CONFIG).exists()
    if has_adapter and not (path / CONFIG).exists():
        raise LowpValueError(
            f"{folder} is an adapter; load its base model, and then {_ADD_ADAPTER}"
        )
    config, checkpoint = config_in(path), open_checkpoint(path)
    stored = (_dtype_of(tensor.type) for tensor in checkpoint.tensors.values())
    dtype = asked or _dtype_of(config.get("dtype") or config.get("torch_dtype"))
    dtype = dtype or next(filter(None, stored), torch.float32)
    model = skeleton.build(config, path / CONFIG, model_class, dtype)
    types = json.loads(checkpoint.read_metadata().get(TYPES_KEY, "{}"))
    _set_types(model, dtype, {} if asked else types)
    sources = Sources(model, HostTensors(checkpoint, host_queue()))
    sources.check_complete([places for places in tied_places(model) if places[0].held.is_meta])
    ignored = [*interop.ignorable_keys(model), r"\.inv_freq$", r"\.position_ids$"]
    notes["not in the model"] = [
        k for k in sources.unused if not any(re.search(p, k) for p in ignored)
    ]
    notes[f"not applied ({_ADD_ADAPTER})"] = [ADAPTER_CONFIG] * has_adapter
    fill(model, sources, False, notes)
    if model.can_generate() and (path / GENERATION).exists():
        content = read_config(path / GENERATION)
        model.generation_config = require("transformers").GenerationConfig.from_dict(content)
    return model


def from_pretrained(
    folder: str | os.PathLike[str],
    *,
    model_class: Any = None,
    device: Any = None,
    dtype: Any = None,
) -> Any:
    """A model of transformers in eval mode, with its weights left quantized.

    `folder` is a folder of `save_pretrained`, any checkpoint that lp.load_checkpoint reads, or a
    GGUF. On the hub it is "owner/name", or "owner/name/file.gguf".
    `model_class` is a class of transformers, or an Auto class; by default the config names it.
    `device` is torch's, such as "xpu". `dtype` is that of the activations and of the weights that
    are not quantized: by default a folder's own, and float32 for a GGUF.

        model = nn.from_pretrained("model.gguf")
    """
    asked = _asked_dtype(dtype)
    notes: Notes = collections.defaultdict(list)
    if is_gguf(path := located(Path(folder), or_gguf=True)):
        model = _from_gguf(path, model_class, asked, notes)
    else:
        model = _from_folder(path, folder, model_class, asked, notes)
    # Pipelines look for further files under this name, and PEFT records it as an adapter's base.
    model.name_or_path = model.config.name_or_path = os.fspath(folder)
    note_origin(model, path)
    guard_saving(model)
    report("from_pretrained", notes)
    return model if device is None else model.to(device)
