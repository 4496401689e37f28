"""Scaled, microscaling and ggml formats."""

from lowp_sycl.quant.api import dequantize, quantize
from lowp_sycl.quant.measure import ErrorStats, error
from lowp_sycl.quant.quantized import Quantized

__all__ = ["ErrorStats", "Quantized", "dequantize", "error", "quantize"]
