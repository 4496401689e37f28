"""Small Hugging Face checkpoints: a random Llama of transformers, and folders of tensors."""

import json
import re
import runpy

import gguf
import tokenizers
import torch
import transformers
from safetensors.torch import save_file
from toolkit import ROOT

import lowp_sycl as lp


def tiny_llama(dtype=torch.bfloat16, **changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 96}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**{**sizes, **heads, **changes})
    return transformers.LlamaForCausalLM(config).to(dtype).eval()


def save_with_tokenizer(model, folder):
    """Each of the words "w0" to "w89" is a token."""
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{k}": k for k in range(90)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def write_text(path, words, seed=0, vocabulary=90):
    ids = torch.randint(vocabulary, (words,), generator=torch.Generator().manual_seed(seed))
    path.write_text(" ".join(f"w{k}" for k in ids.tolist()))
    return ids


def write_f16(folder, path):
    """As llama.cpp's converter does, with the rows of q and k in its order."""
    example = runpy.run_path(str(ROOT / "examples" / "quantize_smollm2.py"))
    writer, names = (
        gguf.GGUFWriter(path, "llama"),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2),
    )
    config = transformers.AutoConfig.from_pretrained(folder).to_dict()
    example["add_sizes"](writer, config | config["rope_parameters"])
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"w{k}" for k in range(config["vocab_size"])])
    writer.add_chat_template("{% for m in messages %}{{ m.content }}{% endfor %}")
    for name, x in (
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        .state_dict()
        .items()
    ):
        x = x.numpy().astype("f2" if x.ndim == 2 else "f4")
        x = example["pair_rotary_rows"](x, 32) if re.search("[qk]_proj", name) else x
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), x)
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
    ):
        write()
    writer.close()
    return path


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
