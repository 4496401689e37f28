"""Intel's auto-round, as a peer: symmetric int4, 200 steps on batches of two chunks.

python autoround.py MODEL OUT GROUP TEXT CHUNKS
"""

import sys
from pathlib import Path

import torch
from auto_round import AutoRound
from transformers import AutoModelForCausalLM, AutoTokenizer

name, out, group, text, count = sys.argv[1:]
model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
ids = tokenizer(Path(text).read_text())["input_ids"]
chunks = list(torch.tensor(ids[: 512 * int(count)]).view(-1, 1, 512))
AutoRound(
    model,
    tokenizer,
    scheme="W4A16",
    group_size=int(group),
    dataset=chunks,
    nsamples=len(chunks),
    seqlen=512,
    batch_size=2,
    iters=200,
    device_map="cpu",
).quantize_and_save(out, format="auto_round:auto_gptq")
