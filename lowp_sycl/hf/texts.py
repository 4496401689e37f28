"""Cuts a text into chunks of tokens, as llama-perplexity and llama-imatrix do."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from lowp_sycl._files import read_text
from lowp_sycl.errors import LowpValueError
from lowp_sycl.hf import skeleton
from lowp_sycl.hf.gguf.vocabulary import Vocabulary
from lowp_sycl.hf.tokenizers import load_tokenizer
from lowp_sycl.models.gguf.file import open_gguf

CHUNK_TOKENS = 512
MAX_TEXT_BYTES = 64 << 20


def chunks_of(text: Path, model: Path, config: Any) -> torch.Tensor:
    """A row of token ids for each whole chunk. `config` is transformers' object."""
    content, config = read_text(text, MAX_TEXT_BYTES), config.get_text_config()
    length = min(getattr(config, "max_position_embeddings", None) or CHUNK_TOKENS, CHUNK_TOKENS)
    tokenizer = load_tokenizer(model)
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


def _tokens(model: Path, ids: list[int]) -> list[str] | None:
    """None if it has no tokenizer. A GGUF may have spaces where the original has their sign."""
    if model.is_dir():
        try:
            tokens = {k: token for token, k in load_tokenizer(model).get_vocab().items()}
        except LowpValueError:
            return None
    else:
        tokens = dict(enumerate(Vocabulary(open_gguf(model)).tokens))
    return [tokens.get(k, "").replace("\u2581", " ") for k in ids] if tokens else None


def check_same_tokens(chunks: torch.Tensor, home: Path, other: Path) -> None:
    """That the ids which `home` gave for a text mean the same to `other`."""
    ids = chunks.unique().tolist()
    if (own := _tokens(other, ids)) and own != _tokens(home, ids):
        raise LowpValueError(f"{other} has another tokenizer than {home}")
