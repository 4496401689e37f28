"""Make an F16 GGUF from SmolLM2-135M-Instruct, and quantize it.

    python examples/quantize_smollm2.py [FOLDER] [--format Q4_K_M] [--calibrate]

The weights (270 MB) come from huggingface.co. This conversion knows only this model; for others,
use convert_hf_to_gguf.py from llama.cpp.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import snapshot_download

import lowp_sycl as lp
from lowp_sycl import jobs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]


def add_sizes(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])


def add_tokenizer(writer: gguf.GGUFWriter, source: Path) -> None:
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    # The merges, the ids of the special tokens and the chat template.
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer, quiet=True)


def pair_rotary_rows(weight: np.ndarray, head_size: int) -> np.ndarray:
    """The checkpoint rotates row i of a head with row i + head_size/2; llama.cpp, neighbours."""
    halves = weight.reshape(-1, 2, head_size // 2, weight.shape[1])
    return halves.swapaxes(1, 2).reshape(weight.shape)


def make_f16(path: Path, model: str = MODEL) -> None:
    source = Path(snapshot_download(model, allow_patterns=FILES))
    config = json.loads((source / "config.json").read_bytes())
    partial = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "llama")
    writer.add_name(model.partition("/")[2])
    add_sizes(writer, config)
    add_tokenizer(writer, source)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in lp.load_safetensors(source).items():
        # llama.cpp wants the norms in float32.
        values = lp.asnumpy(lp.cast(weight, "float16" if weight.ndim == 2 else "float32"))
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            head_size = config["hidden_size"] // config["num_attention_heads"]
            values = pair_rotary_rows(values, head_size)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", nargs="?", type=Path, default=Path("build/smollm2"))
    parser.add_argument("--format", default="Q4_K_M")
    parser.add_argument("--calibrate", action="store_true", help="on text that the model writes")
    parser.add_argument("--force", action="store_true", help="replace the quantized file")
    arguments = parser.parse_args()

    arguments.folder.mkdir(parents=True, exist_ok=True)
    f16 = arguments.folder / "smollm2-135m-f16.gguf"
    quantized = arguments.folder / f"smollm2-135m-{arguments.format.lower()}.gguf"
    if not f16.exists():
        make_f16(f16)
    options = {"calibrate": arguments.calibrate, "force": arguments.force, "progress": True}
    try:
        output = jobs.quantize(f16, quantized, arguments.format, **options)
    except lp.LowpError as error:
        sys.exit(str(error))
    print(f"{quantized}: {output.bytes / 1e6:.1f} MB, {output.bits_per_weight:.2f} bits per weight")
    print(*output.fallback_notes, *output.notices, sep="\n")
    print(f'Try it: llama-completion -m {quantized} -no-cnv -n 20 -p "The capital of France is"')


if __name__ == "__main__":
    main()
