"""Models whose files say something unusual."""

import pytest

from tests.kit import tiny
from tests.kit.server import Running, user


def test_an_unspecified_pooling_type_is_a_chat_model(lab, says):
    model = says("Hi", metadata={"llama.pooling_type": 2**32 - 1})
    assert lab.chat(model, "?")[0]["text"] == "Hi"


def test_a_diffusion_model_is_called_one(lab, new_path):
    path = tiny._write(new_path(), "llada", {"attention.causal": False}, {}, (), (), {})
    assert "diffusion" in lab.refused("completions", model=path.stem, prompt="a").message
    problems = {p["name"]: p["problem"] for p in lab.http.get("/v1/library").json()["problems"]}
    assert "diffusion" in problems[path.stem]


def test_an_encoder_that_does_not_say_how_to_pool_is_refused(lab, says):
    model = says("a", metadata={"llama.attention.causal": False})
    assert "pooling_type" in lab.refused("embeddings", model=model, input="a").message


def test_suppressed_tokens_are_never_sampled(lab, says):
    model = says("a", metadata={"tokenizer.ggml.suppress_tokens": [ord("a")]})
    choices = lab.complete(model, "?", n=8, max_tokens=1, logit_bias={ord("a"): 100})
    assert "a" not in {choice["text"] for choice in choices}


def test_a_stop_cannot_keep_a_required_call_from_coming(lab, says):
    template = {
        "tokenizer.chat_template": "{# <|channel|> <|message|> <|start|>assistant #}"
        + tiny.TEMPLATE
    }
    remark = "<|channel|>commentary<|message|>Let me look.<|end|><|start|>assistant"
    call = " to=functions.look<|channel|>commentary<|message|>{}"
    model = says(remark, call, metadata=template)
    tools = [{"function": {"name": "look"}}]
    (choice,) = lab.chat(model, "?", tools=tools, tool_choice="required", stop="me")
    assert choice["calls"] == [["look", "{}"]]


@pytest.mark.parametrize("stream", [False, True])
def test_a_home_that_cannot_be_written_fails_before_any_token(llama, stream):
    with Running(llama, env={"CORTEXLITE_HOME": str(llama / "home")}) as server:
        body = {"model": "llama", "input": user("Hi"), "max_output_tokens": 2}
        assert "--no-store" in server.refused("responses", 503, **body, stream=stream).message
        assert server.metric("completion_tokens_total", "llama") == 0
        assert server.ask("responses", **body, store=False)["output"]
