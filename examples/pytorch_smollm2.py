"""Quantize SmolLM2-135M-Instruct in transformers, and see what each format costs.

    pip install '.[transformers]' $(pip list --format=freeze | grep '^torch==')
    python examples/pytorch_smollm2.py [FORMAT ...] [--tokens 24]

For each format it prints the model's memory, the mean KL divergence of its predictions from the
float32 model's on a short text, and its answer to a question. The weights (270 MB) come from
huggingface.co. Rows of 576 fit no K-quant's block, so q4_k warns that most layers fall back.
"""

from __future__ import annotations

import argparse
import copy

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lowp_sycl import nn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
TEXT = (
    "A river begins as rain on high ground. The water gathers in small streams, which join one "
    "another and cut valleys into the rock. Lower down the current slows, and the sand that it "
    "carries settles along the banks. People have always built towns there, because the soil is "
    "rich and boats can bring goods from the sea."
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("formats", nargs="*", default=["q8_0", "q4_k", "int4:32", "nvfp4"])
    parser.add_argument("--tokens", type=int, default=24, help="the length of each answer")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    original = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    text = tokenizer(TEXT, return_tensors="pt")
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}],
        add_generation_prompt=True,
        return_tensors="pt",
        return_dict=True,
    )
    reference = original(**text).logits[0].log_softmax(-1)

    def show(name: str, model: torch.nn.Module) -> None:
        predicted = model(**text).logits[0].log_softmax(-1)
        divergence = (reference.exp() * (reference - predicted)).sum(-1).mean()
        tokens = model.generate(**prompt, max_new_tokens=options.tokens, do_sample=False)
        answer = tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
        megabytes = model.get_memory_footprint() / 1e6
        print(f"{name:10} {megabytes:6.1f} {divergence:8.4f}  {answer!r}", flush=True)

    print(f"{'format':10} {'MB':>6} {'KL':>8}  {QUESTION}")
    show("float32", original)
    for name in options.formats:
        show(name, nn.quantize_model(copy.deepcopy(original), name))


if __name__ == "__main__":
    with torch.no_grad():
        main()
