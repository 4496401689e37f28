"""The layers that vLLM fuses into one matrix, or one stack of experts, as it loads a checkpoint.
It needs one format for each such set, and in nvfp4 one tensor scale for each matrix."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Iterable, Iterator

from lowp_sycl.errors import LowpValueError
from lowp_sycl.models.mapped import TensorInfo
from lowp_sycl.models.recipe import Step, Tensor

#: Siblings, from `packed_modules_mapping` in the models of vLLM 0.36. A name that is in several
#: sets belongs to the one whose first member the model has.
_SIBLINGS = [
    names.split()
    for names in (
        "up_proj gate_proj",
        """q_proj k_proj v_proj g_proj gate_proj o_gate_proj output_gate_proj b_proj f_a_proj
        g_a_proj index_q_proj index_k_proj""",
        "q_a_proj kv_a_proj_with_mqa g_proj",
        "dense_h_to_4h gate_proj",
        *("query key value", "q k v", "wq wk wv", "weights_proj wk", "wq_a wkv", "wgate wkv"),
        *("query_net key_net value_net", "key_proj value_proj", "wq_du wk_dv wv_dv wr_du"),
        *("w1 w3", "fc1 fc3", "in_proj_qkv in_proj_z", "in_proj_b in_proj_a"),
        *("key_value_projection key_gate_projection", "input_mix_weight_down block_inject_weight"),
    )
]
_EXPERT = re.compile(r"(.*\.experts)\.\d+\.")


def _matrix(tensor: TensorInfo, names: Collection[str]) -> tuple[str, str, int]:
    """Identifies the fused matrix that the tensor becomes part of. `names` are the model's."""
    parent, dot, own = tensor.name.removesuffix(".weight").rpartition(".")
    firsts = [siblings[0] for siblings in _SIBLINGS if own in siblings] or [own]
    present = (first for first in firsts if f"{parent}{dot}{first}.weight" in names)
    return parent, next(present, firsts[0]), tensor.row_size


def joined(steps: Collection[Step[Tensor]]) -> Iterable[list[Tensor]]:
    """The layers whose codes come with a tensor scale, in the sets that must have one."""
    names = {step.tensor.name for step in steps}
    sets: dict[object, list[Tensor]] = {}
    for step in steps:
        if step.target and step.target.has_tensor_scale and not step.target.has_factor:
            sets.setdefault(_matrix(step.tensor, names), []).append(step.tensor)
    return sets.values()


def _sets(steps: Collection[Step[Tensor]]) -> Iterable[list[Step[Tensor]]]:
    names = {step.tensor.name for step in steps}
    sets: dict[object, list[Step[Tensor]]] = {}
    for step in steps:
        stack = _EXPERT.match(step.tensor.name)
        sets.setdefault(stack[1] if stack else _matrix(step.tensor, names), []).append(step)
    return sets.values()


def mismatched(steps: Collection[Step[Tensor]]) -> list[str]:
    """The first name of each set whose layers are in several formats."""
    sets = _sets([step for step in steps if step.tensor.is_matrix])
    return [own[0].tensor.name for own in sets if len({step.target for step in own}) > 1]


def shared_overrides(steps: Collection[Step[Tensor]]) -> Iterator[Step[Tensor]]:
    """The steps that change when an override for one layer of a set applies to all of it."""
    for members in _sets(steps):
        first = next((step for step in members if step.override), None)
        if not (first and first.override):
            continue
        for step in members:
            if (step.override.spec if step.override else step.wanted) == first.override.spec:
                continue
            # Experts are most of a model, so a rule for some does not silently become one for all.
            if step.override or _EXPERT.match(step.tensor.name):
                raise LowpValueError(
                    f"{first.override.option} gives {first.tensor.name} another format than "
                    f"{step.tensor.name}, but vLLM fuses them and needs one; give one rule "
                    "that matches both or neither"
                )
            yield dataclasses.replace(step, override=first.override)


def kept_together(steps: Collection[Step[Tensor]]) -> Iterator[Step[Tensor]]:
    """The steps that change when a set stays in floats because one of its layers must."""
    reason = "vLLM fuses them with a layer that cannot be quantized"
    for members in _sets(steps):
        if not all(step.target for step in members):
            quantized = (step for step in members if step.target)
            yield from (dataclasses.replace(s, target=None, reason=reason) for s in quantized)
