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
from lowp_sycl.models.gguf.imatrix import Imatrix
from lowp_sycl.models.mapped import Chunk, FileTensor, Floats, Progress
from lowp_sycl.models.recipe import FileStep, Role, Step
from lowp_sycl.models.rules.llama_cpp import (
    WANT_IMPORTANCE,
    GgufRecipe,
    lacks_importance,
    step_to,
)
from lowp_sycl.models.rules.mixtures import MIXTURES, Mixture, layer_of
from lowp_sycl.models.run import Quantizer
from lowp_sycl.models.sinks.gguf import stored
from lowp_sycl.quant.measure import ErrorStats, error
from lowp_sycl.quant.spec import Spec
from lowp_sycl.runtime.devices import DeviceLike

#: The mixtures that may give a file its label.
_LABELS = re.compile(r"IQ.*|Q._K.*|Q8_0")
#: The types to choose from, for rows that hold blocks of 256, and for other rows.
_WIDE_TYPES = (*WANT_IMPORTANCE, "q2_k", "iq3_s", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k", "q8_0")
_NARROW_TYPES = ("iq4_nl", "q4_1", "q5_0", "q5_1", "q8_0")
#: No type is tried that has so many bits per weight fewer than the budget. That spares measuring
#: the slow IQ types for a large budget.
_MOST_BITS_LOST = 2.5
#: A tensor is measured on about this many weights, of at most this many experts.
_SAMPLE_WEIGHTS, _SAMPLE_EXPERTS = 1 << 19, 8

# benchmarks/quality/sensitivity.py fits these constants to the Fisher information of SmolLM2-135M
# and 360M. In a layer, a sensitivity is about the figure of the first matching row, divided by the
# count of layers, and times the square root of the tensor's weighted signal over the median of its
# namesakes in the other layers.
_LAYER_SENSITIVITY = {
    r"\Ablk\.0\.attn_output": 70.0,
    "attn_output": 0.8,
    # The sum of its three parts.
    "attn_qkv": 4.4,
    "attn_q": 1.2,
    "attn_v": 1.0,
    # attn_k and the three of the FFN are all near this.
    "": 2.25,
}
_EMBEDDING_SENSITIVITY = 0.8
#: The divergence that errors in the logits cause, for each unit of their variance.
_LOGIT_SENSITIVITY = 0.35
#: A norm's largest weights meet its largest inputs. With this power, the activations estimated for
#: the output matrix add up to the measured ones.
_OUTLIER_POWER = 1.0

#: The search keeps the best choice for each of this many sizes.
_SIZES = 4096


class Budget(NamedTuple):
    """The tensors may take `nbytes`, when each is padded to `alignment`."""

    nbytes: int
    alignment: int = 1
    #: What a file holds besides.
    header_bytes: int = 0

    def spent(self, *steps: FileStep) -> int:
        return sum(padded(size, self.alignment) for step in steps for *_, size in stored(step))


def _size(recipe: GgufRecipe, budget: Budget, steps: Sequence[FileStep]) -> str:
    nbytes = budget.spent(*steps)
    bits = math.ceil(800 * nbytes / recipe.size) / 100
    return f"{bits:.2f} bits per weight, or {nbytes + budget.header_bytes:,} bytes"


def nearest_mixture(recipe: GgufRecipe, budget: Budget) -> Mixture:
    """The largest that fits, or else the smallest. It gives the file its general.file_type."""
    sizes = {MIXTURES["Q8_0"]: budget.spent(*recipe.mixed(MIXTURES["Q8_0"]))}
    for mixture in filter(lambda mixture: _LABELS.fullmatch(mixture.name), MIXTURES.values()):
        steps = recipe.mixed(mixture)
        needs_more = mixture.name == "Q2_K_S" and not all(map(recipe.guide.has, recipe.matrices))
        if not (needs_more or any(lacks_importance(s, mixture, recipe.guide) for s in steps)):
            sizes[mixture] = budget.spent(*steps)
    most = max(budget.nbytes, min(sizes.values()))
    # Fallbacks can make mixtures equal in size. Then the widest default describes them best.
    fitting = (mixture for mixture, size in sizes.items() if size <= most)
    return max(fitting, key=lambda mixture: (sizes[mixture], _bits(str(mixture.default))))


def _bits(type_name: str) -> float:
    kind = types.TYPES[type_name]
    return 8 * kind.block_bytes / kind.block_size


def _alternatives(recipe: GgufRecipe, given: FileStep, least_bits: float) -> list[FileStep]:
    """`given` is the tensor's step in any mixture. None is larger than the tensor is now."""
    tensor = given.tensor
    if given.wanted is None or given.override or not tensor.size or tensor.type == nvfp4.TYPE:
        return [given]
    is_wide = Spec("q4_k").fits(tensor.row_size)
    is_exempt = recipe.roles[tensor] is not Role.LINEAR
    steps = [
        step_to(tensor, Spec(name))
        for name in (*(_WIDE_TYPES if is_wide else _NARROW_TYPES), "float16")
        if Spec(name).fits(tensor.row_size) and _bits(name) >= min(least_bits, _bits("q8_0"))
        if name not in WANT_IMPORTANCE
        or recipe.guide.has(tensor)
        or (is_exempt and recipe.guide.is_informed)
    ]
    smaller = [step for step in steps if step.target and step.nbytes < tensor.data.size]
    is_writable = tensor.type in types.writable()
    return [*smaller, step_to(tensor, Spec(tensor.type)) if is_writable else Step(tensor)]


def _head_importance(recipe: GgufRecipe, tensor: FileTensor, device: DeviceLike) -> Floats | None:
    """The output matrix follows a norm, whose weights and bias tell the
    size of its activations where nothing has measured them."""
    if recipe.guide.has(tensor) or recipe.roles[tensor] is not Role.HEAD:
        return None
    parts = (recipe.model.tensors.get(f"output_norm.{part}") for part in ("weight", "bias"))
    rows = [
        np.asarray(values.read(part.chunk(0, (1, part.size)), device), np.float32)
        for part in parts
        if part and part.size == tensor.row_size and values.is_readable(part)
    ]
    squares: Floats = np.square(np.array(rows, np.float32)).sum(axis=0)
    if not (np.any(squares) and np.isfinite(squares).all()):
        return None
    mean_squares: Floats = squares * (squares / squares.mean()) ** _OUTLIER_POWER
    return mean_squares


def _sample(recipe: GgufRecipe, tensor: FileTensor, device: DeviceLike) -> Iterator[Chunk]:
    """Evenly spaced rows of evenly spaced experts."""
    matrices = tensor.data.reshape(math.prod(tensor.shape[:-2]), tensor.shape[-2], -1)
    chosen = range(0, len(matrices), math.ceil(len(matrices) / _SAMPLE_EXPERTS))
    stride = math.ceil(len(chosen) * math.prod(tensor.shape[-2:]) / _SAMPLE_WEIGHTS)
    rows = np.ascontiguousarray(matrices[:: chosen.step, ::stride])
    shape = *rows.shape[:2], tensor.row_size
    importance = recipe.guide.of(tensor)
    if importance is not None:
        importance = importance[np.array(chosen) % tensor.experts]
    sample = dataclasses.replace(tensor, shape=shape, data=rows.reshape(-1))
    return values.chunks(sample, device, importance)


def _measure(recipe: GgufRecipe, steps: Sequence[FileStep], device: DeviceLike) -> list[ErrorStats]:
    """Of several steps for one tensor, as means for a row. Errors are not fed back here: that
    lowers those of every type by about the same share."""
    tensor, quantizer = steps[0].tensor, Quantizer((), Imatrix(), device)
    estimated = _head_importance(recipe, tensor, device)

    def over(chunks: Iterator[Chunk]) -> list[ErrorStats]:
        errors, size = [values.NO_ERROR] * len(steps), 0
        for chunk in chunks:
            x, size = values.resident(chunk, device), size + chunk.size
            weights = chunk.importance if estimated is None else estimated
            for k, step in enumerate(steps):
                y = quantizer.result(chunk, x, step.target).decoded(device) if step.target else x
                errors[k] += error(x, y, importance=weights, device=device)
        rows = size / tensor.row_size
        return [
            dataclasses.replace(e, signal=e.signal / rows, noise=e.noise / rows) for e in errors
        ]

    try:
        return over(_sample(recipe, tensor, device))
    except LowpValueError:
        # The error names a bad value's place in the sample. This raises it with the true place.
        return over(values.chunks(tensor, device, recipe.guide.of(tensor)))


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
            found[tensor] = {
                Role.EMBEDDING: _EMBEDDING_SENSITIVITY,
                # A row's signal times its NMSE is the variance of the error in a logit.
                Role.HEAD: _LOGIT_SENSITIVITY * signals[tensor]
                + _EMBEDDING_SENSITIVITY * recipe.architecture.tied,
            }.get(recipe.roles[tensor], in_layer)
    return found


def choose(options: Sequence[Sequence[tuple[int, float]]], limit: int) -> list[int]:
    """One of each item's (size, harm), with the least harm for which the sizes add up to `limit` at
    most. The smallest must fit. This is dynamic programming over the items, with exact sizes but a
    bounded number of them."""
    sizes, harms, trail = np.zeros(1, np.int64), np.zeros(1), []
    room = limit - sum(min(size for size, _ in item) for item in options)
    for item in options:
        own_sizes, own_harms = map(np.array, zip(*item, strict=True))
        sizes = np.add.outer(sizes, own_sizes - own_sizes.min()).ravel()
        harms = np.add.outer(harms, own_harms).ravel()
        ranked = np.lexsort((sizes, harms))
        ranked = ranked[sizes[ranked] <= room]
        # A size of 0 has a bucket to itself, so that the smallest choice always survives.
        buckets = -(-sizes[ranked] * _SIZES // max(sizes[ranked].max(), 1))
        kept = ranked[np.unique(buckets, return_index=True)[1]]
        sizes, harms = sizes[kept], harms[kept]
        trail.append(kept.astype(np.int32))
    state, chosen = np.lexsort((sizes, harms))[0], []
    for item, came_from in zip(reversed(options), reversed(trail), strict=True):
        state, option = divmod(came_from[state], len(item))
        chosen.append(int(option))
    return chosen[::-1]


def spend(
    recipe: GgufRecipe, budget: Budget, device: DeviceLike, progress: Progress
) -> list[FileStep]:
    """The steps that make the best use of the budget. No mixture comes into it: the estimate is the
    same for every budget, so a larger one can only lower it."""
    given = recipe.mixed(MIXTURES["Q8_0"])

    def down_to(bits: float) -> tuple[list[list[FileStep]], list[FileStep]]:
        found = [_alternatives(recipe, step, bits) for step in given]
        return found, [min(steps, key=budget.spent) for steps in found]

    bits = 8 * budget.nbytes / recipe.size
    alternatives, smallest = down_to(bits - _MOST_BITS_LOST)
    if budget.spent(*smallest) > 0.85 * budget.nbytes:
        # Tensors with no choice have taken much of the budget.
        alternatives, smallest = down_to(0)
    if budget.spent(*smallest) > budget.nbytes:
        hint = "" if recipe.guide.is_informed else "; smaller types need --imatrix or --calibrate"
        raise LowpValueError(
            "the budget is too small: in the smallest types that fit its rows, this model has "
            + _size(recipe, budget, smallest)
            + hint
        )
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
        harms = [sensitivities[tensor] * stats.nmse for stats in errors.get(tensor, ())] or [0.0]
        options.append(list(zip(map(budget.spent, steps), harms, strict=True)))
    chosen = choose(options, budget.nbytes)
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
