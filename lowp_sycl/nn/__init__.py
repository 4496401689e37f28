"""PyTorch modules on quantized weights. This is the only package that needs torch."""

from lowp_sycl._extras import require

require("torch", oldest=(2, 10))

from lowp_sycl.models.statistics import Statistics  # noqa: E402
from lowp_sycl.nn.calibration import calibrate  # noqa: E402
from lowp_sycl.nn.conversion import quantize_model  # noqa: E402
from lowp_sycl.nn.layers import Embedding, Linear  # noqa: E402
from lowp_sycl.nn.loading import load_weights  # noqa: E402
from lowp_sycl.nn.pretrained import from_pretrained, save_pretrained  # noqa: E402
from lowp_sycl.nn.training import fake_quantize  # noqa: E402
from lowp_sycl.nn.weight import QuantizedWeight  # noqa: E402

__all__ = [
    "Embedding",
    "Linear",
    "QuantizedWeight",
    "Statistics",
    "calibrate",
    "fake_quantize",
    "from_pretrained",
    "load_weights",
    "quantize_model",
    "save_pretrained",
]
