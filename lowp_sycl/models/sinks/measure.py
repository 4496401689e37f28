"""What a format costs a model: its size, and the error of each tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from lowp_sycl.array.kinds import OfKind
from lowp_sycl.models import values
from lowp_sycl.models.mapped import Chunk, FileTensor, Model, Progress
from lowp_sycl.models.recipe import FileStep, Guide, Recipe, Role, Step
from lowp_sycl.models.run import Quantizer, run
from lowp_sycl.models.values import NO_ERROR
from lowp_sycl.quant.measure import ErrorStats, error
from lowp_sycl.quant.spec import Result
from lowp_sycl.runtime.devices import DeviceLike


@dataclass
class Cost:
    #: The format, the mixture or the finished file.
    name: str
    steps: list[FileStep]
    is_mixture: bool = False
    #: Of each matrix that was to be quantized.
    errors: dict[FileStep, ErrorStats] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(step.nbytes for step in self.steps)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / sum(step.tensor.size for step in self.steps)

    @property
    def total(self) -> ErrorStats:
        return sum(self.errors.values(), NO_ERROR)

    @property
    def fallback_share(self) -> float:
        """Of the weights in those matrices."""
        fallen = sum(step.tensor.size for step in self.errors if step.falls_back)
        return fallen / max(sum(step.tensor.size for step in self.errors), 1)

    def worst_first(self) -> list[tuple[FileStep, ErrorStats]]:
        return sorted(self.errors.items(), key=lambda item: -item[1].nmse)


class _Meter:
    def __init__(self, costs: Sequence[Cost], device: DeviceLike) -> None:
        self._device, self._cost_of = device, {step: cost for cost in costs for step in cost.steps}
        #: Formats that fall back to one type share its figures.
        self._last: tuple[Chunk, Result | None, ErrorStats] | None = None

    def take(self, step: FileStep, chunk: Chunk, x: OfKind, result: Result | None) -> None:
        if step.wanted is None:
            return
        if not (self._last and self._last[0] is chunk and self._last[1] is result):
            x = values.read(chunk, self._device) if x is None else x
            y = x if result is None else result.decoded(self._device)
            stats = error(x, y, importance=chunk.importance, device=self._device)
            self._last = chunk, result, stats
        cost, stats = self._cost_of[step], self._last[2]
        if stats.non_finite:
            raise step.tensor.error(
                f"is too large for {cost.name}, in which it decodes to infinity; leave that format "
                "out"
            )
        cost.errors[step] = cost.errors.get(step, NO_ERROR) + stats


def measure(costs: Sequence[Cost], guide: Guide, device: DeviceLike, progress: Progress) -> None:
    """Fills in their errors."""
    steps = [step for cost in costs for step in cost.steps]
    for step in steps:
        if step.wanted:
            values.check_readable(step.tensor)
    quantizer = Quantizer(steps, guide, device)
    run([cost.steps for cost in costs], quantizer, _Meter(costs, device), progress)


def _counterpart(tensor: FileTensor, others: dict[str, FileTensor], where: Model) -> FileTensor:
    other = others.get(tensor.name)
    if other is None or other.squeezed_shape != tensor.squeezed_shape:
        there = "is not" if other is None else f"has the shape {other.shape}"
        raise tensor.error(
            f"of shape {tensor.shape} {there} in {where.path}; give --against the file that "
            "this one was made from"
        )
    return other


def score(
    original: Model,
    recipe: Recipe[FileTensor],
    finished: Model,
    guide: Guide,
    device: DeviceLike,
    progress: Progress,
) -> Cost:
    """The error of a finished model. A tensor that is never quantized gets an entry only if it
    differs."""
    roles = {tensor.name: role for tensor, role in recipe.roles.items()}
    # The recipe's tensors may be single experts, where the original has stacks.
    is_split = finished.tensors.keys() != original.tensors.keys()
    tensors = {t.name: t for t in recipe.roles} if is_split else original.tensors
    weights = [t for t in tensors.values() if roles.get(t.name) is not Role.BUFFER]
    pairs = {tensor: _counterpart(tensor, finished.tensors, finished) for tensor in weights}
    for other in finished.tensors.values():
        _counterpart(other, tensors, original)
    cost = Cost(finished.path.name, [], is_mixture=True)
    for tensor, other in pairs.items():
        is_matrix = roles.get(tensor.name) is not Role.OTHER
        cost.steps.append(Step(other))
        stats, readable = NO_ERROR, values.is_readable(tensor) and values.is_readable(other)
        for chunk in values.chunks(tensor, device, guide.of(tensor) if is_matrix else None):
            if is_matrix or readable:
                x = values.resident(chunk, device)
                y = values.resident(other.chunk(chunk.first, chunk.shape), device)
                stats += error(x, y, importance=chunk.importance, device=device)
            progress(chunk)
        if is_matrix or stats.noise:
            cost.errors[cost.steps[-1]] = stats
    return cost
