"""Speculative decoding: drafts of the next tokens, which a step then verifies in one batch."""
