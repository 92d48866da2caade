import pytest

from tests.kit import tiny
from tests.kit.server import CHAT, REFERENCE, Running, user


@pytest.mark.parametrize("case", REFERENCE["scored"], ids=lambda case: ascii(case["text"][:12]))
def test_prompt_logprobs_match_transformers(server, case):
    assert server.ask("tokenize", prompt=case["text"])["tokens"] == case["ids"]
    body = {"model": CHAT, "prompt": case["text"], "echo": True, "logprobs": 1, "max_tokens": 0}
    first, *rest = server.ask("completions", **body)["choices"][0]["logprobs"]["token_logprobs"]
    gaps = [abs(ours - theirs) for ours, theirs in zip(rest, case["logprobs"], strict=True)]
    assert first is None
    # The weights are quantised to eight bits. On llama.cpp's own kernels a text's mean gap is up to
    # 0.14, and the rounding of one unlikely token moves that by 0.01.
    assert sum(gaps) / len(gaps) < 0.2


def test_a_chat_prompt_has_the_tokens_that_transformers_gives_it(server):
    chat = REFERENCE["chat"]
    assert server.ask("tokenize", messages=chat["messages"])["tokens"] == chat["ids"]


def test_offsets_locate_each_token_in_the_echoed_text(server):
    body = {"prompt": "Café au lait is", "echo": True, "logprobs": 3, "max_tokens": 3}
    (choice,) = server.ask("completions", model=CHAT, temperature=0, **body)["choices"]
    scores = choice["logprobs"]
    assert "".join(scores["tokens"]) == choice["text"]
    for token, offset in zip(scores["tokens"], scores["text_offset"], strict=True):
        assert choice["text"].startswith(token, offset)
    rows = zip(scores["tokens"], scores["token_logprobs"], scores["top_logprobs"], strict=True)
    assert all(top[token] == logprob for token, logprob, top in list(rows)[1:])
    events = server.stream("completions", model=CHAT, temperature=0, **body)
    pieces = [event["choices"][0]["logprobs"] for event in events[:-1]]
    assert {key: sum((piece[key] for piece in pieces), []) for key in scores} == scores  # noqa: RUF017


def test_an_end_token_keeps_its_entry(lab, says):
    reply = lab.ask("completions", model=says(), prompt="a", echo=True, logprobs=1, max_tokens=1)
    (choice,) = reply["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("a", ["<s>", "a", "<|eot_id|>"])


@pytest.mark.parametrize("options", [{"logprobs": True, "top_logprobs": 4}, {"n_probs": 4}])
def test_chat_logprobs_spell_the_content(server, options):
    body = {"model": CHAT, "messages": user("Hi"), "temperature": 0, "max_tokens": 6}
    (choice,) = server.ask("chat/completions", **body, **options)["choices"]
    tokens = choice["logprobs"]["content"]
    assert b"".join(bytes(t["bytes"]) for t in tokens).decode() == choice["message"]["content"]
    for token in tokens:
        top = [other["logprob"] for other in token["top_logprobs"]]
        assert top == sorted(top, reverse=True)
        assert (len(top), top[0]) == (4, token["logprob"])


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0}, {"top_p": 1e-6}, {"min_p": 1}])
def test_each_cutoff_at_its_narrowest_is_greedy(lab, narrow):
    greedy = lab.complete("llama", "a", temperature=0)
    assert lab.complete("llama", "a", **narrow) == greedy != lab.complete("llama", "a")


@pytest.mark.parametrize(
    "penalty",
    [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repeat_penalty": 2}],
)
def test_each_penalty_breaks_a_loop(server, penalty):
    def reply(**options):
        body = {"model": CHAT, "prompt": "yes, no, yes,", "temperature": 0, "max_tokens": 24}
        (choice,) = server.ask("completions", logprobs=0, **body, **options)["choices"]
        return set(choice["logprobs"]["tokens"])

    assert len(reply(**penalty)) > len(reply())


def test_logit_bias_forces_and_bans(lab, says):
    assert lab.complete("llama", "a", logit_bias={"120": 100}, max_tokens=3)[0]["text"] == "xxx"
    assert lab.complete(says("x"), "a", logit_bias={"120": -100})[0]["text"][:1] != "x"


def test_a_default_comes_from_the_catalog_and_then_the_file(tmp_path):
    tiny.random_model(tmp_path / "m.gguf", metadata={"general.sampling.top_k": 1})
    catalog = tmp_path / "models.toml"
    catalog.write_text(
        '[models.file]\nsource = "m.gguf"\n[models.own]\nsource = "m.gguf"\nsampling.top_k = 0'
    )
    with Running("file", "own", "--catalog", catalog) as server:

        def distinct(model, **options):
            return len({c["text"] for c in server.complete(model, "a", n=4, **options)})

        assert (distinct("file"), distinct("file", top_k=0)) == (1, 4)
        assert (distinct("own"), distinct("own", top_k=1)) == (4, 1)
