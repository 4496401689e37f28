"""SmolLM2-135M's first MLP, with its activation run by lp.silu on dpnp arrays in float16.

pip install ".[examples]" && python examples/mlp_activation.py
"""

import dpnp
import numpy as np
from huggingface_hub import hf_hub_download

import lowp_sycl as lp

TOKENS = 256
LAYER = "model.layers.0."


def main() -> None:
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    weights = lp.load_safetensors(path)

    def weight(name: str) -> dpnp.ndarray:
        return weights[LAYER + name + ".weight"].to_dpnp("float32")

    # The block's input is stood in for by the embeddings of common tokens, after the block's norm.
    x = weights["model.embed_tokens.weight"][1000 : 1000 + TOKENS].to_dpnp("float32")
    x = x / dpnp.sqrt(dpnp.mean(x * x, axis=1, keepdims=True) + 1e-5)
    x = x * weight("post_attention_layernorm")

    gate = lp.cast(x @ weight("mlp.gate_proj").T, "float16")
    up = x @ weight("mlp.up_proj").T
    down = weight("mlp.down_proj")

    wide = lp.asnumpy(gate).astype(np.float64)
    exact = wide / (1 + np.exp(-wide))
    exact_output = (exact * lp.asnumpy(up)) @ lp.asnumpy(down).astype(np.float64).T
    ulp = np.spacing(np.abs(exact).astype(np.float16)).astype(np.float64)

    print(f"{gate.size:,} activations in [{wide.min():.2f}, {wide.max():.2f}], against float64")
    rivals = {"lp.silu": lp.silu(gate), "x / (1 + exp(-x)) in float16": gate / (1 + lp.exp(-gate))}
    for name, activation in rivals.items():
        values = lp.asnumpy(activation)
        output = lp.asnumpy((lp.asarray(activation).to_dpnp("float32") * up) @ down.T)
        error = np.linalg.norm(output - exact_output) / np.linalg.norm(exact_output)
        print(
            f"{name:30} max {np.max(np.abs(values - exact) / ulp):.3f} ulp, "
            f"{np.count_nonzero(values != exact.astype(np.float16)):,} misrounded, "
            f"relative error of the block's output {error:.2e}"
        )


if __name__ == "__main__":
    main()
