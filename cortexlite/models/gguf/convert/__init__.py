"""Converts checkpoints and LoRA adapters from safetensors to GGUF, without torch.

write.py is the entry point. Each architecture's module has `describe`, which writes its metadata,
and `tensors`, which yields its tensors under GGUF's names.
"""
