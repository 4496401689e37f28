"""Where quantized chunks go: into a GGUF, into a checkpoint, or into figures of their error."""
