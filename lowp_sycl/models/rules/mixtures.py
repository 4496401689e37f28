"""llama-quantize's mixtures, as of build 9222: a name such as Q4_K_M, and each tensor's type."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from lowp_sycl.models.gguf import types
from lowp_sycl.models.gguf.header import Field
from lowp_sycl.models.mapped import FileTensor
from lowp_sycl.quant.spec import FLOATS

# A mixture's name, its general.file_type, and the type of the tensors that no rule takes.
# Q2_0 is from a later build, and so are the traits "glm5" and "experts" below.
_NAMES = """
    F32       0 float32    Q2_K_S  21 q2_k     IQ1_S    24 iq1_s      IQ4_XS     30 iq4_xs
    F16       1 float16    Q2_K    10 q2_k     IQ1_M    31 iq1_m      IQ4_NL     25 iq4_nl
    BF16     32 bfloat16   Q3_K_S  11 q3_k     IQ2_XXS  19 iq2_xxs    MXFP4_MOE  38 ggml_mxfp4
    Q1_0     40 q1_0       Q3_K_M  12 q3_k     IQ2_XS   20 iq2_xs     TQ1_0      36 tq1_0
    Q2_0     41 q2_0       Q3_K_L  13 q3_k     IQ2_S    28 iq2_xs     TQ2_0      37 tq2_0
    Q4_0      2 q4_0       Q4_K_S  14 q4_k     IQ2_M    29 iq2_s
    Q4_1      3 q4_1       Q4_K_M  15 q4_k     IQ3_XXS  23 iq3_xxs
    Q5_0      8 q5_0       Q5_K_S  16 q5_k     IQ3_XS   22 iq3_s
    Q5_1      9 q5_1       Q5_K_M  17 q5_k     IQ3_S    26 iq3_s
    Q8_0      7 q8_0       Q6_K    18 q6_k     IQ3_M    27 iq3_s
"""
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M", "MXFP4": "MXFP4_MOE"}
#: No mixture has this general.file_type.
_NVFP4_FILE_TYPE = 39

# The first row that applies gives a tensor's type. A row applies to the tensors of its kind
# (`kind_of`) that have all of its traits (`Architecture`, `Mixer`), in its mixtures.
# * and [] match as in a shell.
_RULES = """
  kind         type        traits                   mixtures

  output       q8_0        -                        Q8_0 MXFP4_MOE
  output       q8_0        falcon                   *
  output       q8_0        odd_rows                 *
  output       q5_k        -                        IQ1_* IQ2_* IQ3_XXS
  output       q6_k        -                        *

  *            ggml_mxfp4  experts                  MXFP4_MOE
  *            q8_0        -                        MXFP4_MOE

  attn_q_lora  q8_0        glm5                     *

  token_embd   iq3_s       -                        IQ2_S IQ2_M IQ3_XXS
  token_embd   q2_k        -                        IQ1_* IQ2_*
  token_embd   q4_k        -                        TQ* Q2_0

  attn_q       iq3_xxs     -                        IQ3_XS
  attn_q       iq2_s       -                        IQ3_XXS

  attn_k       q4_k        8_experts                IQ1_* IQ2_*
  attn_k       q8_0        8_experts                *
  attn_k       iq3_xxs     -                        IQ3_XS
  attn_k       iq2_s       -                        IQ3_XXS

  attn_v       q4_k        grouped                  IQ1_* IQ2_*
  attn_v       q4_k        4+_experts               IQ1_* IQ2_*
  attn_v       iq3_s       -                        IQ2_S IQ2_M
  attn_v       q2_k        -                        IQ1_* IQ2_*
  attn_v       q8_0        8_experts                *
  attn_v       q6_k        favoured                 Q4_K_M Q5_K_M
  attn_v       q5_k        70b                      Q2_K Q3_K_* Q4_K_* IQ3_M
  attn_v       q5_k        70b,grouped              Q2_K_S IQ3_*
  attn_v       q5_k        grouped                  IQ4_*
  attn_v       q5_k        first_2                  Q3_K_M
  attn_v       q5_k        first_4                  Q4_K_S
  attn_v       q5_k        -                        Q3_K_L
  attn_v       q4_k        grouped                  Q2_K Q2_K_S IQ3_*
  attn_v       q4_k        -                        Q3_K_M IQ3_M
  attn_v       q3_k        -                        Q2_K
  attn_v       iq3_s       no_imatrix               IQ3_XXS

  attn_output  q5_k        8_experts                IQ1_* IQ2_*
  attn_output  iq2_xxs     -                        IQ1_*
  attn_output  iq3_s       -                        IQ2_S IQ2_M
  attn_output  q4_k        falcon                   Q3_K_L
  attn_output  default     falcon                   *
  attn_output  q5_k        8_experts                Q2_K Q3_K_[SM] Q4_K_* IQ3_* IQ4_*
  attn_output  default     8_experts                *
  attn_output  q5_k        -                        Q3_K_L
  attn_output  q4_k        -                        Q3_K_M IQ3_M
  attn_output  q3_k        -                        Q2_K
  attn_output  iq3_s       -                        IQ3_XXS

  ffn_gate     iq3_xxs     middle                   IQ3_XS
  ffn_up       iq3_xxs     middle                   IQ3_XS

  ffn_down     iq3_s       first_8th_of_tensors     IQ2_S IQ2_M
  ffn_down     q2_k        first_8th_of_tensors     IQ1_* IQ2_*
  ffn_down     q3_k        -                        Q2_K
  ffn_down     q4_k        first_8th                Q2_K_S IQ3_M
  ffn_down     q4_k        favoured,8_experts       IQ3_M
  ffn_down     q4_k        first_8th,no_imatrix     IQ3_XXS
  ffn_down     q3_k        no_imatrix               IQ3_XXS
  ffn_down     q5_k        first_16th               Q3_K_M
  ffn_down     q4_k        falcon,favoured          Q3_K_M
  ffn_down     q4_k        falcon                   Q3_K_L
  ffn_down     q6_k        falcon,first_16th        Q4_K_M
  ffn_down     q5_k        falcon,favoured          Q4_K_M
  ffn_down     default     falcon                   Q3_K_M Q4_K_*
  ffn_down     q4_k        -                        Q3_K_M
  ffn_down     q5_k        -                        Q3_K_L
  ffn_down     q5_k        first_8th                Q4_K_S
  ffn_down     q6_k        favoured                 Q4_K_M Q5_K_M
  ffn_down     q5_k        first_8th,no_imatrix     IQ4_*
  ffn_down     q4_1        first_8th,imatrix        Q4_0
  ffn_down     q5_1        first_8th,imatrix        Q5_0
"""
#: The first that is found in a tensor's name gives its kind.
_KINDS = {
    "output": r"\Aoutput\.weight\Z",
    "token_embd": r"\A(per_layer_)?token_embd\.weight\Z",
    "attn_v": r"attn_(v|qkv|kv_b)\.weight",
    **{kind: rf"{kind}\.weight" for kind in ("attn_k", "attn_q", "attn_output")},
    "attn_q_lora": r"attn_q_[ab]\.weight",
    **{kind: kind for kind in ("ffn_up", "ffn_gate", "ffn_down")},
}
OUTPUT, TOKEN_EMBEDDINGS = re.compile(_KINDS["output"]), re.compile(_KINDS["token_embd"])
#: The count of layers at which llama.cpp takes a model of each architecture for a 70B.
_LAYERS_OF_70B = {"llama": 80, "llama-embed": 80, "deci": 80, "olmo": 80, "qwen2": 80, "jais2": 68}


class Mixture(NamedTuple):
    """What FORMAT names. A uniform model is a mixture to which no rule applies."""

    name: str
    #: The value of general.file_type. None keeps the input's.
    file_type: int | None
    #: None keeps each tensor's type.
    default: str | None
    uniform: bool = False


MIXTURES = {
    name: Mixture(name, int(number), default, default in FLOATS)
    for name, number, default in re.findall(r"(\S+) +(\d+) (\S+)", _NAMES)
}
COPY = Mixture("COPY", None, None, uniform=True)


def parse(text: str, argument: str, pure: bool, others: Sequence[str] = ()) -> Mixture:
    """What llama-quantize writes under this name, with --pure if `pure`. A number is a
    general.file_type. `others` are the names that the argument takes besides."""
    named = {**MIXTURES, "COPY": COPY, **{str(m.file_type): m for m in MIXTURES.values()}}
    name = types.ggml_name(types.our_name(text.strip())).upper()
    if found := named.get(_ALIASES.get(name, name)):
        return found._replace(uniform=True) if pure else found
    mixed = sorted(name for name in MIXTURES if types.our_name(name) not in types.TYPES)
    # NVFP4 is the one type that names no mixture.
    name = types.parse(text, argument, [*mixed, *others], ggml_names=not others)
    return Mixture(name, _NVFP4_FILE_TYPE, name, uniform=True)


def kind_of(name: str) -> str:
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, name)), "other")


def layer_of(name: str) -> int:
    """-1 for a tensor of no layer."""
    layer = re.match(r"blk\.([0-9]{1,9})", name)
    return int(layer[1]) if layer else -1


class Architecture(NamedTuple):
    """What the rules ask of a model."""

    layers: int
    attn_v_tensors: int
    experts: int
    #: Whether the token embeddings serve as the output matrix too.
    tied: bool
    traits: frozenset[str]

    @classmethod
    def of(cls, fields: Mapping[str, Field], names: Sequence[str]) -> Architecture:
        family = fields.get("general.architecture", Field.of("", "str")).decode()

        def number(key: str, default: int) -> int:
            field = fields.get(f"{family}.{key}")
            value = default if field is None else field.decode()
            # Of a value that is given for each layer, llama-quantize looks at the first.
            value = value[0] if isinstance(value, list) and value else value
            return value if isinstance(value, int) else default

        layers = number("block_count", 1 + max(map(layer_of, names), default=-1))
        heads, experts = number("attention.head_count", 0), number("expert_count", 0)
        kv_heads = number("attention.head_count_kv", heads)
        # A llama of 80 layers may also be the first LLaMA's 65B, or have 8 experts.
        other_llama = family in ("llama", "llama-embed") and (heads == kv_heads or experts == 8)
        traits = {
            "falcon": family == "falcon",
            "glm5": family == "glm5-next",
            "70b": _LAYERS_OF_70B.get(str(family)) == layers and not other_llama,
            # Four query heads or more share each key and value head.
            "grouped": 0 < 4 * kv_heads <= heads,
            "4+_experts": experts >= 4,
            "8_experts": experts == 8,
        }
        kinds = [kind_of(name) for name in names]
        held = frozenset(trait for trait, holds in traits.items() if holds)
        return cls(layers, kinds.count("attn_v"), experts, "output" not in kinds, held)

    def kind_of(self, name: str) -> str:
        kind = kind_of(name)
        return "output" if self.tied and kind == "token_embd" else kind


@functools.cache
def _rules(mixture: str, kind: str) -> list[tuple[set[str], str]]:
    """The traits and the type of each row that concerns them."""
    _, *rows = filter(None, map(str.split, _RULES.splitlines()))
    return [
        (set(traits.split(",")) - {"-"}, type_name)
        for kinds, type_name, traits, *mixtures in rows
        if fnmatchcase(kind, kinds) and any(fnmatchcase(mixture, name) for name in mixtures)
    ]


class Mixer:
    """Applies a mixture's rules. It counts the tensors of each kind that it is asked about, so
    they must come in the output's order. As in llama-quantize, a tensor whose type the user chose
    is not counted."""

    def __init__(self, mixture: Mixture, architecture: Architecture, imatrix: bool) -> None:
        self._mixture, self._model = mixture, architecture
        self._traits = architecture.traits | {"imatrix" if imatrix else "no_imatrix"}
        self._seen = collections.Counter[str]()

    def type_of(self, tensor: FileTensor) -> str:
        default, kind = self._mixture.default or tensor.type, self._model.kind_of(tensor.name)
        if self._mixture.uniform:
            return default
        traits = self._traits | self._traits_of(tensor, kind, default)
        self._seen[kind] += 1
        rules = _rules(self._mixture.name, kind)
        found = next((name for needed, name in rules if needed <= traits), "default")
        return default if found == "default" else found

    def _traits_of(self, tensor: FileTensor, kind: str, default: str) -> set[str]:
        seen = self._seen[kind]
        if kind == "attn_v":
            place, count = seen, self._model.attn_v_tensors
        else:
            # With experts, a layer may have several tensors of one kind.
            place = layer_of(tensor.name) if self._model.experts > 1 else seen
            count = self._model.layers
        eighth = count // 8
        middle = eighth <= place < 7 * count // 8
        traits = {
            "odd_rows": tensor.row_size % types.block_size(default) != 0,
            "experts": tensor.experts > 1 and "_exps." in tensor.name,
            "first_2": place < 2,
            "first_4": place < 4,
            "first_16th": place < count // 16,
            "first_8th": place < eighth,
            "first_8th_of_tensors": seen < eighth,
            "middle": middle,
            # The first and the last eighth, and every third in between.
            "favoured": not middle or (place - eighth) % 3 == 2,
        }
        return {trait for trait, holds in traits.items() if holds}
