"""Which of a model's tensors are quantized, which stay as they are, and which are no weights."""

from __future__ import annotations

import re
from typing import NamedTuple

from lowp_sycl.errors import LowpValueError
from lowp_sycl.models.gguf.file import GgufModel
from lowp_sycl.models.mapped import FileTensor, Model
from lowp_sycl.models.values import holds_reals

#: The matrices that llama-quantize leaves alone: they are small, or their errors do great harm.
_GGUF_KEPT = re.compile(
    r"""
      _norm\.weight
    | ffn_gate_(inp|tid2eid)\.weight                            # routers of experts
    | \A(position_embd|token_types)\.weight\Z | attn_rel_b\.weight
    | altup | laurel | per_layer_model_proj                     # Gemma 3n
    | indexer\.[kq]_proj\.weight                                # MiniMax
    | a\.rvq\.codebook | mm\.a\.code_embd                       # audio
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
#: The same kinds, under the names that they have before conversion to GGUF.
_SAFETENSORS_KEPT = re.compile(
    r"""
    (\A|\.)
    ( \w*norm | gate | router | conv1d | patch_embed(dings?)?(\.proj(ection)?)?
    | wpe | embed_positions | (position|token_type)_embeddings? | relative_attention_bias
    )\.weight\Z
    """,
    re.VERBOSE,
)
_SAFETENSORS_WEIGHT = re.compile(r"(weight|kernel|weight_[ih]h\w*|experts\.\w+_proj)\Z")
_SAFETENSORS_BUFFER = re.compile(r"(mask|masked_bias|inv_freq|_cached)\Z")
#: Integer tensors of these names hold the codes of GPTQ, AWQ, bitsandbytes and their like.
_SAFETENSORS_CODES = re.compile(r"(weight|weight_packed|_blocks)\Z")


class Roles(NamedTuple):
    matrices: list[FileTensor]
    kept: list[FileTensor]
    #: Masks, indices and caches, which a conversion to GGUF drops.
    left_out: list[FileTensor]

    @property
    def coded(self) -> list[FileTensor]:
        """Those left out that are weights after all, in another program's integer codes."""
        return [tensor for tensor in self.left_out if _SAFETENSORS_CODES.search(tensor.name)]


def _is_matrix(tensor: FileTensor) -> bool:
    return len(tensor.squeezed_shape) >= 2 and holds_reals(tensor)


def _gguf_roles(model: GgufModel) -> Roles:
    found, spared = Roles([], [], []), [_GGUF_KEPT]
    if model.header.value("general.architecture") == "glm5-next":
        spared.append(_GLM5_KEPT)
    for tensor in model.tensors.values():
        named = tensor.name.endswith("weight") and not any(p.search(tensor.name) for p in spared)
        (found.matrices if named and _is_matrix(tensor) else found.kept).append(tensor)
    return found


def _safetensors_roles(tensors: list[FileTensor]) -> Roles:
    found = Roles([], [], [])
    # A file saved by hand may follow no framework's names; then the shape alone decides.
    conventional = any(_SAFETENSORS_WEIGHT.search(tensor.name) for tensor in tensors)
    for tensor in tensors:
        name = tensor.name
        named = bool(_SAFETENSORS_WEIGHT.search(name))
        is_buffer = not named and (len(tensor.shape) >= 4 or _SAFETENSORS_BUFFER.search(name))
        spared = _GGUF_KEPT.search(name) or _SAFETENSORS_KEPT.search(name)
        if is_buffer or not holds_reals(tensor):
            found.left_out.append(tensor)
        elif (named or not conventional) and _is_matrix(tensor) and not spared:
            found.matrices.append(tensor)
        else:
            found.kept.append(tensor)
    return found


def roles(model: Model) -> Roles:
    tensors = list(model.tensors.values())
    found = _gguf_roles(model) if isinstance(model, GgufModel) else _safetensors_roles(tensors)
    if not any(tensor.size for tensor in found.matrices):
        raise LowpValueError(
            f"{model.path} holds no weights to quantize: none of its {len(tensors)} tensors is a "
            "floating-point matrix named as a weight"
        )
    return found
