"""The type that each tensor gets. `quantize` carries a plan out, and `compare` measures it."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lowp_sycl.models.gguf_types import tensor_types
from lowp_sycl.models.stored import Stored

#: For rows that are no multiple of a type's block. These have blocks of 32.
FALLBACKS = {
    **dict.fromkeys(("q2_k", "q3_k", "tq1_0", "tq2_0"), "q4_0"),
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
    "iq4_xs": "iq4_nl",
}
TOKEN_EMBEDDINGS = re.compile(r"\A(per_layer_)?token_embd\.weight\Z")
OUTPUT = re.compile(r"\Aoutput\.weight\Z")


@dataclass(frozen=True)
class Override:
    """Tensors in whose names `pattern` is found get `type`."""

    pattern: re.Pattern[str]
    type: str
    #: As the user typed it.
    option: str


@dataclass(frozen=True)
class Step:
    tensor: Stored
    #: What was asked for; None for a tensor that is never quantized.
    wanted: str | None
    type: str
    override: Override | None = None

    @property
    def converts(self) -> bool:
        return self.type != self.tensor.type

    @property
    def falls_back(self) -> bool:
        return self.wanted not in (None, self.type)

    @property
    def nbytes(self) -> int:
        """For a step that stays, or that converts to a GGUF type."""
        if self.converts:
            return tensor_types()[self.type].bytes_for(self.tensor.size)
        return self.tensor.data.size


def _block_size(name: str) -> int:
    known = tensor_types().get(name)
    return 1 if known is None else known.block_size


def _fitting(tensor: Stored, wanted: str) -> str:
    for name in (wanted, FALLBACKS.get(wanted, wanted)):
        if tensor.row_size % _block_size(name) == 0:
            return name
    return tensor.type


def _place(tensor: Stored) -> tuple[int, str]:
    """llama.cpp's order: by layer, those of no layer first, then by name."""
    layer = re.match(r"blk\.([0-9]{1,9})", tensor.name)
    return int(layer[1]) if layer else -1, tensor.name


def plan(
    matrices: Iterable[Stored],
    kept: Iterable[Stored],
    default: str,
    overrides: Sequence[Override] = (),
) -> list[Step]:
    """A step for each tensor, in the order of the output. The first override that matches wins."""
    steps = [Step(tensor, None, tensor.type) for tensor in kept]
    for tensor in matrices:
        override = next((o for o in overrides if o.pattern.search(tensor.name)), None)
        wanted = default if override is None else override.type
        steps.append(Step(tensor, wanted, _fitting(tensor, wanted), override))
    return sorted(steps, key=lambda step: _place(step.tensor))


def fallbacks(steps: Iterable[Step]) -> dict[tuple[str, str], list[Stored]]:
    """The tensors that did not get what was asked for, by that type and the one they got."""
    groups = collections.defaultdict(list)
    for step in steps:
        if step.falls_back:
            groups[str(step.wanted), step.type].append(step.tensor)
    return groups
