"""load_tokenizer."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from lowp_sycl._extras import require
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.hf import skeleton
from lowp_sycl.hf.gguf.tokenizer import tokenizer_of
from lowp_sycl.hf.hub import is_repository, located
from lowp_sycl.models.gguf.file import open_gguf


def _from_own_files(path: Path) -> Any:
    with skeleton.quietly():
        auto = require("transformers").AutoTokenizer
        tokenizer = auto.from_pretrained(str(path), trust_remote_code=False)
    # For want of its files, transformers makes one that has only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise FileNotFoundError("its files are missing")
    return tokenizer


def load_tokenizer(path: str | os.PathLike[str]) -> Any:
    """The tokenizer of a GGUF, a folder or a model on the hub, as an object of transformers.

    A GGUF's gives llama.cpp's ids, and has the file's chat template. A model's own code is not run.

        tokenizer = nn.load_tokenizer("model.gguf")
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    """
    if not isinstance(path, str | os.PathLike):
        raise LowpTypeError(
            f"path must be a string or a Path, such as a model's name_or_path, not a "
            f"{type(path).__name__}"
        )
    given, failure = Path(path), None
    require("transformers")
    # This comes first, so that no weights are downloaded for a tokenizer that has its own files.
    if given.is_dir() or is_repository(given):
        try:
            return _from_own_files(given)
        except Exception as error:
            failure = error
    if (found := located(given, or_gguf=True)).is_dir() and failure:
        cause = skeleton.first_line(failure)
        raise LowpValueError(f"{given} has no tokenizer ({cause})") from failure
    tokenizer = tokenizer_of(open_gguf(found))
    tokenizer.name_or_path = os.fspath(path)
    return tokenizer
