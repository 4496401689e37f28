"""Scaled, microscaling and ggml formats."""
