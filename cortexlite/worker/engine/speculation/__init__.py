"""Speculative decoding: drafts of the next tokens, which a step then verifies in one batch.

speculator.py     chooses each sequence's draft
costs.py          what verifying a draft costs
prompt_lookup.py  drafts from the text so far
drafter.py        drafts from a predictor, for as long as that pays
draft_model.py    a predictor: a small model
head.py           a predictor: the model's own multi-token-prediction head
hidden_states.py  the model's hidden states, which the head reads
"""
