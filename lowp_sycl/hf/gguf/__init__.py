"""A GGUF as a model of transformers: its config, its weights and its tokenizer."""
