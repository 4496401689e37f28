"""The layouts of the compressed-tensors package, which llm-compressor writes and vLLM and
transformers read. They differ from ours in three ways:

- "pack-quantized" adds 2^(bits - 1) to each integer code, and pads each row to whole 32-bit words.
  Its zero points are packed in the same way, but down the columns.
- nvfp4's `weight_global_scale` divides, where our tensor scale multiplies.
- Scales per row have the shape (rows, 1).
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from lowp_sycl.dtypes.formats import DTYPES, FLOAT32, UINT8, DType
from lowp_sycl.models.mapped import Bytes, FileTensor
from lowp_sycl.models.patterns import matching
from lowp_sycl.models.safetensors.coded import CodedTensor, Host, elements
from lowp_sycl.models.safetensors.parts import (
    FLOAT8,
    WIDE_FLOATS,
    Parts,
    Unreadable,
    scales_of,
    unpacked_shape,
)
from lowp_sycl.ops.operand import Shape, ceil_div
from lowp_sycl.quant.format import Layout, checked_block_size
from lowp_sycl.quant.formats import FORMATS, spelled
from lowp_sycl.quant.grid import BlockSize

METHOD = "compressed-tensors"
INT32, INT64 = DTYPES["int32"], DTYPES["int64"]

#: Our format for each (type, num_bits), with the name of the storage that we write it in.
_SCALED = {
    ("int", 4): ("int4", "pack-quantized"),
    ("int", 8): ("int8", "pack-quantized"),
    ("float", 8): ("float8_e4m3fn", "float-quantized"),
}
#: The same for each (type, num_bits, strategy, group_size) whose scales take a byte.
_MICROSCALED = {
    ("float", 4, "tensor_group", 16): ("nvfp4", "nvfp4-pack-quantized"),
    ("float", 4, "group", 32): ("mxfp4", "mxfp4-pack-quantized"),
}
_WRITTEN = {name: (key, storage) for key, (name, storage) in (_SCALED | _MICROSCALED).items()}
WRITABLE = tuple(_WRITTEN)
_STORAGES = {
    *(storage for _, storage in _WRITTEN.values()),
    *("int-quantized", "naive-quantized", "mixed-precision", "dense", "fakequant", None),
}


class Scheme(NamedTuple):
    """What a config group says of its weights."""

    format: str
    #: None is a scale for each row, unless `per_tensor`.
    block_size: BlockSize | None = None
    per_tensor: bool = False
    symmetric: bool = True

    def __str__(self) -> str:
        return spelled(self.format, self.block_size)

    def layout(self, shape: Shape) -> Layout:
        fmt = FORMATS[self.format]
        if fmt.block_size or self.per_tensor or isinstance(self.block_size, tuple):
            return fmt.layout(shape, None, self.block_size)
        if self.block_size is None and len(shape) == 2:
            return fmt.layout(shape, 0)
        return fmt.layout(shape, -1, self.block_size or shape[-1])

    def config_group(self, targets: list[str]) -> dict[str, Any]:
        (kind, bits, *fixed), storage = _WRITTEN[self.format]
        weights = {"type": kind, "num_bits": bits, "symmetric": True, "dynamic": False}
        if fixed:
            scale_type = "float8_e4m3fn" if self.format == "nvfp4" else "uint8"
            weights |= {"strategy": fixed[0], "group_size": fixed[1]}
            weights["scale_dtype"] = f"torch.{scale_type}"
        elif isinstance(self.block_size, tuple):
            weights |= {"strategy": "block", "block_structure": self.block_size}
        elif self.block_size:
            weights |= {"strategy": "group", "group_size": self.block_size}
        else:
            weights["strategy"] = "channel"
        return {"targets": targets, "weights": weights, "format": storage}


def _whole(weights: Mapping[str, Any], key: str) -> int | None:
    value = weights.get(key)
    if value is not None and not (isinstance(value, int | float) and value % 1 == 0):
        raise ValueError(f"{key} must be a whole number, not {value!r}")
    return None if value is None else int(value)


def _scheme(weights: Mapping[str, Any]) -> Scheme:
    """The defaults are the package's."""
    kind, bits = str(weights.get("type", "int")).lower(), _whole(weights, "num_bits") or 8
    group, symmetric = _whole(weights, "group_size"), weights.get("symmetric", True)
    implied = "tensor" if group is None else "group" if group > 0 else "channel"
    strategy = str(weights.get("strategy") or implied).lower()
    if str(weights.get("actorder")).lower() in ("true", "group", "dynamic"):
        raise Unreadable(f"{METHOD} with actorder={weights['actorder']}, which reorders columns")
    what = f"{METHOD} with weights of {kind}{bits} by {strategy}"
    if weights.get("dynamic") or symmetric not in ((True, False) if kind == "int" else (True,)):
        raise Unreadable(f"{what} that are dynamic or asymmetric")
    if microscaled := _MICROSCALED.get((kind, bits, strategy, group or 0)):
        return Scheme(microscaled[0])
    block = weights.get("block_structure")
    if isinstance(block, str):
        block = [int(size) for size in block.split("x")]
    blocks = {"tensor": None, "channel": None, "group": group or 0, "block": list(block or ())}
    if (kind, bits) not in _SCALED or strategy not in blocks:
        raise Unreadable(what + (f" of {group}" if group else ""))
    if "int" in str(weights.get("scale_dtype")):
        raise Unreadable(f"{what} under scales of {weights['scale_dtype']} (MXFP8)")
    block_size = checked_block_size(blocks[strategy])
    return Scheme(_SCALED[kind, bits][0], block_size, strategy == "tensor", symmetric)


class Config:
    """A `quantization_config`."""

    def __init__(self, config: Mapping[str, Any], modules: list[str]) -> None:
        sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
        if sparsity != "dense":
            raise Unreadable(f"{METHOD} with the sparsity format {sparsity}")
        if config.get("transform_config"):
            raise Unreadable(f"{METHOD} with a transform_config, which rotates the weights")
        self._schemes: dict[str, Scheme | None] = {}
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

    def scheme_of(self, module: str) -> Scheme | None:
        """A module's own name wins over a pattern, and that over a class."""
        if self._ignored.match(module):
            return None
        # A file does not record classes, so the name has to tell an embedding.
        is_embedding = re.search(r"embed\w*$|\bwte$", module) and "Embedding" in self._schemes
        target = self._targets.match(module) or ("Embedding" if is_embedding else "Linear")
        if target in self._schemes:
            return self._schemes[target]
        # It has another class, or another name in transformers. One scheme leaves no doubt.
        schemes = set(self._schemes.values()) - {None}
        return schemes.pop() if len(schemes) == 1 else None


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


def _offsets(bits: int) -> np.uint8:
    """Flipping these bits of a byte goes between two's complement and "pack-quantized"."""
    return np.uint8(0x88 if bits == 4 else 0x80)


def _words(codes: int, bits: int) -> int:
    return ceil_div(codes * bits, 32)


def _unpacked(words: Host, count: int, bits: int) -> Bytes:
    """A byte for each of the first `count` codes in each row of `words`."""
    data = np.ascontiguousarray(words).view(np.uint8) ^ _offsets(bits)
    if bits == 4:
        data = np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], 2 * data.shape[-1])
    return data[..., :count]


def _paired(codes: Bytes) -> Bytes:
    """The low halves of these bytes, two to a byte."""
    flat = np.pad(codes.reshape(-1) & 15, (0, codes.size % 2))
    pairs: Bytes = flat[::2] | flat[1::2] << 4
    return pairs


def _data(codes: FileTensor, shape: Shape, bits: int) -> Bytes:
    """Our stream of bits, from int8 or from packed words."""
    if codes.type == "int8":
        return codes.data if bits == 8 else _paired(codes.data)
    words = codes.data.reshape(*shape[:-1], 4 * _words(shape[-1], bits))
    if shape[-1] * bits % 8:
        return _paired(_unpacked(words, shape[-1], bits))
    return words[..., : shape[-1] * bits // 8] ^ _offsets(bits)


def _check_range(tensor: FileTensor, bits: int) -> None:
    if tensor.type == "int8" and bits == 4 and tensor.size:
        values = elements(tensor)
        if values.min() < -8 or values.max() > 7:
            raise tensor.error("holds values past int4's range, which config.json gives it")


def _integers(parts: Parts, name: str, scheme: Scheme) -> CodedTensor:
    bits, is_packed = DTYPES[scheme.format].width, f"{name}_packed" in parts.tensors
    if is_packed:
        rank = len(parts.take(f"{name}_packed", ["int32"]).shape)
        sizes = parts.take(f"{name}_shape", ["int64", "int32"], (rank,))
        shape = tuple(elements(sizes).reshape(-1).tolist())
        if min(shape) < 0:
            raise sizes.error(f"holds {shape}, which is no shape")
        codes = parts.take(f"{name}_packed", ["int32"], (*shape[:-1], _words(shape[-1], bits)))
        used = [codes, sizes]
    else:
        codes = parts.take(name, ["int8"])
        shape, used = codes.shape, [codes]
    scale, layout = parts.scale(f"{name}_scale", scheme.layout(shape))
    zero = parts.tensors.get(f"{name}_zero_point")
    if zero is not None or not scheme.symmetric:
        # Old releases of the package leave the zero points of packed codes unpacked.
        if is_packed and zero is not None and zero.type == "int32":
            groups = 1 if layout.block_size is None else layout.scale_shape[-1]
            words = (*shape[:-2], _words(shape[-2], bits), groups)
            if scheme.per_tensor or isinstance(scheme.block_size, tuple):
                raise Unreadable(f"{METHOD} with packed zero points by tensor or block")
            zero = parts.take(zero.name, ["int32"], words)
        else:
            zero = parts.take(f"{name}_zero_point", ["int8"], layout.scale_shape)

    def read_arrays() -> dict[str, Host]:
        _check_range(codes, bits)
        arrays = {"data": _data(codes, shape, bits), "scale": scales_of(scale, layout)}
        if zero is not None and zero.type == "int32":
            columns = elements(zero).reshape(words).swapaxes(-1, -2)
            arrays["zero_point"] = _unpacked(columns, shape[-2], bits).swapaxes(-1, -2)
        elif zero is not None and (zero.data.any() or not scheme.symmetric):
            _check_range(zero, bits)
            arrays["zero_point"] = zero.data & (1 << bits) - 1
        return arrays

    return CodedTensor.of(name, layout, [*used, scale, *([zero] if zero else [])], read_arrays)


def _weight(parts: Parts, name: str, scheme: Scheme) -> CodedTensor:
    if scheme.format == "nvfp4":
        return parts.nvfp4(name, f"{name}_packed", f"{name}_global_scale", divides=True)
    if scheme.format == "mxfp4":
        codes = parts.take(f"{name}_packed", ["uint8"])
        return parts.plain(name, codes, scheme.layout(unpacked_shape(codes)), f"{name}_scale")
    if not DTYPES[scheme.format].is_float:
        return _integers(parts, name, scheme)
    codes = parts.take(name, FLOAT8)
    layout = scheme._replace(format=codes.type).layout(codes.shape)
    return parts.plain(name, codes, layout, f"{name}_scale")


def read(config: Config, parts: Parts) -> Iterator[CodedTensor]:
    for module in parts.stems(".weight_scale"):
        name, scheme = f"{module}.weight", config.scheme_of(module)
        if name in parts.tensors and parts.tensors[name].type in WIDE_FLOATS:
            raise Unreadable(f"{METHOD} that was saved uncompressed, with '{name}' not yet rounded")
        if scheme is None:
            raise parts.tensors[f"{name}_scale"].error(
                "belongs to a module that config.json ignores, or gives no scheme for weights"
            )
        weight = _weight(parts, name, scheme)
        # Old releases store these even where they change nothing.
        idle = []
        if order := parts.tensors.get(f"{name}_g_idx"):
            groups = elements(parts.take(order.name, ["int32", "int64"], weight.shape[-1:]))
            size = scheme.block_size if isinstance(scheme.block_size, int) else weight.row_size
            if (groups != -1).any() and (groups != np.arange(groups.size) // size).any():
                raise Unreadable(f"{METHOD} with actorder, where '{order.name}' reorders columns")
            idle.append(order)
        zero = parts.tensors.get(f"{name}_zero_point")
        if zero and zero not in weight.parts and not zero.data.any():
            idle.append(zero)
        yield CodedTensor.of(name, weight.layout, [*weight.parts, *idle], weight.read_arrays)


def entries(layout: Layout) -> dict[str, tuple[Shape, DType]]:
    """The tensors that we write for a matrix, by what follows "weight" in their names."""
    (rows, columns), element = layout.shape, layout.format.element
    assert element is not None
    scale_shape, scale_type = layout.format.arrays(layout)["scale"]
    scale = (*scale_shape, 1)[:2], UINT8 if scale_type.kind == "scale" else scale_type
    if not element.is_float:
        words = (rows, _words(columns, element.width))
        return {"_packed": (words, INT32), "_scale": scale, "_shape": ((2,), INT64)}
    if element.width == 8:
        return {"": (layout.shape, element), "_scale": scale}
    second = {"_global_scale": ((1,), FLOAT32)} if "tensor_scale" in layout.format.takes else {}
    return {"_packed": (layout.data_shape, UINT8), "_scale": scale, **second}


def pieces(layout: Layout, arrays: Mapping[str, Host], is_first: bool) -> dict[str, Host]:
    """What some rows of a matrix add to each of its `entries`. `arrays` are those of their
    Quantized, and may be overwritten."""
    data, element, once = arrays["data"], layout.format.element, {}
    assert element is not None
    if not element.is_float:
        data ^= _offsets(element.width)
        if padding := -data.shape[1] % 4:
            data = np.pad(data, [(0, 0), (0, padding)])
        once["_shape"] = np.array(layout.shape, np.int64)
    if "tensor_scale" in arrays:
        once["_global_scale"] = np.asarray(1 / arrays["tensor_scale"], np.float32)
    codes = next(iter(entries(layout)))
    return {codes: data, "_scale": arrays["scale"], **(once if is_first else {})}
