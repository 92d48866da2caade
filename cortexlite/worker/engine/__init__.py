"""Advances many sequences in shared steps. It knows nothing of chat or HTTP.

step.py runs a step, and scheduler.py decides what it holds, also when the KV cache is full.
"""
