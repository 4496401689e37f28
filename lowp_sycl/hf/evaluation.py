"""How far a quantized language model's predictions are from the original's."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lowp_sycl.errors import LowpValueError
from lowp_sycl.hf.streaming import Streamed, open_streamed
from lowp_sycl.hf.texts import check_same_tokens, chunks_of
from lowp_sycl.nn.onednn import OneDnnProducts

#: The most logits of one batch: 512 MiB for each model.
_BATCH_LOGITS = 1 << 27


class Estimate(NamedTuple):
    value: float
    standard_error: float

    @classmethod
    def of(cls, samples: torch.Tensor) -> Estimate:
        return cls(float(samples.mean()), float(samples.std()) / math.sqrt(len(samples)))

    def exp(self) -> Estimate:
        value = math.exp(min(self.value, 700))
        return Estimate(value, value * self.standard_error)


class Evaluation(NamedTuple):
    #: Those that were predicted.
    tokens: int
    kl_divergence: Estimate
    perplexity: Estimate
    original_perplexity: Estimate
    #: The share of tokens for which both models have the same favourite.
    same_top_token: Estimate


def _logits(model: Streamed, tokens: torch.Tensor, where: Path) -> torch.Tensor:
    """Only those of each chunk's second half count, since those tokens have enough context."""
    half = tokens.shape[1] // 2

    def second_half(_: Any, inputs: Any) -> Any:
        return (inputs[0][:, half:], *inputs[1:]) if inputs[0].shape[:2] == tokens.shape else None

    # The head is a large part of a small model's work.
    head = model.model.get_output_embeddings()
    with OneDnnProducts(), head.register_forward_pre_hook(second_half) if head else nullcontext():
        logits = model(tokens).logits[:, half - tokens.shape[1] : -1]
    if logits.isnan().any():
        raise LowpValueError(f"{where} gives NaN on this text")
    return logits


def _samples(ours: torch.Tensor, theirs: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    """From the logits of one chunk: a row of each token's figures, in Evaluation's order."""
    ours, theirs = ours.log_softmax(-1), theirs.log_softmax(-1)
    divergence = (theirs.exp() * (theirs - ours)).nan_to_num_(0).sum(-1)
    surprises = [-x.gather(-1, truth.to(x.device)[:, None])[:, 0] for x in (ours, theirs)]
    agreement = ours.argmax(-1) == theirs.argmax(-1)
    return torch.stack([divergence, *surprises, agreement], 1).cpu().double()


def evaluate(
    model: Path,
    original: Path,
    text: Path,
    most_chunks: int | None,
    queue: Any,
    progress: Callable[[float], None],
) -> Evaluation:
    """Each model is a folder or a GGUF. Both run in float32, on their decoded weights."""
    theirs = open_streamed(original, queue)
    own = theirs.model.config
    if not theirs.model.can_generate() or getattr(own, "is_encoder_decoder", False):
        raise LowpValueError(f"{original} is no language model that predicts each next token")
    ours = open_streamed(model, queue)
    # A folder's tokenizer is the model's own, and a GGUF's is converted.
    home, other = (model, original) if model.is_dir() > original.is_dir() else (original, model)
    chunks = chunks_of(text, home, own)[:most_chunks]
    check_same_tokens(chunks, home, other)
    samples: list[torch.Tensor] = []
    length = chunks.shape[1]
    for batch in chunks.split(
        max(min(_BATCH_LOGITS // own.get_text_config().vocab_size, 2048) // length, 1)
    ):
        found, expected = _logits(ours, batch, model), _logits(theirs, batch, original)
        if found.shape != expected.shape:
            raise LowpValueError(f"{model} has another vocabulary than {original}")
        samples += map(_samples, found, expected, batch[:, length // 2 + 1 :])
        progress(len(samples) / len(chunks))
    each = torch.cat(samples)
    divergence, surprise, original_surprise, agreement = map(Estimate.of, each.T)
    return Evaluation(len(each), divergence, surprise.exp(), original_surprise.exp(), agreement)
