"""The tokenizer that nn.save_pretrained stores beside a model."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lowp_sycl._extras import require
from lowp_sycl.hf import skeleton
from lowp_sycl.hf.companions import copy_files, is_our_copy
from lowp_sycl.hf.folder_files import TOKENIZER, content_of, tokenizer_in, visible
from lowp_sycl.models.safetensors.checkpoint import CONFIG
from lowp_sycl.nn.notes import Notes

_REMEDY = "pass tokenizer= to store the model's"


def _default_folder(name: str) -> Path | None:
    """The folder that has the tokenizer of the model with this `name_or_path`, if it has one."""
    if Path(name).is_dir():
        return Path(name)
    hub, folder = require("huggingface_hub"), None
    # The hub's errors are of many kinds, and none is a reason to leave the model unsaved.
    with contextlib.suppress(Exception):
        # A model that is not in the cache did not come from the hub, whatever its name.
        cached = Path(hub.try_to_load_from_cache(name, CONFIG)).parent
        if not tokenizer_in(cached):
            for file in filter(
                TOKENIZER.fullmatch, hub.list_repo_files(name, revision=cached.name)
            ):
                hub.hf_hub_download(name, file, revision=cached.name)
        folder = cached
    return folder


def _vocabulary(config: dict[str, Any]) -> Any:
    return (config.get("text_config") or config).get("vocab_size")


def _misfit(folder: Path, size: Any) -> str:
    """How the folder's tokenizer differs from a model with `size` tokens, if it does."""
    before = _vocabulary(content_of(folder / CONFIG))
    if not isinstance(size, int) or before == size:
        return ""
    try:
        with skeleton.quietly():
            auto = require("transformers").AutoTokenizer
            count = len(auto.from_pretrained(folder, trust_remote_code=False))
    except Exception:
        count = before or size
    # Embeddings are often padded, so a smaller tokenizer is wrong only if they were resized.
    fits = count == size or (count < size and before is None)
    return "" if fits else f"it has {count:,} tokens, and the model has {size:,}"


def store_tokenizer(
    model: Any, tokenizer: Any, partial: Path, output: Path, origin: Sequence[Path], notes: Notes
) -> list[Path]:
    """Into `partial`, whose files will move to `output`. Returns those there that it replaces."""
    present, name = tokenizer_in(output), str(model.name_or_path or "")
    size, copied = _vocabulary(model.config.to_dict()), []
    if tokenizer is not None:
        with tempfile.TemporaryDirectory(dir=partial) as scratch:
            tokenizer.save_pretrained(source := Path(scratch))
            if misfit := _misfit(source, size):
                notes[f"stored, though {misfit}"] = ["tokenizer"]
            copied = [path for path in visible(source, "**/*") if path.is_file()]
            copy_files(source, copied, partial, origin)
    elif name and all(map(is_our_copy, present)):
        if (found := _default_folder(name)) is None:
            notes[f"no tokenizer was found ({_REMEDY})"] = [name] * (not present)
        elif found.resolve() != output.resolve() and (own := tokenizer_in(source := found)):
            if misfit := _misfit(source, size):
                notes[f"its tokenizer is not stored, since {misfit} ({_REMEDY})"] = [name]
            else:
                # The user may have put the model's code there.
                copied = [p for p in own if p.suffix != ".py" or not (output / p.name).exists()]
                copy_files(source, copied, partial, origin, lambda _: True)
    if not copied:
        if present and (misfit := _misfit(output, size)):
            notes[f"the folder keeps its tokenizer, though {misfit} ({_REMEDY})"] = [str(output)]
        return []
    # Files of the earlier tokenizer would be loaded with this one. Its code and a processor's
    # settings would not.
    new = {output / path.relative_to(source) for path in copied}
    return [p for p in present if p in new or not (p.suffix == ".py" or "processor" in p.name)]
