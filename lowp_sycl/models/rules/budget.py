"""Choosing each tensor's type so that a model fits a size, with the least harm.

A tensor's harm is its importance-weighted NMSE times its sensitivity. The sum over the tensors
estimates the KL divergence of the model's answers from those of the original.
"""

from __future__ import annotations

import collections
import dataclasses
import math
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lowp_sycl.errors import LowpValueError
from lowp_sycl.models import values
from lowp_sycl.models.gguf import nvfp4, types
from lowp_sycl.models.gguf.header import padded
from lowp_sycl.models.mapped import Chunk, FileTensor, Progress
from lowp_sycl.models.recipe import FileStep, nbytes
from lowp_sycl.models.rules.llama_cpp import (
    WANT_IMPORTANCE,
    GgufRecipe,
    check_importance,
    lacks_importance,
    step_to,
)
from lowp_sycl.models.rules.mixtures import MIXTURES, Mixture, layer_of
from lowp_sycl.models.run import Quantizer
from lowp_sycl.models.sinks.gguf import stored
from lowp_sycl.quant.measure import ErrorStats, error
from lowp_sycl.quant.spec import Spec
from lowp_sycl.runtime.devices import DeviceLike

#: The mixtures to start from. The others are for special models, or are worse at their size.
_STARTS = re.compile(r"IQ.*|Q._K.*|Q8_0")
#: The types to choose from, for rows that hold blocks of 256, and for other rows.
_WIDE_TYPES = (*WANT_IMPORTANCE, "q2_k", "iq3_s", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k", "q8_0")
_NARROW_TYPES = ("iq4_nl", "q4_1", "q5_0", "q5_1", "q8_0")
#: A tensor may lose this many bits per weight against the starting mixture. That spares measuring
#: the slow IQ types for a large budget.
_MOST_BITS_LOST = 2.2
#: A tensor is measured on about this many weights, of at most this many experts.
_SAMPLE_WEIGHTS, _SAMPLE_EXPERTS = 1 << 19, 8

# Sensitivities are rounded from the Fisher information of GPT-2 and SmolLM2-360M. In a layer, it
# is about the figure of the first matching row, divided by the count of layers, and times the
# square root of the tensor's weighted signal over the median of its namesakes in the other layers.
_LAYER_SENSITIVITY = {
    r"\Ablk\.0\.attn_output": 5.0,
    "attn_output": 0.6,
    "attn_qkv": 3.0,
    "attn_q": 1.0,
    "attn_v": 0.5,
    "": 1.7,
}
_OUTER_SENSITIVITY = {"output": 20.0, "token_embd": 0.3}
#: Types with a minimum leave errors that add up to about zero in each block, so activations with a
#: common mean hardly feel them. Importance cannot show that; llama-perplexity does.
_DISCOUNTS = dict.fromkeys(("q4_1", "q5_1", "q2_k", "q4_k", "q5_k"), 0.8)
#: The estimate is rough, so harm beyond that of the starting mixture counts this many times.
_CAUTION = 2.0

#: The search keeps the best choice for each of this many sizes.
_SIZES = 4096
#: How near the budget, in bits per weight, a choice should come.
_NEAR_BITS = 0.1


class Budget(NamedTuple):
    """The tensors may take `nbytes`, when each is padded to `alignment`."""

    nbytes: int
    alignment: int = 1
    #: What a file holds besides.
    header_bytes: int = 0

    def spent(self, *steps: FileStep) -> int:
        return sum(padded(size, self.alignment) for step in steps for *_, size in stored(step))


def starting_mixture(recipe: GgufRecipe, budget: Budget) -> Mixture:
    """The largest that fits."""
    sizes = {}
    for mixture in MIXTURES.values():
        if _STARTS.fullmatch(mixture.name):
            steps = recipe.mixed(mixture)
            if not any(lacks_importance(step, mixture, recipe.imatrix) for step in steps):
                sizes[mixture] = budget.spent(*steps)
    if not sizes:
        check_importance(recipe.mixed(MIXTURES["Q8_0"]), MIXTURES["Q8_0"], recipe.imatrix)
    if fitting := [mixture for mixture, size in sizes.items() if size <= budget.nbytes]:
        # Fallbacks can make mixtures equal in size. Then the widest default describes them best.
        return max(fitting, key=lambda mixture: (sizes[mixture], _bits(str(mixture.default))))
    smallest = min(sizes, key=sizes.__getitem__)
    bits = math.ceil(800 * sizes[smallest] / sum(t.size for t in recipe.weights)) / 100
    hint = "" if recipe.imatrix.entries else "; smaller mixtures need --imatrix"
    raise LowpValueError(
        f"the budget is too small: the smallest mixture for this model, {smallest.name}, has "
        f"{bits:.2f} bits per weight, or {sizes[smallest] + budget.header_bytes:,} bytes{hint}"
    )


def _bits(type_name: str) -> float:
    kind = types.TYPES[type_name]
    return 8 * kind.block_bytes / kind.block_size


def _alternatives(recipe: GgufRecipe, start: FileStep) -> list[FileStep]:
    """`start` first. No other is larger than the tensor is now."""
    tensor = start.tensor
    if start.wanted is None or start.override or not tensor.size or tensor.type == nvfp4.TYPE:
        return [start]
    # A type that is chosen here is no fallback, even if the mixture came to it as one.
    start = step_to(tensor, Spec(start.type))
    quantized = _WIDE_TYPES if Spec("q4_k").fits(tensor.row_size) else _NARROW_TYPES
    names = [*quantized, "float16", tensor.type]
    steps = (
        step_to(tensor, Spec(name))
        for name in dict.fromkeys(names)
        if name != start.type and name in types.writable() and Spec(name).fits(tensor.row_size)
        if name not in WANT_IMPORTANCE or recipe.imatrix.has(tensor)
    )
    least = nbytes(start) - _MOST_BITS_LOST * tensor.size / 8
    if recipe.architecture.kind_of(tensor.name) == "output":
        # Its sensitivity differs 50-fold between models, so it never loses bits.
        least = nbytes(start)
    return [start, *(s for s in steps if not s.target or least <= nbytes(s) < tensor.data.size)]


def _sample(recipe: GgufRecipe, tensor: FileTensor, device: DeviceLike) -> Iterator[Chunk]:
    """Evenly spaced rows of evenly spaced experts."""
    matrices = tensor.data.reshape(math.prod(tensor.shape[:-2]), tensor.shape[-2], -1)
    chosen = range(0, len(matrices), math.ceil(len(matrices) / _SAMPLE_EXPERTS))
    stride = math.ceil(len(chosen) * math.prod(tensor.shape[-2:]) / _SAMPLE_WEIGHTS)
    rows = np.ascontiguousarray(matrices[:: chosen.step, ::stride])
    shape = *rows.shape[:2], tensor.row_size
    importance = recipe.imatrix.of(tensor)
    if importance is not None:
        importance = importance[np.array(chosen) % tensor.experts]
    sample = dataclasses.replace(tensor, shape=shape, data=rows.reshape(-1))
    return values.chunks(sample, device, importance)


def _measure(recipe: GgufRecipe, steps: Sequence[FileStep], device: DeviceLike) -> list[ErrorStats]:
    """Of several steps for one tensor."""
    tensor, quantizer = steps[0].tensor, Quantizer((), recipe.imatrix, device)

    def over(chunks: Iterator[Chunk]) -> list[ErrorStats]:
        errors = [values.NO_ERROR] * len(steps)
        for chunk in chunks:
            x = values.resident(chunk, device)
            for k, step in enumerate(steps):
                result = (
                    quantizer.result(chunk, x, step.target).decoded(device) if step.target else x
                )
                errors[k] += error(x, result, importance=chunk.importance, device=device)
        return errors

    try:
        return over(_sample(recipe, tensor, device))
    except LowpValueError:
        # The error names a bad value's place in the sample. This raises it with the true place.
        return over(values.chunks(tensor, device, recipe.imatrix.of(tensor)))


def _sensitivities(
    recipe: GgufRecipe, signals: Mapping[FileTensor, float]
) -> dict[FileTensor, float]:
    namesakes = collections.defaultdict(list)
    for tensor in signals:
        namesakes[re.sub(r"\d+", "", tensor.name)].append(tensor)
    found = {}
    for group in namesakes.values():
        median = statistics.median(signals[tensor] for tensor in group)
        for tensor in group:
            base = next(s for name, s in _LAYER_SENSITIVITY.items() if re.search(name, tensor.name))
            in_layer = base / len(group) * (math.sqrt(signals[tensor] / median) if median else 1)
            kind = recipe.architecture.kind_of(tensor.name)
            found[tensor] = _OUTER_SENSITIVITY.get(kind, in_layer)
    return found


def choose(options: Sequence[Sequence[tuple[int, float]]], limit: int, near: int) -> list[int]:
    """One of each item's (size, harm), so that the sizes add up to `limit` at most.

    The first options must fit together, and the result has no more harm than they. It has the
    least harm among the choices that come within `near` of the limit, or else among all. This is
    dynamic programming over the items, with exact sizes but a bounded number of them.
    """
    sizes, harms, trail = np.zeros(1, np.int64), np.zeros(1), []
    room = limit - sum(min(size for size, _ in item) for item in options)
    for item in options:
        own_sizes, own_harms = map(np.array, zip(*item, strict=True))
        sizes = np.add.outer(sizes, own_sizes - own_sizes.min()).ravel()
        harms = np.add.outer(harms, own_harms - own_harms[0]).ravel()
        ranked = np.lexsort((sizes, harms))
        ranked = ranked[sizes[ranked] <= room]
        # A size of 0 has a bucket to itself, so that the smallest choice always survives.
        buckets = -(-sizes[ranked] * _SIZES // max(sizes[ranked].max(), 1))
        kept = ranked[np.unique(buckets, return_index=True)[1]]
        sizes, harms = sizes[kept], harms[kept]
        trail.append(kept.astype(np.int32))
    state = np.lexsort((harms, sizes < room - near, harms > 0))[0]
    if harms[state] > 0:
        return [0] * len(options)
    chosen = []
    for item, came_from in zip(reversed(options), reversed(trail), strict=True):
        state, option = divmod(came_from[state], len(item))
        chosen.append(int(option))
    return chosen[::-1]


def spend(
    recipe: GgufRecipe,
    start: Sequence[FileStep],
    budget: Budget,
    device: DeviceLike,
    progress: Progress,
) -> list[FileStep]:
    """The plan `start`, with the types that make the best use of the budget."""
    alternatives = [_alternatives(recipe, step) for step in start]
    errors = {}
    for steps in alternatives:
        tensor = steps[0].tensor
        if len(steps) > 1:
            errors[tensor] = _measure(recipe, steps, device)
        for chunk in values.chunks(tensor, device):
            progress(chunk)
    sensitivities = _sensitivities(recipe, {t: each[0].signal for t, each in errors.items()})
    options = []
    for steps in alternatives:
        tensor = steps[0].tensor
        harms = [
            sensitivities[tensor] * _DISCOUNTS.get(step.type, 1) * stats.nmse
            for step, stats in zip(steps, errors.get(tensor, ()), strict=False)
        ] or [0.0]
        harms = [harm + (_CAUTION - 1) * max(harm - harms[0], 0) for harm in harms]
        options.append(list(zip(map(budget.spent, steps), harms, strict=True)))
    near = int(_NEAR_BITS * sum(step.tensor.size for step in start) / 8)
    chosen = choose(options, budget.nbytes, near)
    return [steps[k] for steps, k in zip(alternatives, chosen, strict=True)]


def _literal(name: str) -> str:
    """A pattern for `name` without white space or "=", which Python and C++ read alike."""
    escaped = re.sub(r"[][\\^$.|?*+(){}]", r"\\\g<0>", name)
    return "".join(
        f"\\x{ord(c):02x}" if c in " =" else c if c.isprintable() else ascii(c)[1:-1]
        for c in escaped
    )


def rule_lines(steps: Sequence[FileStep]) -> Iterator[str]:
    """The lines of a --tensor-type-file that gives every matrix its type in `steps`."""
    layers = collections.defaultdict(list)
    for step in steps:
        if step.wanted is not None and step.type in types.writable():
            name, type_name = step.tensor.name, types.ggml_name(step.type)
            layer = layer_of(name)
            if name.startswith(prefix := f"blk.{layer}."):
                layers[name.removeprefix(prefix), type_name].append(str(layer))
            else:
                yield f"^{_literal(name)}$={type_name}"
    for (rest, type_name), numbers in sorted(layers.items()):
        yield rf"^blk\.({'|'.join(numbers)})\.{_literal(rest)}$={type_name}"
