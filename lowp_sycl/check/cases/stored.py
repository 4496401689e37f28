"""Weights and caches of a case: an array of floats, or values that the device quantizes."""

from __future__ import annotations

import contextlib
import importlib
import re
from typing import Any, NamedTuple

import numpy as np

import lowp_sycl as lp
from lowp_sycl.check import quant_references, samples
from lowp_sycl.check.request import Outputs, Packed
from lowp_sycl.check.rounding import Tensor, widen
from lowp_sycl.check.samples import Source
from lowp_sycl.dtypes.formats import FLOAT32, DType
from lowp_sycl.ops.operand import Shape
from lowp_sycl.quant.format import Format
from lowp_sycl.runtime.context import Context

#: A type or a format, with the options of lp.quantize.
WeightType = tuple[DType | Format, dict[str, int]]


def type_name(stored_as: DType | Format) -> Any:
    """ggml writes the K of its K-quants large."""
    return stored_as if isinstance(stored_as, DType) else re.sub("_k$", "_K", stored_as.name)


class Stored(NamedTuple):
    """The stored arrays are among a case's outputs, so its judge knows what the kernel read."""

    stored_as: DType | Format
    options: dict[str, int]
    shape: Shape

    def source(self, distinct_rows: int) -> Source:
        """Further rows repeat these, so that they are quick to make."""
        *stack, rows, columns = self.shape
        dtype = self.stored_as if isinstance(self.stored_as, DType) else FLOAT32
        return samples.uniform((*stack, min(rows, distinct_rows), columns), dtype)

    def made(self, context: Context, values: Tensor) -> tuple[Tensor | Packed, Outputs]:
        """It, and if it is quantized, its arrays."""
        fmt = self.stored_as
        if isinstance(fmt, DType):
            return values if values.shape == self.shape else np.resize(values, self.shape), {}
        importance = np.ones(self.shape[-1], np.float32) if fmt.needs_importance else None
        options: dict[str, Any] = {**self.options, "importance": importance, "check": False}
        if fmt.element is not None and fmt.element.kind == "unsigned_int":
            options["symmetric"] = False  # or every zero point would be the same
        part = lp.quantize(values, fmt.name, device=context.queue, **options)
        layout = part._layout._replace(shape=self.shape)
        arrays = {
            name: np.resize(part._arrays[name], shape)
            for name, (shape, _) in fmt.arrays(layout, part.zero_point is not None).items()
        }
        return Packed(layout, arrays), arrays

    def values(self, context: Context, values: Tensor, stored: Outputs) -> tuple[Tensor, str]:
        """In float64, and what decoded them."""
        fmt = self.stored_as
        if isinstance(fmt, DType):
            return np.resize(widen(values), self.shape), "numpy"
        if fmt.element is not None:
            codes = quant_references.unpack(stored["data"], self.shape, fmt.element.numpy)
            fields = {**stored, "codes": codes}
            return quant_references.dequantize(fields, fmt.name, **self.options), "numpy"
        with contextlib.suppress(ImportError, ValueError, NotImplementedError):
            gguf = importlib.import_module("gguf")
            kind = gguf.GGMLQuantizationType(fmt.ggml_type)
            return widen(gguf.quants.dequantize(stored["data"], kind)), "gguf"
        q = lp.Quantized.from_bytes(stored["data"], fmt.name, self.shape, device=context.queue)
        return widen(lp.dequantize(q)), "the device's dequantize"
