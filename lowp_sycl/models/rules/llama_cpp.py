"""The recipe for a GGUF: llama-quantize's exceptions, fallbacks and need for importance."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable

from lowp_sycl.models.gguf import nvfp4
from lowp_sycl.models.gguf.file import GgufModel
from lowp_sycl.models.gguf.header import Field
from lowp_sycl.models.mapped import FileTensor
from lowp_sycl.models.recipe import FileStep, Guide, Recipe, Role, Step
from lowp_sycl.models.rules.mixtures import Architecture, Mixer, Mixture, kind_of, layer_of
from lowp_sycl.quant.spec import Spec

#: The matrices that llama-quantize leaves alone: they are small, or their errors do great harm.
KEPT = re.compile(
    r"""
      _norm\.weight
    | ffn_gate_(inp|tid2eid)\.weight                            # routers of experts
    | \A(position_embd|token_types)\.weight\Z | attn_rel_b\.weight
    | altup | laurel | per_layer_model_proj                     # Gemma 3n
    | indexer\.[kq]_proj\.weight                                # MiniMax
    | a\.rvq\.codebook | mm\.a\.code_embd                       # audio
    | conv2d_spatial | conv_dw | engram_gate
    | ssm_conv1d | shortconv\.conv\.weight
    | time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight      # RWKV
    | \.(position_embd|rel_pos|patch_embd|patch_merger) | sam\.(pos_embd|neck\.|net_)   # vision
    """,
    re.VERBOSE,
)
#: More of them, in the architecture glm5-next alone.
_GLM5_KEPT = re.compile(
    r"""
      hc_ | indexer\.(attn_q_b|attn_k|proj) | indexer_compressor_(gate|ape)
    | (ssm_[fg]_[ab] | ssm_beta | attn_kv_a_mqa | attn_[kv]_b)\.weight
    """,
    re.VERBOSE,
)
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


def fitting(wanted: Spec, row_size: int) -> Spec | None:
    """`wanted`, or else its fallback, if rows of this size are whole blocks of it."""
    specs = wanted, dataclasses.replace(wanted, name=FALLBACKS.get(wanted.name, wanted.name))
    return next((spec for spec in specs if spec.fits(row_size)), None)


def step_to(tensor: FileTensor, spec: Spec) -> FileStep:
    return Step(tensor, None if spec.is_ggml and spec.name == tensor.type else spec, spec)


class GgufRecipe(Recipe[FileTensor]):
    def __init__(
        self,
        model: GgufModel,
        guide: Guide,
        key_changes: Iterable[tuple[str, Field]] = (),
        file_order: bool = False,
    ) -> None:
        self.model, self.guide = model, guide
        #: Keys that the user sets. The rules of a mixture see them, as in llama-quantize.
        self.key_changes = list(key_changes)
        fields = model.header.fields | dict(self.key_changes)
        self.architecture = Architecture.of(fields, list(model.tensors))
        tensors = list(model.tensors.values())
        if not file_order:
            # llama.cpp's order is by layer, with the tensors of none first, and then by name.
            tensors.sort(key=lambda tensor: (layer_of(tensor.name), tensor.name))
        super().__init__({tensor: self._role(tensor) for tensor in tensors})
        self.require_matrices(model.path)

    def _role(self, tensor: FileTensor) -> Role:
        name = tensor.name
        is_kept = KEPT.search(name) or (
            "glm5" in self.architecture.traits and _GLM5_KEPT.search(name)
        )
        if is_kept or not (tensor.is_matrix and name.endswith("weight")):
            return Role.OTHER
        if name == "per_layer_token_embd.weight":
            # Mixtures give it a tied head's type, but it is only ever looked up.
            return Role.EMBEDDING
        outer = {"output": Role.HEAD, "token_embd": Role.EMBEDDING}
        return outer.get(self.architecture.kind_of(name), Role.LINEAR)

    def leave_alone(self, name: str) -> bool:
        """Has the tensor of that name copied. Returns whether it would have been quantized."""
        found = [tensor for tensor in self.matrices if tensor.name == name]
        self.roles |= dict.fromkeys(found, Role.OTHER)
        return bool(found)

    def uniform(self, spec: Spec) -> list[FileStep]:
        return self._steps(lambda _: spec, None)

    def mixed(self, mixture: Mixture) -> list[FileStep]:
        mixer = Mixer(mixture, self.architecture, self.guide.is_informed)
        last_resort = None if mixture.uniform else Spec("float16")
        return self._steps(
            lambda t: (mixture.default and Spec(mixer.type_of(t))) or None, last_resort
        )

    def _steps(
        self, rule: Callable[[FileTensor], Spec | None], last_resort: Spec | None
    ) -> list[FileStep]:
        steps = []
        for tensor, role in self.roles.items():
            override = None if role is Role.OTHER else self.override_of(tensor.name)
            wanted = None if role is Role.OTHER else override.spec if override else rule(tensor)
            found = wanted
            if wanted and wanted.has_factor and not self._can_scale(tensor):
                found = Spec(FALLBACKS[wanted.name])
            found = found and (fitting(found, tensor.row_size) or last_resort)
            steps.append(Step(tensor, found and step_to(tensor, found).target, wanted, override))
        return steps

    def _can_scale(self, tensor: FileTensor) -> bool:
        return tensor.type == nvfp4.TYPE or nvfp4.can_hold(tensor, self.model.tensors)


def lacks_importance(step: FileStep, mixture: Mixture, guide: Guide) -> bool:
    """The embeddings and the output are exempt: llama-imatrix does not measure them."""
    wants = step.type in WANT_IMPORTANCE or (step.type, mixture.name) == ("q2_k", "Q2_K_S")
    exempt = kind_of(step.tensor.name) in ("token_embd", "output")
    return step.target is not None and wants and not exempt and not guide.has(step.tensor)


def check_importance(steps: Iterable[FileStep], mixture: Mixture, guide: Guide) -> None:
    for step in steps:
        if lacks_importance(step, mixture, guide):
            remedy = "pass --calibrate, or --imatrix FILE with a matrix from llama-imatrix"
            if guide.is_informed:
                remedy = (
                    "there is none for it, so give the tensor another type, such as Q3_K, with "
                    "quantize's --tensor-type"
                )
            raise step.tensor.error(f"needs importance to become {step.type}; {remedy}")
