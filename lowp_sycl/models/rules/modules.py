"""The roles of a PyTorch model's parameters, read from its modules and not from their values."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from lowp_sycl._extras import require
from lowp_sycl.models.recipe import Role
from lowp_sycl.models.rules import names

#: These store each expert as (inputs, outputs), and do not say so.
_TRANSPOSED_EXPERTS = ("Llama4TextExperts", "AriaGroupedExpertsGemm")
#: Of the roles that the names of one parameter have, the first here counts.
_PRECEDENCE = [Role.OTHER, Role.TOWER, Role.ROUTER, Role.HEAD, Role.EMBEDDING, *Role]


class Place(NamedTuple):
    """One name under which a model holds a tensor."""

    #: The module's name in the model.
    path: str
    module: Any
    attribute: str

    @property
    def name(self) -> str:
        return f"{self.path}.{self.attribute}" if self.path else self.attribute

    @property
    def is_stored(self) -> bool:
        """Whether a checkpoint has it. Some buffers are computed instead."""
        return self.attribute not in self.module._non_persistent_buffers_set

    @property
    def held(self) -> Any:
        return getattr(self.module, self.attribute)

    @property
    def is_conv1d(self) -> bool:
        """Whether it is in the Conv1D of transformers' GPT-2, which is a transposed Linear."""
        return any(c.__name__ == "Conv1D" for c in type(self.module).__mro__)

    @property
    def is_transposed(self) -> bool:
        """Whether its matrices are (inputs, outputs)."""
        says_so = getattr(self.module, "is_transposed", False) is True
        return says_so or self.is_conv1d or type(self.module).__name__ in _TRANSPOSED_EXPERTS

    @property
    def matrices(self) -> Any:
        """A view of what it holds, as (..., outputs, inputs)."""
        values = self.held.detach()
        return values.mT if self.is_transposed and values.ndim > 1 else values

    @property
    def is_for_products(self) -> bool:
        """Whether it holds a layer's matrix, or a stack of experts."""
        if self.held.ndim != 3:
            return bool(self.held.ndim == 2 and self.attribute == "weight")
        kind = type(self.module).__name__.lower()
        is_stack = min(self.held.shape[1:]) > 1 and "conv" not in kind
        return is_stack and "expert" in f"{self.path.lower()} {kind}"


def tied_places(model: Any) -> list[list[Place]]:
    """For each parameter and buffer, all the places that hold it."""
    groups = collections.defaultdict(list)
    for path, module in model.named_modules(remove_duplicate=False):
        for attribute, held in (*module._parameters.items(), *module._buffers.items()):
            if held is not None:
                groups[id(held)].append(Place(path, module, attribute))
    return list(groups.values())


def _lineage(model: Any, path: str) -> Iterator[tuple[Any, str, Any]]:
    """The parent, name and module of each step from the model down to `path`."""
    for name in path.split(".") if path else ():
        parent, model = model, model._modules[name]
        yield parent, name, model


def _is_router(parent: Any, name: str, module: Any) -> bool:
    kinds = [type(child).__name__ for child in (parent, *parent.children())]
    has_experts = re.search("(?i)expert|moe", " ".join([*parent._modules, *kinds]))
    is_named = re.fullmatch(r"(\w*_)?(gate|router|gating)(_layer)?", name)
    # The Router of sentence-transformers holds whole models.
    is_class = type(module).__name__.endswith("Router") and not hasattr(module, "sub_modules")
    return bool(has_experts and is_named) or is_class


class _Survey:
    def __init__(self, model: Any) -> None:
        self._model, self._layers = model, require("torch").nn
        base = getattr(model, "base_model", model)
        self._body = set(getattr(base, "modules", model.modules)())
        self._head = getattr(model, "get_output_embeddings", lambda: None)()
        self.has_towers = bool(getattr(getattr(model, "config", None), "sub_configs", None))

    def role(self, place: Place) -> Role:
        module, held = place.module, place.held
        if place.attribute not in module._parameters or not held.is_floating_point():
            return Role.BUFFER if held.ndim != 1 or not held.is_floating_point() else Role.OTHER
        if self._layers.parameter.is_lazy(held):
            return Role.OTHER
        own, lineage = self._own_role(place), list(_lineage(self._model, place.path))
        if own is Role.OTHER:
            is_router = held.ndim == 2 and any(_is_router(*step) for step in lineage)
            return Role.ROUTER if is_router and place.attribute == "weight" else own
        if self.has_towers and any(re.fullmatch(names.TOWER, s[1], re.VERBOSE) for s in lineage):
            return Role.TOWER
        if any(_is_router(*step) for step in lineage):
            return Role.ROUTER
        is_in_layer = any(name.isdigit() for _, name, _ in lineage)
        is_head = module is self._head or not (is_in_layer or module in self._body)
        return Role.HEAD if own is Role.LINEAR and is_head else own

    def _own_role(self, place: Place) -> Role:
        module = place.module
        if not place.is_for_products:
            return Role.OTHER
        if place.held.ndim == 3:
            return Role.EXPERT
        if isinstance(module, self._layers.Embedding):
            is_small = re.fullmatch(names.SMALL_EMBEDDING, place.path.split(".")[-1], re.VERBOSE)
            return Role.OTHER if is_small else Role.EMBEDDING
        is_linear = isinstance(module, self._layers.Linear) or place.is_conv1d
        return Role.LINEAR if is_linear else Role.OTHER


def roles(model: Any) -> list[tuple[list[Place], Role]]:
    """Each of `tied_places`, with its role."""
    survey, groups = _Survey(model), tied_places(model)

    def found() -> list[Role]:
        return [min(map(survey.role, places), key=_PRECEDENCE.index) for places in groups]

    if Role.LINEAR not in (each := found()):
        # A model of images or sound alone is no tower of another.
        survey.has_towers = False
        each = found()
    return list(zip(groups, each, strict=True))
