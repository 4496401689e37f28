"""What each tensor of a Hugging Face model becomes in a compressed-tensors checkpoint."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lowp_sycl.dtypes.formats import DTYPES, DType
from lowp_sycl.errors import LowpValueError
from lowp_sycl.models.mapped import FileTensor, Model
from lowp_sycl.models.plan import Step
from lowp_sycl.models.roles import roles
from lowp_sycl.models.safetensors import compressed
from lowp_sycl.models.safetensors.compressed import Scheme
from lowp_sycl.ops.operand import Shape
from lowp_sycl.quant.format import Layout
from lowp_sycl.quant.formats import FORMATS, parse

#: A group that does not divide the rows is halved, down to this size. Halving stops once the group
#: fits this share of the weights that the smallest would fit.
SMALLEST_GROUP, ENOUGH_FITTED = 32, 0.95

#: The names of a model's last layer.
_HEADS = r"(.*\.)?(lm_head(\.decoder)?|embed_out|predictions\.decoder|output_projection)|proj_out"
#: Beside those that `roles` keeps: heads, embeddings, and the gates of shared experts.
_LEFT = re.compile(
    rf"""
      {_HEADS} | output | head | score | classifier
    | (.*\.)? ( \w*emb(ed)?(ding)?s?(_\w+)? | wte | shared | shared_expert_gate | router\.\w+ )
    | .*embeddings?\.\d+
    """,
    re.VERBOSE,
)
#: Their layers are transformers' Conv1D, to which compressed-tensors does not apply.
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
#: vLLM joins each of these sets of sibling layers into one matrix.
_JOINED = (
    *(("q_proj", "k_proj", "v_proj"), ("wq", "wk", "wv"), ("q_a_proj", "kv_a_proj_with_mqa")),
    *(("gate_proj", "up_proj"), ("w1", "w3")),
    *(("in_proj_qkv", "in_proj_z"), ("in_proj_b", "in_proj_a")),
)


@dataclass(frozen=True)
class LayerStep(Step):
    #: None for a tensor that is copied.
    scheme: Scheme | None = None

    @property
    def converts(self) -> bool:
        return self.scheme is not None

    @property
    def layout(self) -> Layout:
        """The scales have the weights' type, to which transformers would round them anyway."""
        assert self.scheme is not None
        return self.scheme.layout(self.tensor.shape).keeping(DTYPES[self.tensor.type])

    @property
    def entries(self) -> dict[str, tuple[Shape, DType]]:
        """Its tensors in the output."""
        name = self.tensor.name
        if self.scheme is None:
            return {name: (self.tensor.shape, DTYPES[self.tensor.type])}
        return {name + suffix: entry for suffix, entry in compressed.entries(self.layout).items()}

    @property
    def nbytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.entries.values())


def parse_scheme(text: str) -> Scheme:
    if text.lower().partition(":")[0] in compressed.WRITABLE:
        fmt, block_size = parse(text, "FORMAT")
        if not isinstance(block_size, tuple) or fmt.name == "float8_e4m3fn":
            return Scheme(fmt.name, block_size)
    raise LowpValueError(
        f"FORMAT: the input is not a GGUF file, and a folder cannot become {text}; use "
        "float8_e4m3fn, float8_e4m3fn:128x128, int8, int4:128 (or another group size), nvfp4 or "
        "mxfp4. For a GGUF type, first convert the model with llama.cpp's convert_hf_to_gguf.py"
    )


def _fits(scheme: Scheme, tensor: FileTensor) -> bool:
    """compressed-tensors has no short last group, and we write no row that ends inside a byte."""
    fmt = FORMATS[scheme.format]
    group = scheme.block_size if isinstance(scheme.block_size, int) else fmt.block_size or 1
    return tensor.row_size % group == 0 and fmt.data_bits(tensor.row_size) % 8 == 0


def _common_scheme(wanted: Scheme, layers: Collection[FileTensor]) -> Scheme:
    """One for all layers: with several, transformers can neither dequantize a model as it loads,
    nor load experts."""
    schemes, group = [wanted], wanted.block_size
    while isinstance(group, int) and group % 2 == 0 and (group := group // 2) >= SMALLEST_GROUP:
        schemes.append(wanted._replace(block_size=group))
    fitted = {s: sum(layer.size for layer in layers if _fits(s, layer)) for s in schemes}
    return next(s for s in schemes if fitted[s] >= ENOUGH_FITTED * max(fitted.values()))


def _module(tensor: FileTensor) -> str:
    return tensor.name.removesuffix(".weight")


def _is_matrix(tensor: FileTensor) -> bool:
    return len(tensor.shape) == 2 and tensor.name.endswith(".weight")


def plan(model: Model, config: Mapping[str, Any], wanted: Scheme) -> list[LayerStep]:
    if config.get("model_type") in _CONV1D_MODELS:
        raise LowpValueError(
            f"{model.path}: the layers of {config['model_type']} are Conv1D, and transformers "
            "loads only Linear layers from compressed-tensors; convert the model to GGUF, and "
            "quantize that"
        )
    matrices = filter(_is_matrix, roles(model).matrices)
    layers = {tensor for tensor in matrices if tensor.size and not _LEFT.fullmatch(_module(tensor))}
    scheme, steps = _common_scheme(wanted, layers), []
    if not any(_fits(scheme, layer) for layer in layers):
        sizes = ", ".join(map(str, sorted({layer.row_size for layer in layers})))
        cause = f"rows of {sizes} do not fit {wanted}; choose another format"
        raise LowpValueError(
            f"{model.path} has no layer to quantize: "
            + (cause if layers else "none of its matrices is the weight of a linear layer")
        )
    for tensor in model.tensors.values():
        if tensor in layers and _fits(scheme, tensor):
            steps.append(LayerStep(tensor, str(wanted), str(scheme), scheme=scheme))
        else:
            steps.append(LayerStep(tensor, str(wanted) if tensor in layers else None, tensor.type))
    return steps


def joined_with(tensor: FileTensor, layers: Mapping[str, FileTensor]) -> Iterator[FileTensor]:
    """It, and the others of `layers` with which vLLM assumes that it shares its tensor scale."""
    parent, dot, own = _module(tensor).rpartition(".")
    for sibling in next((names for names in _JOINED if own in names), (own,)):
        if found := layers.get(f"{parent}{dot}{sibling}.weight"):
            yield found


def _scheme_of(steps: Sequence[LayerStep]) -> Scheme:
    return next(step.scheme for step in steps if step.scheme)


def _dtype_changes(config: Mapping[str, Any], scheme: Scheme) -> dict[str, Any]:
    """compressed-tensors decodes fp4 to bfloat16, so a model of another type could not run."""
    if FORMATS[scheme.format].block_size is None:
        return {}
    keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"]
    return {key: "bfloat16" for key in keys if config.get(key) != "bfloat16"}


def output_config(config: Mapping[str, Any], steps: Sequence[LayerStep]) -> dict[str, Any]:
    scheme = _scheme_of(steps)
    group = scheme.config_group(["Linear"])
    left = [_module(step.tensor) for step in steps if _is_matrix(step.tensor) and not step.converts]
    quantization = {
        "quant_method": compressed.METHOD,
        "format": group["format"],
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        # A head may be tied, and so not in the files, or have another name in transformers.
        "ignore": list(dict.fromkeys([*left, "lm_head", f"re:({_HEADS})$"])),
    }
    return {**config, **_dtype_changes(config, scheme), "quantization_config": quantization}


def notices(model: Model, config: Mapping[str, Any], steps: Sequence[LayerStep]) -> Iterator[str]:
    scheme = _scheme_of(steps)
    if stacks := [tensor.name for tensor in roles(model).matrices if not _is_matrix(tensor)]:
        yield (
            "compressed-tensors is for linear layers, so stacked experts and convolutions stay as "
            f"they are, such as {stacks[0]}"
        )
    if _dtype_changes(config, scheme):
        yield f"the config's dtype becomes bfloat16, to which transformers decodes {scheme}"
    has_experts = any(step.converts and ".experts." in step.tensor.name for step in steps)
    if has_experts and (scheme.format == "nvfp4" or isinstance(scheme.block_size, tuple)):
        yield (
            f"transformers 5.27 does not load experts in {scheme} correctly; it does in int8, "
            "int4, mxfp4 and plain float8_e4m3fn"
        )
