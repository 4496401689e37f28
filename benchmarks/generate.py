"""Tokens a second of examples/generate.py beside llama-bench, on a synthetic Q4_K model.

The model has the shape of TinyLlama, 1.1 billion weights, and its blocks are random. It is written
to a temporary folder. For a fair peer, compile llama.cpp for this processor. Under
`tools/emulate.py --idle` no kernel executes, so a token's time is the host's alone.
"""

from __future__ import annotations

import argparse
import json
import runpy
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np
from harness import CORES, verdict

import lowp_sycl as lp

EXAMPLE = Path(__file__).resolve().parent.parent / "examples" / "generate.py"
HEAD_SIZE = 64
#: Layers, width, feed-forward width, heads of the keys, and vocabulary.
SIZES = {"full": (22, 2048, 5632, 4, 32000), "tiny": (2, 256, 512, 2, 512)}


def random_q4_k(random: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    """Any bytes are a valid block once its two float16 scales are. These centre the weights on
    zero, and keep the activations near 1."""
    count = rows * columns // 256
    blocks = random.integers(0, 1 << 64, (count, 18), np.uint64)
    step = 0.004 / columns**0.5
    blocks.view(np.float16)[:, :2] = step, 7.5 * step
    return blocks.view(np.uint8).reshape(rows, -1)


def write_model(path: Path, size: str) -> None:
    layers, width, inner, kv_heads, vocabulary = SIZES[size]
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_block_count(layers)
    writer.add_context_length(2048)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(width // HEAD_SIZE)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("none")

    shapes = dict.fromkeys(("token_embd", "output"), (vocabulary, width))
    norms = ["output_norm"]
    for k in range(layers):
        norms += f"blk.{k}.attn_norm", f"blk.{k}.ffn_norm"
        for names, shape in (
            (("attn_q", "attn_output"), (width, width)),
            (("attn_k", "attn_v"), (kv_heads * HEAD_SIZE, width)),
            (("ffn_gate", "ffn_up"), (inner, width)),
            (("ffn_down",), (width, inner)),
        ):
            shapes |= {f"blk.{k}.{name}": shape for name in names}
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    for name, shape in shapes.items():
        blocks = random_q4_k(random, *shape)
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType.Q4_K)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def our_rate(path: Path, tokens: int, is_prompt: bool) -> float:
    """From an empty cache, as in llama-bench, after two tokens or a prompt to build the kernels."""
    llama, tensors = runpy.run_path(str(EXAMPLE))["Llama"], lp.load_gguf(path)
    prompt = [1] * (tokens if is_prompt else 1)
    steps = llama(tensors, tokens + 2).generate(prompt)
    next(steps)
    next(steps)
    if is_prompt:
        steps = llama(tensors, tokens).generate(prompt)
    start = time.perf_counter()
    for _ in range(1 if is_prompt else tokens):
        next(steps)
    return tokens / (time.perf_counter() - start)


def their_rate(folder: Path, path: Path, tokens: int, is_prompt: bool) -> float:
    read, made = (tokens, 0) if is_prompt else (0, tokens)
    flags = "-m", path, "-p", read, "-n", made, "-r", 1, "-t", CORES, "-o", "json"
    output = subprocess.check_output([folder / "llama-bench", *map(str, flags)])
    return float(json.loads(output)[0]["avg_ts"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="where llama-bench is")
    parser.add_argument("--size", choices=SIZES, default="full")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--prompt", action="store_true", help="read the tokens as a prompt")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.llama_cpp and not (arguments.llama_cpp / "llama-bench").is_file():
        parser.error(f"--llama-cpp: there is no llama-bench in {arguments.llama_cpp}")
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as folder:
        write_model(path := Path(folder, "synthetic-q4_k.gguf"), arguments.size)
        for _ in range(arguments.rounds):
            work = path, arguments.tokens, arguments.prompt
            ours.append(our_rate(*work))
            if arguments.llama_cpp:
                theirs.append(their_rate(arguments.llama_cpp, *work))
    rate = statistics.median(ours)
    print(f"{lp.capabilities().name}, {CORES} cores: {rate:.1f} tokens a second")
    if theirs:
        peer = statistics.median(theirs)
        print(f"llama.cpp: {peer:.1f} tokens a second {verdict(rate / peer, 'llama.cpp', 1)}")
    else:
        print("For a comparison, name the folder of llama-bench with --llama-cpp")


if __name__ == "__main__":
    main()
