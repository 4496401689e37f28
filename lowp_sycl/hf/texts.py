"""Cuts a text into chunks of tokens, as llama-perplexity and llama-imatrix do."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from lowp_sycl._extras import require
from lowp_sycl._files import read_text
from lowp_sycl.errors import LowpValueError
from lowp_sycl.hf import skeleton

CHUNK_TOKENS = 512
MAX_TEXT_BYTES = 64 << 20


def _tokenizer(model: Path) -> Any:
    folder, options = (model, {}) if model.is_dir() else (model.parent, {"gguf_file": model.name})
    try:
        with skeleton.quietly():
            auto = require("transformers").AutoTokenizer
            tokenizer = auto.from_pretrained(folder, trust_remote_code=False, **options)
        # For want of its files, transformers makes one that has only special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise FileNotFoundError("its files are missing")
    except Exception as error:
        raise LowpValueError(f"{model} has no tokenizer ({skeleton.first_line(error)})") from error
    return tokenizer


def chunks_of(text: Path, model: Path, config: Any) -> torch.Tensor:
    """A row of token ids for each whole chunk. `config` is transformers' object."""
    content, config = read_text(text, MAX_TEXT_BYTES), config.get_text_config()
    length = min(getattr(config, "max_position_embeddings", None) or CHUNK_TOKENS, CHUNK_TOKENS)
    tokenizer = _tokenizer(model)
    with skeleton.quietly():
        ids = tokenizer(content)["input_ids"] if content.strip() else []
    if len(ids) < length:
        raise LowpValueError(
            f"{text} has {len(ids):,} tokens, and {length} are needed, or about {length * 3 // 4} "
            "words; 10,000 words or more give a much better result"
        )
    if max(ids) >= getattr(config, "vocab_size", max(ids) + 1):
        raise LowpValueError(f"{model}: its tokenizer has tokens that the model lacks")
    chunks = torch.tensor(ids[: len(ids) // length * length]).view(-1, length)
    if tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id:
        chunks[:, 0] = tokenizer.bos_token_id
    return chunks
