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
from lowp_sycl.dtypes.formats import DTYPES
from lowp_sycl.errors import LowpValueError
from lowp_sycl.hf import skeleton
from lowp_sycl.hf.folder_files import ADAPTER_CONFIG
from lowp_sycl.hf.hub import located
from lowp_sycl.hf.loading import fill
from lowp_sycl.hf.quantizer import guard_saving
from lowp_sycl.hf.saving import GENERATION, TYPES_KEY
from lowp_sycl.hf.sources import Sources
from lowp_sycl.models.load import HostTensors
from lowp_sycl.models.rules.modules import Place, tied_places
from lowp_sycl.models.safetensors.checkpoint import CONFIG, open_checkpoint, read_config
from lowp_sycl.nn.codes import FLOATS
from lowp_sycl.nn.notes import Notes, report
from lowp_sycl.runtime.devices import host_queue

_ADD_ADAPTER = "call peft.PeftModel.from_pretrained(model, folder)"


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
    types = json.loads(checkpoint.read_metadata().get(TYPES_KEY, "{}"))
    # transformers keeps some modules in float32, where float16 would overflow.
    wider = model._get_dtype_plan(dtype)
    groups = tied_places(model)
    for places in groups:
        name = places[0].name
        planned = (own for part, own in wider.items() if re.search(part.replace("*", ".*"), name))
        _retype(places, _dtype_of(types.get(name)) or next(planned, None))
    sources = Sources(model, HostTensors(checkpoint, host_queue()))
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
    if model.can_generate() and (path / GENERATION).exists():
        content = read_config(path / GENERATION)
        model.generation_config = require("transformers").GenerationConfig.from_dict(content)
    guard_saving(model)
    report("from_pretrained", notes)
    return model if device is None else model.to(device)
