"""Picks the next token from logits. sampler.py says how to add a sampler."""
