"""What calibration finds: for each weight, the mean of outer(x, x) over the activations it met.

docs/checkpoints.md defines its file. Those of every released version must go on loading.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from lowp_sycl.errors import LowpValueError
from lowp_sycl.models.mapped import FileTensor, Floats
from lowp_sycl.models.safetensors import stored
from lowp_sycl.models.safetensors.coded import elements
from lowp_sycl.models.safetensors.file import open_safetensors
from lowp_sycl.quant.hessian import Hessian
from lowp_sycl.runtime.devices import DeviceLike

KEY, VERSION = "lowp_sycl.statistics", 1


class Statistics:
    """The Hessians of a model's weights. They hold for any format."""

    def __init__(
        self,
        matrices: Sequence[Floats],
        samples: Sequence[int],
        slots: Mapping[str, Sequence[int | None]],
        tokens: int,
    ) -> None:
        #: Layers with the same input share one.
        self.matrices = matrices
        #: How many activations each is the mean of.
        self.samples = samples
        #: By a weight's name in the model, the place in `matrices` for each of its experts. It is
        #: None for one that saw no token.
        self.slots = slots
        #: How many went through the model.
        self.tokens = tokens

    def __repr__(self) -> str:
        return f"<Statistics of {len(self.slots)} weights, from {self.tokens:,} tokens>"

    def slot(self, name: str, expert: int, columns: int) -> int | None:
        slots = self.slots.get(name, ())
        slot = slots[expert] if expert < len(slots) else None
        if slot is not None and len(self.matrices[slot]) != columns:
            raise LowpValueError(
                f"the statistics of {name} are for rows of {len(self.matrices[slot])}, not "
                f"{columns}; calibrate this model"
            )
        return slot

    def hessian(self, slot: int, device: DeviceLike) -> Hessian:
        return Hessian(self.matrices[slot], device, self.samples[slot])

    def unseen(self, experts: Mapping[str, int]) -> list[str]:
        """The matrices that have no Hessian, given how many each weight has."""
        if experts and self.slots.keys().isdisjoint(experts):
            raise LowpValueError(
                f"the statistics have none of this model's weights, such as {min(experts)}; "
                "calibrate this model"
            )
        return [
            f"{name}[{expert}]" if count > 1 else name
            for name, count in experts.items()
            for expert in range(count)
            if [*self.slots.get(name, ()), *[None] * count][expert] is None
        ]

    def save(self, path: str | os.PathLike[str], sources: Sequence[Path] = ()) -> None:
        """As one safetensors file, which appears whole or not at all. No one may read it who may
        not read its `sources`."""
        content = {
            "version": VERSION,
            "tokens": self.tokens,
            "samples": self.samples,
            "weights": self.slots,
        }
        tensors = {str(slot): matrix for slot, matrix in enumerate(self.matrices)}
        stored.save(Path(path), tensors, {KEY: json.dumps(content)}, sources)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Statistics:
        """The file is mapped, and not read into memory."""
        file = open_safetensors(Path(path))
        try:
            content = json.loads(file.read_metadata()[KEY])
            if content["version"] != VERSION:
                raise ValueError(f"it is in version {content['version']!r}; upgrade lowp_sycl")
            matrices = [elements(file.tensors[str(slot)]) for slot in range(len(file.tensors))]
            slots = {name: list(own) for name, own in content["weights"].items()}
            known = {None, *range(len(matrices))}
            samples = [max(int(content["samples"][slot]), 1) for slot in range(len(matrices))]
            if any(x.ndim != 2 for x in matrices) or not all(map(known.issuperset, slots.values())):
                raise ValueError("its matrices do not fit its list of weights")
            return cls(matrices, samples, slots, int(content["tokens"]))
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise LowpValueError(f"{path} holds no calibration statistics ({cause})") from error


class Calibration:
    """Statistics for the tensors of a file: a Guide for the loop in run.py."""

    def __init__(
        self,
        statistics: Statistics,
        weights: Mapping[FileTensor, tuple[str, int]],
        device: DeviceLike,
    ) -> None:
        """`weights` has the name in the model of each tensor, and its first expert's number."""
        self._statistics, self._weights, self._device = statistics, weights, device
        self.is_informed = True
        #: The last few, since a layer's matrices with one input need not follow each other.
        self._recent: dict[int, Hessian] = {}

    def _slots(self, tensor: FileTensor) -> list[int | None]:
        name, first = self._weights.get(tensor, ("", 0))
        experts = range(first, first + tensor.experts)
        return [self._statistics.slot(name, expert, tensor.row_size) for expert in experts]

    def has(self, tensor: FileTensor) -> bool:
        return any(slot is not None for slot in self._slots(tensor))

    def unseen(self, tensor: FileTensor) -> list[str]:
        """The names of its matrices that no token reached."""
        slots, is_stack = self._slots(tensor), tensor.experts > 1
        return [tensor.name + f"[{k}]" * is_stack for k, slot in enumerate(slots) if slot is None]

    def of(self, tensor: FileTensor) -> Floats | None:
        if not self.has(tensor):
            return None
        matrices, ones = self._statistics.matrices, np.ones(tensor.row_size, np.float32)
        rows = [ones if slot is None else matrices[slot].diagonal() for slot in self._slots(tensor)]
        return np.array([row if row.any() else ones for row in rows], np.float32)

    def hessian(self, tensor: FileTensor, expert: int) -> Hessian | None:
        if (slot := self._slots(tensor)[expert]) is None:
            return None
        if slot not in self._recent:
            self._recent = dict(list(self._recent.items())[-1:])
            self._recent[slot] = self._statistics.hessian(slot, self._device)
        return self._recent[slot]
