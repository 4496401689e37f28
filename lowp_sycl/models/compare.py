"""What each format costs a model: its size, and the error of each tensor."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lowp_sycl.array.creation import asarray
from lowp_sycl.array.site import ArrayLike
from lowp_sycl.errors import LowpValueError
from lowp_sycl.models import gguf_types, values
from lowp_sycl.models.convert import Progress
from lowp_sycl.models.gguf_file import MAGIC, open_gguf
from lowp_sycl.models.plan import Step, plan
from lowp_sycl.models.roles import Roles
from lowp_sycl.models.safetensors_file import open_safetensors
from lowp_sycl.models.stored import Chunk, Model, Stored, leading_bytes
from lowp_sycl.quant import ErrorStats, error, quantize
from lowp_sycl.quant.api import nvfp4_part
from lowp_sycl.quant.formats import FORMATS
from lowp_sycl.quant.layout import checked_layout
from lowp_sycl.runtime.devices import DeviceLike, capabilities

NO_ERROR = ErrorStats(0.0, 0.0, 0.0, 0)


def open_model(path: Path) -> Model:
    if not path.is_dir() and (leading_bytes(path).startswith(MAGIC) or path.suffix == ".gguf"):
        return open_gguf(path)
    return open_safetensors(path)


@dataclass(frozen=True)
class Candidate:
    """A GGUF type, or another format of lp.quantize."""

    type: str
    in_gguf: bool
    #: For a scaled format: the elements of a row that share a scale, or None for all of them.
    block_size: int | None = None

    @classmethod
    def parse(cls, text: str) -> Candidate:
        name, colon, block = text.strip().lower().partition(":")
        family = FORMATS[name].family if name in FORMATS else "ggml"
        if colon and not (family == "scaled" and re.fullmatch("[1-9][0-9]{0,17}", block)):
            raise LowpValueError(
                f"--formats: {text} is not a scaled format with a block size, such as int4:32"
            )
        if family != "ggml":
            return cls(name, False, int(block) if colon else None)
        others = [f.name for f in FORMATS.values() if f.family != "ggml"]
        return cls(gguf_types.parse(name, "--formats", others), True)

    def __str__(self) -> str:
        return self.type if self.block_size is None else f"{self.type}:{self.block_size}"

    def _scaling(self) -> dict[str, Any]:
        """The arguments of lp.quantize, for a matrix."""
        if FORMATS[self.type].family != "scaled":
            return {}
        return {"axis": 0 if self.block_size is None else 1, "block_size": self.block_size}

    def changes(self, step: Step) -> bool:
        # A scaled format shares its name with a dtype, but is not that dtype.
        return step.converts if self.in_gguf else step.wanted is not None

    def nbytes(self, step: Step) -> int:
        if self.in_gguf or not self.changes(step):
            return step.nbytes
        shape = math.prod(step.tensor.shape[:-1]), step.tensor.row_size
        arrays = checked_layout(FORMATS[self.type], shape, **self._scaling()).arrays(False)
        return sum(math.prod(sizes) * dtype.itemsize for sizes, dtype in arrays.values())

    def apply(
        self, step: Step, chunk: Chunk, x: ArrayLike, peak: Callable[[], float], device: DeviceLike
    ) -> Any:
        """`x` holds the values of `chunk`. `peak` gives the largest magnitude of its tensor."""
        if not self.changes(step):
            return x
        if self.in_gguf:
            return values.convert(chunk, x, step.type, device)
        if self.type == "nvfp4" and chunk.size < chunk.tensor.size:
            return nvfp4_part(x, peak(), device)
        return quantize(x, self.type, device=device, **self._scaling())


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

    def worst_first(self) -> list[tuple[Step, ErrorStats]]:
        ranked = sorted(self.errors.items(), key=lambda item: -item[1].nmse)
        return [(self.steps[name], stats) for name, stats in ranked]


def _largest_magnitude(tensor: Stored, device: DeviceLike) -> float:
    """Of the finite values. It is their largest error against zero."""
    largest = 0.0
    for chunk in values.chunks(tensor, device):
        zeros = np.broadcast_to(np.float32(0), chunk.shape)
        stats = error(zeros, values.read(chunk, device), device=device)
        largest = max(largest, stats.max_abs_error)
    return largest


def measure(
    roles: Roles, candidates: Sequence[Candidate], device: DeviceLike, progress: Progress
) -> list[Cost]:
    """Each chunk goes through every format while it is on the device. So the model is read once,
    but for the tensors of several chunks, whose scale in nvfp4 takes a pass of its own."""
    costs = [
        Cost(c, {step.tensor.name: step for step in plan(roles.matrices, roles.kept, c.type)})
        for c in candidates
    ]
    for tensor in roles.matrices:
        values.check_readable(tensor)
    for tensor in roles.kept:
        for chunk in values.chunks(tensor, device):
            values.check_kept(chunk, device)
            progress(chunk)
    in_place = capabilities(device).shares_host_memory
    for tensor in roles.matrices:
        peak = functools.cache(functools.partial(_largest_magnitude, tensor, device))
        for chunk in values.chunks(tensor, device):
            x = values.read(chunk, device)
            if not (in_place and x.flags.aligned):
                x = asarray(x, device=device)
            values.check_finite(chunk, x, device)
            # Formats that fall back to one type share its figures.
            measured: dict[tuple[str, int | None], ErrorStats] = {}
            for cost in costs:
                candidate, step = cost.candidate, cost.steps[tensor.name]
                key = step.type if candidate.changes(step) else "", candidate.block_size
                if key not in measured:
                    result = candidate.apply(step, chunk, x, peak, device)
                    measured[key] = error(x, result, device=device)
                    # The figures leave such values out, so they would flatter the format.
                    if measured[key].non_finite:
                        raise tensor.error(
                            f"is too large for {candidate}, in which it decodes to infinity; "
                            "leave that format out"
                        )
                cost.errors[tensor.name] = cost.errors.get(tensor.name, NO_ERROR) + measured[key]
            progress(chunk)
    return costs
