"""GGUF files: their header and types, and writing a model in other types."""
