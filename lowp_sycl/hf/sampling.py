"""Text that a language model writes itself, to calibrate on."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowp_sycl._extras import require
from lowp_sycl.hf.streaming import NotTheModels, Streamed, memory_of
from lowp_sycl.nn.fast_paths import FastPaths

#: The length of one passage. Many short ones cover more kinds of text than a few long ones, and
#: take fewer steps, each of which reads the whole model.
PASSAGE_TOKENS = 64
#: The share of the memory that the keys and values of one batch may take.
_CACHE_SHARE = 0.2
_MOST_PASSAGES = 256


def _passages_at_once(streamed: Streamed, length: int) -> int:
    config = streamed.model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1
    shared = min((getattr(config, "num_key_value_heads", None) or heads) / heads, 1)
    width = streamed.model.get_input_embeddings().weight.shape[-1]
    nbytes = 2 * 4 * len(streamed.layers) * width * shared * length
    return max(min(int(_CACHE_SHARE * memory_of(streamed.device) / nbytes), _MOST_PASSAGES), 1)


def sampled(
    streamed: Streamed,
    tokenizer: Any,
    first: list[int],
    shape: tuple[int, int],
    seed: int,
    progress: Callable[[float], object],
) -> Tensor:
    """Token ids in rows of `shape`. Each passage starts with `first` and a random token, and goes
    on at temperature 1, whatever the model's own settings for generating."""
    model, size, length = streamed.model, math.prod(shape), min(PASSAGE_TOKENS, shape[1])
    count, generator = math.ceil(size / length), torch.Generator().manual_seed(seed)
    usable = min(len(tokenizer), model.get_input_embeddings().weight.shape[0])
    words = torch.tensor(sorted(set(range(usable)) - set(tokenizer.all_special_ids)))
    starts = words[torch.randint(len(words), (count, 1), generator=generator)]
    starts = torch.cat([torch.tensor(first, dtype=torch.long).expand(count, -1), starts], 1)
    # Drawn beforehand, so that the size of a batch does not change the text.
    draws = torch.rand(count, length, generator=generator)
    passages: list[Tensor] = []

    def choose(ids: Tensor, scores: Tensor) -> Tensor:
        """Leaves one token for a greedy search to take."""
        done = sum(map(len, passages))
        try:
            progress((done + len(ids) * ids.shape[1] / length) / count)
        except Exception as error:
            raise NotTheModels from error
        sums = scores[:, :usable].softmax(-1).cumsum_(-1)
        own = draws[done : done + len(ids), ids.shape[1], None].to(sums.device) * sums[:, -1:]
        chosen = torch.searchsorted(sums, own, right=True).clamp_(max=sums.shape[1] - 1)
        return scores.fill_(-math.inf).scatter_(1, chosen, 0)

    model.generation_config = require("transformers").GenerationConfig(
        max_length=length, do_sample=False, use_cache=True
    )
    for batch in starts.chunk(math.ceil(count / _passages_at_once(streamed, length))):
        ids = batch.to(streamed.device)
        with streamed.running(), FastPaths(may_round=True):
            options = {"attention_mask": torch.ones_like(ids), "logits_processor": [choose]}
            passages.append(model.generate(input_ids=ids, **options).cpu())
    return torch.cat(passages).flatten()[:size].view(shape)
