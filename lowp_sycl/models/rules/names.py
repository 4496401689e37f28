"""The roles of tensors by their names alone, for models that transformers cannot be asked about."""

from __future__ import annotations

import re
from collections.abc import Collection

from lowp_sycl.models.mapped import FileTensor, TensorInfo
from lowp_sycl.models.recipe import Role
from lowp_sycl.models.rules import llama_cpp

_WEIGHT = re.compile(r"(weight|kernel|weight_[ih]h\w*|experts\.\w+_proj)\Z")
_BUFFER = re.compile(r"(mask|masked_bias|inv_freq|_cached)\Z")
#: Integer tensors of these names hold the codes of some scheme.
CODES = re.compile(r"(weight|weight_packed|_blocks)\Z")

#: Embeddings of positions and the like. They are small, and their errors do great harm.
SMALL_EMBEDDING = r"""
    wpe | (\w*_)?pos(itions?|itional)?(_\w*)? | token_type_\w* | \w*relative_attention_bias
"""
TOWER = r"""
    (\w*_)?(vision|visual|image|video|audio|speech|vq|vqmodel|codec|vocoder)(_\w*)?
    | (multi_modal|mm|modality)_project\w*
"""
#: Each is matched with the last parts of a module's name, but a tower with any part.
_ROLES = {
    Role.OTHER: rf"\w*norm | conv1d | patch_embed(dings?)?(\.proj(ection)?)? | {SMALL_EMBEDDING}",
    Role.TOWER: rf"({TOWER})\..*",
    Role.ROUTER: r"(gate|router)(\.(wg|layer|classifier|proj))? | shared_expert_gate",
    Role.HEAD: r"""
        lm_head(\.decoder)? | embed_out | predictions\.decoder | output_projection
        | \A(proj_out|output|head|score|classifier)
    """,
    Role.EMBEDDING: r"\w*emb(ed)?(ding)?s?(_\w+)? | wte | shared | \w*embeddings?\.\d+",
}
#: The layers that are Linear in every model that has them.
_WELL_KNOWN = re.compile(
    r"""
    \. ( ([qkvo]|qkv|out|gate|up|down|gate_up|q_[ab]|kv_b)_proj | kv_a_proj_with_mqa
       | w[123qkvo] | wqkv | fc[12] | query_key_value | dense_(h_to_4h|4h_to_h)
       ) \.weight\Z
    """,
    re.VERBOSE,
)


def is_buffer(tensor: TensorInfo) -> bool:
    is_mask = len(tensor.shape) >= 4 or _BUFFER.search(tensor.name)
    return not tensor.holds_reals or bool(is_mask and not _WEIGHT.search(tensor.name))


def _role(tensor: FileTensor, is_conventional: bool, only_well_known: bool) -> Role:
    name = tensor.name
    if is_buffer(tensor):
        return Role.BUFFER
    is_weight = _WEIGHT.search(name) or not is_conventional
    if not (is_weight and tensor.is_matrix) or llama_cpp.KEPT.search(name):
        return Role.OTHER
    for role, pattern in _ROLES.items():
        if re.search(rf"(\A|\.)({pattern})\.weight\Z", name, re.VERBOSE):
            return role
    if len(tensor.shape) > 2:
        return Role.EXPERT if "experts" in name else Role.OTHER
    return Role.LINEAR if _WELL_KNOWN.search(name) or not only_well_known else Role.OTHER


def roles(tensors: Collection[FileTensor], only_well_known: bool) -> dict[FileTensor, Role]:
    """With `only_well_known`, a matrix counts as a linear layer only under a name that leaves no
    doubt, since a program with the model's own code will load it."""
    # A file saved by hand may follow no framework's names; then the shape alone decides.
    is_conventional = any(_WEIGHT.search(tensor.name) for tensor in tensors)
    return {tensor: _role(tensor, is_conventional, only_well_known) for tensor in tensors}
