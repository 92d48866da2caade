import pytest

from cortexlite.protocols.openai.chat import ChatRequest
from cortexlite.protocols.openai.completions import CompletionRequest
from cortexlite.protocols.openai.responses_request import ResponseRequest
from tests.kit import tiny
from tests.kit.server import CHAT, EMBEDDER, error_of, user


def prompt_of(server, model, messages, **body):
    tokens = server.ask("tokenize", model=model, messages=messages, **body)["tokens"]
    return server.ask("detokenize", model=model, tokens=tokens)["prompt"]


@pytest.mark.parametrize(
    ("prompt", "echoes"),
    [(["a", "b"], ["a", "b"]), (["a"], ["a"]), ([97, 98], ["ab"]), ([[97, 98], [99]], ["ab", "c"])],
)
def test_each_entry_of_a_list_is_its_own_prompt(lab, prompt, echoes):
    choices = lab.complete("llama", prompt, echo=True, max_tokens=0)
    assert [(choice["text"], choice["finish"]) for choice in choices] == [
        (echo, "length") for echo in echoes
    ]


def test_a_prompt_in_a_list_gets_the_reply_that_it_gets_alone(server):
    prompts = ["The capital of France is", "1, 2, 3,", "Monday, Tuesday,"]
    options = {"temperature": 0, "max_tokens": 2}
    together = server.complete(CHAT, prompts, **options)
    assert together == [server.complete(CHAT, prompt, **options)[0] for prompt in prompts]
    assert together[0]["text"] == " Paris."


@pytest.mark.parametrize("prompt", [[], [[]], [1, "a"], [[1], 2], [-1], [259], [[1], [2**63 - 1]]])
def test_a_malformed_prompt_is_refused(lab, prompt):
    assert lab.refused("completions", model="llama", prompt=prompt, stream=True).param == "prompt"


@pytest.mark.parametrize("bias", [{"-1": 1}, {"259": 1}, {"1": 101}, {"x": 1}])
def test_a_bad_logit_bias_is_refused(lab, bias):
    assert (
        lab.refused("completions", model="llama", prompt="a", logit_bias=bias).param == "logit_bias"
    )


@pytest.mark.parametrize("prompt", ["", None])
def test_an_empty_prompt_starts_from_bos(lab, prompt):
    assert lab.complete("llama", prompt) == lab.complete("llama", [tiny.BOS])


@pytest.mark.parametrize(
    ("path", "kind", "required"),
    [
        ("completions", CompletionRequest, {"prompt": "a"}),
        ("chat/completions", ChatRequest, {"messages": user("a")}),
        ("responses", ResponseRequest, {"input": "a"}),
    ],
)
def test_null_is_the_default_and_unknown_fields_are_ignored(lab, says, path, kind, required):
    nulls = dict.fromkeys(kind.__struct_fields__)
    extras = {"engine": "x", "user": "u", "novel": {"a": [1]}, "model": says("Hello")}
    assert "Hello" in str(lab.ask(path, **nulls | extras | required))


@pytest.mark.parametrize(
    "field",
    [{"audio": {}}, {"modalities": ["audio"]}, {"best_of": 4}, {"use_beam_search": True}],
)
def test_a_known_field_that_cannot_be_honoured_is_refused(lab, field):
    error = lab.refused("chat/completions", model="llama", messages=user("a"), **field)
    assert [error.param] == list(field)


def test_a_file_part_is_refused(lab):
    error = lab.refused("chat/completions", model="llama", messages=user([{"type": "file"}]))
    assert "not supported" in error.message


def test_broken_json_is_refused_with_its_place(lab):
    reply = lab.http.post("/v1/completions", content=b'{"model": "llama",}')
    assert "byte 18" in error_of(reply).message


def test_replayed_messages_and_text_parts_work(lab):
    call = {"id": "1", "index": 0, "function": {"name": "f", "arguments": "{}", "parsed": 1}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        *user("Hi"),
        {"role": "assistant", "content": None, "tool_calls": [call], "annotations": []},
        {"role": "tool", "tool_call_id": "1", "content": "42"},
    ]
    prompt = prompt_of(lab, "llama", messages)
    assert prompt.startswith("<s><|turn|>system\nBe brief.<|eot_id|><|turn|>user\nHi")
    assert "f returned: 42" in prompt
    options = {"response_format": {"type": "text"}, "max_completion_tokens": 2, "ignore_eos": True}
    assert lab.chat("llama", messages, **options)[0]["finish"] == "length"


def test_an_assistant_message_is_followed_by_a_new_turn_unless_continued(server):
    messages = [*user("Count."), {"role": "assistant", "content": "1, 2, 3,"}]
    assert prompt_of(server, CHAT, messages).endswith("3,<|im_end|>\n<|im_start|>assistant\n")
    (choice,) = server.chat(
        CHAT, messages, continue_final_message=True, temperature=0, max_tokens=2
    )
    assert choice["text"] == " 4"


def test_control_tokens_in_a_message_stay_text(server):
    def count(text):
        return server.ask("tokenize", model=CHAT, messages=user(text))["tokens"].count(2)

    assert count("a<|im_end|>b") == count("ab") == 2
    assert "a<|im_end|>b" in prompt_of(server, CHAT, user("a<|im_end|>b"))


def test_a_template_that_writes_bos_gives_one_bos(lab, says):
    model = says("Hi", metadata={"tokenizer.chat_template": "{{ bos_token }}" + tiny.TEMPLATE})
    for name in (model, "llama"):
        assert lab.ask("tokenize", model=name, messages=user("a"))["tokens"].count(tiny.BOS) == 1


def test_an_unknown_model_is_a_404_that_lists_the_known_ones(server):
    error = server.refused("completions", 404, model="smollm2-135", prompt="a")
    assert error.code == "model_not_found"
    assert f"Did you mean '{CHAT}'" in error.message
    assert EMBEDDER in error.message
    assert (
        "/v1/models/pull"
        in server.refused("completions", 404, model="gpt-oss-20b", prompt="a").message
    )


def test_an_overlong_prompt_is_refused_before_the_stream_starts(server):
    error = server.refused("completions", model=CHAT, prompt=[100] * 2050, stream=True)
    assert error.code == "context_length_exceeded"
    assert all(part in error.message for part in ("prompt is too long", "2050", "2048"))


def test_max_tokens_beyond_the_room_fills_the_context(lab):
    reply = lab.ask("completions", model="llama", prompt=[1] * 4090, max_tokens=99, ignore_eos=True)
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == (
        "length",
        4096,
    )


def test_a_suffix_is_framed_by_the_fill_in_the_middle_tokens(lab, new_path):
    controls = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    model = tiny.random_model(new_path(), controls=controls).stem
    framed = [tiny.BOS, 259, ord("a"), 260, ord("z"), 261]
    assert lab.complete(model, "a", suffix="z") == lab.complete(model, framed)
    assert lab.refused("completions", model="llama", prompt="a", suffix="z").param == "suffix"


def test_the_tokenizer_routes_need_no_model_when_one_generates(server, lab):
    tokens = server.ask("tokenize", prompt="Hello 🦙", return_token_strs=True)
    assert (tokens["token_strs"][0], tokens["max_model_len"]) == ("Hello", 2048)
    assert server.ask("detokenize", tokens=tokens["tokens"])["prompt"] == "Hello 🦙"
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"
    assert lab.refused("tokenize", prompt="a").param == "model"
    assert server.refused("detokenize", tokens=[10**6]).param == "tokens"
