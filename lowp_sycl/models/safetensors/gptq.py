"""The layouts of GPTQ and AWQ. A value is (code - zero point) * scale, as in our uint4 and uint8.

Both hold a layer transposed. `scales` is (groups, outputs), and `qzeros` is the same, packed along
its rows into 32-bit words. `qweight` is (inputs, outputs): GPTQ packs it down the columns, and AWQ
along the rows.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from lowp_sycl.dtypes.formats import DTYPES
from lowp_sycl.errors import LowpValueError
from lowp_sycl.models.mapped import Bytes, FileTensor
from lowp_sycl.models.safetensors import packing
from lowp_sycl.models.safetensors.coded import CodedTensor, Host, elements
from lowp_sycl.models.safetensors.parts import WIDE_FLOATS, Parts, Unreadable
from lowp_sycl.ops.operand import ceil_div
from lowp_sycl.quant.formats import FORMATS

#: Where AWQ puts each of eight neighbouring codes within their word.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
_GPTQ_BITS = (2, 3, 4, 8)

#: Version 1 of GPTQ stores each zero point less 1. Writers subtract these from whole words, so a
#: zero point of 0 borrows from its neighbour. Codes of 3 bits straddle words, and wrap one by one.
_ONES = {2: [0x55555555], 4: [0x11111111], 8: [0x01010101]}
#: Before its release 6.1, GPTQModel subtracted these from each three words of 3-bit zero points.
_EARLY_GPTQMODEL = {3: [0x24924924, 0x92492492, 0x49249249]}


def layout_in(where: str, method: str, *configs: Mapping[str, Any]) -> str:
    """Writers give every key the same value. If two differ, neither can be trusted: GPTQModel obeys
    `format`, and transformers `checkpoint_format`."""
    keys = ("format", "checkpoint_format") + ("version",) * (method == "awq")
    named = {str(own[key]).lower(): key for own in configs for key in keys if own.get(key)}
    if method == "awq":
        # This is GPTQModel's default, which it takes for "gemm" here.
        named.pop("gptq", None)
    if len(named) > 1:
        both = " and ".join(f"{key} {name!r}" for name, key in named.items())
        raise LowpValueError(f"{where} names several layouts, {both}; delete the wrong one")
    return next(iter(named), "gemm" if method == "awq" else "gptq")


def reader(method: str, config: Mapping[str, Any]) -> GptqReader:
    """For the quant_method "gptq" or "awq"."""
    known = ("gemm",) if method == "awq" else ("gptq", "gptq_v2")
    storage = layout_in("it", method, config)
    if config.get("is_marlin_format") or config.get("backend") == "llm-awq":
        storage = "marlin" if config.get("is_marlin_format") else "llm-awq"
    if storage not in known:
        raise Unreadable(f"{method.upper()} in the layout {storage}")
    if not str(words := config.get("pack_dtype") or "int32").endswith("int32"):
        raise Unreadable(f"{method.upper()} with the pack_dtype {words}")
    return GptqReader(storage, config, config.get("dynamic") or {})


def _is_early_gptqmodel(config: Mapping[str, Any]) -> bool:
    release = re.search(r"gptqmodel:(\d+)\.(\d+)", str((config.get("meta") or {}).get("quantizer")))
    return release is not None and (int(release[1]), int(release[2])) < (6, 1)


class GptqReader:
    def __init__(self, storage: str, config: Mapping[str, Any], layers: Mapping[str, Any]) -> None:
        """`storage` is "gptq", "gptq_v2" or AWQ's "gemm". `layers` has the bits and group sizes
        that differ from the config's, by a layer's name or by a pattern."""
        self._is_awq, self._is_version_1 = storage == "gemm", storage == "gptq"
        # transformers writes `sym: true` into every config of AWQ, where it means nothing.
        self._is_symmetric = bool(config.get("sym", True)) and not self._is_awq
        # With static groups, each column stays in its own group in whatever order it is rounded.
        is_static = config.get("static_groups") or (config.get("meta") or {}).get("static_groups")
        self._is_reordered = bool(config.get("desc_act")) and not (is_static or self._is_awq)
        self._offsets = _ONES | (_EARLY_GPTQMODEL if _is_early_gptqmodel(config) else {})
        bits = config.get("bits", config.get("w_bit", config.get("wbits", 4)))
        group = config.get("group_size", config.get("q_group_size", 128))
        self._default = int(bits), int(group)
        self._layers = {
            name: (int(own.get("bits", bits)), int(own.get("group_size", group)))
            for name, own in layers.items()
            if own and own.get("bits", bits) < 16
        }
        for bits, _ in self._default, *self._layers.values():
            if bits not in ((4,) if self._is_awq else _GPTQ_BITS):
                raise Unreadable(f"{'AWQ' if self._is_awq else 'GPTQ'} of {bits} bits")

    def __call__(self, parts: Parts) -> Iterator[CodedTensor]:
        return (self._weight(parts, module) for module in parts.stems(".qweight"))

    def _along_rows(self, words: Host, count: int, bits: int) -> Bytes:
        codes = packing.unpacked(words, count, bits)
        if self._is_awq:
            codes = codes.reshape(len(codes), -1, 8)[..., _AWQ_PLACES].reshape(codes.shape)
        return codes

    def _zero_points(self, tensor: FileTensor, rows: int, bits: int) -> Bytes:
        words, middle = elements(tensor).view(np.uint32), 1 << bits - 1
        stored = self._along_rows(words, rows, bits)
        # Some writers store the other version's zero points, which symmetric kernels never read.
        if self._is_symmetric and any((stored == same).all() for same in (middle - 1, middle)):
            return np.full_like(stored, middle)
        if not self._is_version_1:
            return stored
        if bits not in self._offsets:
            return (stored + 1 & (1 << bits) - 1).astype(np.uint8)
        offsets = np.resize(np.array(self._offsets[bits], np.uint32), tensor.row_size)
        return self._along_rows(words + offsets, rows, bits)

    def _columns(self, codes: FileTensor, bits: int) -> int:
        return codes.shape[0] if self._is_awq else codes.shape[0] * 32 // bits

    def _scheme(
        self, parts: Parts, module: str, codes: FileTensor, rows: int, zero: FileTensor
    ) -> tuple[int, int]:
        """A layer's bits and group size. Libraries differ in how they match patterns, and in
        their names for a layer, so its shapes choose among the schemes that the config has."""
        if module in self._layers or not self._layers:
            return self._layers.get(module, self._default)
        fitting = set()
        for bits, group in {self._default, *self._layers.values()}:
            columns = max(self._columns(codes, bits), 1)
            group = min(group, columns) if group > 0 else columns
            if (ceil_div(columns, group), packing.words(rows, bits)) == zero.shape:
                fitting.add((bits, group))
        if len(fitting) > 1:
            raise Unreadable(f"several schemes that the shapes of '{module}' do not tell apart")
        if fitting or f"{module}.g_idx" not in parts.tensors:
            return next(iter(fitting), self._default)
        # Parts.order checks this guess against each column's group.
        bits = next((b for b in _GPTQ_BITS if packing.words(rows, b) == zero.row_size), 4)
        return bits, ceil_div(self._columns(codes, bits), max(zero.shape[0], 1))

    def _weight(self, parts: Parts, module: str) -> CodedTensor:
        codes = parts.take(f"{module}.qweight", ["int32"])
        scale = parts.take(f"{module}.scales", WIDE_FLOATS)
        zero, rows = parts.take(f"{module}.qzeros", ["int32"]), scale.row_size
        bits, group = self._scheme(parts, module, codes, rows, zero)
        columns = self._columns(codes, bits)
        group = group if group > 0 else max(columns, 1)
        groups, words = ceil_div(columns, group), packing.words(rows, bits)
        parts.take(codes.name, ["int32"], (codes.shape[0], words if self._is_awq else rows))
        parts.take(scale.name, WIDE_FLOATS, (groups, rows))
        parts.take(zero.name, ["int32"], (groups, words))
        width = 8 if bits == 8 else 4
        layout = (
            FORMATS[f"uint{width}"].layout((rows, columns), 1, group).keeping(DTYPES[scale.type])
        )
        if self._is_reordered and groups > 1:
            parts.take(f"{module}.g_idx", ["int32", "int64"], (columns,))
        order = parts.order(f"{module}.g_idx", layout)
        layout = layout._replace(is_reordered=order is not None)

        def read_arrays() -> dict[str, Host]:
            if self._is_awq:
                each = self._along_rows(elements(codes), rows, bits).T
            else:
                each = packing.unpacked(elements(codes).T, columns, bits)
            zeros = self._zero_points(zero, rows, bits)
            scale_type = layout.format.arrays(layout)["scale"][1].numpy
            arrays = {"scale": elements(scale).T.astype(scale_type), "zero_point": zeros.T}
            if order is not None:
                each, arrays["order"] = each[:, order], order
            return {**arrays, "data": packing.packed(each.reshape(-1), width)}

        used = [codes, scale, zero, *filter(None, [parts.tensors.get(f"{module}.g_idx")])]
        return CodedTensor.of(f"{module}.weight", layout, used, read_arrays)
