"""Small Hugging Face checkpoints: a random Llama of transformers, and folders of tensors."""

import json

import torch
import transformers
from safetensors.torch import save_file

import lowp_sycl as lp


def tiny_llama(dtype=torch.bfloat16, **changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 96}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**{**sizes, **heads, **changes})
    return transformers.LlamaForCausalLM(config).to(dtype).eval()


def write_folder(folder, tensors, quantization=None, **config):
    """`tensors` are PyTorch's, and the safetensors package writes them."""
    folder.mkdir(exist_ok=True)
    save_file({k: x.contiguous() for k, x in tensors.items()}, folder / "model.safetensors")
    if quantization is not None:
        config["quantization_config"] = quantization
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def values_of(x):
    """Of what lp.load_checkpoint gives, as a float32 tensor."""
    wide = lp.dequantize(x) if isinstance(x, lp.Quantized) else x
    return torch.from_numpy(lp.asnumpy(wide).astype("f4"))
