"""A model that is named by its path, or by its name on the Hugging Face hub."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lowp_sycl._extras import require
from lowp_sycl.errors import LowpValueError
from lowp_sycl.hf.folder_files import DOCUMENT, NEEDED
from lowp_sycl.hf.libraries import PIPELINE_INDEX, TO_SAFETENSORS

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.gguf)(?<!\.safetensors)(?<!\.json)")
_GGUF = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/(.+\.gguf)")
#: How the name of one part of a split GGUF ends.
_PART = re.compile(r"-\d{5}(-of-\d{5}\.gguf)$")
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
            "the hub cannot be reached, and its cache has no weights of that name; go online and "
            "unset HF_HUB_OFFLINE, or give a local path"
        )
    cause = " ".join(str(error).split())[:200]
    return f"there is no such file or folder, and the hub does not give that model ({cause})"


def _snapshot(name: str, is_quiet: bool, **patterns: Any) -> Path:
    bars = require("huggingface_hub.utils")
    with contextlib.ExitStack() as stack:
        if is_quiet and not bars.are_progress_bars_disabled():
            bars.disable_progress_bars()
            stack.callback(bars.enable_progress_bars)
        return Path(require("huggingface_hub").snapshot_download(name, **patterns))


def _downloaded(name: str, is_quiet: bool) -> Path:
    hub, errors = require("huggingface_hub"), require("huggingface_hub.errors")
    try:
        return _snapshot(name, is_quiet, ignore_patterns=_UNWANTED.split())
    except Exception as error:
        # transformers caches only the files that it needs, which is no whole snapshot.
        if isinstance(error, errors.LocalEntryNotFoundError | errors.RepositoryNotFoundError):
            config = hub.try_to_load_from_cache(name, "config.json")
            if isinstance(config, str) and any(Path(config).parent.glob("*.safetensors")):
                return Path(config).parent
        raise LowpValueError(f"{name}: {_explained(error)}") from error


def _downloaded_gguf(name: str, file: str, is_quiet: bool) -> Path:
    """With the other parts, if it is split."""
    pattern = _PART.sub(r"-?????\1", glob.escape(file))
    try:
        path = _snapshot(name, is_quiet, allow_patterns=pattern) / file
    except Exception as error:
        raise LowpValueError(f"{name}/{file}: {_explained(error)}") from error
    if not path.exists():
        raise LowpValueError(f"{name} has no file {file} on the hub")
    return path


def _only_gguf(model: Path, names: Iterable[str]) -> str | None:
    """Of the files in a folder or a repository. Image encoders and importance are no models."""
    ggufs = (name for name in names if re.fullmatch(r"(?!.*mmproj|(.*\W)?imatrix\.).*\.gguf", name))
    choices = sorted({_PART.sub(r"-00001\1", name) for name in ggufs})
    if len(choices) > 1:
        files = ", ".join(map(repr, choices))
        raise LowpValueError(f"{model} has several GGUFs; give {model}/FILE, with one of {files}")
    return choices[0] if choices else None


def _listing(name: str, cached: Path) -> list[str]:
    """The files of a repository; offline, those in its `cached` folder."""
    with contextlib.suppress(Exception):
        return list(require("huggingface_hub").list_repo_files(name))
    return [str(path.relative_to(cached)) for path in cached.rglob("*")]


def is_repository(model: Path) -> bool:
    """Whether it is no local path, and has the form of a name on the hub."""
    return bool(_NAME.fullmatch(str(model))) and not model.parent.exists()


def located(model: Path, or_gguf: bool = False, is_quiet: bool = False) -> Path:
    """The path itself if it exists. Otherwise the hub's model or GGUF of that name, in the local
    cache. With `or_gguf`, a folder or repository without other weights stands for its GGUF.
    A download that `is_quiet` shows no progress."""
    if model.exists():
        if or_gguf and model.is_dir() and not any(model.glob("*.safetensors*")):
            return model / (_only_gguf(model, os.listdir(model)) or "")
        return model
    if (named := _GGUF.fullmatch(str(model))) and not Path(model.parts[0]).exists():
        return _downloaded_gguf(named[1], named[2], is_quiet)
    if not is_repository(model):
        raise LowpValueError(f"{model}: there is no such file or folder")
    folder = _downloaded(str(model), is_quiet)
    has_parts = any((folder / name).exists() for name in (PIPELINE_INDEX, "router_config.json"))
    if any(folder.glob("*.safetensors*")) or has_parts:
        return folder
    if or_gguf and (file := _only_gguf(model, _listing(str(model), folder))):
        return _downloaded_gguf(str(model), file, is_quiet)
    raise LowpValueError(
        f"{model}: the repository has no .safetensors weights; {TO_SAFETENSORS}. For a GGUF, give "
        f"{model}/FILE.gguf"
    )


def origin_of(folder: Path) -> tuple[str, str] | None:
    """The name and the revision of a model whose folder is in the hub's cache."""
    found = re.search(r"/models--([^/]+)/snapshots/([0-9a-f]{40})\Z", str(folder.resolve()))
    return (found[1].replace("--", "/"), found[2]) if found else None


def uncached(model: Path, folder: Path) -> list[str]:
    """The files of the hub's `model` that would travel to an output, but are not in its `folder`.
    Where the cache has no list of the model's files, only the model card is known."""
    names = ["README.md"]
    with contextlib.suppress(Exception):
        names = [file.path for file in require("huggingface_hub").get_cached_repo_tree(str(model))]
    own = (name for name in names if NEEDED.fullmatch(name) or DOCUMENT.fullmatch(name))
    return [name for name in own if "/" not in name and not (folder / name).exists()]
