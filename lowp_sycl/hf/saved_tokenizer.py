"""The tokenizer that nn.save_pretrained stores beside a model."""

from __future__ import annotations

import contextlib
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lowp_sycl._extras import require
from lowp_sycl.errors import LowpError
from lowp_sycl.hf import skeleton
from lowp_sycl.hf.companions import copy_files, is_our_copy
from lowp_sycl.hf.folder_files import TOKENIZER, content_of, tokenizer_in, visible
from lowp_sycl.hf.tokenizers import load_tokenizer
from lowp_sycl.models.safetensors.checkpoint import CONFIG
from lowp_sycl.nn.notes import Notes

_REMEDY = "pass tokenizer= to store the model's"
#: Code and a processor's settings, which serve beside any tokenizer.
_ACCESSORY = re.compile(r".*\.py|.*processor_config\.json")


def _default_tokenizer(name: str) -> Any:
    """That of the model with this `name_or_path`: a tokenizer, the Path of a folder that may have
    one, or None if it cannot be found."""
    if Path(name).is_dir() and (Path(name) / CONFIG).exists():
        return Path(name)
    if Path(name).exists() or name.endswith(".gguf"):
        with contextlib.suppress(LowpError):
            return load_tokenizer(name)
        return None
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


def _files(tokenizer: Any, scratch: Path) -> tuple[Path, list[Path]]:
    """A folder, and the tokenizer's files in it."""
    if isinstance(tokenizer, Path):
        return tokenizer, tokenizer_in(tokenizer)
    if tokenizer is not None:
        tokenizer.save_pretrained(scratch)
    return scratch, [path for path in visible(scratch, "**/*") if path.is_file()]


def store_tokenizer(
    model: Any, given: Any, partial: Path, output: Path, origin: Sequence[Path], notes: Notes
) -> list[Path]:
    """Into `partial`, whose files will move to `output`. Returns those there that it replaces."""
    name, size = str(model.name_or_path or ""), _vocabulary(model.config.to_dict())
    present, tokenizer, is_default = tokenizer_in(output), given, given is None
    # The default replaces only what an earlier save copied.
    users = {p for p in {*present, *output.glob("*.py")} if is_default and not is_our_copy(p)}
    has_own = any(not (_ACCESSORY.fullmatch(p.name) or "chat_template" in p.name) for p in users)
    if is_default and name and not has_own:
        tokenizer = _default_tokenizer(name)
        notes[f"no tokenizer was found ({_REMEDY})"] = [name] * (tokenizer is None and not present)
    with tempfile.TemporaryDirectory(dir=partial) as scratch:
        source, files = _files(tokenizer, Path(scratch))
        new = {output / path.relative_to(source): path for path in files}
        if source.resolve() == output.resolve():
            new = {}
        elif new and (misfit := _misfit(source, size)):
            if is_default:
                notes[f"its tokenizer is not stored, since {misfit} ({_REMEDY})"], new = [name], {}
            else:
                notes[f"stored, though {misfit}"] = ["tokenizer"]
        copied = [path for target, path in new.items() if target not in users]
        copy_files(source, copied, partial, origin, lambda _: is_default)
    # What is left of an earlier tokenizer would be loaded with the new one.
    is_replaced = any(not _ACCESSORY.fullmatch(path.name) for path in new)
    if present and not is_replaced and (misfit := _misfit(output, size)):
        notes[f"the folder keeps its tokenizer, though {misfit} ({_REMEDY})"] = [str(output)]
    stale = {path for path in present if is_replaced and not _ACCESSORY.fullmatch(path.name)}
    return sorted((stale | new.keys()) - users)
