"""calibrate: watches a model's products, and sums outer(x, x) for each weight's activations."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.models.mapped import Floats
from lowp_sycl.models.recipe import Role
from lowp_sycl.models.rules import modules
from lowp_sycl.models.rules.modules import Place
from lowp_sycl.models.statistics import Statistics
from lowp_sycl.nn.notes import check_model
from lowp_sycl.nn.onednn import OneDnnProducts
from lowp_sycl.nn.weight import QuantizedWeight

aten = torch.ops.aten
#: A sum is symmetric, so only its bands from the diagonal on are computed. Narrower ones are slow.
_BANDS, _NARROWEST_BAND = 6, 128


def _bands(size: int) -> range:
    return range(0, size, max(-(-size // _BANDS // 16) * 16, _NARROWEST_BAND))


class Recorder(TorchDispatchMode):
    """While it is entered, it sees each product whose second factor is a watched weight's memory.
    So it does not matter which module, or which implementation of experts, computes the product."""

    def __init__(self, model: torch.nn.Module, zeros: Callable[[int], Floats]) -> None:
        """`zeros` gives the memory for a square sum of some size."""
        super().__init__()
        self._zeros = zeros
        self.weights = [
            places for places, role in modules.roles(model) if role not in (Role.OTHER, Role.BUFFER)
        ]
        self._watched: dict[int, list[list[Place]]] = {}
        self._slots: dict[str, list[int | None]] = {}
        self._sums: list[Floats] = []
        self._counts: list[int] = []
        #: The last activations, which keeps their address from being used again, and their slot.
        self._last: tuple[Tensor, int, int] | None = None
        #: Which of a batch's tokens are no padding.
        self.mask: Tensor | None = None
        self.tokens = 0

    def watch(self) -> None:
        """Notes where the weights are now."""
        self._watched = {}
        for places in self.weights:
            if not (held := places[0].held).is_meta:
                self._watched.setdefault(held.untyped_storage().data_ptr(), []).append(places)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in (aten.mm.default, aten.addmm.default):
            self.note(*args[-2:])
        elif op is aten.bmm.default and self._is_watched(args[1]):
            for x, w in zip(*args, strict=True):
                self.note(x, w)
        elif op is aten._grouped_mm.default and args[0].ndim == 2 and self._is_watched(args[1]):
            ends = (args[2] if len(args) > 2 else kwargs["offs"]).tolist()
            for start, end, w in zip([0, *ends], ends, args[1], strict=False):
                self.note(args[0][start:end], w)
        return op(*args, **kwargs)

    def _is_watched(self, w: Tensor) -> bool:
        return w.untyped_storage().data_ptr() in self._watched

    def note(self, x: Tensor, w: Tensor) -> None:
        """For the product x @ w of two matrices."""
        for places in self._watched.get(w.untyped_storage().data_ptr(), ()) if len(x) else ():
            held, axis = places[0].held, -2 if places[0].is_transposed else -1
            offset = w.storage_offset() - held.storage_offset()
            is_along_inputs = (w.shape[0], w.stride(0)) == (held.shape[axis], held.stride(axis))
            if 0 <= offset < held.numel() and is_along_inputs:
                slots = self._slots.setdefault(places[0].name, [None] * held.shape[:-2].numel())
                self._slots |= {place.name: slots for place in places}
                expert = offset // held.stride(0) if held.ndim == 3 else 0
                slots[expert] = self._add(x, slots[expert], is_routed=held.ndim == 3)

    def _add(self, x: Tensor, slot: int | None, is_routed: bool) -> int:
        if self._last:
            last, version, shared = self._last
            is_same = (last.data_ptr(), last.shape, last.stride()) == (
                x.data_ptr(),
                x.shape,
                x.stride(),
            )
            if is_same and version == last._version and slot in (None, shared):
                return shared
        if slot is None:
            slot = len(self._sums)
            self._sums.append(self._zeros(x.shape[1]))
            self._counts.append(0)
        self._last = x, x._version, slot
        if self.mask is not None and len(self.mask) == len(x) and not is_routed:
            x = x[self.mask.to(x.device)]
        total, bands = torch.from_numpy(self._sums[slot]), _bands(x.shape[1])
        columns = x.float().T.contiguous()
        for first in bands:
            band = slice(first, first + bands.step)
            # Inside a dispatch mode, `@` would not reach OneDnnProducts as `mm`.
            total[band, first:] += torch.mm(columns[band], columns[first:].T).cpu()
        self._counts[slot] += len(x)
        return slot

    def statistics(self) -> Statistics:
        """This ends the recording."""
        for slot, (total, count) in enumerate(zip(self._sums, self._counts, strict=True)):
            bands = _bands(len(total))
            for first in bands:
                end = first + bands.step
                total[first:end, first:] /= max(count, 1)
                total[end:, first:end] = total[first:end, end:].T
            if not np.isfinite(total.diagonal()).all():
                name = next(name for name, slots in self._slots.items() if slot in slots)
                raise LowpValueError(
                    f"the activations that meet {name} are not finite; check the model's weights, "
                    "and run it in float32 or bfloat16 if float16 overflows"
                )
        # Some models give an expert rows of zeros for the tokens that are not its own.
        unused = {k for k, total in enumerate(self._sums) if not total.diagonal().any()}
        slots = {k: [None if s in unused else s for s in own] for k, own in self._slots.items()}
        return Statistics(self._sums, self._counts, slots, self.tokens)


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
    recorder = Recorder(model, lambda size: np.zeros((size, size), np.float32))
    recorder.watch()
    modes = {module: module.training for module in model.modules()}
    # A tensor's rows are batches of one.
    batches = batches.split(1) if isinstance(batches, Tensor) else batches
    try:
        model.eval()
        for batch in batches:
            named = dict(batch) if isinstance(batch, Mapping) else {}
            given = () if named else batch if isinstance(batch, tuple | list) else (batch,)
            first, mask = next(iter([*given, *named.values()]), None), named.get("attention_mask")
            if not isinstance(first, Tensor):
                raise LowpTypeError(f"a batch must hold tensors, not {type(first).__name__}")
            recorder.mask = mask.reshape(-1).bool() if isinstance(mask, Tensor) else None
            count = first.shape[:-1].numel() if first.is_floating_point() else first.numel()
            recorder.tokens += count if recorder.mask is None else int(recorder.mask.sum())
            with torch.inference_mode(False), torch.no_grad(), OneDnnProducts(), recorder:
                model(*given, **named)
    finally:
        for module, mode in modes.items():
            module.training = mode
    if not recorder.tokens:
        raise LowpValueError(
            "batches is empty; give at least one, and better 10,000 tokens or more"
        )
    return recorder.statistics()
