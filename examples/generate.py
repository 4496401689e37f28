"""Generate text from a Llama-architecture GGUF file with lowp_sycl's ops alone.

    python examples/generate.py MODEL.gguf [--prompt TEXT] [--tokens N]

The weights may be floats or any of ggml's formats, and are used as they are stored. Each step takes
the likeliest token. examples/quantize_smollm2.py makes two files to try.
"""

from __future__ import annotations

import argparse
import itertools
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import lowp_sycl as lp

#: Attention covers a multiple of this many places of the cache, and masks the spare ones. Shapes
#: then seldom change, and a call on known shapes needs no planning.
WINDOW_STEP = 32
#: The most tokens of a prompt that go through the model at once.
BATCH = 256
LAYER = ["attn_norm", "attn_q", "attn_k", "attn_v", "attn_output"]
LAYER += ["ffn_norm", "ffn_gate", "ffn_up", "ffn_down"]
KNOWN = rf"(token_embd|output|output_norm|rope_freqs|blk\.\d+\.({'|'.join(LAYER)}))\.weight"


def permuted(x: lp.Array, *axes: int) -> lp.Array:
    return lp.Array(x.bits.transpose(axes), x.dtype)


class Llama:
    """A model, and a cache of the keys and values of up to `context` tokens."""

    def __init__(self, tensors: lp.Tensors, context: int) -> None:
        if (architecture := tensors.metadata.get("general.architecture")) != "llama":
            raise ValueError(f"this example runs the llama architecture, not {architecture!r}")
        config = {key.removeprefix("llama."): value for key, value in tensors.metadata.items()}
        unknown = [name for name in tensors if not re.fullmatch(KNOWN, name)]
        if unknown or (scaling := config.get("rope.scaling.type", "linear")) not in (
            "none",
            "linear",
        ):
            raise ValueError(f"this example cannot apply {(unknown or ['rope scaling'])[0]!r}")
        self.heads = config["attention.head_count"]
        self.kv_heads = config.get("attention.head_count_kv", self.heads)
        self.size = config.get("attention.key_length", config["embedding_length"] // self.heads)
        self.eps = config["attention.layer_norm_rms_epsilon"]
        self.rotary = {
            "base": config.get("rope.freq_base", 10000.0),
            "dims": config.get("rope.dimension_count"),
            "freq_factors": tensors.get("rope_freqs.weight"),
        }
        factor = config.get("rope.scaling.factor", config.get("rope.scale_linear"))
        if factor and scaling == "linear":
            own = tensors.get(
                "rope_freqs.weight", lp.full((self.rotary["dims"] or self.size) // 2, 1, "float32")
            )
            self.rotary["freq_factors"] = own * factor
        self.embedding, self.norm = tensors["token_embd.weight"], tensors["output_norm.weight"]
        self.output = tensors.get("output.weight", self.embedding)
        self.layers = [
            {name: tensors[f"blk.{k}.{name}.weight"] for name in LAYER}
            for k in range(config["block_count"])
        ]
        # Zeros, since a masked place still takes part in the products.
        shape = context + WINDOW_STEP, self.kv_heads, self.size
        self.keys = [lp.zeros(shape, "float32") for _ in self.layers]
        self.values = [lp.zeros((shape[0], shape[1] * shape[2]), "float32") for _ in self.layers]
        self.context, self.length, self.seen = context, 0, 0

    def set_window(self, seen: int) -> None:
        """Views of the first `seen` keys and values, as a matrix for each head."""
        self.seen, shape = seen, (seen, self.kv_heads, self.size)
        self.seen_keys = [permuted(k[:seen], 1, 2, 0)[:, None] for k in self.keys]
        self.seen_values = [
            permuted(v[:seen].reshape(shape), 1, 0, 2)[:, None] for v in self.values
        ]

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        """Append `tokens`, and score each token that could follow. No layer waits."""
        n, start, end = len(tokens), self.length, self.length + len(tokens)
        if end > self.context:
            raise ValueError(f"the cache has room for {self.context} tokens, not {end}")
        self.length, positions = end, range(start, end)
        if (seen := end + -end % WINDOW_STEP) != self.seen:
            self.set_window(seen)
        is_later = np.arange(seen) > np.array(positions)[:, None]
        mask = lp.asarray(np.where(is_later, -np.inf, 0).astype(np.float32))

        # All layers work in the same arrays. Each head of the keys serves a group of query heads.
        x, group = lp.get_rows(self.embedding, tokens), self.heads // self.kv_heads
        inner = self.layers[0]["ffn_up"].shape[0]
        widths = x.shape[1], self.heads * self.size, self.kv_heads * self.size, inner, inner
        h, q, k, gate, up = (lp.empty((n, width), "float32") for width in widths)
        q_heads, k_heads = q.reshape(n, -1, self.size), k.reshape(n, -1, self.size)
        q_groups = permuted(q.reshape(n, self.kv_heads, group, self.size), 1, 2, 0, 3)
        scores = lp.empty((self.kv_heads, group, n, seen), "float32")

        for i, w in enumerate(self.layers):
            lp.rms_norm(x, w["attn_norm"], eps=self.eps, out=h)
            lp.linear(h, w["attn_q"], out=q)
            lp.linear(h, w["attn_k"], out=k)
            lp.linear(h, w["attn_v"], out=self.values[i][start:end])
            lp.rope(q_heads, positions, **self.rotary, out=q_heads)
            lp.rope(k_heads, positions, **self.rotary, out=self.keys[i][start:end])
            lp.matmul(q_groups, self.seen_keys[i], out=scores)
            lp.softmax(scores, scale=self.size**-0.5, mask=mask, out=scores)
            lp.matmul(scores, self.seen_values[i], out=q_groups)
            # As the bias, x adds the residual without another launch.
            lp.linear(q, w["attn_output"], x, out=x)
            lp.rms_norm(x, w["ffn_norm"], eps=self.eps, out=h)
            lp.linear(h, w["ffn_gate"], out=gate)
            lp.linear(h, w["ffn_up"], out=up)
            lp.linear(lp.swiglu(gate, up, out=gate), w["ffn_down"], x, out=x)
        return lp.asnumpy(lp.linear(lp.rms_norm(x[-1], self.norm, eps=self.eps), self.output))

    def generate(self, prompt: Sequence[int]) -> Iterator[int]:
        for first in range(0, len(prompt), BATCH):
            logits = self.logits(prompt[first : first + BATCH])
        while True:
            yield (token := int(logits.argmax()))
            logits = self.logits([token])


def tokenizer_of(metadata: Mapping[str, Any]) -> Tokenizer:
    """Byte-level BPE. It splits words as GPT-2 does, which not every model quite does."""
    if (kind := metadata.get("tokenizer.ggml.model")) != "gpt2":
        raise ValueError(f"this example has no {kind!r} tokenizer; pass the prompt as --ids")
    ids = {token: k for k, token in enumerate(metadata["tokenizer.ggml.tokens"])}
    merges = [tuple(merge.split(" ")) for merge in metadata["tokenizer.ggml.merges"]]
    tokenizer = Tokenizer(models.BPE(ids, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    kinds = zip(
        metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"], strict=True
    )
    tokenizer.add_special_tokens([token for token, kind in kinds if kind == 3])  # control tokens
    return tokenizer


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--ids", type=int, nargs="+", help="take and print token ids, not text")
    parser.add_argument("--tokens", type=int, default=32, help="the most to generate")
    arguments = parser.parse_args(argv)
    try:
        tensors = lp.load_gguf(arguments.model)
        metadata, prompt = tensors.metadata, arguments.ids
        if not prompt:
            tokenizer = tokenizer_of(metadata)
            prompt = tokenizer.encode(arguments.prompt).ids
            if metadata.get("tokenizer.ggml.add_bos_token"):
                prompt.insert(0, metadata["tokenizer.ggml.bos_token_id"])
        if not prompt or arguments.tokens < 1:
            raise ValueError("the prompt must not be empty, and --tokens must be at least 1")
        steps = Llama(tensors, len(prompt) + arguments.tokens).generate(prompt)
        stop, start = metadata.get("tokenizer.ggml.eos_token_id"), time.perf_counter()
        made = list(itertools.islice(iter(steps.__next__, stop), arguments.tokens))
    except (ValueError, lp.LowpError) as error:
        parser.error(str(error))
    print(*(made if arguments.ids else [tokenizer.decode(prompt + made)]))
    print(f"{len(made)} tokens in {time.perf_counter() - start:.1f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
