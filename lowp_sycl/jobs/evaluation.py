"""How far a quantized language model's predictions are from the original's."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lowp_sycl.errors import LowpValueError
from lowp_sycl.hf.gguf.vocabulary import Vocabulary
from lowp_sycl.hf.streaming import Streamed, on_best_device, open_streamed
from lowp_sycl.hf.tokenizers import load_tokenizer
from lowp_sycl.jobs.chunks import Chunker, in_batches
from lowp_sycl.jobs.data import Corpus
from lowp_sycl.jobs.progress import Report
from lowp_sycl.models.gguf.file import open_gguf
from lowp_sycl.models.safetensors import keys
from lowp_sycl.models.safetensors.checkpoint import find_scheme
from lowp_sycl.models.safetensors.file import open_safetensors
from lowp_sycl.nn.fast_paths import FastPaths
from lowp_sycl.runtime.devices import DeviceLike, queue_for

#: The most logits of one batch, which is 512 MiB for each model.
_BATCH_LOGITS = 1 << 27
#: The logits of so many tokens stay in a CPU's cache.
_CACHED_ROWS = 8


def _activation_notices(path: Path, weights_only: bool) -> list[str]:
    """Only weights are decoded, so a checkpoint that asks for more would seem better than it is."""
    scheme = find_scheme(path, open_safetensors(path))[1] if path.is_dir() else None
    if not isinstance(scheme, Mapping) or not (key := next(keys.on_activations(scheme), None)):
        return []
    # With "dequantize", transformers runs such a checkpoint on its weights alone too.
    if not (weights_only or scheme.get("dequantize") is True):
        raise LowpValueError(
            f"{path} also quantizes its activations or its cache ({key}), which evaluate does "
            "not do; pass --weights-only to measure its weights alone"
        )
    return [f"{path} also sets {key}, which is not applied; the figures are for its weights alone"]


def _tokens(model: Path, tokenizer: Any = None) -> dict[int, str]:
    """Empty if it has no tokenizer. A GGUF may have spaces where the original has their sign."""
    if model.is_dir():
        try:
            vocabulary = (tokenizer or load_tokenizer(model)).get_vocab()
        except LowpValueError:
            return {}
        tokens = {k: token for token, k in vocabulary.items()}
    else:
        tokens = dict(enumerate(Vocabulary(open_gguf(model)).tokens))
    return {k: token.replace("\u2581", " ") for k, token in tokens.items()}


def _logits(streamed: Streamed, tokens: Tensor) -> Tensor:
    """Only those of each chunk's second half count, since those tokens have enough context."""
    half = tokens.shape[1] // 2

    def second_half(_: Any, inputs: Any) -> Any:
        x, *others = inputs
        return (x[:, half:].contiguous(), *others) if x.shape[:2] == tokens.shape else None

    # The head is a large part of a small model's work.
    head = streamed.model.get_output_embeddings()
    with FastPaths(), head.register_forward_pre_hook(second_half) if head else nullcontext():
        return streamed(tokens).logits[:, half - tokens.shape[1] : -1]


def _samples(ours: Tensor, theirs: Tensor, truth: Tensor) -> Tensor:
    """From some tokens' logits, a row for each: the divergence, both models' negative
    log-likelihoods, and whether their favourites agree."""
    ours, theirs = ours.log_softmax(-1), theirs.log_softmax(-1)
    chances = theirs.exp()
    divergence = (theirs - ours).masked_fill_(chances == 0, 0).mul_(chances).sum(-1)
    surprises = [-x.gather(-1, truth.to(x.device)[:, None])[:, 0] for x in (ours, theirs)]
    agreement = (ours.argmax(-1) == theirs.argmax(-1)).where(~divergence.isnan(), math.nan)
    return torch.stack([divergence, *surprises, agreement], 1).cpu().double()


def _figures(samples: Tensor) -> dict[str, Any]:
    figures: dict[str, Any] = {"tokens": len(samples)}
    names = "kl_divergence", "perplexity", "original_perplexity", "same_top_token"
    for name, each in zip(names, samples.T, strict=True):
        value = each.mean()
        error = ((each - value).square().sum() / (len(each) - 1) / len(each)).sqrt()
        if name.endswith("perplexity"):
            value, error = value.exp(), value.exp() * error
        figures |= {name: float(value), f"{name}_error": float(error)}
    return figures


def run(
    model: Path,
    original: Path,
    corpus: Corpus,
    most_chunks: int | None,
    weights_only: bool,
    device: DeviceLike,
    report: Report,
) -> dict[str, Any]:
    """The fields of an Evaluation. Both models run in float32, on their decoded weights."""
    queue, opened = queue_for(device), [open_streamed(path) for path in (original, model)]
    for streamed in opened:
        if not streamed.predicts_tokens:
            raise LowpValueError(
                f"{streamed.where} is no language model that predicts each next token"
            )
    notices = [n for path in (model, original) for n in _activation_notices(path, weights_only)]
    # A folder's tokenizer is the model's own, and a GGUF's is converted.
    home, other = (model, original) if model.is_dir() > original.is_dir() else (original, model)
    chunker = Chunker(home, opened[0].model.config)
    chunks = chunker.leading(corpus, most_chunks)
    known, others = _tokens(home, chunker.tokenizer), _tokens(other)
    if others and any(known.get(k) != others.get(k) for k in chunks.unique().tolist()):
        raise LowpValueError(f"{other} has another tokenizer than {home}")
    length, vocabulary = chunker.length, opened[0].model.config.get_text_config().vocab_size

    def measure(where: torch.device) -> Tensor:
        theirs, ours = (streamed.on(where) for streamed in opened)
        samples: list[Tensor] = []
        for batch in in_batches(chunks, _BATCH_LOGITS // vocabulary):
            report("evaluating", len(samples) / len(chunks))
            found, expected = _logits(ours, batch), _logits(theirs, batch)
            # A converter may drop or add rows that only pad the vocabulary.
            size, padded = sorted(x.shape[-1] for x in (found, expected))
            if size < padded and (not others or size < len(known) - 1):
                raise LowpValueError(f"{model} has another vocabulary than {original}")
            judged = found[..., :size], expected[..., :size], batch[:, length // 2 + 1 :]
            for chunk in zip(*judged, strict=True):
                samples.append(torch.cat([*map(_samples, *(x.split(_CACHED_ROWS) for x in chunk))]))
        report("evaluating", 1)
        return torch.cat(samples)

    figures = _figures(on_best_device(measure, queue, notices))
    for path, name in (model, "perplexity"), (original, "original_perplexity"):
        notices += [f"{path} gives NaN on this text"] * math.isnan(figures[name])
    return figures | {"notices": [*notices, *corpus.notices, *chunker.notices]}
