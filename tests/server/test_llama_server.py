"""The routes that llama-server's and Cohere's clients expect."""

import json

import numpy as np
import pytest

from tests.kit import tiny
from tests.kit.server import CHAT, EMBEDDER, RERANKER, user

CODE = {"input_prefix": "def f():", "input_suffix": "", "temperature": 0}


@pytest.fixture(scope="module")
def coder(says):
    return says("\n    a = 1", "\n    b = 2", "\nc = 3", controls=tiny.FILL_IN)


def test_infill_gives_the_fields_that_an_editor_asks_for(lab, coder):
    extra = [{"filename": "a.py", "text": "import os\n"}]
    wanted = ["content", "timings/predicted_n", "tokens_evaluated", "nothing"]
    reply = lab.ask(
        "infill", model=coder, **CODE, input_extra=extra, n_indent=4, response_fields=wanted
    )
    # BOS, the other file after a blank line, three markers, and the prefix.
    assert list(reply.values()) == ["\n    a = 1\n    b = 2", 3, 1 + 12 + 3 + 8]


def test_infill_warms_the_cache_forks_and_streams(lab, coder):
    assert lab.ask("infill", model=coder, **CODE, n_predict=0)["content"] == ""
    replies = lab.ask("infill", model=coder, **CODE, n_predict=1, n_cmpl=2)
    assert [(r["content"], r["stop_type"]) for r in replies] == [("\n    a = 1", "limit")] * 2
    assert replies[0]["timings"]["cache_n"] == 11
    lines = lab.post("infill", model=coder, **CODE, stop="b", stream=True).text.split("\n\n")
    assert '"stopping_word":"b"' in lines[-2] and '"stop":false' in lines[0]
    assert lab.refused("infill", model="llama", **CODE).param == "input_suffix"


def test_an_empty_suffix_still_fills_in_where_the_model_can(lab, coder):
    counts = [
        lab.ask("completions", model=model, prompt="ab", suffix="")["usage"]["prompt_tokens"]
        for model in (coder, "llama")
    ]
    assert counts == [6, 3]


GREEDY = {"n_predict": 6, "temperature": 0}


def events(reply):
    return [json.loads(line[6:]) for line in reply.text.split("\n") if line.startswith("data: ")]


def test_a_templated_chat_completes_as_the_chat_itself_does_streamed_or_not(server):
    chat = {"messages": user("What is the capital of France?")}
    prompt = server.ask("apply-template", **chat)["prompt"]
    assert prompt.endswith("France?<|im_end|>\n<|im_start|>assistant\n")
    body = {"prompt": prompt, "n_probs": 2, "return_tokens": True} | GREEDY
    whole = server.ask("completion", **body)
    (expected,) = server.chat(CHAT, chat["messages"], max_tokens=6, temperature=0)
    assert (whole["content"], whole["stop_type"]) == (expected["text"], "limit")
    assert server.ask("detokenize", tokens=whole["tokens"])["content"] == whole["content"]
    scored = whole["completion_probabilities"]
    assert [token["top_logprobs"][0]["id"] for token in scored] == whole["tokens"]
    *pieces, last = events(server.post("completion", **body, stream=True))
    assert [token for piece in pieces for token in piece["completion_probabilities"]] == scored
    assert [token for piece in pieces for token in piece["tokens"]] == whole["tokens"]
    assert last["stop"] and last["generation_settings"]["top_p"] == 0.9  # the catalog's


def test_each_shape_of_prompt_gives_its_own_tokens(lab):
    def results(prompt):
        reply = lab.ask("completion", model="llama", prompt=prompt, return_tokens=True, **GREEDY)
        replies = reply if isinstance(reply, list) else [reply]
        return [(one["tokens_evaluated"], one["tokens"]) for one in replies]

    (text,), (bare,) = results("abc"), results([97, 98, 99])
    assert (text[0], bare[0]) == (4, 3)  # only a prompt that starts with text gets BOS
    assert results(["a", 98, "c"]) == results({"prompt_string": "abc"}) == [text]
    assert results(["abc", [97, "bc"], ["ab", 99]]) == [text, bare, text]
    rendered = lab.ask("apply-template", model="llama", messages=user("a"))["prompt"]
    assert rendered == "<|turn|>user\na<|eot_id|><|turn|>"


def test_biases_take_texts_and_bans(lab, coder):
    def content(model, bias):
        return lab.ask("completion", model=model, prompt="x", logit_bias=bias, **GREEDY)["content"]

    assert content("llama", [[113, 200]]) == content("llama", {"q": 200}) == "qqqqqq"
    assert content("llama", [["qz", 200], [113, False]]) == "zzzzzz"


def test_the_temperature_comes_last_and_samplers_choose_what_runs(lab, coder):
    def contents(**body):
        body |= {"model": coder, "prompt": "x", "n_predict": 1, "n_cmpl": 30, "seed": 1}
        return {one["content"] for one in lab.ask("completion", **body)}

    assert contents(temperature=50) == {"\n    a = 1"}  # min-p has left no other token
    assert len(contents(temperature=50, samplers=["top_k", "tfs_z", "temp"])) > 5
    assert len(contents(temperature=50, samplers=["temperature", "xtc"])) > 5  # XTC is off


@pytest.mark.parametrize(
    "field",
    [
        {"samplers": ["temperature", "top_k"]},
        {"dynatemp_range": 0.5},
        {"lora": [{"id": 0, "scale": 1}]},
        {"prompt": []},
        {"prompt": {"prompt_string": "a", "multimodal_data": ["AA=="]}},
    ],
    ids=str,
)
def test_what_completion_cannot_honour_is_named(lab, field):
    unchanged = {"dynatemp_range": 0, "min_keep": 0, "lora": [], "adaptive_target": -0.01}
    body = {"model": "llama", "prompt": "a", "cache_prompt": True, "id_slot": -1} | unchanged
    lab.ask("completion", **body, **GREEDY)
    assert lab.refused("completion", **body | field).param.startswith(*field)


def test_embedding_has_llama_servers_shape_and_norms(server):
    def vector(**body):
        (reply,) = server.ask("embedding", content="A cat.", **body)
        return np.array(*reply["embedding"])

    expected = server.ask("embeddings", model=EMBEDDER, input=["A cat.", "A dog."])["data"]
    replies = server.ask("embedding", input=["A cat.", ["A", 3899, "."]])
    assert replies == [{"index": e["index"], "embedding": [e["embedding"]]} for e in expected]
    raw = vector(embd_normalize=-1)
    assert np.linalg.norm(raw) > 2 and vector() == pytest.approx(
        raw / np.linalg.norm(raw), abs=1e-6
    )
    assert np.abs(vector(embd_normalize=1)).sum() == pytest.approx(1)
    assert np.abs(vector(embd_normalize=0)).max() == pytest.approx(32760)


def test_props_and_the_tokenizer_have_llama_servers_shape(server):
    props = server.http.get("/props").json()
    assert props["default_generation_settings"]["n_ctx"] == 2048
    assert props["eos_token"] == "<|im_end|>" and "/" not in props["model_path"]
    tokens = server.ask("tokenize", content="Hi<|im_end|>")["tokens"]
    assert server.ask("detokenize", tokens=tokens)["content"] == "Hi<|im_end|>" and len(tokens) == 2
    pieces = server.ask("tokenize", content="Hi🦙", with_pieces=True)["tokens"]
    assert pieces[0] == {"id": tokens[0], "piece": "Hi"}
    assert bytes(byte for token in pieces[1:] for byte in token["piece"]) == "🦙".encode()


def test_timings_come_when_asked_for(server):
    body = {"model": CHAT, "messages": user("Hi"), "max_tokens": 3, "ignore_eos": True}
    assert "timings" not in server.ask("chat/completions", **body)
    reply = server.ask("chat/completions", **body, timings_per_token=True)
    last = server.stream("chat/completions", **body, timings_per_token=True)[-1]
    for timings in (reply["timings"], last["timings"]):
        assert (timings["prompt_n"], timings["predicted_n"]) == (1, 3)
        assert timings["predicted_per_second"] == pytest.approx(3000 / timings["predicted_ms"])


@pytest.mark.parametrize(("path", "cuts"), [("/v2/rerank", True), ("/v1/reranking", False)])
def test_reranking_has_its_other_addresses(server, path, cuts):
    body = {"model": RERANKER, "query": "What do bees make?", "documents": ["Rain.", "Honey."]}
    assert server.http.post(path, json=body).json()["results"][0]["index"] == 1
    assert server.http.post(path, json=body | {"documents": ["bee " * 900]}).is_success == cuts
