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
from lowp_sycl.nn.origin import Origin, origin_of

_REMEDY = "pass tokenizer= to store the model's"
#: Code and a processor's settings, which serve beside any tokenizer.
_ACCESSORY = re.compile(r".*\.py|.*processor_config\.json")


def _default_tokenizer(origin: Origin) -> Any:
    """The model's own: a tokenizer, the Path of a folder that may have one, or None if it cannot be
    found, or told from another's."""
    weights = Path(origin.weights or origin.root)
    if weights.is_file():
        with contextlib.suppress(LowpError):
            return load_tokenizer(weights)
        return None
    if folders := list(filter(tokenizer_in, [weights] if origin.weights else origin.candidates)):
        return None if any(_has_other_ids(folders[0], own) for own in folders[1:]) else folders[0]
    if origin.root:
        return Path(origin.root) if Path(origin.root).is_dir() else None
    hub, folder, name = require("huggingface_hub"), None, origin.name
    # The hub's errors are of many kinds, and none is a reason to leave the model unsaved.
    with contextlib.suppress(Exception):
        # A model that is not in the cache did not come from the hub, whatever its name.
        loaded = (p for p in (weights, *weights.parents) if p.parent.name == "snapshots")
        cached = next(loaded, None) or Path(hub.try_to_load_from_cache(name, CONFIG)).parent
        if not tokenizer_in(cached):
            for file in filter(
                TOKENIZER.fullmatch, hub.list_repo_files(name, revision=cached.name)
            ):
                hub.hf_hub_download(name, file, revision=cached.name)
        folder = cached
    return folder


def _has_other_ids(folder: Path, own: Any) -> bool:
    """Whether the folder's tokenizer lacks some of `own`'s tokens, or numbers them otherwise."""
    with contextlib.suppress(LowpError):
        tokens = (load_tokenizer(own) if isinstance(own, Path) else own).get_vocab()
        return not tokens.items() <= load_tokenizer(folder).get_vocab().items()
    return False


def _vocabulary(config: dict[str, Any]) -> Any:
    return (config.get("text_config") or config).get("vocab_size")


def _misfit(folder: Path, size: Any) -> tuple[str, bool]:
    """How the folder's tokenizer differs from a model with `size` tokens, if it does, and whether
    it then gives ids that the model lacks."""
    before = _vocabulary(content_of(folder / CONFIG))
    if not isinstance(size, int) or before == size:
        return "", False
    try:
        with skeleton.quietly():
            auto = require("transformers").AutoTokenizer
            count = len(auto.from_pretrained(folder, trust_remote_code=False))
    except Exception:
        count = before or size
    # Embeddings are often padded, so a smaller tokenizer is wrong only if they were resized.
    fits = count == size or (count < size and before is None)
    return "" if fits else f"it has {count:,} tokens, and the model has {size:,}", count > size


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
    home, size = origin_of(model), _vocabulary(model.config.to_dict())
    name = home.name
    present, tokenizer, is_default = tokenizer_in(output), given, given is None
    # The default replaces only what an earlier save copied.
    users = {p for p in {*present, *output.glob("*.py")} if is_default and not is_our_copy(p)}
    has_own = any(not (_ACCESSORY.fullmatch(p.name) or "chat_template" in p.name) for p in users)
    own = _default_tokenizer(home) if is_default and name else None
    if own is not None and has_own and _has_other_ids(output, own):
        notes[f"the folder keeps its tokenizer, which is not the model's ({_REMEDY})"] = [name]
    if is_default and name and not has_own:
        tokenizer = own
        notes[f"no tokenizer was found ({_REMEDY})"] = [name] * (tokenizer is None and not present)
    with tempfile.TemporaryDirectory(dir=partial) as scratch:
        source, files = _files(tokenizer, Path(scratch))
        new = {output / path.relative_to(source): path for path in files}
        if source.resolve() == output.resolve():
            new = {}
        elif new and (misfit := (found := _misfit(source, size))[0]):
            if is_default and found[1]:
                notes[f"its tokenizer is not stored, since {misfit} ({_REMEDY})"], new = [name], {}
            else:
                notes[f"stored, though {misfit}"] = ["tokenizer"]
        copied = [path for target, path in new.items() if target not in users]
        copy_files(source, copied, partial, origin, lambda _: is_default)
    # What is left of an earlier tokenizer would be loaded with the new one.
    is_replaced = any(not _ACCESSORY.fullmatch(path.name) for path in new)
    if present and not is_replaced and (misfit := _misfit(output, size)[0]):
        notes[f"the folder keeps its tokenizer, though {misfit} ({_REMEDY})"] = [str(output)]
    stale = {path for path in present if is_replaced and not _ACCESSORY.fullmatch(path.name)}
    return sorted((stale | new.keys()) - users)
