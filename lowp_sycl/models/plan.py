"""The type that each tensor gets. `quantize` carries a plan out, and `compare` measures it."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable
from dataclasses import dataclass

from lowp_sycl.models.gguf import nvfp4, types
from lowp_sycl.models.gguf.file import GgufModel
from lowp_sycl.models.gguf.header import Field
from lowp_sycl.models.gguf.imatrix import Imatrix
from lowp_sycl.models.gguf.mixtures import Architecture, Mixer, Mixture, kind_of, layer_of
from lowp_sycl.models.mapped import FileTensor, Model
from lowp_sycl.models.roles import roles
from lowp_sycl.models.safetensors.coded import parts_of

#: llama-quantize writes these only with importance: without it, the model would be useless.
WANT_IMPORTANCE = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs")
#: For rows that are no multiple of a type's block. These have blocks of 32.
FALLBACKS = {
    **dict.fromkeys(("q1_0", "q2_0", "q2_k", "q3_k", "tq1_0", "tq2_0", "ggml_nvfp4"), "q4_0"),
    **dict.fromkeys((*WANT_IMPORTANCE, "iq3_s", "iq4_xs"), "iq4_nl"),
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
}


@dataclass(frozen=True)
class Override:
    """Tensors in whose names `pattern` is found get `type`."""

    pattern: re.Pattern[str]
    type: str
    #: As the user typed it.
    option: str


@dataclass(frozen=True)
class Step:
    tensor: FileTensor
    #: What was asked for; None for a tensor that is never quantized.
    wanted: str | None
    type: str
    override: Override | None = None

    @property
    def converts(self) -> bool:
        return self.type != self.tensor.type

    @property
    def falls_back(self) -> bool:
        return self.wanted not in (None, self.type)

    @property
    def nbytes(self) -> int:
        """The tensor's size after the step. `type` must be the tensor's own, or one of GGUF."""
        return sum(nbytes for *_, nbytes in self.stored)

    @property
    def stored(self) -> list[tuple[str, tuple[int, ...], str, int]]:
        """The name, shape, type and size of each tensor that a GGUF gets for it."""
        tensor = self.tensor
        if not self.converts:
            return [(t.name, t.shape, t.type, t.nbytes) for t in parts_of(tensor)]
        own = tensor.name, tensor.shape, self.type, types.TYPES[self.type].bytes_for(tensor.size)
        scale = nvfp4.scale_name(tensor), (tensor.experts,), "float32", 4 * tensor.experts
        return [own, scale] if self.type == nvfp4.TYPE else [own]


def fits(type_name: str, row_size: int) -> bool:
    return row_size % types.block_size(type_name) == 0


def fitting_type(wanted: str, row_size: int) -> str | None:
    """`wanted`, or else its fallback, if rows of this size are whole blocks of it."""
    names = wanted, FALLBACKS.get(wanted, wanted)
    return next((name for name in names if fits(name, row_size)), None)


class TypePlanner:
    """All that decides a plan, but for the mixture."""

    def __init__(
        self,
        model: Model,
        imatrix: Imatrix,
        key_changes: Iterable[tuple[str, Field]] = (),
        file_order: bool = False,
    ) -> None:
        self.model, self.imatrix, self.roles = model, imatrix, roles(model)
        #: Keys that the user sets. The rules of a mixture see them, as in llama-quantize.
        self.key_changes = list(key_changes)
        #: The first that matches wins.
        self.overrides: list[Override] = []
        left_out = set(self.roles.left_out)
        #: In the order of the output. llama.cpp's is by layer, with those of none first, and name.
        self.tensors = [tensor for tensor in model.tensors.values() if tensor not in left_out]
        if not file_order:
            self.tensors.sort(key=lambda tensor: (layer_of(tensor.name), tensor.name))
        fields = model.header.fields if isinstance(model, GgufModel) else {}
        self.architecture = Architecture.of(fields | dict(self.key_changes), list(model.tensors))

    def leave_alone(self, name: str) -> bool:
        """Has the tensor of that name copied. Returns whether it would have been quantized."""
        found = [tensor for tensor in self.roles.matrices if tensor.name == name]
        for tensor in found:
            self.roles.matrices.remove(tensor)
            self.roles.kept.append(tensor)
        return bool(found)

    def steps(self, mixture: Mixture) -> list[Step]:
        mixer = Mixer(mixture, self.architecture, bool(self.imatrix.entries))
        matrices, steps = set(self.roles.matrices), []
        for tensor in self.tensors:
            if tensor not in matrices:
                steps.append(Step(tensor, None, tensor.type))
                continue
            override = next((o for o in self.overrides if o.pattern.search(tensor.name)), None)
            wanted = mixer.type_of(tensor) if override is None else override.type
            has_no_scale = wanted == nvfp4.TYPE and not self._can_scale(tensor)
            fitting = fitting_type(FALLBACKS[wanted] if has_no_scale else wanted, tensor.row_size)
            last_resort = tensor.type if mixture.uniform else "float16"
            steps.append(Step(tensor, wanted, fitting or last_resort, override))
        return steps

    def _can_scale(self, tensor: FileTensor) -> bool:
        is_gguf = isinstance(self.model, GgufModel)
        return (
            tensor.type == nvfp4.TYPE or not is_gguf or nvfp4.can_hold(tensor, self.model.tensors)
        )

    def lacks_importance(self, step: Step, mixture: Mixture) -> bool:
        """The embeddings and the output are exempt: llama-imatrix does not measure them."""
        wants = step.type in WANT_IMPORTANCE or (step.type, mixture.name) == ("q2_k", "Q2_K_S")
        exempt = kind_of(step.tensor.name) in ("token_embd", "output")
        return step.converts and wants and not exempt and not self.imatrix.has(step.tensor)

    def check_importance(self, steps: Iterable[Step], mixture: Mixture) -> None:
        for step in steps:
            if self.lacks_importance(step, mixture):
                remedy = "make an importance matrix with llama-imatrix, and pass --imatrix FILE"
                if self.imatrix.path:
                    remedy = (
                        f"none is taken from {self.imatrix.path}, so give the tensor another "
                        "type, such as Q3_K, with quantize's --tensor-type"
                    )
                raise step.tensor.error(f"needs importance to become {step.type}; {remedy}")


def fallbacks(steps: Iterable[Step]) -> dict[tuple[str, str], list[FileTensor]]:
    """The tensors that did not get what was asked for, by that type and the one they got."""
    groups = collections.defaultdict(list)
    for step in steps:
        if step.falls_back:
            groups[str(step.wanted), step.type].append(step.tensor)
    return groups
