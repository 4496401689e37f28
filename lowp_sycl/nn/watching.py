"""Sees the activations that meet a model's weights, in whichever product torch computes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lowp_sycl.models.recipe import Role
from lowp_sycl.models.rules import modules
from lowp_sycl.models.rules.modules import Place

aten = torch.ops.aten
_PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.addbmm, aten.mv, aten.addmv)


def weights_of(model: torch.nn.Module) -> list[list[Place]]:
    """The places of each weight that can be quantized."""
    return [own for own, role in modules.roles(model) if role not in (Role.OTHER, Role.BUFFER)]


def address(x: Tensor) -> int:
    """Of the memory that it is a view of."""
    return int(x.untyped_storage().data_ptr())


def identity(x: Tensor) -> object:
    """Equal for two tensors with the same elements, while both are alive and torch alone writes."""
    return x.data_ptr(), x.shape, x.stride(), None if x.is_inference() else x._version


class _Copy(NamedTuple):
    """A weight's matrices, converted, rearranged or picked from a stack for a product."""

    values: Tensor
    #: From the number of a matrix in `values` to the same one in the weight.
    original: Callable[[int], Tensor]

    def source(self, w: Tensor) -> Tensor | None:
        """The weight's matrix that `w` is a copy of, turned as `w` is."""
        values, offset = self.values, w.storage_offset() - self.values.storage_offset()
        found = self.original(offset // values.shape[-2:].numel())
        for own, original in (values, found), (values.mT, found.mT):
            if (w.shape, w.stride()) == (own.shape[-2:], own.stride()[-2:]):
                return original
        return None


class Watcher(TorchDispatchMode):
    """While it is entered, it finds each product of which a watched weight's memory is a factor.
    So it does not matter which module, or which implementation of experts, computes it."""

    def __init__(self, weights: list[list[Place]]) -> None:
        super().__init__()
        self.weights = weights
        self._watched: dict[int, list[list[Place]]] = {}
        self._copy: _Copy | None = None
        self.watch()

    def watch(self) -> None:
        """Notes where the weights are now."""
        self._watched = {}
        for places in self.weights:
            if not (held := places[0].held).is_meta:
                self._watched.setdefault(address(held), []).append(places)

    def see(self, places: list[Place], expert: int, x: Tensor) -> None:
        """Called before the product. `x` has a row for each activation."""
        raise NotImplementedError

    def __torch_dispatch__(self, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.overloadpacket in _PRODUCTS:
            self._factors(*args[-2:])
        elif op is aten._grouped_mm.default and args[0].ndim == 2 and self._is_watched(args[1]):
            ends = (args[2] if len(args) > 2 else kwargs["offs"]).tolist()
            for start, end, w in zip([0, *ends], ends, args[1], strict=False):
                self._note(args[0][start:end], w)
        result = op(*args, **kwargs)
        if op in (aten.clone.default, aten._to_copy.default, aten.index.Tensor):
            self._follow(result, *args)
        return result

    def _is_watched(self, w: Tensor) -> bool:
        is_copy = self._copy is not None and address(w) == address(self._copy.values)
        return is_copy or address(w) in self._watched

    def _follow(self, copy: Tensor, w: Tensor, indices: Any = None) -> None:
        if w.layout is not torch.strided or w.ndim < 2 or not self._is_watched(w):
            return
        if indices and (w.ndim != 3 or len(indices) > 1 or indices[0].dtype is torch.bool):
            return
        earlier = self._copy if address(w) not in self._watched else None

        def original(number: int) -> Tensor:
            number = int(indices[0].flatten()[number]) if indices else number
            matrix = w[torch.unravel_index(torch.tensor(number), w.shape[:-2])] if w.ndim > 2 else w
            return matrix if not earlier or (found := earlier.source(matrix)) is None else found

        self._copy = _Copy(copy, original)

    def _factors(self, a: Tensor, b: Tensor) -> None:
        if a.layout is not torch.strided or b.layout is not torch.strided:
            return
        b = b[:, None] if b.ndim == 1 else b
        for x, w in (a, b), (b.mT, a.mT):
            if self._is_watched(w):
                for pair in zip(x, w, strict=True) if w.ndim == 3 else [(x, w)]:
                    self._note(*pair)

    def _note(self, x: Tensor, w: Tensor | None) -> None:
        """For the product x @ w of two matrices."""
        if self._copy and address(w) == address(self._copy.values):
            w = self._copy.source(w)
        if w is None or not len(x):
            return
        for places in self._watched.get(address(w), ()):
            held, axis = places[0].held, -2 if places[0].is_transposed else -1
            offset = w.storage_offset() - held.storage_offset()
            is_along_inputs = (w.shape[0], w.stride(0)) == (held.shape[axis], held.stride(axis))
            if 0 <= offset < held.numel() and is_along_inputs:
                self.see(places, offset // held.stride(0) if held.ndim == 3 else 0, x)
