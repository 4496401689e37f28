"""Scaled, microscaling and ggml formats."""

__all__: list[str] = []
