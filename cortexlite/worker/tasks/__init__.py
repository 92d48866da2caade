"""One runner for each kind of model: it turns jobs into work for the engine.

generate.py has the runner for text, and choice.py turns its tokens into events. embed.py has those
for embedding and reranking. Tokenizing needs no runner, so intake.py answers it.
"""
