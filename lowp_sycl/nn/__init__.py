"""PyTorch modules on quantized weights. This is the only package that needs torch."""

from lowp_sycl._extras import require

require("torch")

from lowp_sycl.nn.conversion import quantize_model  # noqa: E402
from lowp_sycl.nn.layers import Embedding, Linear  # noqa: E402
from lowp_sycl.nn.loading import load_weights  # noqa: E402
from lowp_sycl.nn.training import fake_quantize  # noqa: E402

__all__ = ["Embedding", "Linear", "fake_quantize", "load_weights", "quantize_model"]
