"""Whole quantized models in PyTorch, each beside the same model in bfloat16.

Language models run under transformers' `generate` with its default settings, and every ratio is of
speeds. SmolLM2 comes from huggingface.co. The other models have random weights.
"""

from __future__ import annotations

import copy
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import diffusers
import peft
import torch
import transformers
from harness import options, race, verdict

from lowp_sycl import nn

SMOLLM2 = "HuggingFaceTB/SmolLM2-360M-Instruct"
FORMATS = "q4_0", "int4:64"
PEAK = """if True:
    import re, sys, torch, transformers
    options = {"dtype": torch.bfloat16}
    if sys.argv[2:]:
        from lowp_sycl import nn
        options["quantization_config"] = nn.LowpConfig(sys.argv[2])
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], **options)
    model.generate(torch.arange(100, 116)[None], max_new_tokens=16, min_new_tokens=16)
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""

Models = dict[str, Any]


def shrunk(size: int) -> int:
    """Below the default --log2-elements, the models have fewer layers and their inputs less."""
    return max(size * OPTIONS.elements >> 25, 1)


def in_each_format(model: Any) -> Models:
    model = model.bfloat16().eval()
    return {"bfloat16": model} | {f: nn.quantize_model(copy.deepcopy(model), f) for f in FORMATS}


def compare(name: str, models: Models, job: Callable[[Any], object], target: float | None) -> None:
    if OPTIONS.wants(name):
        seconds = race({key: partial(job, model) for key, model in models.items()}, OPTIONS.rounds)
        theirs = seconds.pop("bfloat16")
        ratios = [
            f"{key} {verdict(theirs / own, 'bfloat16', target)}" for key, own in seconds.items()
        ]
        print(f"{name:36} bfloat16 {theirs * 1e3:7.1f} ms  ", "  ".join(ratios), flush=True)


def token_ids(sequences: int, length: int) -> torch.Tensor:
    """Of running text, so that a trained model's activations are its usual ones."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    text = "\n".join(filter(None, (getattr(torch.nn, name).__doc__ for name in ("LSTM", "GRU"))))
    ids = tokenizer(text, return_tensors="pt").input_ids
    return ids[0, : sequences * length].view(sequences, length)


def generating(sequences: int, prompt: int, tokens: int) -> Callable[[Any], object]:
    ids, tokens = token_ids(sequences, shrunk(prompt)), shrunk(tokens)
    lengths = {"max_new_tokens": tokens, "min_new_tokens": tokens}
    return lambda model: model.generate(ids, attention_mask=torch.ones_like(ids), **lengths)


def calling(**inputs: Any) -> Callable[[Any], object]:
    return torch.no_grad()(lambda model: model(**inputs))


def smollm2() -> None:
    load = transformers.AutoModelForCausalLM.from_pretrained
    models = in_each_format(load(SMOLLM2, num_hidden_layers=shrunk(32)))
    compare("SmolLM2-360M, one sequence", models, generating(1, 16, 32), 1.5)
    compare("SmolLM2-360M, eight sequences", models, generating(8, 16, 32), 1)
    compare("SmolLM2-360M, a prompt of 512", models, generating(1, 512, 1), 0.8)
    config, ids = peft.LoraConfig(r=16, target_modules="all-linear"), token_ids(2, shrunk(256))
    tuned = {key: peft.get_peft_model(model, config).train() for key, model in models.items()}
    optimizers = {
        model: torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5)
        for model in tuned.values()
    }

    def step(model: Any) -> None:
        model(input_ids=ids, labels=ids).loss.backward()
        optimizers[model].step()
        optimizers[model].zero_grad()

    compare("SmolLM2-360M, a LoRA step", tuned, step, 0.7)


def peak_memory() -> None:
    def mebibytes(*format: str) -> float:
        command = [sys.executable, "-c", PEAK, SMOLLM2, *format]
        return int(subprocess.run(command, capture_output=True, check=True).stdout) / 1024

    theirs = mebibytes()
    ratios = [f"{f} {verdict(theirs / mebibytes(f), 'smaller', 1)}" for f in FORMATS]
    print(f"{'peak memory':36} bfloat16 {theirs:6.0f} MiB  ", "  ".join(ratios), flush=True)


def billion() -> None:
    """TinyLlama's shape."""
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "vocab_size": 49152}
    config = transformers.LlamaConfig(
        num_hidden_layers=shrunk(21), num_key_value_heads=4, num_attention_heads=32, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    compare("1.1 billion, one sequence", in_each_format(model), generating(1, 16, 32), 2.5)


def experts() -> None:
    """32 experts in a layer, of which a token takes 4."""
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 512, "vocab_size": 49152}
    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=shrunk(8), num_attention_heads=16, num_experts=32, **sizes
    )
    config.num_experts_per_tok = 4
    models = in_each_format(transformers.AutoModelForCausalLM.from_config(config))
    compare("experts, one sequence", models, generating(1, 16, 32), None)
    compare("experts, eight sequences", models, generating(8, 16, 32), None)
    compare("experts, a prompt of 512", models, generating(1, 512, 1), None)


def encoder() -> None:
    """BERT base."""
    config = transformers.BertConfig(num_hidden_layers=shrunk(12), vocab_size=49152)
    models = in_each_format(transformers.BertModel(config))
    for sequences, length in (1, 16), (8, 128):
        job = calling(input_ids=token_ids(sequences, shrunk(length)))
        compare(f"encoder, {sequences} of {length} tokens", models, job, None)


def diffusion() -> None:
    """DiT-B/2, on an image of 256 patches with and without its class."""
    sizes = {"num_attention_heads": 12, "attention_head_dim": 64}
    models = in_each_format(diffusers.DiTTransformer2DModel(num_layers=shrunk(12), **sizes))
    latents, numbers = torch.randn(2, 4, 32, 32).bfloat16(), torch.tensor([500, 1000])
    job = calling(hidden_states=latents, timestep=numbers, class_labels=numbers)
    compare("diffusion transformer, a step", models, job, None)


if __name__ == "__main__":
    OPTIONS = options(__doc__, rounds=5)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    for prefix, run in {
        "SmolLM2-360M": smollm2,
        "peak memory": peak_memory,
        "1.1 billion": billion,
        "experts": experts,
        "encoder": encoder,
        "diffusion transformer": diffusion,
    }.items():
        if not OPTIONS.only or OPTIONS.wants(prefix) or OPTIONS.only.startswith(prefix):
            run()
