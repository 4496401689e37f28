"""GGUF and safetensors files."""

from lowp_sycl.models.load import Tensors, load_gguf, load_safetensors

__all__ = ["Tensors", "load_gguf", "load_safetensors"]
