"""PyTorch modules on quantized weights."""

from typing import TYPE_CHECKING, Any

from lowp_sycl._extras import imported, require

require("torch", oldest=(2, 10))

from lowp_sycl.models.statistics import Statistics  # noqa: E402
from lowp_sycl.nn.calibration import calibrate  # noqa: E402
from lowp_sycl.nn.conversion import quantize_model  # noqa: E402
from lowp_sycl.nn.layers import Embedding, Linear  # noqa: E402
from lowp_sycl.nn.training import fake_quantize  # noqa: E402
from lowp_sycl.nn.weight import QuantizedWeight  # noqa: E402

#: The names that users find here, and that live in a module of the package below this one.
_FROM_HF = {
    "LowpConfig": "quantizer",
    "from_pretrained": "pretrained",
    "load_tokenizer": "tokenizers",
    "load_weights": "loading",
    "save_pretrained": "saving",
}

if TYPE_CHECKING:
    from lowp_sycl.hf.loading import load_weights
    from lowp_sycl.hf.pretrained import from_pretrained
    from lowp_sycl.hf.quantizer import LowpConfig
    from lowp_sycl.hf.saving import save_pretrained
    from lowp_sycl.hf.tokenizers import load_tokenizer
else:

    def __getattr__(name: str) -> Any:
        if name not in _FROM_HF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(imported(f"lowp_sycl.hf.{_FROM_HF[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*_FROM_HF, *globals()})


__all__ = [
    "Embedding",
    "Linear",
    "LowpConfig",
    "QuantizedWeight",
    "Statistics",
    "calibrate",
    "fake_quantize",
    "from_pretrained",
    "load_tokenizer",
    "load_weights",
    "quantize_model",
    "save_pretrained",
]
