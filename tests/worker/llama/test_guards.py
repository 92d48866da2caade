"""Each of these calls would abort the process if it reached llama.cpp."""

import pytest

from cortexlite.ipc.loading import Load
from cortexlite.worker.llama.context import Context, Run
from cortexlite.worker.llama.model import LlamaModel
from tests.kit import tiny
from tests.kit.server import Running


@pytest.fixture
def model(llama):
    return LlamaModel(str(llama))


def context(model, task="generation", cells=4096):
    return Context(model, Load(path="", task=task, context=cells, threads=1), slots=64)


@pytest.mark.parametrize("token", [-1, 259])
def test_a_token_outside_the_vocabulary_has_no_piece(model, token):
    with pytest.raises(ValueError, match="outside"):
        model.vocabulary.piece(token)


@pytest.mark.parametrize(
    ("run", "said"),
    [
        (Run(0, 0, [1] * 2049, 1), "rows"),
        (Run(0, 0, [], 0), "rows"),
        (Run(0, 0, [1] * 200, 129), "outputs"),
        (Run(64, 0, [1], 1), "sequence id"),
    ],
)
def test_a_batch_past_a_bound_is_refused(model, run, said):
    with pytest.raises(ValueError, match=said):
        context(model).decode([run])


def test_only_requested_rows_of_logits_can_be_read(model):
    assert context(model).decode([Run(0, 0, [1, 2, 3], 1), Run(1, 0, [4], 0)]).shape == (1, 259)


def test_a_context_smaller_than_the_slots_still_decodes(model):
    assert len(context(model, cells=2).decode([Run(0, 0, [1], 1)])) == 1


def test_an_input_cannot_outrun_the_positions_or_span_micro_batches(tmp_path):
    path = tiny.random_model(tmp_path / "m.gguf", metadata={"llama.pooling_type": 1})
    pooling = context(LlamaModel(str(path)), "embedding", cells=256)
    with pytest.raises(ValueError, match="longer than the context"):
        pooling.pool([[1] * 257], 64)
    with pytest.raises(ValueError, match="rows"):
        pooling.pool([[1] * 200] * 2, 64)


@pytest.mark.parametrize("kind", ["tekken", "gpt-4o", "deepseek-v3", "qwen2"])
def test_the_longest_allowed_run_does_not_overflow_the_stack(lab, says, kind):
    model = says("a", metadata={"tokenizer.ggml.pre": kind})
    for letter in "a 1":
        assert lab.ask("tokenize", model=model, prompt=letter * 200_000)["count"] == 200_001
    forced = lab.ask("completions", model=model, prompt="?", guided_choice=["a" * 100_000])
    assert forced["choices"][0]["text"] == "a" * 16
    assert "without a break" in lab.refused("tokenize", model=model, prompt="a" * 200_001).message


def test_a_long_chain_of_references_does_not_overflow_the_stack(lab):
    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(10_000)}
    schema = {"$ref": "#/$defs/d0", "$defs": links | {"d10000": {"const": 7}}}
    reply = lab.ask("completions", model="llama", prompt="?", guided_json=schema)
    assert reply["choices"][0]["text"] == "7"


def test_a_quantised_kv_cache_stays_close(llama, lab):
    body = {"model": "llama", "prompt": "abc " * 20, "echo": True, "logprobs": 0, "max_tokens": 0}
    with Running(llama, "--kv-cache=q8_0") as server:
        exact, rounded = (
            each.ask("completions", **body)["choices"][0]["logprobs"]["token_logprobs"][1:]
            for each in (lab, server)
        )
    assert rounded != exact
    assert rounded == pytest.approx(exact, abs=0.2)
