"""calibrate: watches a model's products, and sums outer(x, x) for each weight's activations."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.models.mapped import Floats
from lowp_sycl.models.rules.modules import Place
from lowp_sycl.models.statistics import SIGNS, Statistics
from lowp_sycl.nn.batches import MASK, arguments_of, unpadded
from lowp_sycl.nn.fast_paths import FastPaths
from lowp_sycl.nn.notes import check_model
from lowp_sycl.nn.watching import Watcher, identity, weights_of
from lowp_sycl.nn.weight import QuantizedWeight

#: A sum is symmetric, so only its bands from the diagonal on are computed. Narrower ones are slow.
_BANDS, _NARROWEST_BAND = 6, 128
#: Gives the memory for a sum, from its shape.
Zeros = Callable[[tuple[int, int]], Floats]


def _in_memory(shape: tuple[int, int]) -> Floats:
    return np.zeros(shape, np.float32)


def signs_of(matrices: Tensor) -> int | None:
    """Of SIGNS evenly spaced values of a weight's first matrix, as bits. None if it has fewer."""
    matrix = matrices[0] if matrices.ndim == 3 else matrices
    if matrix.numel() < SIGNS:
        return None
    index = torch.arange(SIGNS, device=matrix.device) * (matrix.numel() - 1) // (SIGNS - 1)
    chosen = matrix[index // matrix.shape[1], index % matrix.shape[1]]
    return int.from_bytes(np.packbits(chosen.signbit().cpu().numpy()).tobytes(), "big")


class SecondMoment:
    """The mean of outer(x, x), over the rows x that are added."""

    def __init__(self, size: int, zeros: Zeros = _in_memory) -> None:
        self._total, self.count = zeros((size, size)), 0
        self._bands = range(0, size, max(-(-size // _BANDS // 16) * 16, _NARROWEST_BAND))

    def add(self, x: Tensor) -> None:
        total, columns = torch.from_numpy(self._total), x.float().T.contiguous()
        for first in self._bands:
            band = slice(first, first + self._bands.step)
            # Inside a dispatch mode, `@` would not reach FastPaths as `mm`.
            total[band, first:] += torch.mm(columns[band], columns[first:].T).cpu()
        self.count += len(x)

    def copy(self, zeros: Zeros) -> SecondMoment:
        copy = SecondMoment(len(self._total), zeros)
        copy._total[...], copy.count = self._total, self.count
        return copy

    def finish(self, name: str) -> Floats:
        """Nothing can be added afterwards. `name` is a weight's, for an error."""
        total = self._total
        for first in self._bands:
            end = first + self._bands.step
            total[first:end, first:] /= max(self.count, 1)
            total[end:, first:end] = total[first:end, end:].T
        if not np.isfinite(total.diagonal()).all():
            raise LowpValueError(
                f"the activations that meet {name} are not finite; check the model's weights, "
                "and run it in float32 or bfloat16 if float16 overflows"
            )
        return total


class _Activations(NamedTuple):
    #: Holding them keeps their address from being used again.
    given: Tensor
    identity: object
    #: A copy of the rows that count, since the model may write to its own.
    rows: Tensor
    #: The name and the expert of each matrix that has met them.
    takers: list[tuple[str, int]]


class Recorder(Watcher):
    """Sums the activations of all its weights. Enter it once for each batch.

    Matrices share a sum for as long as they meet the same activations, one after another.
    """

    def __init__(self, weights: list[list[Place]], zeros: Zeros = _in_memory) -> None:
        super().__init__(weights)
        self._zeros = zeros
        self._slots: dict[str, list[int | None]] = {}
        self._moments: list[SecondMoment] = []
        #: For each slot, how many matrices share it.
        self._shares: collections.Counter[int | None] = collections.Counter()
        self._signs: dict[str, int | None] = {}
        self._last: _Activations | None = None
        #: Which of a batch's tokens are no padding, if it has any.
        self.mask: Tensor | None = None
        self.tokens = 0

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._add_last()

    def see(self, places: list[Place], expert: int, x: Tensor) -> None:
        first = places[0]
        if first.name not in self._slots:
            slots: list[int | None] = [None] * first.held.shape[:-2].numel()
            self._slots |= {place.name: slots for place in places}
            self._signs[first.name] = signs_of(first.matrices)
        last, taker = self._last, (first.name, expert)
        if not last or last.identity != identity(x) or taker in last.takers:
            self._add_last()
            is_masked = self.mask is not None and len(self.mask) == len(x)
            rows = x[self.mask] if is_masked else x.T.clone(memory_format=torch.contiguous_format).T
            last = self._last = _Activations(x, identity(x), rows, [])
        last.takers.append(taker)

    def _add_last(self) -> None:
        last, self._last = self._last, None
        if not last:
            return
        by_slot = collections.defaultdict(list)
        for name, expert in last.takers:
            by_slot[self._slots[name][expert]].append((name, expert))
        for slot, takers in by_slot.items():
            if slot is None or len(takers) < self._shares[slot]:
                if slot is None:
                    self._moments.append(SecondMoment(last.rows.shape[1], self._zeros))
                else:
                    self._moments.append(self._moments[slot].copy(self._zeros))
                self._shares[slot] -= len(takers)
                self._shares[slot := len(self._moments) - 1] = len(takers)
                for name, expert in takers:
                    self._slots[name][expert] = slot
            self._moments[slot].add(last.rows)

    def statistics(self) -> Statistics:
        """This ends the recording."""
        names = {slot: name for name, own in reversed(self._slots.items()) for slot in own}
        means = [moment.finish(names[slot]) for slot, moment in enumerate(self._moments)]
        # Some models give an expert rows of zeros for the tokens that are not its own.
        unused = {slot for slot, mean in enumerate(means) if not mean.diagonal().any()}
        slots = {k: [None if s in unused else s for s in own] for k, own in self._slots.items()}
        signs = {name: bits for name, bits in self._signs.items() if bits is not None}
        counts = [moment.count for moment in self._moments]
        return Statistics(means, counts, slots, self.tokens, signs)


def _record(model: torch.nn.Module, batch: Any, recorder: Recorder) -> None:
    given, named = arguments_of(model, batch)
    is_paired = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    parts, recorder.mask = unpadded(named, is_paired), None
    if parts is None:
        if is_paired or MASK not in named or any(p[0].held.ndim == 3 for p in recorder.weights):
            raise LowpValueError(
                "a batch has padding, and tensors that are not one for each sequence, so this "
                "model's layers cannot tell their tokens; give batches of one sequence"
            )
        parts, recorder.mask = [named], named[MASK].reshape(-1).bool()
    for part in parts:
        tensors = [x for x in (*given, *part.values()) if isinstance(x, Tensor)]
        first = part.get("input_ids", tensors[0])
        count = first.shape[:-1].numel() if first.is_floating_point() else first.numel()
        recorder.tokens += count if recorder.mask is None else int(recorder.mask.sum())
        with FastPaths(), recorder:
            model(*given, **part)


def calibrate(model: torch.nn.Module, batches: Iterable[Any]) -> Statistics:
    """Run the model, which is in floats, and return what nn.quantize_model takes as `calibration`.

    A batch is the model's one argument, such as token ids, or a tuple or a dict of its arguments.
    Tokens that an `attention_mask` marks as padding do not count. The model runs in eval mode.
    """
    check_model(model)
    if any(isinstance(x, QuantizedWeight) or x.is_meta for x in model.parameters()):
        raise LowpValueError("calibrate needs the model's weights in floats; load them first")
    if isinstance(batches, str | Mapping) or not isinstance(batches, Iterable):
        raise LowpTypeError("batches must be a list of the model's inputs, such as [token_ids]")
    recorder = Recorder(weights_of(model))
    modes = {module: module.training for module in model.modules()}
    # A tensor's rows are batches of one.
    batches = batches.split(1) if isinstance(batches, Tensor) else batches
    was_fused = torch.backends.mha.get_fastpath_enabled()
    try:
        model.eval()
        # torch's fused transformer layer is one op, which hides its products.
        torch.backends.mha.set_fastpath_enabled(False)
        for batch in batches:
            with torch.inference_mode(False), torch.no_grad():
                _record(model, batch, recorder)
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fused)
        for module, mode in modes.items():
            module.training = mode
    if not recorder.tokens:
        raise LowpValueError(
            "batches is empty; give at least one, and better 10,000 tokens or more"
        )
    return recorder.statistics()
