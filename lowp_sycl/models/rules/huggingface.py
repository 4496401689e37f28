"""The recipe for a model in safetensors files, or in PyTorch."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from lowp_sycl.models.mapped import TensorInfo
from lowp_sycl.models.recipe import Override, Recipe, Role, Step, Tensor
from lowp_sycl.models.rules import fused
from lowp_sycl.models.rules.llama_cpp import fitting
from lowp_sycl.quant.spec import Spec

#: A group that does not divide the rows is halved, down to this size. Halving stops once the group
#: fits this share of the weights that the smallest would fit.
SMALLEST_GROUP, ENOUGH_FITTED = 32, 0.95

_LAYERS = (Role.LINEAR, Role.EXPERT)
#: In ggml's formats a model is uniform, as in a GGUF.
_UNIFORM = (*_LAYERS, Role.EMBEDDING, Role.HEAD)


def _common_group(wanted: Spec, layers: Collection[TensorInfo]) -> Spec:
    """One for all these layers: with several, transformers cannot load some models."""
    specs, group = [wanted], wanted.block_size
    while isinstance(group, int) and group % 2 == 0 and (group := group // 2) >= SMALLEST_GROUP:
        specs.append(dataclasses.replace(wanted, block_size=group))
    fitted = [sum(layer.size for layer in layers if spec.fits(layer.row_size)) for spec in specs]
    return next(
        s for s, size in zip(specs, fitted, strict=True) if size >= ENOUGH_FITTED * max(fitted)
    )


class ModuleRecipe(Recipe[Tensor]):
    #: Whether the result is a checkpoint, in which the layers that vLLM fuses need one format.
    is_for_checkpoint = False

    def __init__(self, roles: Mapping[Tensor, Role]) -> None:
        super().__init__(roles)
        #: Why a tensor cannot be quantized in any format; or in those of compressed-tensors.
        self.obstacles: dict[Tensor, str] = {}
        self.checkpoint_obstacles: dict[Tensor, str] = {}
        #: The further names of a tied tensor. An override may match any of them.
        self.aliases: dict[Tensor, Sequence[str]] = {}

    def _wish(
        self, tensor: Tensor, spec: Spec, roles: Collection[Role], shared: Override | None = None
    ) -> Step[Tensor]:
        role = self.roles[tensor]
        if role in (Role.OTHER, Role.BUFFER) or not tensor.size:
            return Step(tensor, reason=self.obstacles.get(tensor, ""))
        override = shared or self.override_of(tensor.name, *self.aliases.get(tensor, ()))
        wanted = override.spec if override else spec
        if wanted is None or not (override or role in roles):
            return Step(tensor, override=override)
        obstacle = self.obstacles.get(tensor)
        if not wanted.is_ggml:
            obstacle = obstacle or self.checkpoint_obstacles.get(tensor)
        return Step(tensor, None, None if obstacle else wanted, override, obstacle or "")

    def uniform(self, spec: Spec, with_ends: bool = False) -> list[Step[Tensor]]:
        """With `with_ends`, the embeddings and the head are included, as in ggml's formats."""
        roles = _UNIFORM if with_ends or spec.is_ggml else _LAYERS
        found = {tensor: self._wish(tensor, spec, roles) for tensor in self.roles}
        fusable = self.matrices if self.is_for_checkpoint and not spec.is_ggml else []
        for step in fused.shared_overrides([found[tensor] for tensor in fusable]):
            found[step.tensor] = self._wish(step.tensor, spec, roles, step.override)
        wishes = list(found.values())
        asked = {id(wish.wanted): wish.wanted for wish in wishes if wish.wanted}
        common = {
            key: _common_group(wanted, [w.tensor for w in wishes if str(w.wanted) == str(wanted)])
            for key, wanted in asked.items()
        }
        for wish in wishes:
            tensor = wish.tensor
            target = wish.wanted and fitting(common[id(wish.wanted)], tensor.row_size)
            if target and target.is_ggml and target.name == tensor.type:
                target = None
            found[tensor] = Step(tensor, target, wish.wanted, wish.override, wish.reason)
        for step in fused.kept_together([found[tensor] for tensor in fusable]):
            found[step.tensor] = step
        return list(found.values())
