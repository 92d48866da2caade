"""Grammars over real vocabularies, whose tokens span a grammar's own boundaries."""

import json
from random import Random

import numpy as np
import pytest

from cortexlite.ipc import limits
from cortexlite.ipc.jobs import Chat, Constraint, Message, Tool
from cortexlite.worker.constraints.lark import Rules
from cortexlite.worker.constraints.matcher import GrammarCompiler
from cortexlite.worker.input.chat import ChatEncoder
from cortexlite.worker.llama.model import LlamaModel

SCHEMA = {
    "type": "object",
    "properties": {"first name": {"enum": ["Zoë", "🦙"]}, "is_known": {"const": True}},
    "required": ["first name", "is_known"],
}


@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe", "qwen2"])
def test_forced_tokens_spell_exactly_what_the_grammar_says(samples, name):
    vocabulary = LlamaModel(
        str(samples / f"ggml-vocab-{name}.gguf"), vocabulary_only=True
    ).vocabulary
    rules = Rules({})
    lark = rules.finish(rules.constraint(Constraint("json", SCHEMA, "schema")))
    start = GrammarCompiler(vocabulary).compile(lark, "schema")
    for seed in range(8):
        grammar, random, tokens, sampled = start.fresh(), Random(seed), [], 0
        while not grammar.complete:
            if not (following := grammar.forced()):
                following = [int(random.choice(np.flatnonzero(grammar.allowed())))]
                sampled += 1
            for token in following:
                grammar.consume(token)
            tokens += following
        text = b"".join(vocabulary.piece(token) for token in tokens if token not in vocabulary.ends)
        assert json.loads(text) in [{"first name": n, "is_known": True} for n in ("Zoë", "🦙")]
        assert sampled < len(tokens) - 4


@pytest.mark.parametrize("template", ["Qwen-Qwen3-0.6B", "Qwen3.5-4B", "openai-gpt-oss-120b"])
def test_many_tools_compile_over_a_large_vocabulary(samples, template):
    vocabulary = LlamaModel(
        str(samples / "ggml-vocab-qwen35.gguf"), vocabulary_only=True
    ).vocabulary
    encoder = ChatEncoder((samples / f"templates/{template}.jinja").read_text("utf-8"), vocabulary)
    tools = [
        Tool(f"tool_{n}", "", {"type": "object", "properties": {f"path_{n}": {"type": "string"}}})
        for n in range(limits.TOOLS)
    ]
    chat = Chat([Message("user", "Hi")], tools, [tool.name for tool in tools])
    lark = encoder.encode(chat, None, lambda text: None).grammar
    grammar = GrammarCompiler(vocabulary).compile(lark, "tools")
    head = "<|channel|>final<|message|>" if "gpt" in template else "<think>a</think>"
    for token in vocabulary.encode(head + "Free text"):
        grammar.consume(token)
    assert grammar.allowed().mean() > 0.9
