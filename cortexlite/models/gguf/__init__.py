"""GGUF files: reading their headers, and converting checkpoints to them."""
