"""The `ollama` package."""

import json
import math
import re
from datetime import UTC, datetime

import ollama
import pytest

from cortexlite.protocols.ollama.request import OllamaTurn
from cortexlite.protocols.ollama.tools import ToolNames
from tests.kit import tiny
from tests.kit.server import CHAT, EMBEDDER, Running, eventually, user

GREEDY = {"temperature": 0}


def client(server, **options):
    return ollama.Client(server.url, trust_env=False, **options)


def weather(city: str) -> str:
    """Tell the weather."""


def test_a_real_model_answers_and_reports_true_durations(server):
    body = {
        "messages": user("What is the capital of France?"),
        "options": GREEDY | {"num_predict": 9},
    }
    reply = client(server).chat(f"{CHAT}:latest", **body, logprobs=True, top_logprobs=2)
    *pieces, last = client(server).chat(CHAT, **body, stream=True)
    assert "Paris" in reply.message.content == "".join(p.message.content for p in pieces)
    assert [p.done for p in (*pieces, last)] == [False] * len(pieces) + [True]
    assert (last.eval_count, last.prompt_eval_count) == (reply.eval_count, reply.prompt_eval_count)
    assert reply.total_duration > reply.eval_duration + reply.prompt_eval_duration > 10**6
    assert len(reply.logprobs[0].top_logprobs) == 2


def test_it_streams_lines_unless_told_otherwise(lab, says):
    body = {"model": says(*"BCDE"), "prompt": "a", "options": {"stop": ["DE"], "num_gpu": 0}}
    reply = lab.http.post("/api/generate", json=body)
    assert reply.headers["content-type"].startswith("application/x-ndjson")
    lines = list(map(json.loads, reply.text.splitlines()))
    assert ("".join(line["response"] for line in lines), lines[-1]["done_reason"]) == ("BC", "stop")


def test_thinking_and_whole_calls_come_and_go_back_without_ids(lab, caller):
    reply = client(lab).chat(caller, user("Sky?"), tools=[weather], think=True).message
    pieces = [
        p.message for p in client(lab).chat(caller, user("Sky?"), tools=[weather], stream=True)
    ]
    assert (reply.thinking, reply.content) == ("Hm.", "Wait.")
    assert [c.function.arguments for c in reply.tool_calls] == [{"city": "Oslo"}, {"city": "Rome"}]
    assert [call for piece in pieces for call in piece.tool_calls or ()] == reply.tool_calls
    results = [{"role": "tool", "tool_name": "weather", "content": sky} for sky in ("Snow", "Sun")]
    assert client(lab).chat(caller, [*user("Sky?"), reply, *results], tools=[weather]).done
    assert not client(lab).chat(caller, user("Sky?"), think=False).message.thinking
    assert {"thinking", "tools", "completion"} == set(client(lab).show(caller).capabilities)


def test_generate_takes_raw_suffix_format_and_context(lab, says):
    model, generate = says("ok", controls=tiny.FILL_IN), client(lab).generate
    assert "insert" in client(lab).show(model).capabilities
    assert generate(model, "ab", raw=True).prompt_eval_count == 3
    assert generate(model, "ab", suffix="c").prompt_eval_count == 7
    first = generate(model, "ab", system="Hm")
    second = generate(model, "cd", context=first.context)
    assert second.context[: len(first.context)] == first.context
    assert len(second.context) == second.prompt_eval_count + second.eval_count
    assert json.loads(generate("llama", "?", format={"enum": ["a", "b"]}).response) in ("a", "b")
    with pytest.raises(ollama.ResponseError, match="template"):
        generate(model, "ab", template="{{ .System }}")


def test_a_long_chat_loses_its_oldest_turns_unless_more_context_was_asked_for(lab):
    turns = [{"role": role, "content": "a" * 900} for role in ["user", "assistant"] * 3 + ["user"]]
    assert (
        2700 < client(lab).chat("llama", turns, options={"num_predict": 1}).prompt_eval_count < 2800
    )
    with pytest.raises(ollama.ResponseError, match="too long"):
        client(lab).chat("llama", turns, options={"num_ctx": 8192})


def test_embeddings_are_openais_and_are_cut_by_default(server):
    embed = client(server).embed
    expected = server.ask("embeddings", model=EMBEDDER, input="Bees")["data"][0]["embedding"]
    assert embed(EMBEDDER, ["Bees", "Rain"]).embeddings[0] == pytest.approx(expected, abs=1e-3)
    assert client(server).embeddings(EMBEDDER, "Bees").embedding == pytest.approx(expected)
    assert math.hypot(*embed(EMBEDDER, "Bees", dimensions=8).embeddings[0]) == pytest.approx(1)
    assert embed(EMBEDDER, "bee " * 900).prompt_eval_count == 512
    with pytest.raises(ollama.ResponseError, match="too long"):
        embed(EMBEDDER, "bee " * 900, truncate=False)


def test_models_are_listed_and_described(server):
    listed = {model.model: model for model in client(server).list().models}
    assert listed[f"{CHAT}:latest"].details.parameter_size == "134.52M"
    shown = client(server).show(CHAT)
    assert shown.modelinfo["llama.context_length"] == 8192
    assert shown.parameters.split()[:2] == ["num_ctx", "2048"]
    assert client(server).show(EMBEDDER).capabilities == ["embedding"]


@pytest.mark.parametrize(("keep_alive", "seconds"), [("1h30m", 5400), (90, 90), ("-1s", 6.3e9)])
def test_keep_alive_loads_holds_and_unloads(lab, says, keep_alive, seconds):
    model, api = says("ok"), client(lab)

    def running():
        return [m for m in api.ps().models if m.model == f"{model}:latest"]

    assert api.chat(model, keep_alive=keep_alive).done_reason == "load"
    left = (running()[0].expires_at - datetime.now(UTC)).total_seconds()
    assert left == pytest.approx(seconds, rel=0.1)
    assert api.generate(model, keep_alive=0).done_reason == "unload" and not running()
    assert api.generate(model, "a", keep_alive=0).load_duration > 10**7
    eventually(lambda: not running(), 5)


def test_pulling_and_deleting_keep_our_rules(hub, llama):
    hub.repos["acme/small"] = {"small-Q8_0.gguf": llama.read_bytes()}
    with Running(llama, env=hub.env, key="sesame") as server:
        api = client(server, headers={"authorization": "Bearer sesame"})
        for action, status in [
            (lambda: client(server).pull("acme/small"), 401),
            (lambda: api.pull(str(llama)), 404),
            (lambda: api.delete("llama"), 400),
            (lambda: api.push("llama"), 400),
        ]:
            with pytest.raises(ollama.ResponseError) as caught:
                action()
            assert caught.value.status_code == status
        assert server.card("llama")["loaded"]
        steps = [step.status for step in api.pull("hf.co/acme/small:Q8_0", stream=True)]
        assert [*steps[:2], steps[-1]] == ["pulling manifest", "pulling small-Q8_0.gguf", "success"]
        assert api.generate("hf.co/acme/small:Q8_0", "a", options={"num_predict": 1}).done
        assert api.delete("hf.co/acme/small:Q8_0").status == "success"
        with pytest.raises(ollama.ResponseError, match="not found"):
            api.show("acme/small")
        assert server.http.get("/api/nothing").json().keys() == {"error"}


def post(server, route, **body):
    reply = server.http.post(f"/api/{route}", json={"stream": False} | body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def prompt_of(reply):
    """A generate reply's prompt. A tiny model has a token for each byte, and three of its own."""
    tokens = reply["context"][: reply["prompt_eval_count"]]
    return bytes(token if token < 256 else ord("|") for token in tokens).decode()


def test_any_number_is_an_integer_option_as_home_assistant_sends_them(lab):
    options = {"num_ctx": 8192.0, "num_predict": 4.9, "top_k": 1.5, "seed": 7.0, "mirostat": 0.0}
    body = {"model": "llama", "messages": user("Hi"), "keep_alive": "14.0s"}
    reply = post(lab, "chat", **body, options=options | {"repeat_last_n": 8.5, "num_keep": 0.5})
    greedy = post(lab, "chat", **body, options=GREEDY | {"num_predict": 4})
    assert (reply["eval_count"], reply["message"]) == (4, greedy["message"])


def test_options_have_ollamas_ranges(lab):
    def says(**options):
        options |= {"seed": 1, "num_predict": 30}
        return post(lab, "generate", model="llama", prompt="Hi", options=options)["context"]

    assert says(temperature=2) != says(temperature=2.5) != says(temperature=100)
    assert says(presence_penalty=-2) != says(presence_penalty=-9) != says(frequency_penalty=9)
    assert says(temperature=-1) == says(top_p=-1) == says(min_p=7) == says(temperature=0)
    assert says(top_p=9, top_k=-9, typical_p=9, min_p=-1) == says(top_p=1, top_k=0)
    assert says(repeat_penalty=0, repeat_last_n=-9) == says()


def test_keys_match_in_any_case_but_for_the_clients_own(lab):
    room = {"Type": "string", "Enum": ["Hall"], "Description": None}
    schema = {"Type": "object", "Properties": {"Room": room}, "Required": ["Room"]}
    proper = {"type": "object", "properties": {"Room": {"type": "string", "enum": ["Hall"]}}}
    proper["required"] = ["Room"]
    pascal = lab.http.post(
        "/api/chat",
        json={
            "Model": "llama",
            "STREAM": False,
            "Messages": [{"Role": "User", "Content": "Hi"}],
            "Tools": [{"Function": {"Name": "lamp", "Parameters": schema}}],
            "Options": {"Num_Predict": 9, "Temperature": 0},
        },
    ).json()
    tools = [{"function": {"name": "lamp", "parameters": proper}}]
    options = GREEDY | {"num_predict": 9}
    lower = post(lab, "chat", model="llama", messages=user("Hi"), tools=tools, options=options)
    assert all(pascal[key] == lower[key] for key in ("message", "prompt_eval_count", "eval_count"))
    answer = {"const": {"Model": 1}}
    assert json.loads(
        post(lab, "generate", Model="llama", Prompt="?", Format=answer)["response"]
    ) == {"Model": 1}
    assert post(lab, "show", Model="llama")["details"]["family"] == "llama"


@pytest.mark.parametrize(
    ("names", "written"),
    [(["lumière salon"], "lumière_salon"), (["天气"], "天气"), (['a"b', "a_b", "a b"], "a_b_0")],
)
def test_a_tools_name_may_be_any_text(lab, says, names, written):
    call = f'<tool_call>\n{{"name": "{written}", "arguments": {{}}}}\n</tool_call>'
    model = says(call, metadata=tiny.HERMES)
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    reply = client(lab).chat(model, user("Hi"), tools=tools).message
    assert [call.function.name for call in reply.tool_calls] == names[:1]
    result = {"role": "tool", "tool_name": names[0], "content": "Done"}
    assert client(lab).chat(model, [*user("Hi"), reply, result], tools=tools).done


def test_truncation_keeps_every_system_message(lab):
    rule, old = {"role": "system", "content": "s" * 200}, user("a" * 5000)
    noted = {"role": "assistant", "content": "Noted."}
    whole, kept = [*user("Hi"), rule, noted, *old, noted, *user("Go")], [rule, *user("Go")]
    long, short = (
        post(lab, "chat", model="llama", messages=turns, options=GREEDY | {"num_predict": 4})
        for turns in (whole, kept)
    )
    assert long["prompt_eval_count"] == short["prompt_eval_count"] > 200
    assert long["message"] == short["message"]


def test_a_prompt_is_cut_only_when_truncate_is_true(lab, says):
    model, text = says("ok"), "BEGIN " + "a " * 10_000 + "END"
    body = {"model": model, "prompt": text, "options": {"num_predict": 9, "num_ctx": 10**6}}
    for refused in ({}, {"truncate": False}):
        for route, more in (("generate", {}), ("chat", {"messages": user(text)})):
            reply = lab.http.post(f"/api/{route}", json=body | refused | more)
            assert reply.status_code == 400 and "too long" in reply.text
    body["truncate"] = True
    cut = prompt_of(post(lab, "generate", **body, system="Rules"))
    assert re.fullmatch(r"\|\|system\nRules\|\|user\n[a ]+END\|\|", cut) and len(cut) == 4096 - 9
    assert post(lab, "chat", **body, messages=user(text) * 2)["prompt_eval_count"] == 4096 - 9
    bare = body | {"template": "{{ .Prompt }}"}
    assert re.fullmatch(r"\|BEGI[a ]+END", prompt_of(post(lab, "generate", **bare)))
    for keep, pattern in [(0, r"\|[a ]+END"), (-1, r"\|BEGIN [a ]+END")]:
        reply = post(lab, "generate", **bare | {"options": {"num_keep": keep}})
        assert re.fullmatch(pattern, prompt_of(reply)) and reply["response"] == "ok"
    reply = post(lab, "generate", **body | {"prompt": "Go"}, context=[98] * 5000)
    assert re.fullmatch(r"b+\|user\nGo\|\|", prompt_of(reply))


def test_a_context_goes_with_a_system_prompt_and_with_a_suffix(lab, says):
    body = {"model": says("ok", controls=tiny.FILL_IN), "prompt": "a", "context": [98]}
    assert prompt_of(post(lab, "generate", **body, system="s")) == "b|system\ns||user\na||"
    assert prompt_of(post(lab, "generate", **body, suffix="c")) == "b|a|c|"


def test_an_image_goes_where_its_mark_is():
    turn = OllamaTurn("user", "a [img] b [img] c [img]", images=["X", "Y"])
    message = turn.to_message(ToolNames([]), "")
    assert message.content == "a  b  c [img]"
    assert [(image.source, image.at) for image in message.media] == [("X", 2), ("Y", 5)]
    message = OllamaTurn("user", "a [img]", images=["X", "Y"]).to_message(ToolNames([]), "")
    assert [(image.source, image.at) for image in message.media] == [("Y", 0), ("X", 2)]


def test_dimensions_can_only_shorten_a_vector(server):
    for dimensions in (1536, 384, 0, -1):
        reply = post(server, "embed", model=EMBEDDER, input="A door.", dimensions=dimensions)
        assert len(reply["embeddings"][0]) == 384


def test_show_has_the_tensors_and_if_verbose_the_vocabulary(server):
    plain, verbose = (post(server, "show", model=EMBEDDER, verbose=v) for v in (False, True))
    assert not plain["model_info"]["tokenizer.ggml.tokens"]
    tokens = verbose["model_info"]["tokenizer.ggml.tokens"]
    assert (len(tokens), tokens[101]) == (30522, "[CLS]")
    assert len(verbose["model_info"]["tokenizer.ggml.token_type"]) == 30522
    (table,) = (tensor for tensor in plain["tensors"] if tensor["name"] == "token_embd.weight")
    assert table["shape"] == [384, 30522] and table["type"] in ("F16", "F32", "Q8_0")
    assert (plain["details"]["context_length"], plain["details"]["embedding_length"]) == (512, 384)
    assert post(server, "show", model=CHAT, system="Mine")["system"] == "Mine"
