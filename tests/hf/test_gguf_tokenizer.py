"""A GGUF's tokenizer, with llama-tokenize as the oracle."""

import json
import re

import pytest
import tokenizers
from checkpoints import save_with_tokenizer, tiny_llama
from gguf_models import BYTES, VOCABULARY, write_keys, write_model
from model_files import llama

import lowp_sycl as lp
from lowp_sycl import nn
from lowp_sycl.hf.gguf.tokenizer import SPLITS

PLAIN = (
    " It's 1234567 o'clock, they'LL say: HTTPServer camelCase $3.50+`x`|y (a/b)...\r\n\n"
    "\tdef f(x):\n        return x**2  \n \n/\u00c9cole \u041c\u0438\u0440\u0412 e\u0301 "
    "\u4e2d\u6587\u3002\ud55c\uad6d \u00b2\u00bd \U0001f642\u00a0 end   "
)
TEXT = f"{PLAIN}<s>{PLAIN}<think> a<|end|> \n unseen \u00fc\u20ac</s>whole"
ADDED = {"<unk>": 2, "<s>": 3, "</s>": 3, "<|endoftext|>": 3, "<think>": 4, "<|end|>": 1}


def trained(text, alphabet=()):
    """Tokens and merges. These cross every boundary, so a wrong split changes the ids."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    pieces = [text[k : k + size] for k in range(len(text)) for size in (2, 3, 5)]
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=list(alphabet), show_progress=False)
    backend.train_from_iterator(pieces, trainer)
    model = json.loads(backend.to_str())["model"]
    return list(model["vocab"]), [" ".join(pair) for pair in model["merges"]]


def keys_of(kind, tokens, types, **more):
    keys = {"model": kind, "tokens": [*ADDED, *tokens], "token_type": [*ADDED.values(), *types]}
    keys |= {"bos_token_id": 1, "eos_token_id": 2, **more}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def byte_level(**more):
    spelled = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False).pre_tokenize_str(PLAIN)
    tokens, merges = trained(spelled[0][0], BYTES)
    # No merge makes this token.
    return keys_of("gpt2", [*tokens, "whole"], [1] * (len(tokens) + 1), merges=merges, **more)


def sentencepiece(kind="llama", **more):
    tokens, merges = trained(PLAIN.replace(" ", "\u2581"))
    tokens = [*(f"<0x{k:02X}>" for k in range(256)), *tokens]
    # As in Llama 2, the runs of spaces tie.
    scores = [-float(k) if t.strip("\u2581") else -1e9 for k, t in enumerate([*ADDED, *tokens])]
    own = {"merges": merges} if kind == "gemma4" else {"scores": scores}
    return keys_of(kind, tokens, [6] * 256 + [1] * (len(tokens) - 256), **own | more)


def llama_ids(path):
    (text := path.with_suffix(".txt")).write_bytes(TEXT.encode())
    return json.loads(llama("llama-tokenize", "-m", path, "-f", text, "--ids", "--no-escape"))


@pytest.mark.parametrize("pre", [*SPLITS, None])
def test_a_byte_level_tokenizer_gives_llama_cpps_ids(pre, tmp_path):
    path = write_keys(tmp_path / "tokens.gguf", "llama", byte_level(pre=pre))
    tokenizer = nn.load_tokenizer(path)
    assert tokenizer(TEXT).input_ids == llama_ids(path)
    assert tokenizer.decode(tokenizer(TEXT, add_special_tokens=False).input_ids) == TEXT


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Llama", {}),
        ("Gemma", {"add_space_prefix": False}),
        ("Phi-3 Mini", {"add_bos_token": False, "add_eos_token": True}),
        ("Gemma 4", {"kind": "gemma4", "add_bos_token": False}),
    ],
)
def test_a_sentencepiece_tokenizer_gives_llama_cpps_ids(name, settings, tmp_path):
    keys = sentencepiece(**settings) | {"general.name": name}
    path = write_keys(tmp_path / "tokens.gguf", "llama", keys)
    tokenizer = nn.load_tokenizer(path)
    # llama-tokenize adds no EOS to a text that gets no BOS.
    assert tokenizer(TEXT).input_ids == llama_ids(path) + [2] * ("add_eos_token" in settings)
    ids = tokenizer(f"{PLAIN}\u20ac<|end|>").input_ids
    assert tokenizer.decode(ids, skip_special_tokens=True) == f"{PLAIN}\u20ac"


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3"])
@pytest.mark.parametrize(
    "keys", [sentencepiece, lambda: byte_level(pre="llama3")], ids=["sp", "bpe"]
)
def test_it_is_the_same_when_saved_beside_its_model(name, keys, tmp_path):
    path = write_model(tmp_path / "model.gguf", name, keys())
    tokenizer = nn.load_tokenizer(path)
    nn.from_pretrained(path).config.save_pretrained(tmp_path / "saved")
    tokenizer.save_pretrained(tmp_path / "saved")
    saved = nn.load_tokenizer(tmp_path / "saved")
    assert saved(TEXT).input_ids == tokenizer(TEXT).input_ids
    assert (saved.chat_template, saved.eos_token) == (VOCABULARY["tokenizer.chat_template"], "</s>")


def test_named_chat_templates(tmp_path):
    keys = {"tokenizer.chat_templates": ["tool_use"], "tokenizer.chat_template.tool_use": "tools"}
    tokenizer = nn.load_tokenizer(write_keys(tmp_path / "m.gguf", "llama", VOCABULARY | keys))
    chat = [{"role": "user", "content": "Hi"}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "<|im_start|>user\nHi<|im_end|>\n"
    assert tokenizer.apply_chat_template(chat, chat_template="tool_use", tokenize=False) == "tools"


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"pre": "superbpe"}, "'tokenizer.ggml.pre' is 'superbpe'"),
        ({"model": "rwkv"}, "'tokenizer.ggml.model' is 'rwkv'"),
        ({"model": "none"}, "has no tokenizer"),
        ({"merges": None}, "tokenizer.ggml.merges is missing"),
        ({"merges": ["a nothing"]}, "make no tokenizer"),
        ({"merges": ["x y"]}, "make no tokenizer"),
        ({"tokens": ["a", "a"]}, "lists a token twice"),
        ({"add_bos_token": True, "bos_token_id": None}, "bos_token_id is missing"),
        ({"model": "llama", "tokens": [*"xyzabc", "ab", "ca"]}, "ranks 'ca' and 'ab' equally"),
    ],
)
def test_what_cannot_be_matched_is_refused_by_name(keys, words, tmp_path):
    keys = VOCABULARY | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    with pytest.raises(lp.LowpValueError, match=re.escape(words)):
        nn.load_tokenizer(write_keys(tmp_path / "tokens.gguf", "llama", keys))


def test_a_folders_tokenizer(tmp_path):
    folder = save_with_tokenizer(tiny_llama(), tmp_path / "model")
    assert nn.load_tokenizer(folder)("w3 w7").input_ids == [3, 7]
    tiny_llama().save_pretrained(tmp_path / "bare")
    with pytest.raises(lp.LowpValueError, match="has no tokenizer"):
        nn.load_tokenizer(tmp_path / "bare")
    with pytest.raises(lp.LowpValueError, match="no such file"):
        nn.load_tokenizer(tmp_path / "absent.gguf")
