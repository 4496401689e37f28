"""A model that is named by its path, or by its name on the Hugging Face hub."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

from lowp_sycl._extras import require
from lowp_sycl.errors import LowpValueError
from lowp_sycl.hf.folder_files import DOCUMENT, NEEDED
from lowp_sycl.hf.libraries import PIPELINE_INDEX, TO_SAFETENSORS

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.gguf)(?<!\.safetensors)(?<!\.json)")
#: The weights in other forms, which would double the download, and those of a diffusers pipeline.
#: The modules of sentence-transformers, such as 2_Dense, may have only a .bin file.
_UNWANTED = """
    [!0-9]*.bin *.pt *.pth *.ckpt *.gguf *.h5 *.msgpack *.ot *.onnx *.onnx_data *.tflite *.mlmodel
    consolidated* original/* onnx/* openvino/* coreml/* runs/*
    */diffusion_pytorch_model* text_encoder*/*
"""
_LOG_IN = "log in with `hf auth login` or HF_TOKEN"


def _explained(error: Exception) -> str:
    errors = require("huggingface_hub.errors")
    causes = error, error.__cause__
    if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
        return f"the model is gated; ask for access on its page on the hub, and {_LOG_IN}"
    if any(isinstance(cause, errors.RepositoryNotFoundError) for cause in causes):
        return (
            "there is no such file or folder, and the hub has no public model of that name; for a "
            f"private one, {_LOG_IN}"
        )
    if isinstance(error, errors.LocalEntryNotFoundError):
        return (
            "the hub cannot be reached, and its cache has no .safetensors weights of that name; go "
            "online and unset HF_HUB_OFFLINE, or give the path of a folder"
        )
    cause = " ".join(str(error).split())[:200]
    return f"there is no such file or folder, and the hub does not give that model ({cause})"


def _downloaded(name: str) -> Path:
    hub, errors = require("huggingface_hub"), require("huggingface_hub.errors")
    try:
        return Path(hub.snapshot_download(name, ignore_patterns=_UNWANTED.split()))
    except Exception as error:
        # transformers caches only the files that it needs, which is no whole snapshot.
        if isinstance(error, errors.LocalEntryNotFoundError | errors.RepositoryNotFoundError):
            config = hub.try_to_load_from_cache(name, "config.json")
            if isinstance(config, str) and any(Path(config).parent.glob("*.safetensors")):
                return Path(config).parent
        raise LowpValueError(f"{name}: {_explained(error)}") from error


def located(model: Path) -> Path:
    """The path itself if it exists. Otherwise the hub's model of that name, in the local cache."""
    if model.exists():
        return model
    if not _NAME.fullmatch(str(model)) or model.parent.exists():
        raise LowpValueError(f"{model}: there is no such file or folder")
    folder = _downloaded(str(model))
    has_parts = any((folder / name).exists() for name in (PIPELINE_INDEX, "router_config.json"))
    if not any(folder.glob("*.safetensors*")) and not has_parts:
        raise LowpValueError(
            f"{model}: the repository has no .safetensors weights; {TO_SAFETENSORS}. For a GGUF, "
            f"fetch it with `hf download {model} FILE`, and give its path"
        )
    return folder


def uncached(model: Path, folder: Path) -> list[str]:
    """The files of the hub's `model` that would travel to an output, but are not in its `folder`.
    Where the cache has no list of the model's files, only the model card is known."""
    names = ["README.md"]
    with contextlib.suppress(Exception):
        names = [file.path for file in require("huggingface_hub").get_cached_repo_tree(str(model))]
    own = (name for name in names if NEEDED.fullmatch(name) or DOCUMENT.fullmatch(name))
    return [name for name in own if "/" not in name and not (folder / name).exists()]
