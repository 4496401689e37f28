"""A GGUF's tokens, and the parts that some of them play."""

from __future__ import annotations

from lowp_sycl.hf.gguf.keys import Keys
from lowp_sycl.models.gguf.file import GgufModel

#: The types of token that are matched whole in a text. All but USER_DEFINED are special.
UNKNOWN, CONTROL, USER_DEFINED = 2, 3, 4
#: From transformers' name for a role, or llama.cpp's where it has none, to that in its key.
_ROLES = {
    **{role: role for role in ("bos", "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")},
    **{"unk": "unknown", "pad": "padding"},
}
#: llama.cpp stops at each of these, since many files do not name the end of a turn.
_ENDS = """
    <|eot_id|> <|eom_id|> <|im_end|> <|end|> <|endoftext|> <|end_of_text|> <|return|> <|call|>
    <|calls|> <|flush|> <end_of_turn> <end_of_utterance> <turn|> <|tool_response> </s> <eos> <EOT>
    [EOT] [EOS] <\uff5cend\u2581of\u2581sentence\uff5c> <|fim_pad|> <|repo_name|> <|file_sep|>
"""
#: Where a vocabulary has the first token, the second ends nothing.
_NOT_ENDS = {"<|call|>": "<|end|>", "<|calls|>": "<|end|>", "<|tool_response>": "</s>"}


class Vocabulary(Keys):
    """It has no tokens if the file has no tokenizer."""

    def __init__(self, file: GgufModel) -> None:
        super().__init__(file, "tokenizer.ggml.")
        self.kind = self.get("model", str, "none")
        tokens = self.each("tokens", str, [])
        self.tokens: list[str] = [token or f"[EMPTY_{k}]" for k, token in enumerate(tokens)]
        self.index = {token: k for k, token in enumerate(self.tokens)}
        usual = {"unk": 0, "bos": 1, "eos": 2} if self.kind == "llama" else {}
        #: By role. As in llama.cpp, an id outside the vocabulary counts as not given.
        self.ids: dict[str, int] = {}
        for role, key in _ROLES.items():
            for number in usual.get(role, -1), self.get(f"{key}_token_id", int, -1):
                if 0 <= number < len(self.tokens):
                    self.ids[role] = number

    def named_ends(self) -> list[int]:
        """The tokens that end a generation by their text alone."""
        others = {other for token, other in _NOT_ENDS.items() if token in self.index}
        return [self.index[t] for t in _ENDS.split() if t in self.index and t not in others]

    def ends(self) -> list[int]:
        """All that end a generation, with the file's EOS first."""
        stated = [k for role, k in self.ids.items() if role not in ("bos", "unk", "pad")]
        return list(dict.fromkeys(stated + self.named_ends()))
