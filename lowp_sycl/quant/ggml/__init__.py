"""ggml's block formats, on Operands. The kernels are in sycl_src/include/lowp/ggml/."""

from lowp_sycl.quant.ggml.faults import BadBlockError
from lowp_sycl.quant.ggml.formats import FORMATS, GgmlFormat
from lowp_sycl.quant.ggml.launch import dequantize, quantize

__all__ = ["FORMATS", "BadBlockError", "GgmlFormat", "dequantize", "quantize"]
