"""The KV cache: prefix caching, checkpoints in host memory, and the cache on disk."""
