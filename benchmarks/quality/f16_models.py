"""F16 GGUFs of the models that the comparison uses, as llama.cpp's converter would write them."""

from __future__ import annotations

import json
import runpy
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download

import lowp_sycl as lp

_EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "quantize_smollm2.py"))


def _gpt2(path: Path, model: str) -> None:
    source = Path(snapshot_download(model, allow_patterns=_EXAMPLE["FILES"]))
    config, writer = (
        json.loads((source / "config.json").read_bytes()),
        gguf.GGUFWriter(path, "gpt2"),
    )
    writer.add_block_count(config["n_layer"])
    writer.add_context_length(config["n_ctx"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    _EXAMPLE["add_tokenizer"](writer, source)
    writer.add_tokenizer_pre("gpt-2")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config["n_layer"])
    for name, weight in lp.load_safetensors(source).items():
        if not name.endswith((".attn.bias", ".masked_bias")):
            values = lp.asnumpy(weight)
            if values.ndim == 2 and "wpe" not in name:
                values = np.ascontiguousarray(values if "wte" in name else values.T, np.float16)
            writer.add_tensor(names.get_name(name, try_suffixes=[".weight", ".bias"]), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def make_f16(path: Path, model: str) -> None:
    (_gpt2 if "gpt2" in model else _EXAMPLE["make_f16"])(path, model)
