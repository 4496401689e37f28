"""Generate text from a Llama-architecture GGUF file with lowp_sycl's ops alone.

    python examples/generate.py MODEL.gguf [--prompt TEXT] [--tokens N]
        [--dtype float16] [--cache q8_0]

The weights may be floats or any of ggml's formats, and are used as they are stored. Each step takes
the likeliest token. With 16-bit activations, a GPU reads all of a prompt on its matrix units.
examples/quantize_smollm2.py makes two files to try.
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

#: The most tokens of a prompt that go through the model at once.
BATCH = 256
LAYER = ["attn_norm", "attn_q", "attn_k", "attn_v", "attn_output"]
LAYER += ["ffn_norm", "ffn_gate", "ffn_up", "ffn_down"]
KNOWN = rf"(token_embd|output|output_norm|rope_freqs|blk\.\d+\.({'|'.join(LAYER)}))\.weight"

Matrix = lp.Array | lp.Quantized


def rotary_options(config: Mapping[str, Any]) -> dict[str, Any]:
    """lp.rope's options, read as llama.cpp reads them."""
    scaling = config.get("rope.scaling.type", "linear")
    factor = config.get("rope.scaling.factor", config.get("rope.scale_linear"))
    if scaling not in ("none", "linear", "yarn"):
        raise ValueError(f"this example cannot apply the rope scaling {scaling!r}")
    return {
        "base": config.get("rope.freq_base", 10000.0),
        "dims": config.get("rope.dimension_count"),
        "freq_scale": 1 / factor if factor and scaling != "none" else 1.0,
        "ext_factor": float(scaling == "yarn"),
        "attn_factor": config.get("rope.scaling.attn_factor", 1.0),
        "n_ctx_orig": config.get(
            "rope.scaling.original_context_length", config.get("context_length")
        ),
    }


def stacked(matrices: Sequence[Matrix]) -> list[Matrix]:
    """Puts neighbours of one format on top of each other, so that one launch takes them all."""
    stacks: list[Matrix] = []
    for format, run in itertools.groupby(matrices, lambda w: getattr(w, "format", None) or w.dtype):
        parts = list(run)
        if isinstance(parts[0], lp.Quantized):
            data = lp.asarray(np.concatenate([lp.asnumpy(w.data) for w in parts]))
            stacks.append(lp.Quantized.from_bytes(data, format, (len(data), parts[0].shape[1])))
        else:
            stacks.append(lp.asarray(np.concatenate([lp.asnumpy(w) for w in parts])))
    return stacks


def project(x: lp.Array, stacks: Sequence[Matrix], out: lp.Array) -> None:
    """Fills the columns of `out` with the products of `x` and each matrix."""
    for w in stacks:
        lp.linear(x, w, out=out[:, : w.shape[0]])
        out = out[:, w.shape[0] :]


class Llama:
    """A model, and a cache of the keys and values of up to `context` tokens."""

    def __init__(
        self, tensors: lp.Tensors, context: int, cache: str = "float16", dtype: str = "float32"
    ) -> None:
        """`dtype` is that of the activations."""
        if (architecture := tensors.metadata.get("general.architecture")) != "llama":
            raise ValueError(f"this example runs the llama architecture, not {architecture!r}")
        config = {key.removeprefix("llama."): value for key, value in tensors.metadata.items()}
        if unknown := [name for name in tensors if not re.fullmatch(KNOWN, name)]:
            raise ValueError(f"this example cannot apply {unknown[0]!r}")
        self.heads = config["attention.head_count"]
        self.kv_heads = config.get("attention.head_count_kv", self.heads)
        self.size = config.get("attention.key_length", config["embedding_length"] // self.heads)
        self.eps = config["attention.layer_norm_rms_epsilon"]
        self.rotary = {**rotary_options(config), "freq_factors": tensors.get("rope_freqs.weight")}
        self.embedding, self.norm = tensors["token_embd.weight"], tensors["output_norm.weight"]
        self.output = tensors.get("output.weight", self.embedding)
        self.layers: list[dict[str, Any]] = []
        for k in range(config["block_count"]):
            w = {name: tensors[f"blk.{k}.{name}.weight"] for name in LAYER}
            self.inner = w["ffn_up"].shape[0]
            qkv = stacked([w.pop("attn_q"), w.pop("attn_k"), w.pop("attn_v")])
            gate_up = stacked([w.pop("ffn_gate"), w.pop("ffn_up")])
            # The heads of the keys, and then those of the values.
            zeros = lp.zeros((2 * self.kv_heads, context, self.size), "float16")
            kv = lp.quantize(zeros, cache) if cache == "q8_0" else lp.cast(zeros, cache)
            self.layers.append({**w, "qkv": qkv, "gate_up": gate_up, "cache": kv})
        self.context, self.length, self.dtype = context, 0, dtype
        #: A token, its position, and the length after it.
        self.inputs = lp.zeros(3, "int32")
        self.step: lp.Recording | None = None

    def forward(self, inputs: lp.Array) -> lp.Array:
        """The last token's logits. `inputs` has n tokens, their positions, and the length after."""
        n, heads, kv_heads, inner = len(inputs) // 2, self.heads, self.kv_heads, self.inner
        tokens, positions, length = inputs[:n], inputs[n:-1], inputs[-1]
        x = lp.get_rows(self.embedding, tokens, self.dtype)

        # All layers work in the same arrays.
        widths = x.shape[1], (heads + 2 * kv_heads) * self.size, heads * self.size, 2 * inner, inner
        h, qkv, mixed, gate_up, gated = (lp.empty((n, width), self.dtype) for width in widths)
        qk = qkv.reshape(n, -1, self.size)[:, : heads + kv_heads]
        by_head, mixed_by_head = (a.reshape(n, -1, self.size).swapaxes(0, 1) for a in (qkv, mixed))

        for w in self.layers:
            project(lp.rms_norm(x, w["attn_norm"], eps=self.eps, out=h), w["qkv"], qkv)
            lp.rope(qk, positions, **self.rotary, out=qk)
            lp.set_rows(w["cache"], positions, by_head[heads:])
            q, keys, values = by_head[:heads], w["cache"][:kv_heads], w["cache"][kv_heads:]
            lp.attention(q, keys, values, causal=True, length=length, out=mixed_by_head)
            # As the bias, x adds the residual without another launch.
            lp.linear(mixed, w["attn_output"], x, out=x)
            project(lp.rms_norm(x, w["ffn_norm"], eps=self.eps, out=h), w["gate_up"], gate_up)
            lp.swiglu(gate_up[:, :inner], gate_up[:, inner:], out=gated)
            lp.linear(gated, w["ffn_down"], x, out=x)
        return lp.linear(lp.rms_norm(x[-1], self.norm, eps=self.eps), self.output, dtype="float32")

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        """Append `tokens`, and score each token that could follow."""
        start, end = self.length, self.length + len(tokens)
        if end > self.context:
            raise ValueError(f"the cache has room for {self.context} tokens, not {end}")
        self.length, inputs = end, np.array([*tokens, *range(start, end), end], np.int32)
        if len(tokens) > 1:
            return lp.asnumpy(self.forward(lp.asarray(inputs)))
        # One token always takes the same launches, so they are recorded once, and then replayed.
        lp.cast(inputs, "int32", out=self.inputs)
        if self.step:
            self.step()
        else:
            with lp.record() as self.step:
                self.scores = self.forward(self.inputs)
        return lp.asnumpy(self.scores)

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
    types = ["float16", "bfloat16"]
    parser.add_argument(
        "--dtype", choices=["float32", *types], default="float32", help="of the activations"
    )
    parser.add_argument("--cache", choices=[*types, "q8_0"], default="float16")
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
        model = Llama(tensors, len(prompt) + arguments.tokens, arguments.cache, arguments.dtype)
        for token in prompt:
            if not 0 <= token < (size := model.embedding.shape[0]):
                raise ValueError(f"a token id is {token}, but the vocabulary has {size} tokens")
        steps = model.generate(prompt)
        stop, start = metadata.get("tokenizer.ggml.eos_token_id"), time.perf_counter()
        made = list(itertools.islice(iter(steps.__next__, stop), arguments.tokens))
    except (ValueError, lp.LowpError) as error:
        parser.error(str(error))
    print(*(made if arguments.ids else [tokenizer.decode(prompt + made)]))
    print(f"{len(made)} tokens in {time.perf_counter() - start:.1f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
