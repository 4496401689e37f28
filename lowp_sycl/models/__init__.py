"""GGUF and safetensors files."""

__all__: list[str] = []
