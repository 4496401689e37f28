"""Reads the options of `quantize` that have a syntax of their own."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from fractions import Fraction
from pathlib import Path

import numpy as np

from lowp_sycl._files import read_text
from lowp_sycl._text import as_pattern
from lowp_sycl.errors import LowpValueError
from lowp_sycl.jobs.options import ForGguf
from lowp_sycl.models.gguf import types
from lowp_sycl.models.gguf.file import SPLIT_KEYS
from lowp_sycl.models.gguf.header import ALIGNMENT, Field
from lowp_sycl.models.recipe import Override
from lowp_sycl.models.rules.mixtures import OUTPUT, TOKEN_EMBEDDINGS
from lowp_sycl.quant.spec import Spec

MAX_RULE_FILE_BYTES = 1 << 20
_NUMBER = r"([0-9]{1,18}(?:\.[0-9]{0,18})?)"
_UNITS = {
    "": 1,
    "b": 1,
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)},
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)},
}


def bits(text: str) -> Fraction:
    if not re.fullmatch(_NUMBER, text.strip()):
        raise LowpValueError(f"--bits {text} is not a number of bits per weight, such as 4.8")
    return Fraction(text)


def size(text: str) -> int:
    found = re.fullmatch(rf"{_NUMBER} *([a-z]*)", text.strip().lower())
    if not found or found[2] not in _UNITS:
        raise LowpValueError(
            f"--size {text} is not a size such as 7.5GiB; the units are B, kB, MB, GB and TB, and "
            "KiB, MiB, GiB and TiB for powers of 1024"
        )
    return int(Fraction(found[1]) * _UNITS[found[2]])


#: Reads a FORMAT, given the name of its argument. None stands for leaving a tensor as it is.
SpecParser = Callable[[str, str], Spec | None]


def gguf_type(text: str, argument: str) -> Spec:
    return Spec(types.parse(text, argument))


def _rule(text: str, where: str, parse: SpecParser) -> Override:
    option = f"{where} {text}"
    regex, _, name = text.rpartition("=")
    if not (regex and name):
        raise LowpValueError(f"{option} is not REGEX=FORMAT without spaces, such as attn_v=q8_0")
    # llama-quantize puts the pattern in lower case.
    return Override(as_pattern(regex, option, re.IGNORECASE), parse(name, where), option)


def _rules_in(path: Path, parse: SpecParser) -> list[Override]:
    """White space parts the rules. A word that starts with # begins a comment."""
    text = read_text(path, MAX_RULE_FILE_BYTES)
    rules = [
        _rule(word, f"{path}, line {number}:", parse)
        for number, line in enumerate(text.splitlines(), 1)
        for word in re.sub(r"(^|\s)#.*", "", line).split()
    ]
    if not rules:
        raise LowpValueError(f"{path} holds no rule, such as attn_v=q8_0; add one, or leave it out")
    return rules


def rules_of(rules_and_files: Iterable[str | Path], parse: SpecParser) -> list[Override]:
    rules = []
    for given in rules_and_files:
        rules += (
            _rules_in(given, parse)
            if isinstance(given, Path)
            else [_rule(given, "--tensor-type", parse)]
        )
    return rules


def overrides(options: ForGguf, rules: list[Override], tied: bool) -> list[Override]:
    """In llama-quantize's order of precedence."""

    def of_flag(flag: str, text: str | None, pattern: re.Pattern[str]) -> list[Override]:
        return [] if text is None else [Override(pattern, gguf_type(text, flag), f"{flag} {text}")]

    embedding = of_flag("--token-embedding-type", options.token_embedding_type, TOKEN_EMBEDDINGS)
    head = TOKEN_EMBEDDINGS if tied else OUTPUT
    output = of_flag("--output-tensor-type", options.output_tensor_type, head)
    return [*embedding, *rules, *output] if tied else [*embedding, *output, *rules]


def key_change(text: str) -> tuple[str, Field]:
    """One --override-kv, with the types that llama-quantize writes."""
    key, _, typed = text.partition("=")
    kind, colon, value = typed.partition(":")
    if key in (ALIGNMENT, *SPLIT_KEYS):
        raise LowpValueError(f"--override-kv cannot set {key}, which describes the file's layout")
    try:
        if key and colon and kind == "str":
            return key, Field.of(value, "str")
        if key and kind == "bool" and value in ("true", "false"):
            return key, Field.of(value == "true", "?")
        if key and kind == "int" and 0 <= int(value) < 1 << 32:
            return key, Field.of(int(value), "u4")
        if key and kind == "float" and abs(float(value)) <= float(np.finfo(np.float32).max):
            return key, Field.of(float(value), "f4")
    except ValueError:
        pass
    raise LowpValueError(
        f"--override-kv {text} is not KEY=str:TEXT, KEY=bool:true or false, KEY=float:NUMBER "
        f"within float32, or KEY=int:NUMBER from 0 to {(1 << 32) - 1}"
    )
