"""The layouts of GPTQ and AWQ. A value is (code - zero point) * scale, as in our uint4 and uint8.

Both hold a layer transposed. `scales` is (groups, outputs), and `qzeros` is the same, packed along
its rows into 32-bit words. `qweight` is (inputs, outputs): GPTQ packs it down the columns, and AWQ
along the rows.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from lowp_sycl.dtypes.formats import DTYPES
from lowp_sycl.models.mapped import Bytes, FileTensor
from lowp_sycl.models.safetensors import packing
from lowp_sycl.models.safetensors.coded import CodedTensor, Host, elements
from lowp_sycl.models.safetensors.parts import WIDE_FLOATS, Parts, Unreadable
from lowp_sycl.ops.operand import ceil_div
from lowp_sycl.quant.formats import FORMATS

#: Where AWQ puts each of eight neighbouring codes within their word.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
_GPTQ_BITS = (2, 3, 4, 8)


class GptqReader:
    def __init__(self, method: str, config: Mapping[str, Any]) -> None:
        self._is_awq = method == "awq"
        self._bits = int(config.get("bits", config.get("w_bit", 4)))
        self._group = int(config.get("group_size", config.get("q_group_size", 128)))
        #: GPTQModel can give each layer its own bits and groups. The shapes then tell them.
        self._is_dynamic = bool(config.get("dynamic"))
        keys = ("version", "format") if self._is_awq else ("checkpoint_format", "format")
        storage = str(next(filter(None, map(config.get, keys)), "gemm" if self._is_awq else method))
        known = ("gemm",) if self._is_awq else ("gptq", "gptq_v2")
        if storage.lower() not in known or config.get("is_marlin_format"):
            raise Unreadable(f"{method.upper()} in the layout {storage}")
        if self._bits not in ((4,) if self._is_awq else _GPTQ_BITS):
            raise Unreadable(f"{method.upper()} of {self._bits} bits")
        #: The first version of GPTQ stores each zero point less 1.
        self._zero_offset = int(storage.lower() == "gptq")

    def __call__(self, parts: Parts) -> Iterator[CodedTensor]:
        return (self._weight(parts, module) for module in parts.stems(".qweight"))

    def _along_rows(self, tensor: FileTensor, count: int, bits: int) -> Bytes:
        codes = packing.unpacked(elements(tensor), count, bits)
        if self._is_awq:
            codes = codes.reshape(len(codes), -1, 8)[..., _AWQ_PLACES].reshape(codes.shape)
        return codes

    def _weight(self, parts: Parts, module: str) -> CodedTensor:
        codes, bits = parts.take(f"{module}.qweight", ["int32"]), self._bits
        scale, group = parts.take(f"{module}.scales", WIDE_FLOATS), self._group
        zero, rows = parts.take(f"{module}.qzeros", ["int32"]), scale.row_size
        if self._is_dynamic:
            bits = next((b for b in _GPTQ_BITS if packing.words(rows, b) == zero.row_size), bits)
        columns = codes.shape[0] if self._is_awq else codes.shape[0] * 32 // bits
        if self._is_dynamic:
            group = ceil_div(columns, max(scale.shape[0], 1))
        group = group if group > 0 else max(columns, 1)
        groups, words = ceil_div(columns, group), packing.words(rows, bits)
        parts.take(codes.name, ["int32"], (codes.shape[0], words if self._is_awq else rows))
        parts.take(scale.name, WIDE_FLOATS, (groups, rows))
        parts.take(zero.name, ["int32"], (groups, words))
        width = 8 if bits == 8 else 4
        layout = (
            FORMATS[f"uint{width}"].layout((rows, columns), 1, group).keeping(DTYPES[scale.type])
        )
        order = parts.order(f"{module}.g_idx", layout)
        layout = layout._replace(is_reordered=order is not None)

        def read_arrays() -> dict[str, Host]:
            if self._is_awq:
                each = self._along_rows(codes, rows, bits).T
            else:
                each = packing.unpacked(elements(codes).T, columns, bits)
            zeros = (
                self._along_rows(zero, rows, bits) + np.uint8(self._zero_offset) & (1 << bits) - 1
            )
            scale_type = layout.format.arrays(layout)["scale"][1].numpy
            arrays = {"scale": elements(scale).T.astype(scale_type), "zero_point": zeros.T}
            if order is not None:
                each, arrays["order"] = each[:, order], order
            return {**arrays, "data": packing.packed(each.reshape(-1), width)}

        used = [codes, scale, zero, *filter(None, [parts.tensors.get(f"{module}.g_idx")])]
        return CodedTensor.of(f"{module}.weight", layout, used, read_arrays)
