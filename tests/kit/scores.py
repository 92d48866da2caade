"""Compares two runs of real weights. Their greedy texts may part wherever two tokens nearly tie."""

import numpy as np

from tests.kit.server import CHAT

REAL_TOLERANCE = 0.15  # of the mean difference. Each kernel rounds its activations in its own way.
_TEXT = "Paris is the capital of France. It lies on the Seine, and is known for its museums."


def real_scores(server):
    """The log-probability of each token of one text."""
    reply = server.ask("completions", model=CHAT, prompt=_TEXT, max_tokens=0, echo=True, logprobs=0)
    return np.array(reply["choices"][0]["logprobs"]["token_logprobs"][1:])
