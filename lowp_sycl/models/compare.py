"""What each format costs a model: its size, and the error of each tensor."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lowp_sycl.array.kinds import ArrayLike
from lowp_sycl.models import values
from lowp_sycl.models.gguf import mixtures, types
from lowp_sycl.models.gguf.file import open_gguf
from lowp_sycl.models.gguf.header import MAGIC
from lowp_sycl.models.gguf.mixtures import Mixture
from lowp_sycl.models.mapped import Chunk, FileTensor, Model, Progress, leading_bytes
from lowp_sycl.models.plan import Step, TypePlanner
from lowp_sycl.models.safetensors.checkpoint import open_checkpoint
from lowp_sycl.models.values import NO_ERROR
from lowp_sycl.quant.api import nvfp4_part, quantize
from lowp_sycl.quant.formats import FORMATS, parse, spelled
from lowp_sycl.quant.grid import BlockSize
from lowp_sycl.quant.measure import ErrorStats, error
from lowp_sycl.runtime.devices import DeviceLike


def open_model(path: Path) -> Model:
    if not path.is_dir() and (leading_bytes(path).startswith(MAGIC) or path.suffix == ".gguf"):
        return open_gguf(path)
    return open_checkpoint(path, strict=False)


@dataclass(frozen=True)
class Candidate:
    """A GGUF type or mixture, or another format of lp.quantize."""

    mixture: Mixture
    in_gguf: bool
    #: For a scaled format: the elements that share a scale, or None for a whole row.
    block_size: BlockSize | None = None

    @classmethod
    def parse(cls, text: str, pure: bool = False, is_gguf: bool = True) -> Candidate:
        name = text.strip().lower()
        if ":" in name or name in FORMATS:
            fmt, block_size = parse(name, "--formats")
            if fmt.ggml_type is None:
                return cls(Mixture(fmt.name, None, fmt.name, uniform=True), False, block_size)
        others = [f.name for f in FORMATS.values() if f.ggml_type is None]
        mixture = mixtures.parse(name, "--formats", pure, others)
        # The rules of a mixture go by a GGUF's tensor names.
        if not (is_gguf or mixture.uniform) and types.our_name(name) in types.TYPES:
            name = types.our_name(name)
            mixture = Mixture(name, mixture.file_type, name, uniform=True)
        return cls(mixture, True)

    @property
    def name(self) -> str:
        return self.mixture.name

    def __str__(self) -> str:
        """A uniform model goes by its type."""
        name = self.mixture.default if self.mixture.uniform else None
        return spelled(name or self.name, self.block_size)

    def _scaling(self) -> dict[str, Any]:
        """The arguments of lp.quantize, for a matrix."""
        if FORMATS[self.name].block_size is not None:
            return {}
        if isinstance(self.block_size, tuple):
            return {"block_size": self.block_size}
        return {"axis": 0 if self.block_size is None else 1, "block_size": self.block_size}

    def changes(self, step: Step) -> bool:
        # An int8 tensor is changed by the format int8 too, which adds scales: names do not tell.
        return step.converts if self.in_gguf else step.wanted is not None

    def nbytes(self, step: Step) -> int:
        if self.in_gguf or not self.changes(step):
            return step.nbytes
        shape = math.prod(step.tensor.shape[:-1]), step.tensor.row_size
        fmt = FORMATS[self.name]
        arrays = fmt.arrays(fmt.layout(shape, **self._scaling()))
        return sum(math.prod(sizes) * dtype.itemsize for sizes, dtype in arrays.values())

    def apply(
        self, step: Step, chunk: Chunk, x: ArrayLike, peak: Callable[[], float], device: DeviceLike
    ) -> Any:
        """`x` holds the values of `chunk`. `peak` gives the largest magnitude of its tensor."""
        if not self.changes(step):
            return x
        if self.in_gguf:
            return values.converted_back(chunk, x, step.type, device)
        if self.name == "nvfp4" and chunk.size < chunk.tensor.size:
            return nvfp4_part(x, peak(), device)
        return quantize(x, self.name, device=device, **self._scaling())


@dataclass
class Cost:
    candidate: Candidate
    steps: dict[str, Step]
    #: Of each matrix, by name.
    errors: dict[str, ErrorStats] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(map(self.candidate.nbytes, self.steps.values()))

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / sum(step.tensor.size for step in self.steps.values())

    @property
    def total(self) -> ErrorStats:
        return sum(self.errors.values(), NO_ERROR)

    @property
    def fallback_share(self) -> float:
        """Of the weights in the matrices."""
        matrices = [step for step in self.steps.values() if step.wanted is not None]
        fallen = sum(step.tensor.size for step in matrices if step.falls_back)
        return fallen / sum(step.tensor.size for step in matrices)

    def worst_first(self) -> list[tuple[Step, ErrorStats]]:
        ranked = sorted(self.errors.items(), key=lambda item: -item[1].nmse)
        return [(self.steps[name], stats) for name, stats in ranked]


def measure(
    planner: TypePlanner, candidates: Sequence[Candidate], device: DeviceLike, progress: Progress
) -> list[Cost]:
    """Each chunk goes through every format while it is on the device. So the model is read once,
    but for the tensors of several chunks, whose scale in nvfp4 takes a pass of its own."""
    roles = planner.roles
    costs = [Cost(c, {s.tensor.name: s for s in planner.steps(c.mixture)}) for c in candidates]
    for cost in costs:
        planner.check_importance(cost.steps.values(), cost.candidate.mixture)
    for tensor in roles.matrices:
        values.check_readable(tensor)
    for tensor in roles.kept:
        for chunk in values.chunks(tensor, device):
            values.check_kept(chunk, device)
            progress(chunk)
    for tensor in roles.matrices:
        peak = functools.cache(functools.partial(values.peak, tensor, device))
        for chunk in values.chunks(tensor, device, planner.imatrix.of(tensor)):
            x = values.resident(chunk, device)
            # Formats that fall back to one type share its figures.
            measured: dict[tuple[str, BlockSize | None], ErrorStats] = {}
            for cost in costs:
                candidate, step = cost.candidate, cost.steps[tensor.name]
                key = step.type if candidate.changes(step) else "", candidate.block_size
                if key not in measured:
                    result = candidate.apply(step, chunk, x, peak, device)
                    measured[key] = error(x, result, importance=chunk.importance, device=device)
                    if measured[key].non_finite:
                        raise tensor.error(
                            f"is too large for {candidate}, in which it decodes to infinity; "
                            "leave that format out"
                        )
                cost.errors[tensor.name] = cost.errors.get(tensor.name, NO_ERROR) + measured[key]
            progress(chunk)
    return costs


def _counterpart(tensor: FileTensor, finished: Model) -> FileTensor:
    other = finished.tensors.get(tensor.name)
    if other is None or other.squeezed_shape != tensor.squeezed_shape:
        there = "is not" if other is None else f"has the shape {other.shape}"
        raise tensor.error(
            f"of shape {tensor.shape} {there} in {finished.path}; give --against the file that "
            "this one was made from"
        )
    return other


def score(planner: TypePlanner, finished: Model, device: DeviceLike, progress: Progress) -> Cost:
    """The error of a finished model against the planner's. A tensor that is never quantized gets
    an entry only if it differs."""
    matrices = set(planner.roles.matrices)
    pairs = {tensor: _counterpart(tensor, finished) for tensor in planner.tensors}
    for other in finished.tensors.values():
        if other.name not in planner.model.tensors:
            _counterpart(other, planner.model)
    cost = Cost(Candidate(Mixture(finished.path.name, None, None), in_gguf=True), {})
    for tensor, other in pairs.items():
        wanted = other.type if tensor in matrices else None
        cost.steps[tensor.name] = Step(other, wanted, other.type)
        stats, readable = NO_ERROR, values.is_readable(tensor) and values.is_readable(other)
        for chunk in values.chunks(tensor, device, planner.imatrix.of(tensor) if wanted else None):
            if wanted or readable:
                x = values.resident(chunk, device)
                y = values.resident(other.chunk(chunk.first, chunk.shape), device)
                stats += error(x, y, importance=chunk.importance, device=device)
            progress(chunk)
        if wanted or stats.noise:
            cost.errors[tensor.name] = stats
    return cost
