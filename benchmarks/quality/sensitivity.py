"""Fits the constants of lowp_sycl/models/rules/budget.py to some models like Llama.

    python benchmarks/quality/sensitivity.py TEXT MODEL [MODEL ...]

Small errors in a matrix change the KL divergence by half their quadratic form in the Fisher
information. If they are independent, that is

    mean(|g|² |x|²) / mean(|x|²) * signal * NMSE / 2

where x is the matrix's input, g the gradient at its output of the log-likelihood of tokens that are
drawn from the model's own predictions, and `signal` a row's importance-weighted sum of squares.
The factor of the NMSE is the matrix's sensitivity. Each constant is a geometric mean.
"""

from __future__ import annotations

import argparse
import collections
import re
import statistics
from pathlib import Path

import gguf
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

CHUNKS, CHUNK_TOKENS = 8, 256
Samples = dict[str, list[float]]


def observe(model: torch.nn.Module, chunks: torch.Tensor) -> tuple[dict, dict]:
    """For each layer and the embedding, its inputs, and the squared norms of its gradients."""
    inputs, gradients = collections.defaultdict(list), collections.defaultdict(list)

    def note(module: torch.nn.Module, given: tuple, output: torch.Tensor) -> None:
        inputs[module].append(given[0][0].detach())
        output.requires_grad_().register_hook(
            lambda g: gradients[module].append(g[0].square().sum(1))
        )

    for module in model.modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            module.register_forward_hook(note)
    for chunk in chunks:
        logits = model(chunk[None], use_cache=False).logits[0]
        drawn = torch.multinomial(logits.detach().softmax(-1), 1)[:, 0]
        torch.nn.functional.cross_entropy(logits, drawn, reduction="sum").backward()
    return inputs, gradients


def outlier_power(norm: torch.Tensor, x: torch.Tensor) -> float:
    """With it, the activations that are estimated from a norm's weights add up to the true ones."""
    squares, powers = norm.square(), np.arange(0, 2, 0.01)
    totals = [float((squares * (squares / squares.mean()) ** p).sum()) for p in powers]
    return float(
        powers[np.abs(np.log(np.array(totals) / float(x.square().mean(0).sum()))).argmin()]
    )


def measure(name: str, text: str, samples: Samples) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
    chunks = ids[: len(ids) // CHUNK_TOKENS * CHUNK_TOKENS].view(-1, CHUNK_TOKENS)
    inputs, gradients = observe(model, chunks[:: len(chunks) // CHUNKS][:CHUNKS])
    layers = model.config.num_hidden_layers
    names, found = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers), {}
    for path, module in model.named_modules():
        if module not in inputs:
            continue
        x, g, weight = torch.cat(inputs[module]), torch.cat(gradients[module]), module.weight
        if isinstance(module, torch.nn.Embedding):
            samples["embedding"].append(float(g.mean() * weight.square().mean() / 2))
            continue
        sizes = x.square().sum(1)
        for_variance = float((g * sizes).mean() / sizes.mean() / 2)
        if module is model.get_output_embeddings():
            samples["logit"].append(for_variance)
            samples["outlier power"].append(outlier_power(model.model.norm.weight, x))
        else:
            signal = float((weight.square() @ x.square().mean(0)).mean())
            found[names.get_name(path)] = for_variance * signal, signal
    for tensor, (sensitivity, signal) in found.items():
        kind = re.sub(r"blk\.\d+\.", "", tensor)
        median = statistics.median(own for k, (_, own) in found.items() if k.endswith(kind))
        key = tensor if tensor == "blk.0.attn_output" else kind
        samples[key].append(sensitivity * layers / (signal / median) ** 0.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("models", nargs="+")
    given, samples = parser.parse_args(), collections.defaultdict(list)
    torch.manual_seed(0)
    for name in given.models:
        measure(name, given.text.read_text(), samples)
    for key, own in samples.items():
        mean = statistics.mean if key == "outlier power" else statistics.geometric_mean
        print(f"{key:20}{mean(own):8.2f}   from {min(own):.2f} to {max(own):.2f}")


if __name__ == "__main__":
    main()
