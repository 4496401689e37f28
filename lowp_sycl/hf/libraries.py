"""Which library a model's folder is for. Only transformers, and what builds on it, loads a
compressed-tensors checkpoint."""

from __future__ import annotations

from pathlib import Path

from lowp_sycl.errors import LowpValueError
from lowp_sycl.hf import skeleton
from lowp_sycl.hf.folder_files import ADAPTER_CONFIG, MODULES, visible
from lowp_sycl.models.safetensors.checkpoint import CONFIG, read_config

PIPELINE_INDEX = "model_index.json"
TO_SAFETENSORS = (
    "load the .bin files with transformers, call save_pretrained(FOLDER) on the model and on its "
    "tokenizer, and give that folder"
)
_IN_PYTORCH = (
    "load it with that library and call nn.quantize_model on {}; lp.save_safetensors stores its "
    "state_dict(), and nn.load_weights loads that"
)
_TRANSFORMERS_KEYS = {"architectures", "auto_map", "transformers_version"}


def _obstacle(folder: Path) -> str:
    if (folder / ADAPTER_CONFIG).exists():
        return (
            "holds a PEFT adapter; merge it into its base model with merge_and_unload(), call "
            "save_pretrained with a new folder, and give that folder"
        )
    unread = "does not load compressed-tensors checkpoints"
    if (folder / PIPELINE_INDEX).exists():
        route = _IN_PYTORCH.format("its unet or transformer")
        return f"is a pipeline of diffusers, which {unread}; {route}"
    if not visible(folder, "*.safetensors") and visible(folder, "pytorch_model*.bin"):
        return f"has no .safetensors weights; {TO_SAFETENSORS}"
    # Tensors with an empty config belong to no library, and lp.load_checkpoint reads them.
    config = read_config(folder / CONFIG) if (folder / CONFIG).exists() else {}
    route = _IN_PYTORCH.format("the model")
    if (folder / MODULES).exists() and not (folder / CONFIG).exists():
        return (
            "is a model of sentence-transformers whose first module is no Transformer in the "
            f"folder itself, but a Router for example; {_IN_PYTORCH.format('each Transformer')}"
        )
    for key, library in ("_diffusers_version", "diffusers"), ("pretrained_cfg", "timm"):
        if key in config and not skeleton.is_known(config):
            return f"is a model of {library}, which {unread}; {route}"
    is_named = "model_type" in config and not _TRANSFORMERS_KEYS.isdisjoint(config)
    if config.keys() - {"quantization_config"} and not (is_named or skeleton.is_known(config)):
        return (
            f"is another library's model, since its {CONFIG} names no architecture of "
            f"transformers; {route}"
        )
    return ""


def check_library(folder: Path, name: Path) -> None:
    """Refuses a model whose own library could not load the command's output. `name` is what the
    user calls it."""
    if obstacle := _obstacle(folder):
        raise LowpValueError(f"{name} {obstacle}")
