"""Builds a tokenizer of transformers that gives llama.cpp's ids.

transformers' own conversion takes an unknown pre-tokenizer for GPT-2's, and treats a leading space
and a word that is a whole token otherwise than llama.cpp does.
"""

from __future__ import annotations

import re
from typing import Any

from lowp_sycl._extras import require
from lowp_sycl.errors import LowpError
from lowp_sycl.hf.gguf.keys import Keys, quoted
from lowp_sycl.hf.gguf.vocabulary import CONTROL, UNKNOWN, USER_DEFINED, Vocabulary
from lowp_sycl.models.gguf.file import GgufModel

_SPACE = "\u2581"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_SUFFIX = "(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
#: llama.cpp tells the case of ASCII's letters only, and takes any other for both cases.
_UPPER, _LOWER = r"[\p{L}&&[^a-z]]", r"[\p{L}&&[^A-Z]]"


def _words(digits: int) -> str:
    word = rf"{_SUFFIX}|{_LEAD}\p{{L}}+"
    return rf"{word}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _cased_words(digits: int, suffix: str = "") -> str:
    word = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{word}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


_LLAMA3 = "llama3 llama-v3 llama-bpe falcon3 pixtral lfm2"
_PATTERNS = {
    "default": [r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"],
    "gpt-2 phi-2 mpt olmo mellum": [_GPT2],
    "smollm starcoder refact command-r minerva-7b": [r"\p{N}", _GPT2],
    "falcon": [r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"],
    "bloom": [" ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"],
    "deepseek-coder": [
        *("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+"),
        *("[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", r"\p{N}"),
    ],
    f"{_LLAMA3} dbrx smaug-bpe": [_words(3)],
    "qwen2 deepseek-r1-qwen stablelm2": [_words(1)],
    "tekken": [_cased_words(1)],
    "gpt-4o minimax-m2": [_cased_words(3, f"{_SUFFIX}?")],
}
#: By tokenizer.ggml.pre: the patterns that cut a text into words, one after the other.
SPLITS = {name: patterns for names, patterns in _PATTERNS.items() for name in names.split()}
#: These never merge a word that is a token, and start a text with BOS unless the file says not to.
_LIKE_LLAMA3 = (*_LLAMA3.split(), "tekken")


def _stated_merges(v: Vocabulary) -> list[tuple[str, str]]:
    merges = [(m[:cut], m[cut + 1 :]) for m in v.each("merges", str) if (cut := m.find(" ", 1)) > 0]
    # Of two equal merges llama.cpp keeps the first, and the tokenizers package the last.
    return list(dict.fromkeys(merges))


def _scored_merges(v: Vocabulary, whole: dict[int, bool]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token of the highest score."""
    scores = v.each("scores", float, [0.0] * len(v.tokens))
    if len(scores) < len(v.tokens):
        raise v.refusal("scores", "but each token needs one")
    ranked = sorted(
        (-scores[k], bool(token.strip(_SPACE)), -cut, token[:cut], token[cut:])
        for k, token in enumerate(v.tokens)
        if k not in whole or _SPACE in token
        for cut in range(1, len(token))
        if token[:cut] in v.index and token[cut:] in v.index
    )
    # Of equal scores llama.cpp takes the leftmost pair, and a list of merges the earliest. They
    # disagree if a pair is listed after one that it can overlap from the left. Runs of spaces
    # often tie, and agree when they come first, with the longer left part first.
    starts: dict[tuple[float, str], str] = {}
    for score, *_, left, right in ranked:
        other = starts.get((score, right), left + right)
        if other != left + right and (left + other).strip(_SPACE):
            raise v.error(
                f"tokenizer.ggml.scores ranks {quoted(left + right)} and {quoted(other)} equally, "
                "so llama.cpp's ids cannot be matched; load the original model's tokenizer"
            )
        starts.setdefault((score, left), left + right)
    return [(left, right) for *_, left, right in ranked]


def _byte_level(v: Vocabulary, pre: str) -> Any:
    tokenizers = require("tokenizers")
    if pre not in SPLITS:
        raise v.refusal(
            "pre", "whose way to split a text is not known; load the original model's tokenizer"
        )
    model = tokenizers.models.BPE(v.index, _stated_merges(v), ignore_merges=pre in _LIKE_LLAMA3)
    backend, steps = tokenizers.Tokenizer(model), tokenizers.pre_tokenizers
    splits = [steps.Split(tokenizers.Regex(pattern), "isolated") for pattern in SPLITS[pre]]
    backend.pre_tokenizer = steps.Sequence([*splits, steps.ByteLevel(False, use_regex=False)])
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def _sentencepiece(v: Vocabulary, whole: dict[int, bool]) -> Any:
    tokenizers, is_gemma4 = require("tokenizers"), v.kind == "gemma4"
    merges = _stated_merges(v) if is_gemma4 else _scored_merges(v, whole)
    unknown = {"unk_token": v.tokens[v.ids["unk"]]} if "unk" in v.ids else {}
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(v.index, merges, byte_fallback=True, **unknown)
    )
    has_prefix = v.get("add_space_prefix", bool, True) and not is_gemma4
    before, after = tokenizers.normalizers, tokenizers.decoders
    backend.normalizer = before.Sequence(
        [before.Prepend(_SPACE)] * has_prefix + [before.Replace(" ", _SPACE)]
    )
    if is_gemma4:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex("\n+"), "isolated")
    steps = [after.Replace(_SPACE, " "), after.ByteFallback(), after.Fuse()]
    backend.decoder = after.Sequence(steps + [after.Strip(" ", 1)] * has_prefix)
    return backend


def _whole_tokens(v: Vocabulary) -> dict[int, bool]:
    """By id, the tokens that are matched whole in a text, and whether each is special."""
    types = enumerate(v.each("token_type", int, [])[: len(v.tokens)])
    whole = {k: t != USER_DEFINED for k, t in types if t in (UNKNOWN, CONTROL, USER_DEFINED)}
    return whole | dict.fromkeys(v.named_ends(), True)


def _chat_template(file: GgufModel) -> Any:
    keys = Keys(file, "tokenizer.")
    default = keys.get("chat_template", str, None)
    names = keys.each("chat_templates", str, [])
    named = {name: keys.get(f"chat_template.{name}", str) for name in names if name.isidentifier()}
    return {**named, "default": default} if named and default else named or default


def tokenizer_of(file: GgufModel) -> Any:
    v, added = Vocabulary(file), require("tokenizers").AddedToken
    if not v.tokens or v.kind in ("none", "no_vocab"):
        raise v.error("the file has no tokenizer")
    if v.kind not in ("gpt2", "llama", "gemma4"):
        raise v.refusal("model", "but only gpt2, llama and gemma4 are read")
    if len(v.index) < len(v.tokens):
        raise v.refusal("tokens", "which lists a token twice")
    whole, pre = _whole_tokens(v), v.get("pre", str, "") or "default"
    try:
        backend = _byte_level(v, pre) if v.kind == "gpt2" else _sentencepiece(v, whole)
    except LowpError:
        raise
    except Exception as error:
        raise v.error(f"its tokens and merges make no tokenizer ({quoted(str(error))})") from error
    # Phi-3's special tokens take the blanks after them. No key says so; llama.cpp goes by the name.
    general = Keys(file, "general.")
    strips = bool(re.search("phi-?3", general.get("name", str, "").lower()))
    tokens = []
    for k, is_special in whole.items():
        rstrip = strips and v.tokens[k] not in ("<unk>", "<s>", "<|endoftext|>")
        tokens.append(added(v.tokens[k], rstrip=rstrip, normalized=False, special=is_special))
    backend.add_tokens(tokens)
    own = Keys(file, f"{general.get('architecture', str)}.")
    tokenizer = require("transformers").PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=_chat_template(file),
        model_max_length=own.get("context_length", int, None),
        clean_up_tokenization_spaces=False,
    )
    # Given to the constructor, an ordinary token in one of these roles would be matched whole.
    for role in {"bos", "eos", "unk", "pad"} & v.ids.keys():
        setattr(tokenizer, f"{role}_token", v.tokens[v.ids[role]])
    # Batches need one, and the model's generation config pads in the same way.
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    adds_bos = v.get("add_bos_token", bool, v.kind == "llama" or pre in _LIKE_LLAMA3)
    adds_eos = v.get("add_eos_token", bool, False)
    for role, adds in ("bos", adds_bos or v.kind == "gemma4"), ("eos", adds_eos):
        if adds and role not in v.ids:
            raise v.error(f"the key tokenizer.ggml.{role}_token_id is missing")
        setattr(tokenizer, f"add_{role}_token", adds)
    return tokenizer
