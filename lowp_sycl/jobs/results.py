"""What the jobs return. It imports nothing slow."""

from __future__ import annotations

import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lowp_sycl.models.recipe import FileStep

#: Of `evaluate`'s JSON and of `compare`'s. Those of every released version must stay readable.
JSON_VERSION = 1


def _for_json(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON has no infinity and no NaN."""
    return {
        name: None if isinstance(x, float) and not math.isfinite(x) else x
        for name, x in fields
        if name not in ("notices", "fallback_notes")
    }


@dataclasses.dataclass(frozen=True)
class Output:
    """What `quantize` wrote, or in a dry run would write."""

    #: The folder, the GGUF, or its first part.
    path: Path
    #: Those that hold the weights, and their size.
    files: list[Path]
    bytes: int
    bits_per_weight: float
    #: The same of the input.
    input: Path
    input_bytes: int
    input_bits_per_weight: float
    notices: list[str]
    #: How it was made, as the output records it. None if it is llama-quantize's, or a dry run.
    record: dict[str, Any] | None
    #: After a budget: the lines of a --tensor-type-file that gives the same types.
    rules: list[str]
    fallback_notes: list[str]
    steps: list[FileStep] = dataclasses.field(repr=False)

    @property
    def types(self) -> dict[str, str]:
        """Each tensor's, by its name."""
        return {step.tensor.name: step.type for step in self.steps}

    def __str__(self) -> str:
        """transformers takes a path by this."""
        return str(self.path)

    __fspath__ = __str__


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Each figure is a mean over `tokens`, and NAME_error is its standard error."""

    model: str
    against: str
    #: The names of the data, or "" for strings.
    text: str
    tokens: int
    kl_divergence: float
    kl_divergence_error: float
    perplexity: float
    perplexity_error: float
    original_perplexity: float
    original_perplexity_error: float
    #: The share of tokens for which both models have the same favourite.
    same_top_token: float
    same_top_token_error: float
    notices: list[str]

    def as_json(self) -> dict[str, Any]:
        return {"version": JSON_VERSION, **dataclasses.asdict(self, dict_factory=_for_json)}


@dataclasses.dataclass(frozen=True)
class TensorCost:
    name: str
    shape: tuple[int, ...]
    type: str
    bytes: int
    snr_db: float
    max_abs_error: float


@dataclasses.dataclass(frozen=True)
class FormatCost:
    #: The format, the mixture or the finished file.
    format: str
    bytes: int
    bits_per_weight: float
    #: Infinite if there is no error.
    snr_db: float
    #: How many tensors got another type.
    fallbacks: int
    #: The worst first.
    tensors: list[TensorCost] = dataclasses.field(repr=False)
    fallback_notes: list[str] = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class Comparison:
    model: str
    device: str
    imatrix: str | None
    #: How many values the weights have.
    weights: int
    #: The names of the weights that no format was to quantize, and of tensors that are no weights.
    kept: list[str] = dataclasses.field(repr=False)
    left_out: list[str] = dataclasses.field(repr=False)
    formats: list[FormatCost]
    notices: list[str]

    def as_json(self) -> dict[str, Any]:
        return {"version": JSON_VERSION, **dataclasses.asdict(self, dict_factory=_for_json)}
