"""llama-server's own routes, which editors and front ends call."""
