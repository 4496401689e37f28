"""A model that is named by its path, or by its name on the Hugging Face hub."""

from __future__ import annotations

import re
from pathlib import Path

from lowp_sycl._extras import require
from lowp_sycl.errors import LowpValueError

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.gguf)(?<!\.safetensors)(?<!\.json)")
#: The weights in other forms, which would double the download.
_OTHER_FORMS = "bin pt pth ckpt gguf h5 msgpack ot onnx onnx_data tflite mlmodel"


def located(model: Path) -> Path:
    """The path itself if it exists. Otherwise the hub's model of that name, in the local cache."""
    if model.exists():
        return model
    if not _NAME.fullmatch(str(model)) or model.parent.exists():
        raise LowpValueError(f"{model}: there is no such file or folder")
    unwanted = [f"*.{end}" for end in _OTHER_FORMS.split()]
    unwanted += ["consolidated*", "original/*", "onnx/*", "openvino/*", "coreml/*", "runs/*"]
    hub = require("huggingface_hub")
    try:
        return Path(hub.snapshot_download(str(model), ignore_patterns=unwanted))
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise LowpValueError(
            f"{model}: there is no such file or folder, and the hub does not give a model of that "
            f"name ({cause})"
        ) from error
