"""Converts checkpoints and LoRA adapters from safetensors to GGUF, without torch."""
