"""Speculative decoding: two ways to draft the tokens that a step then verifies."""
