"""Runs a JSONL file of requests through a server, and writes a JSONL file of results."""
