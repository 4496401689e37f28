"""What calibration finds: for each weight, the mean of outer(x, x) over the activations it met.

docs/checkpoints.md defines its file. Those of every released version must go on loading.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lowp_sycl.errors import LowpValueError
from lowp_sycl.models.mapped import FileTensor, Floats, TensorInfo
from lowp_sycl.models.safetensors import stored
from lowp_sycl.models.safetensors.coded import elements
from lowp_sycl.models.safetensors.file import open_safetensors
from lowp_sycl.quant.hessian import Hessian
from lowp_sycl.runtime.devices import DeviceLike

KEY, VERSION = "lowp_sycl.statistics", 1
#: How many of a weight's signs are kept, to know its model again.
SIGNS = 1024
#: Unrelated weights agree in half of their signs, give or take 0.016. A fine-tune keeps most.
_RELATED_SHARE = 0.6


class Link(NamedTuple):
    """Which of a model's weights a file's tensor holds, or holds some rows of."""

    name: str
    first_expert: int = 0
    #: For each of the tensor's columns, the weight's. None if they are in the same order.
    columns: tuple[int, ...] | None = None


class Statistics:
    """The Hessians of a model's weights. They hold for any format."""

    def __init__(
        self,
        matrices: Sequence[Floats],
        samples: Sequence[int],
        slots: Mapping[str, Sequence[int | None]],
        tokens: int,
        signs: Mapping[str, int] | None = None,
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
        #: By a linear layer's name, a bit for each of SIGNS values of its weight.
        self.signs = signs or {}

    def __repr__(self) -> str:
        return f"<Statistics of {len(self.slots)} weights, from {self.tokens:,} tokens>"

    def slot(self, link: Link, expert: int) -> int | None:
        return next(iter(self.slots.get(link.name, ())[link.first_expert + expert :]), None)

    def slots_of(self, link: Link, tensor: TensorInfo) -> list[int | None]:
        """For each of the tensor's experts."""
        own = [self.slot(link, expert) for expert in range(tensor.experts)]
        sizes = {len(self.matrices[slot]) for slot in own if slot is not None}
        if wrong := sizes - {tensor.row_size}:
            raise LowpValueError(
                f"the statistics of {link.name} are for rows of {min(wrong)}, not "
                f"{tensor.row_size}; calibrate this model"
            )
        return own

    def check_names(self, names: Collection[str]) -> None:
        if names and self.slots.keys().isdisjoint(names):
            raise LowpValueError(
                f"the statistics have none of this model's weights, such as {min(names)}; "
                "calibrate this model"
            )

    def save(self, path: str | os.PathLike[str], sources: Sequence[Path] = ()) -> None:
        """As one safetensors file, which appears whole or not at all. No one may read it who may
        not read its `sources`."""
        content = {
            "version": VERSION,
            "tokens": self.tokens,
            "samples": self.samples,
            "weights": self.slots,
            "signs": {name: f"{bits:x}" for name, bits in self.signs.items()},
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
            signs = {name: int(bits, 16) for name, bits in content.get("signs", {}).items()}
            return cls(matrices, samples, slots, int(content["tokens"]), signs)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise LowpValueError(f"{path} holds no calibration statistics ({cause})") from error


def unreached(tensor: TensorInfo, slots: Sequence[int | None]) -> list[str]:
    """The names of its matrices that no token reached."""
    is_stack = tensor.experts > 1
    return [tensor.name + f"[{k}]" * is_stack for k, slot in enumerate(slots) if slot is None]


class Kinship:
    """Refuses statistics of another model than this one, or than one that it was tuned from."""

    def __init__(self, statistics: Statistics) -> None:
        self._signs = statistics.signs
        # A tuned model may have a new layer or two.
        self._chances = min(len(self._signs), 3)

    def check(self, name: str, signs_of_weight: Callable[[], int | None]) -> None:
        """It takes the model's weights in turn, until one shows that the model is related."""
        if name not in self._signs or (signs := signs_of_weight()) is None:
            return
        if 1 - (signs ^ self._signs[name]).bit_count() / SIGNS >= _RELATED_SHARE:
            self._signs = {}
        elif (chances := self._chances - 1) > 0:
            self._chances = chances
        else:
            raise LowpValueError(
                "the statistics are from another model: its weights have nothing in common with "
                "this one's; calibrate this model"
            )


class Factored:
    """Gives the Hessians, and keeps the last two, so that layers with one input share a factor."""

    def __init__(self, statistics: Statistics) -> None:
        self._statistics = statistics
        self._recent: dict[object, Hessian] = {}

    def of(self, link: Link, expert: int, device: DeviceLike) -> Hessian | None:
        statistics = self._statistics
        if (slot := statistics.slot(link, expert)) is None:
            return None
        if (key := (slot, link.columns, device)) not in self._recent:
            matrix = statistics.matrices[slot]
            matrix = matrix[np.ix_(link.columns, link.columns)] if link.columns else matrix
            self._recent = dict(list(self._recent.items())[-1:])
            self._recent[key] = Hessian(matrix, device, statistics.samples[slot])
        return self._recent[key]


class Calibration:
    """Statistics for the tensors of a file: a Guide for the loop in run.py."""

    is_informed = True

    def __init__(
        self, statistics: Statistics, links: Mapping[FileTensor, Link], device: DeviceLike
    ) -> None:
        self._statistics, self._links, self._device = statistics, links, device
        self._hessians = Factored(statistics)

    def slots(self, tensor: FileTensor) -> list[int | None]:
        return self._statistics.slots_of(self._links.get(tensor, Link("")), tensor)

    def has(self, tensor: FileTensor) -> bool:
        return any(slot is not None for slot in self.slots(tensor))

    def of(self, tensor: FileTensor) -> Floats | None:
        if not self.has(tensor):
            return None
        matrices, ones = self._statistics.matrices, np.ones(tensor.row_size, np.float32)
        rows = [ones if slot is None else matrices[slot].diagonal() for slot in self.slots(tensor)]
        found = np.array([row if row.any() else ones for row in rows], np.float32)
        return found[:, columns] if (columns := self._links[tensor].columns) else found

    def hessian(self, tensor: FileTensor, expert: int) -> Hessian | None:
        link = self._links.get(tensor)
        return link and self._hessians.of(link, expert, self._device)
