"""The layouts of the compressed-tensors package, which llm-compressor writes and vLLM and
transformers read. They differ from ours in three ways:

- "pack-quantized" adds 2^(bits - 1) to each integer code, and pads each row to whole 32-bit words.
  Its zero points are packed in the same way, but down the columns.
- nvfp4's `weight_global_scale` divides, where our tensor scale multiplies.
- Scales per row have the shape (rows, 1).
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from lowp_sycl.dtypes.formats import DTYPES
from lowp_sycl.errors import LowpValueError
from lowp_sycl.models.mapped import Bytes, FileTensor
from lowp_sycl.models.patterns import matching
from lowp_sycl.models.safetensors import packing
from lowp_sycl.models.safetensors.coded import CodedTensor, Host, elements
from lowp_sycl.models.safetensors.parts import (
    FLOAT8,
    WIDE_FLOATS,
    Parts,
    Unreadable,
    scales_of,
    unpacked_shape,
)
from lowp_sycl.ops.operand import Shape
from lowp_sycl.quant.format import Layout, checked_block_size
from lowp_sycl.quant.formats import FORMATS
from lowp_sycl.quant.grid import BlockSize
from lowp_sycl.quant.spec import Spec

METHOD = "compressed-tensors"
#: In the metadata of nn.save_pretrained's files: JSON with what the layouts lose of each weight.
#: That is the name of an unsigned format, or nvfp4's tensor scale, whose reciprocal is rounded.
EXACT_KEY = "lowp_sycl.exact"

#: Our format for each (type, num_bits).
_SCALED = {("int", 4): "int4", ("int", 8): "int8", ("float", 8): "float8_e4m3fn"}
#: The same for each (type, num_bits, strategy, group_size) whose scales take a byte.
_MICROSCALED = {("float", 4, "tensor_group", 16): "nvfp4", ("float", 4, "group", 32): "mxfp4"}
_STORAGES = {
    *(f"{kind}-quantized" for kind in ("pack", "float", "int", "naive", "mxfp8")),
    *(
        "nvfp4-pack-quantized",
        "mxfp4-pack-quantized",
        "mixed-precision",
        "dense",
        "fakequant",
        None,
    ),
}


class WeightScheme(NamedTuple):
    """What a config group says of its weights."""

    format: str
    #: None is a scale for each row, unless `per_tensor`.
    block_size: BlockSize | None = None
    per_tensor: bool = False
    symmetric: bool = True

    def layout(self, shape: Shape) -> Layout:
        if self.per_tensor:
            return FORMATS[self.format].layout(shape)
        return Spec(self.format, self.block_size).layout(shape, "float32")


def _whole(weights: Mapping[str, Any], key: str) -> int | None:
    value = weights.get(key)
    if value is not None and not (isinstance(value, int | float) and value % 1 == 0):
        raise ValueError(f"{key} must be a whole number, not {value!r}")
    return None if value is None else int(value)


def _scheme(weights: Mapping[str, Any]) -> WeightScheme:
    """The defaults are the package's."""
    kind, bits = str(weights.get("type", "int")).lower(), _whole(weights, "num_bits") or 8
    group, symmetric = _whole(weights, "group_size"), weights.get("symmetric", True)
    implied = "tensor" if group is None else "group" if group > 0 else "channel"
    strategy = str(weights.get("strategy") or implied).lower()
    what = f"{METHOD} with weights of {kind}{bits} by {strategy}"
    if weights.get("dynamic") or symmetric not in ((True, False) if kind == "int" else (True,)):
        raise Unreadable(f"{what} that are dynamic or asymmetric")
    if microscaled := _MICROSCALED.get((kind, bits, strategy, group or 0)):
        return WeightScheme(microscaled)
    block = weights.get("block_structure")
    if isinstance(block, str):
        block = [int(size) for size in block.split("x")]
    blocks = {"tensor": None, "channel": None, "group": group or 0, "block": list(block or ())}
    if (kind, bits) not in _SCALED or strategy not in blocks:
        raise Unreadable(what + (f" of {group}" if group else ""))
    if "int" in str(weights.get("scale_dtype")):
        if (kind, strategy, group) == ("float", "group", 32):
            return WeightScheme("mxfp8_e4m3")
        raise Unreadable(f"{what} under scales of {weights['scale_dtype']}")
    block_size = checked_block_size(blocks[strategy])
    return WeightScheme(_SCALED[kind, bits], block_size, strategy == "tensor", symmetric)


class Config:
    """A `quantization_config`."""

    def __init__(self, config: Mapping[str, Any], modules: list[str]) -> None:
        sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
        if sparsity != "dense":
            raise Unreadable(f"{METHOD} with the sparsity format {sparsity}")
        self._schemes: dict[str, WeightScheme | None] = {}
        groups = config.get("config_groups") or {}
        for name, group in groups.items():
            if isinstance(group, list):
                raise Unreadable(f"{METHOD} with a group that only names the preset {name}")
            scheme = _scheme(group["weights"]) if group.get("weights") else None
            self._schemes |= dict.fromkeys(_strings(group["targets"]), scheme)
        for holder in config, *groups.values():
            if holder.get("format") not in _STORAGES:
                raise Unreadable(f"{METHOD} in the format {holder['format']}")
        self._ignored = _Names(_strings(config.get("ignore") or []), modules)
        self._targets = _Names(list(self._schemes), modules)

    def schemes_of(self, module: str) -> list[WeightScheme]:
        """Those that it may have, the likeliest first. A module's own name wins over a pattern,
        and that over a class."""
        if self._ignored.match(module):
            return []
        if target := self._targets.match(module):
            return [scheme] if (scheme := self._schemes[target]) else []
        # A file records neither a module's class nor the name that transformers gives it.
        is_embedding = re.search(r"embed\w*$|\b(wte|shared)$", module)
        likeliest = self._schemes.get("Embedding" if is_embedding else "Linear")
        return [s for s in dict.fromkeys([likeliest, *self._schemes.values()]) if s]


def _strings(names: Any) -> list[str]:
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise TypeError(f"{names!r} is no list of names")
    return names


class _Names:
    """Modules' names, and patterns that start with "re:"."""

    def __init__(self, names: list[str], modules: list[str]) -> None:
        self._exact = set(names)
        self._matched = matching([n[3:] for n in sorted(names) if n.startswith("re:")], modules)

    def match(self, module: str) -> str | None:
        if module in self._exact:
            return module
        return next((f"re:{p}" for p, found in self._matched.items() if module in found), None)


def _data(codes: FileTensor, shape: Shape, bits: int, order: Host | None) -> Bytes:
    """Our stream of bits, from int8 or from packed words."""
    if codes.type == "int8":
        each = codes.data.reshape(shape)
    else:
        rows = codes.data.reshape(*shape[:-1], 4 * packing.words(shape[-1], bits))
        if order is None and shape[-1] * bits % 8 == 0:
            return rows[..., : shape[-1] * bits // 8] ^ packing.sign_bits(bits)
        each = packing.unpacked(rows ^ packing.sign_bits(bits), shape[-1], bits)
    return packing.packed((each if order is None else each[..., order]).reshape(-1), bits)


def _check_range(tensor: FileTensor, bits: int) -> None:
    if tensor.type == "int8" and bits == 4 and tensor.size:
        values = elements(tensor)
        if values.min() < -8 or values.max() > 7:
            raise tensor.error("holds values past int4's range, which config.json gives it")


def _integers(parts: Parts, name: str, scheme: WeightScheme) -> CodedTensor:
    bits, is_packed = DTYPES[scheme.format].width, f"{name}_packed" in parts.tensors
    if is_packed:
        rank = len(parts.take(f"{name}_packed", ["int32"]).shape)
        sizes = parts.take(f"{name}_shape", ["int64", "int32"], (rank,))
        shape = tuple(elements(sizes).reshape(-1).tolist())
        if min(shape) < 0:
            raise sizes.error(f"holds {shape}, which is no shape")
        codes = parts.take(
            f"{name}_packed", ["int32"], (*shape[:-1], packing.words(shape[-1], bits))
        )
        used = [codes, sizes]
    else:
        codes = parts.take(name, ["int8"])
        shape, used = codes.shape, [codes]
    scale, layout = parts.scale(f"{name}_scale", scheme.layout(shape))
    order = parts.order(f"{name}_g_idx", layout)
    layout = layout._replace(is_reordered=order is not None)
    used += filter(None, [parts.tensors.get(f"{name}_g_idx")])
    zero = parts.tensors.get(f"{name}_zero_point")
    if zero is not None or not scheme.symmetric:
        # Old releases of the package leave the zero points of packed codes unpacked.
        if is_packed and zero is not None and zero.type == "int32":
            groups = 1 if layout.block_size is None else layout.scale_shape[-1]
            words = (*shape[:-2], packing.words(shape[-2], bits), groups)
            if scheme.per_tensor or isinstance(scheme.block_size, tuple):
                raise Unreadable(f"{METHOD} with packed zero points by tensor or block")
            zero = parts.take(zero.name, ["int32"], words)
        else:
            zero = parts.take(f"{name}_zero_point", ["int8"], layout.scale_shape)

    def read_arrays() -> dict[str, Host]:
        _check_range(codes, bits)
        arrays = {"data": _data(codes, shape, bits, order), "scale": scales_of(scale, layout)}
        if order is not None:
            arrays["order"] = order
        if zero is not None and zero.type == "int32":
            columns = elements(zero).reshape(words).swapaxes(-1, -2)
            points = packing.unpacked(columns, shape[-2], bits) ^ 1 << bits - 1
            arrays["zero_point"] = points.swapaxes(-1, -2)
        elif zero is not None and (zero.data.any() or not scheme.symmetric):
            _check_range(zero, bits)
            arrays["zero_point"] = zero.data & (1 << bits) - 1
        return arrays

    return CodedTensor.of(name, layout, [*used, scale, *([zero] if zero else [])], read_arrays)


def _weight(parts: Parts, name: str, scheme: WeightScheme) -> CodedTensor:
    if scheme.format == "nvfp4":
        return parts.nvfp4(name, f"{name}_packed", f"{name}_global_scale", divides=True)
    if scheme.format == "mxfp4":
        codes = parts.take(f"{name}_packed", ["uint8"])
        return parts.plain(name, codes, scheme.layout(unpacked_shape(codes)), f"{name}_scale")
    if scheme.format == "mxfp8_e4m3":
        return parts.mxfp8(name, f"{name}_scale")
    if not DTYPES[scheme.format].is_float:
        return _integers(parts, name, scheme)
    codes = parts.take(name, FLOAT8)
    layout = scheme._replace(format=codes.type).layout(codes.shape)
    return parts.plain(name, codes, layout, f"{name}_scale")


def _fitting_weight(parts: Parts, name: str, schemes: list[WeightScheme]) -> CodedTensor:
    """By the first scheme that its tensors fit. Their types and shapes tell schemes apart."""
    errors = []
    for scheme in schemes:
        try:
            return _weight(parts, name, scheme)
        except LowpValueError as error:
            errors.append(error)
    raise errors[0]


def as_saved(weight: CodedTensor, note: Any) -> CodedTensor:
    """With its entry under EXACT_KEY. One that does not fit the tensors is ignored."""
    layout = weight.layout
    has_zero_point = any(p.name.endswith("_zero_point") and p.type == "int32" for p in weight.parts)
    is_unsigned = has_zero_point and note == f"u{layout.format.name}"
    if not (is_unsigned or isinstance(note, float)):
        return weight

    def read_arrays() -> dict[str, Host]:
        arrays = dict(weight.read_arrays())
        if is_unsigned:
            bits = DTYPES[note].width
            arrays["data"] = arrays["data"] ^ packing.sign_bits(bits)
            arrays["zero_point"] = arrays["zero_point"] ^ 1 << bits - 1
        elif math.isclose(arrays.get("tensor_scale", math.nan), note, rel_tol=2**-22):
            arrays["tensor_scale"] = np.array(note, np.float32)
        return arrays

    own = layout._replace(format=FORMATS[note]) if is_unsigned else layout
    return CodedTensor.of(weight.name, own, weight.parts, read_arrays)


def read(config: Config, parts: Parts) -> Iterator[CodedTensor]:
    for module in parts.stems(".weight_scale"):
        name, schemes = f"{module}.weight", config.schemes_of(module)
        if name in parts.tensors and parts.tensors[name].type in WIDE_FLOATS:
            raise Unreadable(f"{METHOD} that was saved uncompressed, with '{name}' not yet rounded")
        if not schemes:
            raise parts.tensors[f"{name}_scale"].error(
                "belongs to a module that config.json ignores, or gives no scheme for weights"
            )
        weight = _fitting_weight(parts, name, schemes)
        # Old releases store zero points even where they change nothing.
        zero = parts.tensors.get(f"{name}_zero_point")
        idle = [zero] if zero and zero not in weight.parts and not zero.data.any() else []
        yield CodedTensor.of(name, weight.layout, [*weight.parts, *idle], weight.read_arrays)
