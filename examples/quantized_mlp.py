"""SmolLM2-135M's first MLP on int8 and fp8 weights, with the error of each token.

The weights stay quantized on the device. Each is dequantized into one shared buffer just before
dpnp multiplies by it.

pip install ".[examples]" && python examples/quantized_mlp.py
"""

import json
from collections.abc import Callable
from pathlib import Path

import dpnp
from huggingface_hub import hf_hub_download

import lowp_sycl as lp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER = "model.layers.0."
FORMATS = ("int8", "float8_e4m3fn")
#: Each of these words is one token of the model's vocabulary.
WORDS = ("The", "small", "model", "keeps", "every", "weight", "in", "eight", "bits")


def mlp(x: dpnp.ndarray, weight: Callable[[str], dpnp.ndarray]) -> dpnp.ndarray:
    gate = x @ weight("gate").T
    up = x @ weight("up").T
    return lp.swiglu(gate, up) @ weight("down").T


def quantized_mlp(x: dpnp.ndarray, weights: dict[str, lp.Quantized]) -> dpnp.ndarray:
    buffer = dpnp.empty(weights["gate"].size, dtype="float32")

    def weight(name: str) -> dpnp.ndarray:
        return lp.dequantize(weights[name], out=buffer.reshape(weights[name].shape))

    return mlp(x, weight)


def main() -> None:
    tensors = lp.load_safetensors(hf_hub_download(MODEL, "model.safetensors"))
    vocabulary = json.loads(Path(hf_hub_download(MODEL, "vocab.json")).read_bytes())
    # The vocabulary writes the space before a word as U+0120.
    tokens = [vocabulary["\u0120" + word] for word in WORDS]

    # The block's input is stood in for by the tokens' embeddings, after the block's norm.
    embeddings = tensors["model.embed_tokens.weight"]
    x = dpnp.stack([embeddings[token].to_dpnp("float32") for token in tokens])
    x = x / dpnp.sqrt(dpnp.mean(x * x, axis=1, keepdims=True) + 1e-5)
    x = x * tensors[LAYER + "post_attention_layernorm.weight"].to_dpnp("float32")

    weights = {name: tensors[f"{LAYER}mlp.{name}_proj.weight"] for name in ("gate", "up", "down")}
    reference = mlp(x, lambda name: weights[name].to_dpnp("float32"))

    print(f"bfloat16: {sum(w.nbytes for w in weights.values()):,} bytes")
    errors = []
    for format in FORMATS:
        quantized = {name: lp.quantize(w, format, axis=0) for name, w in weights.items()}
        print(
            f"{format}, a scale for each row: {sum(q.nbytes for q in quantized.values()):,} bytes"
        )
        errors.append(lp.error(reference, quantized_mlp(x, quantized), axis=0))

    print(f"\n{'SNR in dB':12}" + "".join(f"{format:>16}" for format in FORMATS))
    for k, word in enumerate(WORDS):
        print(f"{word:12}" + "".join(f"{error.snr_db[k]:16.1f}" for error in errors))


if __name__ == "__main__":
    main()
