"""NVFP4 in a GGUF: the blocks of ggml_nvfp4 in NAME.weight, times a float32 in NAME.scale.

The blocks' own scales span too little for usual weights. NAME.scale has an entry for each expert.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np

from lowp_sycl.dtypes.formats import DTYPES
from lowp_sycl.models.mapped import FileTensor
from lowp_sycl.models.safetensors.coded import CodedTensor, Host, elements
from lowp_sycl.quant.formats import FORMATS

TYPE = "ggml_nvfp4"
#: The weights for which llama.cpp reads a scale.
_SCALED = re.compile(
    r"""
    blk\.\d+\.
    ( attn_(q|k|v|qkv|gate|output) | ffn_(gate|up|down)(_exps|_shexp)? | ssm_(in|out|alpha|beta) )
    \.weight
    """,
    re.VERBOSE,
)


def scale_name(tensor: FileTensor) -> str:
    return tensor.name.removesuffix("weight") + "scale"


def can_hold(tensor: FileTensor, tensors: Mapping[str, FileTensor]) -> bool:
    """Some models have a NAME.scale of their own."""
    return bool(_SCALED.fullmatch(tensor.name)) and scale_name(tensor) not in tensors


def _decoded(weight: FileTensor, scale: FileTensor, others: list[FileTensor]) -> CodedTensor:
    """As nvfp4, whose codes and scales are the same numbers in another order. That has one tensor
    scale, so experts whose scales differ get a float32 for each block."""
    factors = elements(scale).reshape(-1) if scale.type == "float32" else np.empty(0)
    if factors.size not in (1, weight.experts) or not np.isfinite(factors).all():
        raise scale.error(f"must hold a finite float32 for each matrix of '{weight.name}'")
    is_shared = bool((factors == factors[0]).all())
    layout = FORMATS["nvfp4" if is_shared else "float4_e2m1fn"].layout(weight.shape, -1, 16)

    def read_arrays() -> dict[str, Host]:
        blocks = weight.data.reshape(-1, 36)
        # ggml ignores a scale's sign bit, and reads the code of NaN as 0.
        scales = np.where(blocks[:, :4] == 0x7F, 0, np.minimum(blocks[:, :4] & 0x7F, 0x7E))
        # Of 16 codes, byte j has code j in its low half and code j + 8 in its high half.
        even, odd = (blocks[:, 4:].reshape(-1, 8)[:, k::2] for k in (0, 1))
        data = np.concatenate([even & 15 | odd << 4, even >> 4 | odd & 0xF0], axis=1)
        if is_shared:
            return {"data": data, "scale": scales, "tensor_scale": factors[:1]}
        wide = scales.view(DTYPES["float8_e4m3fn"].numpy).astype(np.float32)
        return {"data": data, "scale": wide.reshape(factors.size, -1) * factors[:, None]}

    parts = [weight, scale, *others]
    return CodedTensor(
        weight.name, TYPE, weight.shape, weight.data, weight.path, layout, parts, read_arrays
    )


def joined(tensors: dict[str, FileTensor]) -> dict[str, FileTensor]:
    """With each NVFP4 weight and its scales as one tensor."""
    found = dict(tensors)
    for name, weight in tensors.items():
        if weight.type == TYPE and (scale := found.pop(scale_name(weight), None)):
            of_input = found.pop(name.removesuffix("weight") + "input_scale", None)
            found[name] = _decoded(weight, scale, [of_input] if of_input else [])
    return found
